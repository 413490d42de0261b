//! A spawn without a hub: the caller's thread takes the hub's steps, from placement to the wait,
//! and the child `srun` leads a family of its own.
#![forbid(unsafe_code)]

use super::arguments::{Deadline, invalid};
use super::result::*;
use crate::engine::hub::Launch;
use crate::engine::placement::{Demand, Slots};
use crate::launch::prepare;
use crate::launch::step::plan::{Plan, Template};
use crate::launch::step::srun::Child;
use crate::model::{Allocation, Command, Exit, Host, Programs, SpawnRequest, WorldId};
use crate::model::{join_pair, shown};
use crate::os::{self, fd, process};
use crate::slurm::{self, installation};
use crate::wire;
use crate::wire::local::{Orders, Report, Role};
use bytes::Bytes;
use std::collections::HashSet;
use std::ffi::{OsStr, OsString, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

/// The milliseconds that a dismissed `srun` has before each signal. One that has no step yet does
/// not notice its dismissal.
const ESCALATION: [(c_int, i32); 2] = [(2_000, libc::SIGTERM), (10_000, libc::SIGKILL)];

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
    fn into_site(self) -> Outcome<Template> {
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
    pub plan: Plan,
    request: SpawnRequest,
    counts: Vec<u32>,
}

impl Prepared {
    pub fn new(choices: Choices, request: &wire::spawn::Request) -> Outcome<Self> {
        let template = choices.into_site()?;
        let environment = template.environment.iter().map(assignment);
        let mut request = request.to_model(environment.collect());
        // A spawned MPICH rank looks for its parent's port, and fails in MPI_Init without one.
        if !request.parent_waits() {
            let alone = |command: &mut Command| command.environment.push("PMI_SPAWNED=0".into());
            request.commands.iter_mut().for_each(alone);
        }
        let (counts, hosts) = place(demands(&request).map_err(invalid)?).map_err(invalid)?;
        let (name, environment) = (request.name(), Vec::new());
        let launch = Launch { name, counts, hosts, component: None, environment };
        let plan = Plan::new(&template, &launch).map_err(|error| {
            Error(BROOD_ERR_SYSTEM, format!("cannot plan the step: {}", os::describe(&error)))
        })?;
        Ok(Self { plan, request, counts: launch.counts })
    }

    /// One for each process that was asked for, should the launch succeed.
    pub fn error_codes(&self) -> Vec<c_int> {
        let codes = self.request.commands.iter().zip(&self.counts).flat_map(|(command, &count)| {
            let code = move |n| if n < i64::from(count) { BROOD_OK } else { BROOD_ERR_LAUNCH };
            (0..command.processes).map(code)
        });
        codes.collect()
    }

    pub fn launch(self, deadline: Deadline) -> Outcome<(Child, WorldId)> {
        let programs = self.request.programs();
        let failed = |code, why| Error(code, format!("cannot spawn {programs}: {why}"));
        let child = Child::start(&self.plan).map_err(|why| failed(BROOD_ERR_LAUNCH, why))?;
        let setback = match self.start_ranks(&child, deadline) {
            Ok(step) => return Ok((child, step)),
            Err(setback) => setback,
        };
        // Unless it is late, srun is ending by itself, and its status is worth having.
        let patience = if matches!(setback, Setback::Late) { 0 } else { ESCALATION[0].0 };
        let (exit, complaints) = wait_for(vec![child], Deadline::after(patience)).exits.remove(0);
        let said = shown(complaints.trim().replace('\n', "; ").as_bytes());
        let said = if said.is_empty() { said } else { format!(": {said}") };
        Err(match setback {
            Setback::Late => failed(BROOD_ERR_TIMEOUT, format!("it did not start in time{said}")),
            Setback::Ended => failed(BROOD_ERR_LAUNCH, format!("srun {exit}{said}")),
            Setback::Refused(why) => failed(BROOD_ERR_LAUNCH, why),
        })
    }

    fn start_ranks(self, child: &Child, deadline: Deadline) -> Result<WorldId, Setback> {
        let news = || match fd::readable(&child.control, deadline.left()) {
            Ok(true) => Ok(()),
            Ok(false) => Err(Setback::Late),
            Err(error) => Err(Setback::Refused(os::describe(&error))),
        };
        news()?;
        let (step, _) = child.created().map_err(Setback::Refused)?.ok_or(Setback::Ended)?;
        let role = Role::Lead(Programs::new(&self.request, &self.counts, None));
        // Sockets take a limit of zero for none.
        let limit = deadline.left().map(|left| left.max(Duration::from_millis(1)));
        let _ = child.control.set_write_timeout(limit);
        child.give(&Orders { environment: self.request.environment, role });
        news()?;
        match child.report() {
            Some(Report::Started(outcome)) => outcome.map(|()| step).map_err(Setback::Refused),
            _ => Err(Setback::Ended),
        }
    }
}

enum Setback {
    Late,
    Ended,
    Refused(String),
}

/// Host ranges are Slurm's to expand. Loading libslurm would bring its globals, and its habit of
/// exiting, into the caller's process, so they work only where it is loaded already.
fn demands(request: &SpawnRequest) -> Result<Vec<Demand>, String> {
    let needs_slurm = std::cell::Cell::new(false);
    let expand = |range: &str| {
        needs_slurm.set(!slurm::can_expand_hosts());
        slurm::expand_hosts(range)
    };
    prepare::demands(request, &expand).map_err(|why| match needs_slurm.get() {
        true => "a host range needs libslurm: link it, or name the hosts one by one".into(),
        false => why,
    })
}

/// The size of each command, and the host of each rank if any command names hosts. The job's nodes
/// and their load are unknown here, so the named hosts stand for the allocation.
fn place(mut demands: Vec<Demand>) -> Result<(Vec<u32>, Vec<String>), String> {
    let (mut hosts, mut seen) = (Vec::new(), HashSet::new());
    for host in demands.iter_mut().flat_map(|demand| &mut demand.hosts) {
        if host.name.eq_ignore_ascii_case("localhost") {
            host.name = std::env::var("SLURMD_NODENAME").unwrap_or_else(|_| os::hostname());
        }
        if seen.insert(host.name.to_ascii_lowercase()) {
            hosts.push(Host { name: host.name.clone(), slots: 1, component: None });
        }
    }
    if hosts.is_empty() {
        let largest = demands.iter().filter_map(|demand| demand.sizes.last().copied());
        return Ok((largest.collect(), Vec::new()));
    }
    let slots = Slots::new(Allocation { hosts, most_per_host: u32::MAX });
    let placed = slots.place(&demands, 0, true)?;
    let names = placed.iter().flatten().map(|&host| slots.host(host).name.clone());
    Ok((placed.iter().map(|hosts| hosts.len() as u32).collect(), names.collect()))
}

pub struct Ended {
    /// How each `srun` ended, and what it said.
    pub exits: Vec<(Exit, String)>,
    /// How many were still running at the deadline.
    pub terminated: usize,
}

/// Waits until the deadline, terminates those that still run, and reaps all.
pub fn wait_for(children: Vec<Child>, deadline: Deadline) -> Ended {
    let outlasts = |child: &Child, deadline: Deadline| !child.process.ends_within(deadline.left());
    let mut running: Vec<_> = children.iter().filter(|child| outlasts(child, deadline)).collect();
    let terminated = running.len();
    running.iter().for_each(|child| child.dismiss());
    for (grace, signal) in ESCALATION {
        let deadline = Deadline::after(grace);
        running.retain(|child| outlasts(child, deadline));
        // By pid, which is sure while it is not reaped: valgrind cannot signal a pidfd.
        running.iter().for_each(|child| process::signal(child.process.pid, signal));
    }
    Ended { exits: children.into_iter().map(Child::wait).collect(), terminated }
}
