//! Where a family runs: on the nodes of this shell's job, or else on this host.

use super::RunSpec;
use super::job::{self, job_count, variable};
use crate::engine::forks::Event;
use crate::engine::placement::Slots;
use crate::launch::fork::{self, Srun};
use crate::launch::pool::{self, Membership};
use crate::launch::{allocation, caller};
use crate::model::gpu_variables::{CHOSEN_GPUS, StepGpus};
use crate::model::limits;
use crate::model::{Allocation, GpuRule, Host, LOCAL_JOB, Settings, TaskNeeds, WorldId};
use crate::net::rendezvous::Cluster;
use crate::os::{self, cpus, own};
use crate::slurm::{Site, commands};
use crate::wire::keeper::Hello;
use crate::wire::pool::{Entry, Gathering, ServerHello};
use bytes::Bytes;
use std::collections::BTreeMap;

/// A local family's number is below this. It is random, as a pid may recur in each of several
/// containers that share /dev/shm.
const LOCAL_NUMBERS: u32 = 100_000_000;

pub struct Place {
    /// The first world.
    pub root: WorldId,
    pub cluster: Cluster,
    pub settings: Settings,
    pub slots: Slots,
    pub keepers: fork::Handle,
    pub pool: Membership,
    /// This host as the job names it.
    pub host: String,
    /// How many tasks the job has asked for.
    pub tasks: Option<u32>,
    /// `NAME=value` for all ranks in each component of the job.
    pub variables: BTreeMap<Option<u32>, Vec<Bytes>>,
}

/// What a run has found of its keepers.
struct Found {
    root: WorldId,
    keepers: fork::Handle,
    /// Those of the nodes that it has waited for.
    hellos: Vec<Hello>,
}

impl Place {
    /// Enters the job's pool, or else starts keepers in a step of this name.
    pub fn enter(options: &RunSpec, name: &str) -> Result<Self, String> {
        let read = |id: String| id.parse().or(Err(format!("SLURM_JOB_ID={id} is not a job's id")));
        let job: Option<u32> = variable("SLURM_JOB_ID").map(read).transpose()?;
        let site = job.map_or(Ok(Site::local()), site_of)?;
        let mut settings = site.settings()?;
        settings.on_failure = options.on_failure.unwrap_or(settings.on_failure);
        let oversubscribe = options.oversubscribe.or(options.placement.oversubscribe);
        settings.oversubscribe = oversubscribe.map_or(settings.oversubscribe, Into::into);
        settings.universe_size = options.universe_size.or(settings.universe_size);
        settings.is_debugged = crate::hub::debugger::is_present();
        settings.dialect = options.dialect;
        settings.pmi = options.pmi.or(settings.pmi);

        // Only the keepers can tell what their nodes have, if the job's variables do not.
        let mut components = if job.is_some() { allocation::components() } else { vec![None] };
        let first = components.first().copied().flatten();
        let is_unlisted = |&component: &Option<u32>| {
            allocation::listed_nodes(|name| allocation::job_variable(name, component)).is_none()
        };
        let lacks_variables = job.is_some() && components.iter().any(is_unlisted);
        let has_gpu_rule = |&component: &Option<u32>| {
            needs(options, job, component).gpus != TaskNeeds::default().gpus
        };
        let leases_gpus = components.iter().any(has_gpu_rule);
        let cpus_variable = |&component: &Option<u32>| {
            let cpus = job.and(cpus_per_task(options, job, component))?;
            Some((component, vec![format!("SLURM_CPUS_PER_TASK={cpus}").into()]))
        };
        let variables = components.iter().filter_map(cpus_variable).collect();
        let choices = job.map(|_| caller::choices()).unwrap_or_default();
        let names_gpus = choices.iter().any(|(name, _)| *name == CHOSEN_GPUS);
        let needs_shapes = options.dry_run || options.placement.needs_shapes();
        let all = lacks_variables || leases_gpus || names_gpus || needs_shapes;
        if !all {
            components.truncate(1);
        }
        let wanted = Gathering { components, all };

        let local_root = job.is_none().then(local_id).transpose()?;
        let entry = Entry {
            id: local_root,
            program: name.into(),
            host: os::hostname(),
            step: caller::step_in(variable),
            caller: caller::enclosing_world(job.unwrap_or(LOCAL_JOB)),
            wants_keepers: job.map(|_| wanted.clone()),
            ..Entry::default()
        };
        let executable = std::env::current_exe().map_err(|error| cannot_start(&error))?;
        let address = pool::Address {
            job: job.unwrap_or(LOCAL_JOB),
            site: site.clone(),
            executable: Ok(executable.clone()),
        };
        let pool = Membership::new(address, entry);
        let srun = |job| caller::srun(job, site.proctrack, choices.clone());
        let setup = fork::ForkSetup {
            ports: site.cluster.ports.clone(),
            srun: job.map(|job| Srun { name: Some(name.into()), ..srun(job) }),
            executable,
            descriptor_limit: own::descriptor_limit(),
            pool: None,
        };
        let shared = match job {
            Some(_) => share_keepers(&pool, &setup, &choices, &settings),
            None => Ok(None),
        };
        let own = || start_keepers(&pool, setup, (local_root, &wanted), &settings);
        let found = shared.transpose().unwrap_or_else(own);
        let Found { root, keepers, hellos } = found.inspect_err(|_| pool.finish())?;
        let mut slots = match survey(options, job, &hellos) {
            Ok(slots) => slots,
            Err(reason) => {
                keepers.finish();
                pool.finish();
                return Err(reason);
            }
        };
        slots.note_parts_of_each(options.placement.each);
        if names_gpus {
            slots.note_named_gpus();
        }

        Ok(Self {
            host: job.map_or_else(os::hostname, |_| job::host()),
            tasks: match job {
                Some(_) if job::is_in_step() || options.cpus_per_task.is_some() => None,
                Some(_) => job_count("SLURM_NTASKS", first),
                None => Some(1),
            },
            variables,
            root,
            cluster: site.cluster,
            settings,
            slots,
            keepers,
            pool,
        })
    }

    /// Ends the keepers of a run that starts no ranks, and waits for them. Gives the job's slots.
    pub fn leave(self) -> Slots {
        self.keepers.finish();
        self.pool.finish();
        self.slots
    }
}

fn cannot_start(error: &std::io::Error) -> String {
    format!("cannot start the keepers: {}", os::describe_shortage(error))
}

/// The pool is asked first, so that an ensemble's runs ask neither the controller nor the user database.
fn site_of(job: u32) -> Result<Site, String> {
    let of_pool = || pool::site_of_pool(&variable("SLURM_CLUSTER_NAME")?, job);
    of_pool().or_else(Site::from_file).map_or_else(commands::site, Ok)
}

fn local_id() -> Result<WorldId, String> {
    let [a, b, c, d, ..] = os::random_key().map_err(|error| cannot_start(&error))?.0;
    Ok(WorldId::of_step(LOCAL_JOB, u32::from_ne_bytes([a, b, c, d]) % LOCAL_NUMBERS))
}

/// Absent if the run cannot have the pool's keepers, as those might be killed before it is.
fn share_keepers(
    pool: &Membership,
    setup: &fork::ForkSetup,
    choices: &[(&str, String)],
    settings: &Settings,
) -> Result<Option<Found>, String> {
    let (answer, circumstances) = (pool.enter_for_keepers(), caller::circumstances(choices));
    let Some(shared) = pool::await_keepers(&answer, settings.start_timeout)? else {
        return Ok(None);
    };
    own::allow_all_descriptors();
    let setup = fork::ForkSetup { pool: Some((pool.clone(), circumstances)), ..setup.clone() };
    let keepers = fork::Handle::start(setup).map_err(|error| cannot_start(&error))?;
    // What the run's own keeper would say.
    let hello = |ServerHello { keeper, mut gpu_variables }| {
        gpu_variables.extend(choices.iter().map(|(name, value)| (name.to_string(), value.clone())));
        Hello { gpus: StepGpus::read(|name| gpu_variables.get(name).cloned()).indices, ..keeper }
    };
    Ok(Some(Found {
        root: shared.id,
        keepers,
        hellos: shared.nodes.into_iter().map(hello).collect(),
    }))
}

/// In a job, the run has the number of their step.
fn start_keepers(
    pool: &Membership,
    setup: fork::ForkSetup,
    (local_root, wanted): (Option<WorldId>, &Gathering),
    settings: &Settings,
) -> Result<Found, String> {
    let job = setup.srun.as_ref().map(|srun| srun.job);
    own::allow_all_descriptors();
    let keepers = fork::Handle::start(setup).map_err(|error| cannot_start(&error))?;
    keepers.post(Event::Gather { components: wanted.components.clone(), all: wanted.all });
    // Outside a job the keeper has nothing to tell, so the hub starts beside it.
    if let Some(root) = local_root {
        return Ok(Found { root, keepers, hellos: Vec::new() });
    }
    let identify = |hellos: Vec<Hello>| {
        let step = hellos.iter().find_map(|keeper| Some(keeper.step.as_ref()?.0));
        let root = job.zip(step).map(|(job, step)| WorldId::of_step(job, step));
        Ok((root.ok_or("Slurm did not set SLURM_STEP_ID")?, hellos))
    };
    match keepers.gathered(settings.start_timeout).and_then(identify) {
        Ok((root, hellos)) => {
            pool.rename(root);
            Ok(Found { root, keepers, hellos })
        }
        Err(reason) => {
            keepers.finish();
            Err(reason)
        }
    }
}

fn cpus_per_task(options: &RunSpec, job: Option<u32>, component: Option<u32>) -> Option<u32> {
    options.cpus_per_task.or(job.and(job_count("SLURM_CPUS_PER_TASK", component)))
}

/// What each rank needs in a component of the job.
fn needs(options: &RunSpec, job: Option<u32>, component: Option<u32>) -> TaskNeeds {
    let usual = TaskNeeds::default();
    let gpus = options.gpus_per_task.map(|count| GpuRule::Each { count, tasks: 1 });
    TaskNeeds {
        cpus: cpus_per_task(options, job, component).unwrap_or(1),
        gpus: gpus.or(job.and(job::gpu_rule(component))).unwrap_or(usual.gpus),
        ..usual
    }
}

fn survey(options: &RunSpec, job: Option<u32>, keepers: &[Hello]) -> Result<Slots, String> {
    if options.gpus_per_task.is_some() && keepers.iter().all(|keeper| keeper.gpus.is_empty()) {
        return Err(
            "--gpus-per-task or BROOD_GPUS_PER_TASK needs a job that has GPUs on all its nodes"
                .into(),
        );
    }

    let hosts = match job {
        Some(job) => {
            // For a shell that has been given only the job's id.
            let mut nodes: Vec<_> = keepers.iter().map(|k| (k.host.clone(), k.cpus)).collect();
            nodes.sort();
            let needs = |component, _: &str| needs(options, Some(job), component);
            let hosts = allocation::first_hosts(job, |_| Ok(nodes.clone()), needs);
            hosts.map_err(|why| why.to_string())?
        }
        None => {
            let (cpus, needs) = (cpus::allowed(0).len() as u32, needs(options, None, None));
            let (name, slots) = (os::hostname(), (cpus / needs.cpus).max(1));
            vec![Host { name, slots, component: None, cpus, needs }]
        }
    };
    let mut slots = Slots::new(Allocation { hosts, most_per_host: limits::FORKED_PER_NODE });
    for keeper in keepers {
        if let Some(host) = slots.find(&keeper.host) {
            slots.ledger(host).gpu_pool.clone_from(&keeper.gpus);
            slots.ledger(host).topology.clone_from(&keeper.topology);
        }
    }
    if job.is_some() && options.gpus_per_task.is_none() {
        for component in allocation::components() {
            job::learn_gpu_types(component, &mut slots)?;
        }
    }
    if job.is_none() {
        slots.alias(0, "127.0.0.1");
        if options.dry_run || options.placement.needs_shapes() {
            slots.ledger(0).topology = cpus::Topology::default().pool(0);
        }
    }
    Ok(slots)
}
