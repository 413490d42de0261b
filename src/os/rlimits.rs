//! The limits and the umask that `srun` passes on to its tasks.
#![forbid(unsafe_code)]

use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Those that Slurm's `PropagateResourceLimits` knows.
const RESOURCES: [Resource; 10] = [
    Resource::As,
    Resource::Core,
    Resource::Cpu,
    Resource::Data,
    Resource::Fsize,
    Resource::Memlock,
    Resource::Nofile,
    Resource::Nproc,
    Resource::Rss,
    Resource::Stack,
];

/// This process's soft limits. One is absent where there is none.
pub fn soft() -> Vec<Option<u64>> {
    RESOURCES.map(|resource| getrlimit(resource).current).into()
}

/// Sets them, as far as the hard ones allow.
pub fn set_soft(limits: impl IntoIterator<Item = Option<u64>>) {
    RESOURCES.into_iter().zip(limits).for_each(|(resource, limit)| set(resource, limit));
}

fn set(resource: Resource, soft: Option<u64>) {
    let maximum = getrlimit(resource).maximum;
    let _ = setrlimit(resource, Rlimit { current: soft.into_iter().chain(maximum).min(), maximum });
}

/// Lifts the limit on CPU time, which a process that serves many would reach in their place.
pub fn allow_all_time() {
    set(Resource::Cpu, None);
}

pub fn umask() -> u32 {
    let own = rustix::process::umask(Mode::RWXG | Mode::RWXO);
    rustix::process::umask(own);
    own.bits()
}

pub fn set_umask(bits: u32) {
    rustix::process::umask(Mode::from_bits_truncate(bits));
}
