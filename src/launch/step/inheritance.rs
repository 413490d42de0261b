//! What a child step takes over from its parent's `srun`: per-task resources, and where output goes.

use super::gpus::GpuShare;
use crate::engine::placement::Slots;
use crate::slurm::options::Options;
use crate::slurm::step::NewStep;
use std::collections::{BTreeSet, HashMap};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

const RESOURCES: [&str; 9] = [
    "cpus-per-task",
    "threads-per-core",
    "tres-per-task",
    "tres-bind",
    "gres",
    "gpus-per-task",
    "gpus-per-node",
    "gpu-bind",
    "gpu-freq",
];

/// Those that are passed on in another form.
const TRANSLATED: [&str; 2] = ["gpus", "ntasks-per-gpu"];

const SURROUNDINGS: [&str; 7] =
    ["output", "error", "label", "unbuffered", "chdir", "task-prolog", "task-epilog"];

pub struct Inheritance {
    components: Vec<Component>,
    /// If there are several, the one whose options children get on each host.
    of_host: HashMap<String, usize>,
}

struct Component {
    options: Options,
    gpus: Option<GpuShare>,
}

impl Inheritance {
    /// `firsts` has the first rank of each component, ascending.
    pub fn new(options: &Options, step: &NewStep, firsts: &[u32]) -> Self {
        let mut inheritance = Self { components: Vec::new(), of_host: HashMap::new() };
        let (layout, job) = (&step.layout, step.id.job);
        if firsts.len() == 1 {
            let gpus = GpuShare::of(options, job, layout.nodes());
            inheritance.components.push(Component { options: options.clone(), gpus });
            return inheritance;
        }
        let ends = firsts[1..].iter().copied().chain([layout.size()]);
        let sets = Options::read_components(&[&RESOURCES[..], &TRANSLATED, &SURROUNDINGS].concat());
        for (index, ((&first, end), options)) in firsts.iter().zip(ends).zip(sets).enumerate() {
            let nodes: BTreeSet<_> = (first..end).filter_map(|rank| layout.node_of(rank)).collect();
            inheritance.of_host.extend(nodes.iter().map(|&node| (layout.name(node), index)));
            let gpus = GpuShare::of(&options, job, nodes.len() as u32);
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

    pub fn cpus_per_task(&self, host: &str) -> u32 {
        self.component_on(host).map_or(1, |component| component.options.cpus_per_task())
    }

    /// Asks the controller what [`Inheritance::arguments`] needs to know, if anything.
    pub fn learn(&self) -> Result<(), String> {
        self.components.iter().flat_map(|component| &component.gpus).try_for_each(GpuShare::learn)
    }

    /// For the `srun` of a child on these hosts.
    pub fn arguments(&self, hosts: &[String]) -> Vec<OsString> {
        let own = hosts.first().and_then(|host| self.component_on(host));
        let nearest = own.or(self.components.first()).into_iter();
        let mut all: Vec<_> = nearest.flat_map(|c| arguments(&c.options, &SURROUNDINGS)).collect();
        if let Some(Component { options, gpus }) = own {
            all.extend(arguments(options, &RESOURCES).chain(gpu_binding(options)));
            all.extend(gpus.as_ref().and_then(|gpus| gpus.argument(hosts)));
        }
        all
    }
}

fn arguments(parent: &Options, names: &[&str]) -> impl Iterator<Item = OsString> {
    let names = names.iter().filter(|name| !is_listed(parent, name));
    names.filter_map(|name| Some(argument(name, parent.get(name)?)))
}

/// Whether a `--tres-` list says the same as an option. The parent may have had one of them from
/// its job's variables, but `srun` refuses both on one command line.
fn is_listed(parent: &Options, name: &str) -> bool {
    let (list, resource) = match name {
        "cpus-per-task" => ("tres-per-task", "cpu"),
        "gpus-per-task" => ("tres-per-task", "gpu"),
        "gpu-bind" => ("tres-bind", "gpu"),
        _ => return false,
    };
    parent.of_resource(list, resource).is_some()
}

fn argument(name: &str, value: &OsStr) -> OsString {
    let value = match name {
        "label" | "unbuffered" => return format!("--{name}").into(),
        // Slurm keeps this list in a form that it does not take back.
        "gres" => value.to_string_lossy().replace("gres:", "").replace("gres/", "").into(),
        "output" | "error" => {
            with_job_name(value, &std::env::var_os("SLURM_JOB_NAME").unwrap_or_default())
        }
        _ => value.to_owned(),
    };
    OsString::from_iter([format!("--{name}=").into(), value])
}

/// `--ntasks-per-gpu` would set the size of the child's step. Children get the binding that it
/// implies: one GPU each.
fn gpu_binding(parent: &Options) -> Option<OsString> {
    let tasks = parent.get("ntasks-per-gpu")?.to_str()?;
    let bound = parent.get("gpu-bind").is_some() || is_listed(parent, "gpu-bind");
    (!bound).then(|| format!("--gpu-bind=single:{tasks}").into())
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
