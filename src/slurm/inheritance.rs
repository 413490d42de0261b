//! What a child step takes over from its parent's `srun`: per-task resources, and where output goes.
#![forbid(unsafe_code)]

use super::options::Options;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

const INHERITED: [&str; 16] = [
    "cpus-per-task",
    "threads-per-core",
    "tres-per-task",
    "tres-bind",
    "gres",
    "gpus-per-task",
    "gpus-per-node",
    "gpu-bind",
    "gpu-freq",
    "output",
    "error",
    "label",
    "unbuffered",
    "chdir",
    "task-prolog",
    "task-epilog",
];

/// The arguments that give a child `srun` what it inherits, wherever it runs.
pub fn arguments(parent: &Options) -> Vec<OsString> {
    let plain = INHERITED.into_iter().filter(|name| !is_listed(parent, name));
    let plain = plain.filter_map(|name| Some(argument(name, parent.get(name)?)));
    plain.chain(gpu_binding(parent)).collect()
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
