//! The variables that a rank and a node server are given.

use super::{Proc, mpi};

/// What MPI libraries need in a job, unless the user has said otherwise.
pub fn defaults(job: u32) -> mpi::Pairs {
    mpi::all(|library| library.defaults(job)).collect()
}

pub const SLINGSHOT_VNIS: &str = "SLINGSHOT_VNIS";

/// Slurm lists a step's own virtual network, and then the job's if there is one. libfabric takes
/// the first, on which no other step can be reached.
pub fn job_vni_first(list: &str) -> Option<String> {
    list.split_once(',').map(|(step, job)| format!("{job},{step}"))
}

/// The PMIx server's own name, which is in the address that clients are given.
pub const PMIX_SERVER: &str = "brood-server";

/// The variables that send a rank's libpmix, of any version, to a server that may not be loaded
/// yet. `hostname` is the node's name in Slurm.
pub fn for_pmix(proc: Proc, port: u16, hostname: &str) -> Vec<(&'static str, String)> {
    let uri = format!("{PMIX_SERVER}.0;tcp4://127.0.0.1:{port}");
    vec![
        ("PMIX_NAMESPACE", proc.world.namespace()),
        ("PMIX_RANK", proc.rank.to_string()),
        ("PMIX_SERVER_URI41", uri.clone()),
        ("PMIX_SERVER_URI4", uri.clone()),
        ("PMIX_SERVER_URI3", uri.clone()),
        ("PMIX_SERVER_URI21", uri.clone()),
        ("PMIX_SERVER_URI2", uri),
        // The least that the server can be. Without it, libpmix 3 takes the server for 3.0.
        ("PMIX_VERSION", "4.1.0".into()),
        ("PMIX_SECURITY_MODE", "native".into()),
        ("PMIX_GDS_MODULE", "hash".into()),
        ("PMIX_BFROP_BUFFER_TYPE", "PMIX_BFROP_BUFFER_NON_DESC".into()),
        ("PMIX_HOSTNAME", hostname.into()),
    ]
}

/// The variables that the server's libpmix needs. Debian's would offer munge, on which other
/// builds print warnings; shared-memory stores would leave files and shut containers out; and
/// discovering the hardware would take most of its start-up, for a topology that it does not use.
/// It would tell of a lost client only after a second, and some versions drop one that sends more than
/// 16 MiB. It also allocates for each key and message, which a larger cache in malloc speeds up.
pub const SERVER_ENVIRONMENT: [&std::ffi::CStr; 7] = [
    c"PMIX_MCA_ptl_base_max_msg_size=4096",
    c"PMIX_MCA_pmix_event_caching_window=0",
    c"PMIX_MCA_psec=native",
    c"PMIX_MCA_gds=hash",
    c"HWLOC_SYNTHETIC=pu:1",
    c"HWLOC_PLUGINS_PATH=/nonexistent",
    c"GLIBC_TUNABLES=glibc.malloc.tcache_count=64:glibc.malloc.top_pad=1000000",
];

/// Whether a node server gets this `NAME=value` of its ranks. What is preloaded for them, or tells
/// their libpmix of another server, is not for it.
pub fn suits_server(entry: &[u8]) -> bool {
    let foreign = [
        "LD_PRELOAD=",
        "PMIX_NAMESPACE=",
        "PMIX_RANK=",
        "PMIX_SERVER_",
        "PMIX_HOSTNAME=",
        "PMIX_MCA_ptl",
    ];
    !foreign.iter().any(|prefix| entry.starts_with(prefix.as_bytes()))
}
