//! What slurmstepd does between a task's SPANK hooks and its exec, for a task whose argv cannot be
//! changed before Slurm 23.11, so that the hook must exec it: the task prologs, and the limits.
#![forbid(unsafe_code)]

use crate::hooks::stand_in;
use crate::model::{shown, split_pair};
use crate::os::{self, fd, path};
use crate::slurm::spank::{self, Spank, TaskSettings};
use bytes::Bytes;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::collections::BTreeMap;
use std::process::{Command, Stdio};

type Environment = BTreeMap<Bytes, Bytes>;

/// The limits that `srun` propagates, by the names in its `SLURM_RLIMIT_` variables.
const LIMITS: [(&str, Resource); 10] = [
    ("CPU", Resource::Cpu),
    ("FSIZE", Resource::Fsize),
    ("DATA", Resource::Data),
    ("STACK", Resource::Stack),
    ("CORE", Resource::Core),
    ("RSS", Resource::Rss),
    ("NPROC", Resource::Nproc),
    ("NOFILE", Resource::Nofile),
    ("MEMLOCK", Resource::Memlock),
    ("AS", Resource::As),
];

/// Returns only if the task cannot start, with an exit status and the reason.
pub fn exec(handle: &Spank, argv: &[Bytes], users_prolog: &[u8]) -> (u8, String) {
    let site = spank::task_settings();
    let mut environment = handle.environment().iter().filter_map(split_pair).collect();
    for (name, script) in [("TaskProlog", site.prolog.as_bytes()), ("--task-prolog", users_prolog)]
    {
        if !script.is_empty()
            && let Err((status, why)) = run_prolog(script, &mut environment)
        {
            return (status, format!("{name} failed: {} {why}", shown(script)));
        }
    }
    propagate_limits(&site, &mut environment);
    limit_memory(handle.memory().saturating_mul(1 << 20), site.vsize_percent);
    stand_in::exec(argv, |command| with(command, &environment))
}

fn with<'a>(command: &'a mut Command, environment: &Environment) -> &'a mut Command {
    command.env_clear().envs(environment.iter().map(|(name, value)| (path(name), path(value))))
}

/// A prolog's output is lines of `export NAME=value`, `unset NAME` and `print TEXT`.
fn run_prolog(script: &[u8], environment: &mut Environment) -> Result<(), (u8, String)> {
    environment.insert("SLURM_SCRIPT_CONTEXT".into(), "prolog_task".into());
    let mut command = Command::new(path(script));
    with(&mut command, environment).stdin(Stdio::null()).stderr(Stdio::null());
    let output = os::start::isolate(&mut command, Vec::new()).output();
    let output = output.map_err(|error| (127, format!("cannot run: {}", os::describe(&error))))?;
    let text = Bytes::from(output.stdout);
    for line in text.split(|&byte| byte == b'\n') {
        let after = |word: &[u8]| Some(text.slice_ref(line.strip_prefix(word)?.trim_ascii_start()));
        if let Some(message) = after(b"print ") {
            let _ = fd::write_all(std::io::stdout(), &[&message[..], b"\n"].concat());
        } else if let Some((name, value)) = after(b"export ").as_ref().and_then(split_pair) {
            environment.insert(name.slice_ref(name.trim_ascii_end()), value);
        } else if let Some(name) = after(b"unset ") {
            environment.remove(name.trim_ascii_end());
        }
    }
    match output.status.code() {
        Some(0) => Ok(()),
        code => Err((code.unwrap_or(1) as u8, format!("ended with {}", output.status))),
    }
}

/// A value that starts with `U` is from `--propagate`, and holds whatever slurm.conf says.
fn propagate_limits(site: &TaskSettings, environment: &mut Environment) {
    for (name, resource) in LIMITS {
        let listed = |list: &str| {
            let mut items = list.split([',', ' ']).map(|item| item.trim_start_matches("RLIMIT_"));
            items.any(|item| item == name || item == "ALL")
        };
        let usual = match site.limits_except.as_str() {
            "" => site.limits.is_empty() || listed(&site.limits),
            except => !listed(except),
        };
        let Some(text) = environment.remove(format!("SLURM_RLIMIT_{name}").as_bytes()) else {
            continue;
        };
        let number = text.strip_prefix(b"U").or(usual.then_some(&text));
        if let Some(value) = number.and_then(|text| str::from_utf8(text).ok()?.parse::<u64>().ok())
        {
            let maximum = getrlimit(resource).maximum;
            let current = Some(value.min(maximum.unwrap_or(u64::MAX)));
            let _ = setrlimit(resource, Rlimit { current, maximum });
        }
    }
}

fn limit_memory(bytes: u64, vsize_percent: u16) {
    let vsize = (u128::from(bytes) * u128::from(vsize_percent) / 100) as u64;
    for (resource, most) in [(Resource::Rss, bytes), (Resource::As, vsize)] {
        if most > 0 && getrlimit(resource).maximum.is_none_or(|maximum| maximum > bytes) {
            let _ = setrlimit(resource, Rlimit { current: Some(most), maximum: Some(most) });
        }
    }
}
