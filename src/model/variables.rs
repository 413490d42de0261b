//! The variables that a rank and a node server are given.

use super::{LOCAL_JOB, Proc};

/// What MPI libraries need in a job, unless the user has said otherwise.
pub fn defaults(job: u32) -> Vec<(&'static str, String)> {
    // Any sixteen digits that no other job has. The second half keeps them apart from Slurm's own.
    let key = format!("{job:08x}62726f6f");
    let mut defaults = vec![
        // MPICH 5 refuses to choose between PMI and PMIx when it sees the variables of both.
        ("MPIR_CVAR_PMI_VERSION", "1".into()),
        // Intel MPI would guess the layout from Slurm's variables, and guesses an uneven one wrongly.
        ("I_MPI_NODEMAP_ALGORITHM", "pmi_process_mapping".into()),
        // On Omni-Path, only ranks of Open MPI that have the same key can talk.
        ("OMPI_MCA_orte_precondition_transports", format!("{key}-{key}")),
    ];
    // Outside the batch systems that it knows, Open MPI 4 would take each rank for a singleton.
    defaults.extend((job == LOCAL_JOB).then(|| ("OMPI_MCA_schizo", "^orte".into())));
    defaults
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
/// discovering the hardware would take most of its start-up, for a topology that it shows no one.
/// It would tell of a lost client only after a second. It also allocates for each key and message,
/// which a larger cache in malloc speeds up.
pub const SERVER_ENVIRONMENT: [&std::ffi::CStr; 6] = [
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
