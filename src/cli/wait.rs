//! `brood wait`, which is also `swait`.

use crate::client::Target;
use crate::client::wait::Wait;
use crate::model::WorldId;
use crate::os;
use crate::slurm::{StepId, StepRecord};
use crossbeam_channel::RecvTimeoutError;
use indicatif::{ProgressBar, ProgressStyle};
use std::process::ExitCode;
use std::time::Duration;

const TIMED_OUT: u8 = 1;
const FAILED: u8 = 2;

/// Wait until a job's steps have ended, whether or not brood launched them
///
/// The batch, extern and interactive steps, and the one that this runs in, are not waited for.
/// Exits 0 when the rest have ended, 1 at the timeout and 2 on an error.
#[derive(clap::Parser)]
#[command(version)]
pub struct Options {
    /// A job, an array's task, a SLUID, or a step with its descendants [default: this shell's job]
    #[arg(value_name = "JOB | JOB_TASK | JOB.STEP")]
    target: Option<Target>,
    /// Give up after this long; 0 is never
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
    /// Print the steps that are left, whenever they change
    #[arg(short, long, action = clap::ArgAction::Count, conflicts_with = "quiet")]
    verbose: u8,
    /// Print errors only
    #[arg(short = 'Q', long)]
    quiet: bool,
    /// Print a short usage line
    #[arg(long, action = clap::ArgAction::HelpShort)]
    usage: Option<bool>,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let time = text.parse().ok().and_then(|number| Duration::try_from_secs_f64(number).ok());
    time.ok_or("give a number of seconds, 0 or more")
}

pub fn run(options: &Options) -> ExitCode {
    let (target, verbose) = (options.target.clone(), options.verbose > 0);
    // It draws nothing unless standard error is a terminal.
    let spinner =
        if options.quiet || verbose { ProgressBar::hidden() } else { ProgressBar::new_spinner() };
    if let Ok(style) = ProgressStyle::with_template("{spinner} {elapsed} {wide_msg}") {
        spinner.set_style(style);
    }
    if !spinner.is_hidden() {
        spinner.enable_steady_tick(Duration::from_millis(200));
    }
    let (sender, receiver) = crossbeam_channel::bounded(1);
    let shown = spinner.clone();
    // On a thread, so that the timeout holds even if the controller does not answer.
    std::thread::spawn(move || {
        sender.send(wait(
            target,
            |text| if verbose { os::say(&text) } else { shown.set_message(text) },
        ))
    });
    let timeout = options.timeout.filter(|time| !time.is_zero()).unwrap_or(Duration::MAX);
    let outcome = receiver.recv_timeout(timeout);
    spinner.finish_and_clear();
    match outcome {
        Ok(Ok(())) => ExitCode::SUCCESS,
        Ok(Err(why)) => {
            os::say(&why);
            FAILED.into()
        }
        Err(RecvTimeoutError::Disconnected) => FAILED.into(),
        Err(RecvTimeoutError::Timeout) => {
            if !options.quiet {
                os::say(&format!("timed out: steps still run after {} s", timeout.as_secs_f64()));
            }
            // The other thread may be inside Slurm, whose exit handlers would wait for it.
            os::own::exit_now(TIMED_OUT)
        }
    }
}

fn wait(target: Option<Target>, mut show: impl FnMut(String)) -> Result<(), String> {
    let target = target.map_or_else(Target::from_environment, Ok)?;
    let (site, job) = target.open(FAILED)?;
    let number = |name| std::env::var(name).ok()?.parse().ok();
    let own =
        number("SLURM_JOB_ID").zip(number("SLURM_STEP_ID")).map(|(job, step)| StepId { job, step });
    let namespace = std::env::var_os("PMIX_NAMESPACE").unwrap_or_default();
    let own_world = WorldId::from_namespace(namespace.as_encoded_bytes());
    let own_world = own_world.filter(|world| world.fork > 0 || own.is_none());
    let only = target.world(&job);
    let mut last = String::new();
    Wait { cluster: site.cluster, job, only, own, own_world }.run(|steps| {
        let name = |step: &StepRecord| format!("{} ({})", step.id, step.name);
        let left = steps.iter().filter(|step| {
            Some(step.id) != own && only.is_none_or(|only| StepId::of(only) == step.id)
        });
        let names: Vec<_> = left.map(name).collect();
        let text = match names.len() {
            0 => format!("no other step of {target} is listed"),
            _ => format!("waiting for {}", names.join(", ")),
        };
        if text != last {
            last.clone_from(&text);
            show(text);
        }
    })
}
