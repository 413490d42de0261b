//! The command line, environment and files of a child `srun`.
//!
//! No text of the user's is in them but the step's name: every rank runs the trampoline, `brood
//! exec`, which gets its command from the node server. In a container a shell stands in for that.
//! The files have no name in any directory.

use super::inheritance::{Inheritance, Legacy};
use crate::engine::launch::Launch;
use crate::launch::environment::{for_step, suits_srun};
use crate::launch::job::FAMILY_MARK;
use crate::os::fd;

use crate::wire::local::{RANKS_VARIABLE, SCRIPT_VARIABLE};
use bytes::Bytes;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

/// Slurm refuses a longer multi-prog file.
const MULTI_PROG_BYTES: usize = 60_000;

/// What a shell runs if its container has the step's variables, but not the task's.
const NO_SCRIPT: &str = "echo 'a spawn under --container needs Slurm 23.02 or later' >&2; exit 127";

/// What all the launches of one parent share.
#[derive(Clone)]
pub struct Template {
    pub srun: PathBuf,
    /// The `brood` executable, as the nodes see it.
    pub trampoline: PathBuf,
    pub job: u32,
    /// The step whose hub the child joins, if there is one.
    pub family: Option<u32>,
    /// More arguments for `srun`.
    pub options: Vec<OsString>,
    pub inheritance: Option<Arc<Inheritance>>,
    /// The launcher's own environment.
    pub environment: Vec<(OsString, OsString)>,
}

pub struct Plan {
    pub argv: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    /// The tasks' environment, as `NAME=value`.
    pub variables: Vec<Bytes>,
    /// What is in the multi-prog file; a single command needs none.
    pub multi_prog: Option<Vec<u8>>,
    pub(super) files: Vec<File>,
}

impl Plan {
    pub fn new(template: &Template, launch: &Launch) -> io::Result<Self> {
        let mut argv = vec![template.srun.clone().into_os_string()];
        let mut files = Vec::new();
        let mut file = |name, contents: &[u8]| {
            files.push(fd::private_file(name, contents)?);
            io::Result::Ok(format!("/proc/self/fd/{}", files[files.len() - 1].as_raw_fd()))
        };
        // --overlap and --overcommit make the step start at once, however full the job is. The
        // tasks' environment comes from the plugin, not from this srun's own.
        let fixed = ["--mpi=brood", "--overlap", "--overcommit", "--export=NONE", "--input=none"];
        argv.extend(template.family.map(|step| format!("{FAMILY_MARK}{step}").into()));
        argv.extend(fixed.map(OsString::from));
        argv.push("--open-mode=append".into());
        if launch.continues {
            argv.extend(["--no-kill", "--kill-on-bad-exit=0", "--wait=0"].map(OsString::from));
        }
        argv.push(format!("--jobid={}", template.job).into());
        argv.extend(launch.component().map(|index| format!("--het-group={index}").into()));
        argv.push(format!("--job-name={}", launch.name).into());
        let legacy = template.inheritance.as_ref().map(|from| from.legacy(launch));
        let mut legacy = legacy.transpose().map_err(io::Error::other)?.unwrap_or_default();
        let ranks: u32 = launch.counts.iter().sum();
        argv.push(format!("--ntasks={}", ranks as usize + legacy.spares.len()).into());
        if !launch.hosts.is_empty() {
            let hosts = [&launch.hosts[..], &legacy.spares].concat().join("\n") + "\n";
            let hosts = file("brood-hosts", hosts.as_bytes())?;
            argv.extend(["--distribution=arbitrary".into(), format!("--nodelist={hosts}").into()]);
        }
        let mut counts = launch.counts.clone();
        if let (Some(last), spares @ 1..) = (counts.last_mut(), legacy.spares.len() as u32) {
            *last += spares;
            // The site's `WaitTime` would count from their end.
            argv.push("--wait=0".into());
            legacy.environment.push((RANKS_VARIABLE.into(), ranks.to_string().into()));
            legacy.variables.push(format!("{RANKS_VARIABLE}={ranks}").into());
        }
        let Legacy { arguments, environment, variables, contained, .. } = legacy;
        argv.extend(template.options.iter().cloned().chain(arguments));
        let heritable = for_step(&launch.environment, &launch.hosts).into_iter();
        let mut variables: Vec<_> = heritable.chain(variables).collect();

        let by_shell = contained || launch.programs.need_shell();
        let multi_prog =
            (launch.counts.len() > 1 && !by_shell).then(|| multi_prog(template, &counts));
        let multi_prog = multi_prog.transpose()?;
        match &multi_prog {
            Some(text) => {
                argv.extend(["--multi-prog".into(), file("brood-multi-prog", text)?.into()])
            }
            None if by_shell => {
                argv.extend(
                    ["/bin/sh", "-c", &format!("eval \"${SCRIPT_VARIABLE}\"")].map(OsString::from),
                );
                variables.push(format!("{SCRIPT_VARIABLE}={NO_SCRIPT}").into());
            }
            None => argv.extend([template.trampoline.clone().into_os_string(), "exec".into()]),
        }
        let own = template.environment.iter().filter(|(name, _)| suits_srun(name.as_bytes()));
        let environment = own.cloned().chain(environment).collect();
        Ok(Self { argv, environment, variables, multi_prog, files })
    }
}

/// One line a command, or one for all if that would be too long for Slurm.
fn multi_prog(template: &Template, counts: &[u32]) -> io::Result<Vec<u8>> {
    let mut command = Vec::new();
    for &byte in template.trampoline.as_os_str().as_bytes() {
        match byte {
            b'\n' => return Err(io::Error::other("the path of brood holds a newline: move it")),
            b'/' | b'.' | b'-' | b'_' => {}
            _ if byte.is_ascii_alphanumeric() => {}
            _ => command.push(b'\\'),
        }
        command.push(byte);
    }
    let line = |first: u32, end: u32| {
        [format!("{first}-{} ", end - 1).as_bytes(), &command, b" exec\n"].concat()
    };
    let (mut text, mut next) = (Vec::new(), 0);
    for count in counts {
        text.extend(line(next, next + count));
        next += count;
    }
    Ok(if text.len() > MULTI_PROG_BYTES { line(0, next) } else { text })
}
