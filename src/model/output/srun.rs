//! The values of `srun --output` and `--error`, read as Slurm does.

use super::{Destination, Stream, Target};
use crate::model::Proc;
use bytes::Bytes;

/// Gives the value of one of a rank's variables.
pub type Lookup<'a> = &'a dyn Fn(&str) -> Option<Bytes>;

pub fn destination(pattern: &[u8], stream: Stream, proc: Proc, variable: Lookup) -> Destination {
    let only_rank = str::from_utf8(pattern).ok().and_then(|text| text.parse::<u32>().ok());
    if pattern.eq_ignore_ascii_case(b"all") || only_rank == Some(proc.rank) {
        Destination::Launcher(Target::Standard(stream))
    } else if pattern.eq_ignore_ascii_case(b"none") || only_rank.is_some() {
        Destination::File("/dev/null".into())
    } else {
        fill_in(pattern, proc, variable)
    }
}

/// A name that differs between ranks or nodes is that of a file on the node.
fn fill_in(pattern: &[u8], Proc { world, rank }: Proc, variable: Lookup) -> Destination {
    // A backslash anywhere turns Slurm's patterns off.
    if pattern.contains(&b'\\') {
        let name = pattern.iter().copied().filter(|&byte| byte != b'\\');
        return Destination::Launcher(Target::File(name.collect()));
    }
    let (mut name, mut rest, mut on_node) = (Vec::new(), pattern, false);
    while let Some(at) = rest.iter().position(|&byte| byte == b'%') {
        name.extend(&rest[..at]);
        let digits = rest[at + 1..].iter().take_while(|byte| byte.is_ascii_digit()).count();
        let end = rest.len().min(at + digits + 2);
        let width = String::from_utf8_lossy(&rest[at + 1..][..digits]).parse().unwrap_or(0);
        let width: usize = width.min(10);
        let number = |number: u32| Bytes::from(format!("{number:0width$}"));
        let numbered = |name| str::from_utf8(&variable(name)?).ok()?.parse().ok();
        let (letter, task) = (rest.get(at + digits + 1), numbered("SLURM_ARRAY_TASK_ID"));
        let step = || format!("{:0width$}.{}", world.number, world.fork);
        on_node |= matches!(letter, Some(b't' | b'n' | b'N'));
        name.extend(match letter {
            Some(b'%') => "%".into(),
            Some(b'A') => number(numbered("SLURM_ARRAY_JOB_ID").unwrap_or(world.job)),
            Some(b'a') => number(task.unwrap_or(u32::MAX - 1)),
            Some(b'b') => number(task.unwrap_or(u32::MAX - 1) % 10),
            Some(b'j') => number(world.job),
            Some(b'J') => format!("{:0width$}.{}.{}", world.job, world.number, world.fork).into(),
            Some(b's') => step().into(),
            Some(b't') => number(rank),
            Some(b'n') => number(numbered("SLURM_NODEID").unwrap_or(0)),
            Some(b'N') => variable("SLURMD_NODENAME").unwrap_or_default(),
            Some(b'u') => variable("SLURM_JOB_USER").unwrap_or_default(),
            Some(b'x') => variable("SLURM_JOB_NAME").unwrap_or_default(),
            _ => Bytes::copy_from_slice(&rest[at..end]),
        });
        rest = &rest[end..];
    }
    name.extend(rest);
    if on_node {
        Destination::File(name.into())
    } else {
        Destination::Launcher(Target::File(name.into()))
    }
}
