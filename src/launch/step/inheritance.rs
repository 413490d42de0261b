//! What a child takes over from its parent's `srun`: resources, limits, its container, and
//! where output goes.

use super::gpus::{self, Pools};
use crate::engine::launch::Launch;
use crate::engine::placement::Slots;
use crate::launch::{SrunOptions, fork::Inherited};
use crate::model::output::{Buffering, Files, Label, OutputRules};
use crate::model::{GpuPool, Program, TaskNeeds, join_pair, variable};
use crate::slurm::options::ClientOptions;
use crate::slurm::step::NewStep;
use crate::slurm::{self, controller};
use bytes::Bytes;
use once_cell::sync::OnceCell;
use std::collections::{BTreeSet, HashMap};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

/// The options that children get on the hosts of their component. `tres-per-task` loses its CPUs,
/// as any number of those would keep a step from having all of the job's.
const RESOURCES: [&str; 5] = ["threads-per-core", "tres-per-task", "tres-bind", "gres", "gpu-freq"];

/// Those that are passed on only if the hub does not choose the GPUs.
const GPUS: [&str; 3] = ["gpus-per-task", "gpus-per-node", "gpu-bind"];

/// Slurm's ways of sharing a GPU. Only a step can give each task its own part.
const SHARES: [&str; 2] = ["shard", "mps"];

/// Those that are passed on in another form.
const TRANSLATED: [&str; 3] = ["cpus-per-task", "gpus", "ntasks-per-gpu"];

const SURROUNDINGS: [&str; 10] = [
    "output",
    "error",
    "label",
    "unbuffered",
    "chdir",
    "task-prolog",
    "task-epilog",
    "propagate",
    "network",
    "container",
];

/// Those that concern a step as a whole, and so go to the step of a family's keepers.
const OF_KEEPERS: [&str; 4] = ["chdir", "propagate", "network", "gpu-freq"];

/// The variables in which `srun` tells slurmstepd of the user's limits. A child `srun` would tell
/// of its own, which the parent's has raised.
const LIMITS: [&str; 3] = ["SLURM_RLIMIT_", "SLURM_UMASK", "SLURM_PRIO_PROCESS"];

pub struct Inheritance {
    job: u32,
    components: Vec<Component>,
    /// If there are several, the one whose options children get on each host.
    of_host: HashMap<String, usize>,
    pools: OnceCell<Pools>,
    cluster: Option<String>,
    limits: Vec<Bytes>,
    spank: Vec<(OsString, OsString)>,
}

struct Component {
    options: ClientOptions,
    gpus: Option<gpus::Request>,
}

/// What one child step inherits.
#[derive(Default)]
pub struct Legacy {
    /// For its `srun`.
    pub arguments: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    /// For its tasks, as `NAME=value`.
    pub variables: Vec<Bytes>,
    /// Whether Slurm starts it in a container.
    pub contained: bool,
    /// As in [`gpus::Grant`].
    pub spares: Vec<String>,
}

impl Inheritance {
    /// `firsts` has the first rank of each component, ascending.
    pub fn new(
        (options, spank): (&ClientOptions, &[(OsString, OsString)]),
        step: &NewStep,
        firsts: &[u32],
    ) -> Self {
        let limits =
            std::env::vars_os().map(|(name, value)| join_pair(name.as_bytes(), value.as_bytes()));
        let is_limit = |entry: &Bytes| LIMITS.iter().any(|name| entry.starts_with(name.as_bytes()));
        let mut inheritance = Self {
            job: step.id.job,
            components: Vec::new(),
            of_host: HashMap::new(),
            pools: OnceCell::new(),
            cluster: options.get("clusters").and_then(|_| slurm::chosen_cluster()),
            limits: limits.filter(is_limit).collect(),
            spank: spank.to_vec(),
        };
        let layout = &step.layout;
        if firsts.len() == 1 {
            let gpus = gpus::Request::of(options, layout.nodes());
            inheritance.components.push(Component { options: options.clone(), gpus });
            return inheritance;
        }
        let ends = firsts[1..].iter().copied().chain([layout.size()]);
        let names = [&RESOURCES[..], &GPUS, &TRANSLATED, &SURROUNDINGS].concat();
        let sets = ClientOptions::read_components(&names);
        for (index, ((&first, end), options)) in firsts.iter().zip(ends).zip(sets).enumerate() {
            let nodes: BTreeSet<_> = (first..end).filter_map(|rank| layout.node_of(rank)).collect();
            inheritance.of_host.extend(nodes.iter().map(|&node| (layout.name(node), index)));
            let gpus = gpus::Request::of(&options, nodes.len() as u32);
            inheritance.components.push(Component { options, gpus });
        }
        inheritance
    }

    /// Gives each host that the step does not use the first component in the same part of the job.
    pub fn extend_to(&mut self, slots: &Slots) {
        let mut of_part = HashMap::new();
        for (host, _) in slots.iter() {
            if let Some(&index) = self.of_host.get(&host.name) {
                let first = of_part.entry(host.component).or_insert(index);
                *first = index.min(*first);
            }
        }
        for (host, _) in slots.iter() {
            if let Some(&index) = of_part.get(&host.component) {
                self.of_host.entry(host.name.clone()).or_insert(index);
            }
        }
    }

    fn component_on(&self, host: &str) -> Option<&Component> {
        match &self.components[..] {
            [only] => Some(only),
            several => several.get(*self.of_host.get(host)?),
        }
    }

    pub fn needs(&self, host: &str) -> TaskNeeds {
        let mut needs =
            TaskNeeds { binds_lone_task: gpus::BINDS_LONE_TASKS, ..TaskNeeds::default() };
        if let Some(Component { options, gpus }) = self.component_on(host) {
            needs.cpus = options.cpus_per_task();
            needs.gpus = gpus.as_ref().map_or(needs.gpus, |gpus| gpus.rule.clone());
        }
        needs
    }

    /// Asks the controller which GPUs the job has, if that matters, and calls `tell` with them. It
    /// does so the first time only, so a step that never spawns asks nothing.
    pub fn learn(&self, tell: impl FnOnce(Vec<(String, GpuPool)>)) -> Result<(), String> {
        if self.components.iter().all(|component| component.gpus.is_none()) {
            return Ok(());
        }
        let ask = || {
            let mut components = Vec::new();
            for part in controller::generic_resources(self.job)? {
                let mut of_host = HashMap::new();
                for (host, list) in part.of_hosts {
                    let request = self.component_on(&host).and_then(|own| own.gpus.as_ref());
                    let pool =
                        request.and_then(|gpus| gpus.pool(&list, part.totals.contains("gpu")));
                    of_host.extend(pool.map(|pool| (host, pool)));
                }
                components.push(of_host);
            }
            let pools = Pools::new(components)?;
            tell(pools.of_host.clone().into_iter().collect());
            Ok(pools)
        };
        let failed = |why: slurm::Error| format!("cannot look up the job's GPUs: {why}");
        self.pools.get_or_try_init(ask).map(drop).map_err(failed)
    }

    /// What a forked world takes over.
    pub fn for_fork(&self, launch: &Launch) -> Inherited {
        let own = launch.hosts.first().and_then(|host| self.component_on(host));
        let Some(Component { options, .. }) = own.or(self.components.first()) else {
            return Inherited::default();
        };
        let pattern =
            |name| Some(Files::Srun(Bytes::copy_from_slice(options.get(name)?.as_bytes())));
        let is_set = |name| options.get(name).is_some();
        let is_beyond_keepers =
            |host| self.pools.get().is_some_and(|pools| pools.beyond_keepers.contains(host));
        let cpus = own.and_then(|own| cpus_variable(&own.options));
        let is_stranded =
            |(_, program): &(u32, Program)| program.contained && program.wrapper.is_empty();
        Inherited {
            output: OutputRules {
                label: if is_set("label") { Label::Srun } else { Label::None },
                buffering: if is_set("unbuffered") { Buffering::None } else { Buffering::Held },
                stdout: pattern("output"),
                stderr: pattern("error").or(pattern("output")),
                ..OutputRules::default()
            },
            variables: [(launch.component(), Vec::from_iter(cpus))].into(),
            needs_step: is_set("container")
                || launch.programs.programs.iter().any(is_stranded)
                || launch.hosts.iter().any(is_beyond_keepers)
                || SHARES.iter().any(|name| options.of_resource("tres-per-task", name).is_some()),
        }
    }

    /// Whether children may have any there, after [`Inheritance::learn`].
    fn has_gpus(&self, host: &str) -> bool {
        let pool = self.pools.get().and_then(|pools| pools.of_host.get(host));
        pool.is_some_and(|pool| !pool.all.is_empty())
    }

    /// What the keepers' step takes over, after [`Inheritance::learn`]. `hosts` are all its nodes.
    pub fn for_keepers(&self, hosts: &[String]) -> SrunOptions {
        let mut srun = SrunOptions::default();
        srun.arguments.extend(self.cluster.iter().map(|name| format!("--clusters={name}").into()));
        let own = hosts.first().and_then(|host| self.component_on(host));
        let Some(Component { options, gpus }) = own.or(self.components.first()) else {
            return srun;
        };
        srun.arguments.extend(arguments(options, &OF_KEEPERS, true));
        match gpus {
            Some(request) if hosts.iter().all(|host| self.has_gpus(host)) => {
                srun.arguments.extend(arguments(options, &["gres"], false));
                srun.take_all_gpus(&request.types);
            }
            // Such as shards, or `none`.
            None if self.components.len() == 1 => {
                srun.arguments.extend(arguments(options, &["gres"], true));
            }
            _ => {}
        }
        srun
    }

    /// The soft limit on open files that the user has set, before `srun` raised its own.
    pub fn descriptor_limit(&self) -> Option<u64> {
        let text = str::from_utf8(variable(&self.limits, "SLURM_RLIMIT_NOFILE")?).ok()?;
        text.trim_start_matches('U').parse().ok()
    }

    /// After [`Inheritance::learn`].
    pub fn legacy(&self, launch: &Launch) -> Result<Legacy, String> {
        // The step gets all the job's CPUs on its nodes, of which the hub gives each task some.
        let mut legacy = Legacy {
            arguments: vec!["--whole".into()],
            environment: self.spank.clone(),
            variables: self.limits.clone(),
            ..Legacy::default()
        };
        // Without that plugin, srun remarks on the option.
        legacy
            .arguments
            .extend(slurm::has_task_plugin("affinity").then(|| "--cpu-bind=none".into()));
        legacy
            .arguments
            .extend(self.cluster.iter().map(|name| format!("--clusters={name}").into()));
        let own = launch.hosts.first().and_then(|host| self.component_on(host));
        if let Some(Component { options, .. }) = own.or(self.components.first()) {
            legacy.arguments.extend(arguments(options, &SURROUNDINGS, true));
            legacy.contained = options.get("container").is_some();
        }
        let Some(Component { options, gpus }) = own else { return Ok(legacy) };
        legacy.variables.extend(cpus_variable(options));
        let grant = self.pools.get().zip(gpus.as_ref());
        let grant = grant.and_then(|(pools, request)| pools.grant(request, launch)).transpose()?;
        legacy.arguments.extend(arguments(options, &RESOURCES, grant.is_none()));
        match grant {
            Some(grant) => {
                legacy.arguments.extend(grant.srun.arguments);
                legacy.variables.extend(grant.variable.map(Bytes::from));
                legacy.environment.extend(grant.srun.environment);
                legacy.spares = grant.spares;
            }
            None => legacy.arguments.extend(arguments(options, &GPUS, true)),
        }
        Ok(legacy)
    }
}

fn cpus_variable(options: &ClientOptions) -> Option<Bytes> {
    let is_given = options.get("cpus-per-task").is_some() || options.cpus_per_task() > 1;
    is_given.then(|| format!("SLURM_CPUS_PER_TASK={}", options.cpus_per_task()).into())
}

fn arguments(
    parent: &ClientOptions,
    names: &[&str],
    with_gpus: bool,
) -> impl Iterator<Item = OsString> {
    let names = names.iter().filter(|name| !is_listed(parent, name));
    names.filter_map(move |name| argument(name, parent.get(name)?, with_gpus))
}

/// Whether a `--tres-` list says the same as an option. The parent may have had one of them from
/// its job's variables, but `srun` refuses both on one command line.
fn is_listed(parent: &ClientOptions, name: &str) -> bool {
    match name {
        "gpus-per-task" => parent.of_resource("tres-per-task", "gpu").is_some(),
        "gpu-bind" => parent.of_binding("gpu").is_some(),
        _ => false,
    }
}

fn argument(name: &str, value: &OsStr, with_gpus: bool) -> Option<OsString> {
    let text = value.to_string_lossy();
    let list = |text: &str| if with_gpus { text.to_owned() } else { gpus::without_gpus(text) };
    let value = match name {
        "label" | "unbuffered" => return Some(format!("--{name}").into()),
        // Slurm keeps this list in a form that it does not take back.
        "gres" => list(&text).replace("gres:", "").replace("gres/", "").into(),
        "tres-per-task" => {
            let others: Vec<_> = text.split(',').filter(|item| !item.starts_with("cpu")).collect();
            list(&others.join(",")).into()
        }
        "tres-bind" if !with_gpus => return None,
        "output" | "error" => {
            with_job_name(value, &std::env::var_os("SLURM_JOB_NAME").unwrap_or_default())
        }
        _ => value.to_owned(),
    };
    (!value.is_empty()).then(|| OsString::from_iter([format!("--{name}=").into(), value]))
}

/// Fills in a file pattern's `%x`, for which a child would put its own name.
fn with_job_name(pattern: &OsStr, job: &OsStr) -> OsString {
    let (mut rest, mut filled) = (pattern.as_bytes(), Vec::new());
    // A backslash anywhere turns Slurm's patterns off.
    if rest.contains(&b'\\') {
        return pattern.into();
    }
    while !rest.is_empty() {
        let (text, used) = match rest {
            [b'%', b'x', ..] => (job.as_bytes(), 2),
            [b'%', b'%', ..] => (&rest[..2], 2),
            _ => (&rest[..1], 1),
        };
        filled.extend(text);
        rest = &rest[used..];
    }
    OsString::from_vec(filled)
}
