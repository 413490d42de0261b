//! Where a family runs: on the nodes of this shell's job, or else on this host.

use super::Options;
use super::job::{self, first_component, job_count, job_variable, variable};
use crate::engine::forks::Event;
use crate::engine::placement::Slots;
use crate::launch::fork::{self, Srun};
use crate::launch::{SrunOptions, allocation};
use crate::model::Proctrack;
use crate::model::limits;
use crate::model::{Allocation, GpuRule, Host, LOCAL_JOB, Settings, TaskNeeds, WorldId};
use crate::net::rendezvous::Cluster;
use crate::os::{self, cpus, own};
use crate::slurm::{Site, commands};
use crate::wire::keeper::Hello;
use bytes::Bytes;
use std::collections::HashMap;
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
        settings.oversubscribe = options
            .oversubscribe
            .or(options.placement.oversubscribe)
            .unwrap_or(settings.oversubscribe);
        settings.universe_size = options.universe_size.or(settings.universe_size);
        settings.is_debugged = crate::hub::debugger::is_present();
        settings.dialect = options.dialect;
        settings.pmi = options.pmi.or(settings.pmi);

        let failed = |error| format!("cannot start the keepers: {}", os::describe_shortage(&error));
        let setup = fork::Setup {
            ports: site.cluster.ports.clone(),
            srun: job.map(|job| srun(job, site.proctrack, name)).transpose()?,
            executable: std::env::current_exe().map_err(failed)?,
            descriptor_limit: own::descriptor_limit(),
        };
        own::allow_all_descriptors();
        let keepers = fork::Handle::start(setup).map_err(failed)?;
        let component = job.and(first_component());
        // Only the keepers can tell what their nodes have, if the job's variables do not.
        let lacks_variables = job.is_some()
            && ["SLURM_JOB_NODELIST", "SLURM_JOB_CPUS_PER_NODE"].map(job_variable).contains(&None);
        let gpus = options.gpus_per_task.map(|count| GpuRule::Each { count, tasks: 1 });
        let gpus = gpus.or_else(|| job.and_then(|_| job::gpu_rule()));
        let needs_shapes = options.dry_run || options.placement.needs_shapes();
        let all = lacks_variables || gpus.is_some() || needs_shapes;
        keepers.post(Event::Gather { component, all });

        let hellos = keepers.gathered(settings.start_timeout);
        let (root, slots) = match hellos.and_then(|hellos| survey(options, job, gpus, &hellos)) {
            Ok(found) => found,
            Err(reason) => {
                keepers.finish();
                return Err(reason);
            }
        };

        let cpus = job.and(options.cpus_per_task.or(job_count("SLURM_CPUS_PER_TASK")));
        Ok(Self {
            host: job.map_or_else(os::hostname, |_| job::host()),
            tasks: match job {
                Some(_) if job::is_in_step() || options.cpus_per_task.is_some() => None,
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

fn srun(job: u32, proctrack: Proctrack, name: &str) -> Result<Srun, String> {
    let mut of_component = HashMap::new();
    for component in allocation::components() {
        let mut options = job::for_keepers(component)?;
        options.arguments.push(format!("--job-name={name}").into());
        of_component.insert(component, options);
    }
    let options = Arc::new(move |component| {
        let Some(SrunOptions { arguments, environment }) = of_component.get(&component) else {
            return SrunOptions::default();
        };
        SrunOptions { arguments: arguments.clone(), environment: environment.clone() }
    });
    Ok(Srun {
        path: "srun".into(),
        job,
        proctrack,
        environment: std::env::vars_os().collect(),
        options,
    })
}

/// The first world's id, and the slots.
fn survey(
    options: &Options,
    job: Option<u32>,
    gpus: Option<GpuRule>,
    keepers: &[Hello],
) -> Result<(WorldId, Slots), String> {
    let of_job = |name| job.and(job_count(name));
    let mut needs = TaskNeeds::default();
    needs.cpus = options.cpus_per_task.or(of_job("SLURM_CPUS_PER_TASK")).unwrap_or(1);
    needs.gpus = gpus.unwrap_or(needs.gpus);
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
            let [a, b, c, d, ..] =
                os::random_key().map_err(|error| os::describe_shortage(&error))?.0;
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
            slots.ledger(host).topology.clone_from(&keeper.topology);
        }
    }
    if job.is_none() {
        slots.alias(0, "127.0.0.1");
        if options.dry_run || options.placement.needs_shapes() {
            slots.ledger(0).topology = cpus::Topology::default().pool(0);
        }
    }
    Ok((root, slots))
}
