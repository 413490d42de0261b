//! `brood stacks`.

mod json;
mod svg;

use crate::client::{self, FamilySteps, Target, Visit};
use crate::model::WorldId;
use crate::model::stacks::{self, Group};
use crate::net::rendezvous::Cluster;
use crate::os::{self, fd};
use crate::slurm::StepId;
use crate::wire::control::{Answer, Query};
use std::path::PathBuf;
use std::time::Duration;

/// A little more than a hub waits for its nodes.
const ANSWER_TIME: Duration = Duration::from_secs(15);

/// How many hubs are asked at once, in a job of many steps that were started apart.
const HUBS_AT_ONCE: usize = 32;

/// Show where each rank is in its code, with the likely culprits of a hang first
///
/// Ranks with the same stack are one group, and the smallest group comes first. Each rank is held
/// for a moment, and runs on.
#[derive(clap::Args)]
pub struct Options {
    /// A job, or a step with its descendants [default: this shell's job]
    #[arg(value_name = "JOB")]
    target: Option<Target>,
    /// Show all threads, and the frames inside MPI and the C library
    #[arg(short, long)]
    all: bool,
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
    /// Also write a picture of the merged tree of calls
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

pub fn run(options: &Options) -> Result<(), String> {
    let target = options.target.clone().map_or_else(Target::from_environment, Ok)?;
    let (site, job) = target.open(1)?;
    // Slurm has stopped the node servers with the ranks.
    if job.record.suspended {
        return Err(format!(
            "job {} is suspended by Slurm: try again once it is resumed",
            job.leader()
        ));
    }
    let top = target.world(&job);
    let families =
        client::families(&job.steps_and_runs(&site.cluster).map_err(|why| why.to_string())?);
    let (mut groups, mut problems) = gather(families, &site.cluster, top, options.all);
    stacks::sort(&mut groups);

    if groups.is_empty() && problems.is_empty() {
        let kind = if top.is_some() { "step" } else { "job" };
        return Err(format!(
            "{kind} {target} has no ranks that run under `srun --mpi=brood` or `brood run`: see \
             `brood ps`"
        ));
    }
    let text = match options.json {
        true => format!("{:#}\n", json::render(job.leader(), &groups)),
        false => stacks::text(&groups),
    };
    // A reader that has seen enough, as `head`, is no error.
    let _ = fd::write_all(std::io::stdout(), text.as_bytes());
    if let Some(path) = &options.svg
        && let Err(error) = std::fs::write(path, svg::render(&groups))
    {
        problems.push(format!("cannot write {}: {}", path.display(), os::describe(&error)));
    }
    let last = problems.pop();
    problems.iter().for_each(|problem| os::say(problem));
    last.map_or(Ok(()), Err)
}

/// Gives the groups of all hubs that answer, and what is wrong with the others.
fn gather(
    mut families: Vec<FamilySteps>,
    cluster: &Cluster,
    top: Option<WorldId>,
    all: bool,
) -> (Vec<Group>, Vec<String>) {
    // A step that has ended is not listed, but may have descendants in any family before it.
    families.retain(|family| top.is_none_or(|top| family.root <= StepId::of(top)));
    let ask = |family: &FamilySteps| {
        let Some(mut visit) = Visit::open(family, cluster).map_err(|why| why.to_string())? else {
            return Ok(Vec::new());
        };
        match visit.ask(Query::Stacks { step: top, all }, Some(ANSWER_TIME))? {
            Some(Answer::Stacks(groups)) => Ok(groups),
            _ => Ok(Vec::new()),
        }
    };
    let (mut groups, mut problems) = (Vec::new(), Vec::new());
    for batch in families.chunks(HUBS_AT_ONCE) {
        std::thread::scope(|scope| {
            let askers: Vec<_> = batch.iter().map(|family| scope.spawn(|| ask(family))).collect();
            for asker in askers {
                match asker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)) {
                    Ok(own) => groups.extend(own),
                    Err(why) => problems.push(why),
                }
            }
        });
    }
    // The hub of a step that is not the one asked for is of no concern.
    if top.is_some() && !groups.is_empty() {
        problems.clear();
    }
    (groups, problems)
}
