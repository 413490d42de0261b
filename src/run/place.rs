//! Where a family runs: on the nodes of this shell's job, or else on this host.

use super::Options;
use crate::engine::keepers::Event;
use crate::engine::placement::Slots;
use crate::launch::fork::{self, Srun};
use crate::launch::{SrunOptions, allocation};
use crate::model::{Allocation, GpuRule, Host, LOCAL_JOB, Settings, TaskNeeds, WorldId};
use crate::model::{gres, limits};
use crate::net::rendezvous::Cluster;
use crate::os::{self, cpus, own};
use crate::slurm::{Site, commands};
use crate::wire::keeper::Hello;
use bytes::Bytes;
use std::sync::Arc;

/// A local family's number is below this. It is random, as a pid may recur in each of several
/// containers that share /dev/shm.
const LOCAL_NUMBERS: u32 = 100_000_000;

pub struct Place {
    /// The first world, which has the number of the keepers' step.
    pub root: WorldId,
    pub cluster: Cluster,
    pub settings: Settings,
    pub slots: Slots,
    pub keepers: fork::Handle,
    /// This host as the job names it.
    pub host: String,
    /// How many tasks the job has asked for.
    pub tasks: Option<u32>,
    /// `NAME=value` for every world.
    pub variables: Vec<Bytes>,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// In a heterogeneous job, that of the first component.
fn job_variable(name: &str) -> Option<String> {
    variable(&allocation::variable_name(name, first_component()))
}

fn first_component() -> Option<u32> {
    allocation::components().first().copied().flatten()
}

/// A number that the job has been asked with.
fn job_count(name: &str) -> Option<u32> {
    job_variable(name)?.parse().ok().filter(|&count| count > 0)
}

/// How many GPUs the job has asked for each task. `read` gives one of the job's variables.
fn gpus_per_task(read: impl Fn(&str) -> Option<String>) -> Option<u32> {
    let (gpus, tres) = (read("SLURM_GPUS_PER_TASK"), read("SLURM_TRES_PER_TASK"));
    gres::gpus_per_task(gpus.as_deref(), tres.as_deref())
}

impl Place {
    /// Starts the keepers, in a step of this name, and waits to hear its number.
    pub fn enter(options: &Options, name: &str) -> Result<Self, String> {
        let read = |id: String| id.parse().or(Err(format!("SLURM_JOB_ID={id} is not a job's id")));
        let job: Option<u32> = variable("SLURM_JOB_ID").map(read).transpose()?;
        let site = match job {
            Some(_) => Site::from_file().map_or_else(commands::site, Ok)?,
            None => Site::local(),
        };
        let mut settings = site.settings()?;
        settings.on_failure = options.on_failure.unwrap_or(settings.on_failure);
        settings.oversubscribe = options.oversubscribe.unwrap_or(settings.oversubscribe);
        settings.universe_size = options.universe_size.or(settings.universe_size);
        settings.pmi = options.pmi.or(settings.pmi);

        let failed = |error| format!("cannot start the keepers: {}", os::describe(&error));
        let setup = fork::Setup {
            ports: site.cluster.ports.clone(),
            srun: job.map(|job| srun(job, name)),
            executable: std::env::current_exe().map_err(failed)?,
            descriptor_limit: own::descriptor_limit(),
        };
        own::allow_all_descriptors();
        let keepers = fork::Handle::start(setup).map_err(failed)?;
        let component = job.and(first_component());
        // Only the keepers can tell what their nodes have, if the job's variables do not.
        let lacks_variables = job.is_some()
            && ["SLURM_JOB_NODELIST", "SLURM_JOB_CPUS_PER_NODE"].map(job_variable).contains(&None);
        let gpus = options.gpus_per_task.or(job.and(gpus_per_task(job_variable)));
        keepers.post(Event::Gather { component, all: lacks_variables || gpus.is_some() });

        let hellos = keepers.gathered(settings.start_timeout);
        let (root, slots) = match hellos.and_then(|hellos| survey(options, job, gpus, &hellos)) {
            Ok(found) => found,
            Err(reason) => {
                keepers.finish();
                return Err(reason);
            }
        };

        // Within a step, the variables tell of that and not of the job.
        let in_step = variable("SLURM_STEP_ID").is_some_and(|step| step.parse::<i32>().is_ok());
        let cpus = job.and(options.cpus_per_task.or(job_count("SLURM_CPUS_PER_TASK")));
        Ok(Self {
            host: job.and(variable("SLURMD_NODENAME")).unwrap_or_else(os::hostname),
            tasks: match job {
                Some(_) if in_step || options.cpus_per_task.is_some() => None,
                Some(_) => job_count("SLURM_NTASKS"),
                None => Some(1),
            },
            variables: Vec::from_iter(cpus.map(|n| format!("SLURM_CPUS_PER_TASK={n}").into())),
            root,
            cluster: site.cluster,
            settings,
            slots,
            keepers,
        })
    }
}

fn srun(job: u32, name: &str) -> Srun {
    let name = format!("--job-name={name}");
    let options = Arc::new(move |component: Option<u32>| {
        let mut options =
            SrunOptions { arguments: vec![name.clone().into()], ..Default::default() };
        // Such a job gives a step GPUs by its tasks, of which the keepers' has one on each node.
        let asked = |name: &str| variable(&allocation::variable_name(name, component));
        if gpus_per_task(asked).is_some() || asked("SLURM_NTASKS_PER_GPU").is_some() {
            options.take_all_gpus("");
        }
        options
    });
    Srun { path: "srun".into(), job, environment: std::env::vars_os().collect(), options }
}

/// The first world's id, and the slots.
fn survey(
    options: &Options,
    job: Option<u32>,
    gpus_per_task: Option<u32>,
    keepers: &[Hello],
) -> Result<(WorldId, Slots), String> {
    let of_job = |name| job.and(job_count(name));
    let mut needs = TaskNeeds::default();
    needs.cpus = options.cpus_per_task.or(of_job("SLURM_CPUS_PER_TASK")).unwrap_or(1);
    needs.gpus = gpus_per_task.map_or(needs.gpus, |count| GpuRule::Each { count, tasks: 1 });
    if options.gpus_per_task.is_some() && keepers.iter().all(|keeper| keeper.gpus.is_empty()) {
        return Err("--gpus-per-task needs a job that has GPUs".into());
    }

    let (root, hosts) = match job {
        Some(job) => {
            let step = keepers.iter().find_map(|keeper| Some(keeper.step.as_ref()?.0));
            let step = step.ok_or("Slurm did not set SLURM_STEP_ID")?;
            // For a shell that has been given only the job's id.
            let mut nodes: Vec<_> = keepers.iter().map(|k| (k.host.clone(), k.cpus)).collect();
            nodes.sort();
            let hosts = allocation::first_hosts(job, |_| Ok(nodes.clone()), |_| needs.clone());
            (WorldId::of_step(job, step), hosts.map_err(|why| why.to_string())?)
        }
        None => {
            let [a, b, c, d, ..] = os::random_key().map_err(|error| os::describe(&error))?.0;
            let number = u32::from_ne_bytes([a, b, c, d]) % LOCAL_NUMBERS;
            let cpus = cpus::allowed(0).len() as u32;
            let (name, slots) = (os::hostname(), (cpus / needs.cpus).max(1));
            let host = Host { name, slots, component: None, cpus, needs };
            (WorldId::of_step(LOCAL_JOB, number), vec![host])
        }
    };
    let mut slots = Slots::new(Allocation { hosts, most_per_host: limits::FORKED_PER_NODE });
    for keeper in keepers {
        if let Some(host) = slots.find(&keeper.host) {
            slots.ledger(host).gpu_pool.clone_from(&keeper.gpus);
        }
    }
    if job.is_none() {
        slots.alias(0, "127.0.0.1");
    }
    Ok((root, slots))
}
