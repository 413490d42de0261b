//! `brood hub`: the hub of an unattended step. It is a process of that step, and writes to the
//! streams of the first node's first task.

use super::hold;
use crate::hub::unattended::Attendance;
use crate::model::limits;
use crate::os::{self, fd, own, signal};
use crate::plugin::family::{self, Invocation, Seat};
use crate::plugin::spank;
use crate::slurm::step::NewStep;
use crate::slurm::{self, StepId, controller};
use crate::wire;
use crate::wire::link::VERSION;
use crate::wire::local::HubContact;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;

/// Where it finds its standard output and error, its socket to slurmstepd, and its [`Plan`].
const FDS: [i32; 4] = [3, 4, 5, 6];

/// From the task that starts the hub.
#[derive(Serialize, Deserialize)]
pub(super) struct Plan {
    pub version: String,
    pub contact: HubContact,
    pub invocation: Invocation,
    /// How many tasks the step has, and how many on this node.
    pub size: u32,
    pub local_size: u32,
    /// The arguments on brood's line in plugstack.conf.
    pub plugstack: Vec<String>,
}

/// Serves the family to its end. Its signals stay blocked: those
/// that Slurm sends the step are for the ranks.
pub fn run() -> Result<(), String> {
    // SAFETY: the process has opened nothing yet, so these can only be what it was started with.
    let inherited = FDS.map(|number| unsafe { fd::inherited(number) });
    let [Ok(stdout), Ok(stderr), Ok(stepd), Ok(plan)] = inherited else {
        return Err("`brood hub` is started by the plugin, not by hand".into());
    };
    let failed = |error: std::io::Error| format!("cannot start: {}", os::describe(&error));
    hold::greet(&stepd)
        .and(fd::redirect(1, stdout))
        .and(fd::redirect(2, stderr))
        .map_err(failed)?;
    own::spread_out();
    let mut packed = Vec::new();
    File::from(plan).take(limits::TEXT_FILE).read_to_end(&mut packed).map_err(failed)?;
    let plan = wire::unpack::<Plan>(&packed).ok().filter(|plan| plan.version == VERSION);
    let plan = plan.ok_or_else(|| {
        let host = os::hostname();
        format!(
            "bin/brood on {host} is version {VERSION} and the plugin another: install one version"
        )
    })?;
    slurm::load(1)?;
    slurm::log::init();

    let step = StepId::of(plan.contact.world);
    let needs_cancel = serve(plan, stepd).inspect_err(|why| os::say(why)).unwrap_or(true);
    if needs_cancel {
        controller::cancel(step).map_err(|why| format!("cannot cancel step {step}: {why}"))?;
    }
    // Other threads may be inside Slurm, whose exit handlers would wait for them.
    own::exit_now(0)
}

/// Says whether the step must be cancelled.
fn serve(plan: Plan, stepd: OwnedFd) -> Result<bool, String> {
    let Plan { contact, invocation, size, local_size, plugstack, .. } = plan;
    let attendance = Attendance::default();
    let told = attendance.clone();
    signal::spawn_thread("brood stepd", move || hold::keep_stepd(&stepd, local_size, &told))
        .map_err(|error| format!("cannot start a thread: {}", os::describe(&error)))?;

    let id = StepId::of(contact.world);
    let step = NewStep::look_up(id).map_err(|why| format!("cannot look up step {id}: {why}"))?;
    if step.layout.size() != size {
        return Err(format!("step {id} is heterogeneous, which it cannot be under --async"));
    }
    let (policy, seat) = (spank::policy_of(plugstack), Seat::Step(contact.key, &attendance));
    let (hub, _) = family::lead((&step, &[0]), &invocation, seat, Some(policy))?;
    let summary = hub.wait();
    summary.unless_killed.as_deref().inspect(|line| os::say(line));
    Ok(attendance.needs_cancel(&summary))
}
