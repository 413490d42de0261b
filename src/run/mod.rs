//! `brood run`: a family that needs no plugin. This process is its hub, and the first world is
//! forked like any other, as a spawn without a parent.
#![forbid(unsafe_code)]

mod dry_run;
pub mod first_world;
mod job;
mod output;
mod place;
mod signals;
pub mod singleton;

use crate::engine::host_lists::HostLists;
use crate::engine::hub::{self as engine, FinalStatus, First, Summary};
use crate::engine::launch::Launch;
use crate::hub;
use crate::launch::Backend;
use crate::launch::Family;
use crate::launch::by_commands::ByCommands;
use crate::launch::fork::{ForkLauncher, Inherited, Keepers};
use crate::model::mpi::Dialect;
use crate::model::output::OutputRules;
use crate::model::placement::Policy;
use crate::model::{Command, LauncherKind, OnFailure, Pmi, Trace};
use crate::net::ports;
use crate::net::rendezvous::KeyServer;
use crate::os;
use crate::wire::local::{HubContact, Origin};
use bytes::Bytes;
pub use dry_run::read_text;
use place::Place;
use signals::Watch;
use std::io;
use std::time::Duration;

/// What the user has asked for, in the words of `brood run` or of `mpiexec`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RunSpec {
    /// Each with 0 processes if the user has not said how many.
    pub commands: Vec<Command>,
    /// `NAME=value` for all commands, before their own.
    pub variables: Vec<Bytes>,
    /// How many ranks each host takes in its turn.
    pub per_node: Option<u32>,
    /// The launcher that `mpiexec` stands in for, and the hosts as that reads them.
    pub dialect: Option<Dialect>,
    pub host_lists: Option<HostLists>,
    pub cpus_per_task: Option<u32>,
    pub gpus_per_task: Option<u32>,
    pub placement: Policy,
    /// Whether only to show where the ranks would run.
    pub dry_run: bool,
    /// Ranks write to a terminal anyway if this process does.
    pub output: OutputRules,
    /// These override the settings.
    pub oversubscribe: Option<bool>,
    pub universe_size: Option<u32>,
    pub pmi: Option<Pmi>,
    pub on_failure: Option<OnFailure>,
    /// Seconds until the family is killed.
    pub timeout: Option<u32>,
}

/// Gives the exit status.
pub fn run(options: &RunSpec) -> Result<u8, String> {
    let gpus_per_task = options.gpus_per_task.map_or_else(job::gpus_per_task, |n| Ok(Some(n)))?;
    let options = &RunSpec { gpus_per_task, ..options.clone() };
    let watch = Watch::start(options.timeout.map(|seconds| Duration::from_secs(seconds.into())))?;
    let (request, demands) = first_world::request(options)?;
    if options.dry_run {
        return dry_run::show(options, (request, demands));
    }
    let place = Place::enter(options, &request.name())?;
    let first = match first_world::spawn(options, (request, demands), &place) {
        Ok(first) => first,
        Err(why) => {
            place.leave();
            return Err(why);
        }
    };
    let (hub, _) = start_hub(options, place, first, &watch)?;
    Ok(status(hub.wait()))
}

fn cannot_start(error: &io::Error) -> String {
    format!("cannot start: {}", os::describe_shortage(error))
}

fn status(summary: Summary) -> u8 {
    summary.unless_killed.inspect(|line| os::say(line));
    match summary.status {
        FinalStatus::Own => 0,
        FinalStatus::Fallback(status) | FinalStatus::Override(status) => status,
    }
}

fn start_hub(
    options: &RunSpec,
    Place { root, cluster, settings, slots, keepers, pool, variables, .. }: Place,
    first: First,
    watch: &Watch,
) -> Result<(hub::Handle, HubContact), String> {
    let failed = |error| cannot_start(&error);
    let key = os::random_key().map_err(failed)?;
    let listener = ports::listen_for(root, cluster.ports.clone()).map_err(failed)?;
    let port = listener.local_addr().map_err(failed)?.port();
    let (wrapper, trace) = (settings.spawn_wrapper.clone(), settings.trace != Trace::Off);
    let pmi = settings.pmi.unwrap_or(Pmi::ByCommand);
    let key_server = KeyServer { cluster: cluster.clone(), root, key, port };
    let grace = settings.grace;
    let family = Family { root, port, key, cluster, policy: None, wrapper, pmi, trace, grace };

    let hosts = slots.iter().map(|(host, _)| host.clone()).collect();
    let inherited =
        Inherited { output: output::rules(&options.output)?, variables, needs_step: false };
    let descriptors =
        hub::spare_descriptors(slots.iter().count() as u32, LauncherKind::Fork, &slots);
    let engine = engine::HubSetup { id: root, first, slots, descriptors, settings, key };
    let mut stage = watch.stage();
    let hub = hub::start(hub::LoopSetup { engine, listener, key_server, caller: None }, |report| {
        let allocation =
            Box::new(ByCommands { family: family.clone(), hosts, report: report.clone() });
        let (keepers, inherit) = (Keepers::Running(keepers), move |_: &Launch| inherited.clone());
        let launcher = Box::new(ForkLauncher::new(None, (family, keepers), inherit, report));
        Backend { launcher, allocation, pool }
    });
    let hub = hub.map_err(failed)?;
    stage.hand_to(hub.remote());
    let (pmi, origin) = (Pmi::Descriptor, Origin::Singleton);
    Ok((
        hub,
        HubContact { world: root, port, key, spawned: false, needs_topology: false, pmi, origin },
    ))
}
