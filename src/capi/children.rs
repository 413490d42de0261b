//! Turns the caller's choices and request into a launch. The child `srun` leads a family of its own.
#![forbid(unsafe_code)]

use super::arguments::{Deadline, invalid};
use super::driver::Child;
use super::result::*;
use crate::engine::hub::spawns::Why;
use crate::engine::launch::LaunchEnd;
use crate::engine::placement::{Demand, Slots};
use crate::launch::prepare;
use crate::launch::step::plan::{Plan, Template};
use crate::model::{Command, Exit, SpawnRequest, WorldId, join_pair, shown};
use crate::os;
use crate::slurm::{self, installation};
use crate::wire;
use bytes::Bytes;
use std::ffi::{OsStr, OsString, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// What the caller has set in place of the defaults.
#[derive(Clone, Default)]
pub struct Choices {
    pub job: Option<u32>,
    pub srun: Option<PathBuf>,
    pub executable: Option<PathBuf>,
    pub options: Vec<OsString>,
}

pub fn job_id(text: &OsStr) -> Option<u32> {
    text.to_str()?.parse().ok().filter(|&job| job > 0)
}

pub fn assignment((name, value): &(OsString, OsString)) -> Bytes {
    join_pair(name.as_bytes(), value.as_bytes())
}

impl Choices {
    fn into_template(self) -> Outcome<Template> {
        let job = self.job.or_else(|| job_id(&std::env::var_os("SLURM_JOB_ID")?));
        let job = job.ok_or_else(|| {
            invalid("there is no job: run under salloc or sbatch, or set BROOD_SPAWN_JOB")
        })?;
        let trampoline =
            self.executable.map_or_else(installation::executable, Ok).map_err(|why| {
                Error(BROOD_ERR_LAUNCH, format!("{why}, or set BROOD_SPAWN_EXECUTABLE"))
            })?;
        Ok(Template {
            srun: self.srun.unwrap_or_else(|| "srun".into()),
            trampoline,
            job,
            family: None,
            options: self.options,
            inheritance: None,
            environment: std::env::vars_os().collect(),
        })
    }
}

/// A request that is ready to be launched.
pub struct Prepared {
    template: Template,
    request: SpawnRequest,
    demands: Vec<Demand>,
}

impl Prepared {
    pub fn new(choices: Choices, request: &wire::spawn::Request) -> Outcome<Self> {
        let template = choices.into_template()?;
        let environment = template.environment.iter().map(assignment);
        let mut request = request.to_model(environment.collect());
        // A spawned MPICH rank looks for its parent's port, and fails in MPI_Init without one.
        if !request.parent_waits() {
            let alone = |command: &mut Command| command.environment.push("PMI_SPAWNED=0".into());
            request.commands.iter_mut().for_each(alone);
        }
        let demands = demands(&request).map_err(invalid)?;
        Slots::of_named(&demands).place(&demands, 0, true).map_err(invalid)?;
        Ok(Self { template, request, demands })
    }

    pub fn plan(&self) -> Outcome<Plan> {
        let slots = Slots::of_named(&self.demands);
        let placed = slots.place(&self.demands, 0, true).map_err(invalid)?;
        Plan::new(&self.template, &slots.launch(&self.request, &placed, None)).map_err(|error| {
            Error(BROOD_ERR_SYSTEM, format!("cannot plan the step: {}", os::describe(&error)))
        })
    }

    /// Gives the running child, its step, and a code for each process that was asked for.
    pub fn launch(self, deadline: Deadline) -> Outcome<(Child, WorldId, Vec<c_int>)> {
        let programs = self.request.programs();
        let mut child = Child::new(self.template, self.request, self.demands);
        let (why, end) = match child.start(deadline) {
            Ok((world, started)) => return Ok((child, world, error_codes(&started))),
            Err(failure) => failure,
        };
        let said = shown(end.complaints.trim().replace('\n', "; ").as_bytes());
        let suffix = if said.is_empty() { String::new() } else { format!(": {said}") };
        let (code, why) = match why {
            Why::Late(_) => (BROOD_ERR_TIMEOUT, format!("it did not start in time{suffix}")),
            Why::Refused(why) => (BROOD_ERR_LAUNCH, why),
            Why::LaunchEnded(LaunchEnd { exit: Exit::Unknown, .. }) if !said.is_empty() => {
                (BROOD_ERR_LAUNCH, said)
            }
            _ => (BROOD_ERR_LAUNCH, format!("srun {}{suffix}", end.exit)),
        };
        Err(Error(code, format!("cannot spawn {programs}: {why}")))
    }
}

/// Takes how many processes each command got, and how many it asked for.
fn error_codes(started: &[(u32, u32)]) -> Vec<c_int> {
    let codes = |&(got, asked): &(u32, u32)| {
        (0..asked).map(move |index| if index < got { BROOD_OK } else { BROOD_ERR_LAUNCH })
    };
    started.iter().flat_map(codes).collect()
}

/// Host ranges are Slurm's to expand. Loading libslurm would bring its globals, and its habit of
/// exiting, into the caller's process, so they work only where it is loaded already.
fn demands(request: &SpawnRequest) -> Result<Vec<Demand>, String> {
    let needs_slurm = std::cell::Cell::new(false);
    let expand = |range: &str| {
        needs_slurm.set(!slurm::can_expand_hosts());
        slurm::expand_hosts(range)
    };
    let mut demands =
        prepare::demands(request, &expand).map_err(|why| match needs_slurm.get() {
            true => "a host range needs libslurm: link it, or name the hosts one by one".into(),
            false => why,
        })?;
    for host in demands.iter_mut().flat_map(|demand| &mut demand.hosts) {
        if host.name.eq_ignore_ascii_case("localhost") {
            host.name = std::env::var("SLURMD_NODENAME").unwrap_or_else(|_| os::hostname());
        }
    }
    Ok(demands)
}
