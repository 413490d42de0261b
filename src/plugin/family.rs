//! Setting up the hub of a family's first step, and its launcher.
#![forbid(unsafe_code)]

use super::multi_prog;
use crate::engine::hub::{self as engine, Description, First};
use crate::engine::launch::Launch;
use crate::engine::placement::Slots;
use crate::hub::{self, unattended::Attendance};
use crate::launch::by_library::{ByLibrary, nodes_of};
use crate::launch::fork::{self, ForkLauncher, Keepers, Srun};
use crate::launch::job::FAMILY_MARK;
use crate::launch::pool::{self, Membership};
use crate::launch::step::StepLauncher;
use crate::launch::step::inheritance::Inheritance;
use crate::launch::step::plan::Template;
use crate::launch::{Backend, Family, Policy, Reporter, allocation};
use crate::model::{Allocation, Host, LauncherKind, Layout, Pmi, Programs, TaskNeeds, Trace};
use crate::model::{Key, OnFailure, Proctrack, shown, variable};
use crate::net::ports;
use crate::net::rendezvous::KeyServer;
use crate::os::{self, procfs};
use crate::slurm::options::{self, ClientOptions};
use crate::slurm::step::NewStep;
use crate::slurm::{self, installation};
use crate::wire::local::{HubContact, Origin};
use crate::wire::pool::Entry;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;

/// What a hub takes from the `srun` of its first step.
#[derive(Serialize, Deserialize)]
pub struct Invocation {
    pub options: ClientOptions,
    /// The options of SPANK plugins, as variables.
    spank: Vec<(OsString, OsString)>,
    /// Under `--multi-prog`, what may be its file.
    multi_prog: Vec<multi_prog::RankLists>,
    srun: Option<OsString>,
}

impl Invocation {
    pub fn read() -> Self {
        let options = ClientOptions::read();
        let srun = std::env::current_exe().ok().filter(|_| options::in_srun());
        let is_multi_prog = options.get("multi-prog").is_some();
        Self {
            spank: if srun.is_some() { options::spank_variables() } else { Vec::new() },
            multi_prog: if is_multi_prog { multi_prog::candidates() } else { Vec::new() },
            srun: srun.map(Into::into),
            options,
        }
    }

    /// The same `srun` for children, if this host has it.
    fn srun(&self) -> PathBuf {
        self.srun.clone().map(PathBuf::from).filter(|path| path.is_file()).unwrap_or("srun".into())
    }
}

/// The process that a hub runs in.
pub enum Seat<'a> {
    Srun,
    /// An `srun` that a C program has run, for these programs.
    SrunOfCaller(Programs, UnixStream),
    /// One of an unattended step, whose nodes have the key already.
    Step(Key, &'a Attendance),
}

/// Starts the hub of a new family. `firsts` has the first rank of each of the step's components,
/// ascending.
pub fn lead(
    (step, firsts): (&NewStep, &[u32]),
    invocation: &Invocation,
    seat: Seat,
    policy: Option<Policy>,
) -> Result<(hub::Handle, HubContact), String> {
    let failed = |error: std::io::Error| format!("cannot start: {}", os::describe(&error));
    let (site, options) = (slurm::site()?, &invocation.options);
    let (mut settings, cluster, root) = (site.settings()?, site.cluster.clone(), step.id.world());
    let is_chosen = std::env::var_os(OnFailure::VARIABLE).is_some_and(|value| !value.is_empty());
    if !is_chosen && options.get("kill-on-bad-exit").is_some_and(|value| value == "0") {
        settings.on_failure = OnFailure::Continue;
    }
    let new_key = || os::random_key().map_err(failed);
    let (key, spawn, attendance) = match seat {
        Seat::Srun => (new_key()?, None, None),
        Seat::SrunOfCaller(programs, caller) => (new_key()?, Some((programs, caller)), None),
        Seat::Step(key, attendance) => (key, None, Some(attendance)),
    };
    let listener = ports::listen_for(root, cluster.ports.clone()).map_err(failed)?;
    let port = listener.local_addr().map_err(failed)?.port();
    let ((spawned, caller), pmi) = (spawn.unzip(), settings.pmi.unwrap_or(Pmi::Descriptor));
    let origin = Origin::Stepd;
    let contact = HubContact {
        world: root,
        port,
        key,
        spawned: spawned.is_some(),
        needs_topology: false,
        pmi,
        origin,
    };

    let apps = match &spawned {
        Some(spawned) => spawned.apps(),
        None if options.get("multi-prog").is_some() => {
            multi_prog::apps(&invocation.multi_prog, step.layout.size())
        }
        None => firsts.iter().copied().zip(0..).collect(),
    };
    let program = shown(options.get("job-name").unwrap_or_default().as_bytes());
    let mut inheritance = Inheritance::new((options, &invocation.spank), step, firsts);
    let mut slots = discover_slots(root.job, &step.layout, |host| inheritance.needs(host));
    inheritance.extend_to(&slots);
    slots.set_needs(|host| inheritance.needs(host));
    let inheritance = Arc::new(inheritance);

    let (wrapper, trace) = (settings.spawn_wrapper.clone(), settings.trace != Trace::Off);
    let grace = settings.grace;
    let family =
        Family { root, port, key, cluster: cluster.clone(), policy, wrapper, pmi, trace, grace };
    let template = installation::executable().map(|trampoline| Template {
        srun: invocation.srun(),
        trampoline,
        job: root.job,
        family: Some(step.id.step),
        options: Vec::new(),
        inheritance: Some(inheritance.clone()),
        environment: environment_for_children(),
    });
    let keepers = (settings.launcher == LauncherKind::Fork).then(|| {
        template
            .clone()
            .map(|template| for_keepers((template, site.proctrack), &family, &inheritance, &slots))
    });

    let entry = Entry {
        id: Some(root),
        program: program.clone(),
        host: os::hostname(),
        ..Entry::default()
    };
    let executable = template.as_ref().map(|template| template.trampoline.clone());
    let executable = executable.map_err(String::clone);
    let pool = Membership::new(pool::Address { job: root.job, site, executable }, entry);

    let spawned = spawned.map(Arc::new);
    let description = Description { program, apps: apps.into(), spawned, ..Description::default() };
    let engine = engine::HubSetup {
        id: root,
        first: First::Launched(step.layout.clone(), Box::new(description)),
        descriptors: hub::spare_descriptors(step.layout.nodes(), settings.launcher, &slots),
        slots,
        settings,
        key,
    };
    let key_server = KeyServer { cluster, root, key, port };
    let make_backend = |report: Reporter| {
        let inherited = template.as_ref().ok().and_then(|template| template.inheritance.clone());
        let allocation = Box::new(ByLibrary::new(family.clone(), inherited, report.clone()));
        let mut steps = StepLauncher::new(template, Some(family.clone()), report.clone());
        if let Some(attendance) = attendance.cloned() {
            steps.instead_of_cancelling_root(move || attendance.doom());
        }
        let steps = Box::new(steps);
        let Some(keepers) = keepers else { return Backend { launcher: steps, allocation, pool } };
        let inherit = move |launch: &Launch| inheritance.for_fork(launch);
        let forks =
            ForkLauncher::new(Some(steps), (family, Keepers::Later(keepers)), inherit, report);
        Backend { launcher: Box::new(forks), allocation, pool }
    };
    let setup = hub::LoopSetup { engine, listener, key_server, caller };
    let hub = match attendance {
        Some(attendance) => {
            attendance.start_hub((setup, step.layout.clone(), options.wait()), make_backend)
        }
        None => hub::start(setup, make_backend),
    };
    Ok((hub.map_err(failed)?, contact))
}

fn for_keepers(
    (template, proctrack): (Template, Proctrack),
    family: &Family,
    inheritance: &Arc<Inheritance>,
    slots: &Slots,
) -> fork::ForkSetup {
    let Template { srun: path, trampoline: executable, job, environment, .. } = template;
    let hosts: Vec<_> = slots.iter().map(|(host, _)| (host.component, host.name.clone())).collect();
    let (parent, step) = (inheritance.clone(), family.root.number);
    let options = Arc::new(move |component| {
        let own = hosts.iter().filter(|(of, _)| *of == component).map(|(_, name)| name.clone());
        let mut options = parent.for_keepers(&own.collect::<Vec<_>>());
        let names = [format!("{FAMILY_MARK}{step}").into(), "--job-name=brood-keeper".into()];
        options.arguments.splice(..0, names);
        Ok(options)
    });
    fork::ForkSetup {
        srun: Some(Srun { path, job, proctrack, name: None, environment, options }),
        executable,
        ports: family.cluster.ports.clone(),
        descriptor_limit: inheritance.descriptor_limit(),
        pool: None,
    }
}

/// `srun --no-alloc` makes up a job id from here up.
pub const FIRST_UNALLOCATED_JOB: u32 = 0xffff_0000;

/// The job's slots. If they cannot be read, the step's own stand for them until they can.
fn discover_slots(job: u32, layout: &Layout, needs: impl Fn(&str) -> TaskNeeds) -> Slots {
    let most_per_host = slurm::conf().map_or(512, |conf| conf.max_tasks_per_node.into());
    match allocation::first_hosts(job, nodes_of(job), |_, host| needs(host)) {
        Ok(hosts) => return Slots::new(Allocation { hosts, most_per_host }),
        Err(_) if job >= FIRST_UNALLOCATED_JOB => {}
        Err(why) => os::say(&format!(
            "cannot read the nodes of job {job} ({why}), so MPI_UNIVERSE_SIZE counts only this step"
        )),
    }
    let slots = |node| layout.ranks_on(node).count() as u32;
    let host = |node| Host { name: layout.name(node), slots: slots(node), ..Host::default() };
    Slots::guessed(Allocation { hosts: (0..layout.nodes()).map(host).collect(), most_per_host })
}

/// On a configless host, `srun` sets `SLURM_CONF` to what only it can open, or to `(null)`.
fn environment_for_children() -> Vec<(OsString, OsString)> {
    let original = procfs::entries("self", "environ").unwrap_or_default();
    let was_given = variable(&original, "SLURM_CONF").is_some();
    std::env::vars_os().filter(|(name, _)| was_given || name != "SLURM_CONF").collect()
}
