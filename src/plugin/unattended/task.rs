//! In each task of an unattended step, as the user: where the hub is, and starting it there.
#![forbid(unsafe_code)]

use super::hub::Plan;
use super::submission::{self, Submission};
use crate::model::node_names;
use crate::os::{self, fd, own, start};
use crate::plugin::spank;
use crate::plugin::stepd::{ORDERLY, SOCKETS};
use crate::slurm::environment::Environment;
use crate::slurm::spank::{Item, Spank};
use crate::slurm::{self, StepId, controller, ffi, installation};
use crate::wire;
use crate::wire::local::{HubContact, PORTS_VARIABLE};
use std::ffi::CString;
use std::io::{self, Seek};
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::OnceLock;
use std::sync::atomic::Ordering;

/// The step, if this task could not start its hub.
static FAILED: OnceLock<StepId> = OnceLock::new();

/// Where the hub will listen.
pub struct Whereabouts {
    pub host: IpAddr,
    /// Absent if the step has no hub.
    pub ports: Option<RangeInclusive<u16>>,
}

/// Completes `contact`, and starts the hub if that is this task's part. Absent if the task is not
/// to be served.
pub fn prepare(
    task: &ffi::shim_task,
    contact: &mut HubContact,
    environment: &mut Environment,
) -> Result<Option<Whereabouts>, String> {
    let text = environment.get(submission::VARIABLE);
    environment.unset(submission::VARIABLE)?;
    // The step manager launches every step with the plugin that its first one asked for.
    let submission = match text {
        Some(text) => Submission::from_text(&text)
            .ok_or("srun has another version of brood: install one version on all hosts")?,
        None if environment.get("SLURM_MPI_TYPE").is_none() => return Ok(None),
        None => Submission::of_this_process()?,
    };
    // The step manager may not have told the plugin the step's number.
    let number = |name| environment.get(name)?.parse().ok();
    let id = number("SLURM_JOB_ID").zip(number("SLURM_STEP_ID"));
    let (job, step) = id.ok_or("Slurm did not set SLURM_JOB_ID and SLURM_STEP_ID")?;
    (contact.world, contact.pmi) = (StepId { job, step }.world(), submission.pmi);
    let nodes = environment.get("SLURM_STEP_NODELIST").and_then(|list| node_names(&list));
    let first = nodes.and_then(|nodes| nodes.into_iter().next());
    let first = first.ok_or("Slurm did not set SLURM_STEP_NODELIST")?;
    let host = slurm::node_address(&first)
        .ok_or_else(|| format!("{} cannot find the address of {first}", os::hostname()))?;
    if !can_keep_hub() {
        return Ok(Some(Whereabouts { host, ports: None }));
    }
    let ports = submission.ports.clone();
    if (task.node, task.local_rank) == (0, 0)
        && let Err(why) = start_hub(task, *contact, submission, environment)
    {
        os::say(&why);
        let _ = FAILED.set(StepId::of(contact.world));
        return Ok(None);
    }
    environment.set(PORTS_VARIABLE, format!("{}-{}", ports.start(), ports.end()))?;
    Ok(Some(Whereabouts { host, ports: Some(ports) }))
}

/// slurmstepd can wait for a hub only in a SPANK hook, and only for one that it could also kill.
fn can_keep_hub() -> bool {
    ORDERLY.load(Ordering::Relaxed) && !slurm::tracks_only_process_groups()
}

fn start_hub(
    task: &ffi::shim_task,
    contact: HubContact,
    submission: Submission,
    environment: &Environment,
) -> Result<(), String> {
    let path = installation::executable()?;
    let sockets = SOCKETS.get().ok_or("slurmstepd could not make the hub's sockets")?;
    let start = || {
        let variables = submission.environment(environment.entries().map(|entry| entry.to_bytes()));
        let variables: Vec<_> = variables.into_iter().flat_map(CString::new).collect();
        let variables: Vec<_> = variables.iter().map(CString::as_c_str).collect();
        let plan = Plan {
            version: wire::link::VERSION.into(),
            contact,
            invocation: submission.invocation,
            size: task.size,
            local_size: task.local_size,
            plugstack: spank::arguments(),
        };
        let mut plan = fd::private_file("brood-plan", &wire::pack(&plan))?;
        plan.rewind()?;
        let (stdout, stderr) = (io::stdout(), io::stderr());
        let fds = [stdout.as_fd(), stderr.as_fd(), sockets.hub.1.as_fd(), plan.as_fd()];
        start::sibling(&[&CString::new(path.as_os_str().as_bytes())?, c"hub"], &variables, &fds)
    };
    start().map_err(|error| {
        format!("cannot run {} on {}: {}", path.display(), os::hostname(), os::describe(&error))
    })
}

/// For the task's SPANK hook, which unlike the MPI hook may talk to the controller.
pub fn finish(handle: &Spank) {
    if let Some(&step) = FAILED.get() {
        let _ = controller::cancel(step);
        own::exit_now(1);
    }
    let was_passed_over =
        crate::model::variable(&handle.environment(), submission::VARIABLE).is_some();
    if was_passed_over {
        handle.set_variable(submission::VARIABLE.as_bytes(), None);
    }
    if was_passed_over && handle.number(Item::GlobalTask) == Some(0) {
        os::say(
            "this step runs without brood, as Slurm gives all asynchronous steps of a job the MPI \
             plugin of the first: give that one --mpi=brood too",
        );
    }
}
