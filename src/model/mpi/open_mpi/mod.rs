//! Open MPI 4 and 5.

pub mod ports;

use super::{Dialect, Library, Pairs, RankDescription};
use crate::model::{LOCAL_JOB, SpawnRequest, WorldId, join_pair};
use bytes::Bytes;
use std::ffi::CStr;

/// The names of its files in /dev/shm start with one of these, and hold its job id in hex.
const MEMORY: [&str; 5] = ["vader_segment.", "sm_segment.", "osc_sm.", "osc_rdma.", "osc_ucx."];

/// More than an MPI info value holds, and far less than a variable may.
const MOST_ARGUMENT_BYTES: usize = 1024;

/// Of a world whose variables list them. The kernel takes no variable of over 128 KiB.
const MOST_PROGRAMS_LISTED: usize = 10_000;

pub struct OpenMpi;

impl Library for OpenMpi {
    fn defaults(&self, job: u32) -> Pairs {
        // On Omni-Path, only ranks that have the same key can talk. It is any sixteen digits that no
        // other job has. The second half keeps them apart from Slurm's own.
        let key = format!("{job:08x}62726f6f");
        let mut defaults = vec![("OMPI_MCA_orte_precondition_transports", format!("{key}-{key}"))];
        // Outside the batch systems that it knows, version 4 would take each rank for a singleton.
        defaults.extend((job == LOCAL_JOB).then(|| ("OMPI_MCA_schizo", "^orte".into())));
        defaults
    }

    fn topology_readers(&self) -> Vec<&'static str> {
        vec!["libopen-pal.so"]
    }

    fn topology_settings(&self) -> Vec<&'static str> {
        vec!["OMPI_MCA_hwloc_base_cpu_", "OMPI_MCA_hwloc_base_slot_", "OMPI_MCA_hwloc_base_topo_"]
    }

    /// Wrapper scripts choose a GPU or a file name by these, and version 4 fills `MPI_INFO_ENV`
    /// from them. Tools take the launcher for Open MPI's by any but those of its parameters.
    fn launchers_variables(&self, rank: &RankDescription) -> Vec<Bytes> {
        let mut numbers = vec![
            ("OMPI_COMM_WORLD_RANK", rank.rank),
            ("OMPI_COMM_WORLD_SIZE", rank.size),
            ("OMPI_COMM_WORLD_LOCAL_RANK", rank.local_rank),
            ("OMPI_COMM_WORLD_LOCAL_SIZE", rank.local_size),
            ("OMPI_COMM_WORLD_NODE_RANK", rank.node_rank),
            ("OMPI_MCA_orte_ess_num_procs", rank.size),
        ];
        if rank.dialect.is_some() {
            numbers.extend([
                ("OMPI_UNIVERSE_SIZE", rank.universe),
                ("OMPI_NUM_APP_CTX", rank.programs.len() as u32),
            ]);
        }
        if rank.dialect == Some(Dialect::OpenMpi5) {
            numbers.extend([
                ("OMPI_WORLD_SIZE", rank.size),
                ("OMPI_WORLD_LOCAL_SIZE", rank.local_size),
            ]);
        }
        // Version 4 then yields the CPU while it waits.
        numbers.extend(rank.is_oversubscribed.then_some(("OMPI_MCA_mpi_oversubscribe", 1)));

        let mut texts = self.command_variables(&rank.program.argv, &rank.program.directory());
        if rank.dialect == Some(Dialect::OpenMpi4) {
            let (_, command) = &mut texts[0];
            *command =
                command.slice_ref(command.rsplit(|&byte| byte == b'/').next().unwrap_or_default());
        }
        let lists_programs = match rank.dialect {
            Some(Dialect::OpenMpi4) => 1..=MOST_PROGRAMS_LISTED,
            _ => 2..=MOST_PROGRAMS_LISTED,
        };
        if rank.dialect.is_some() && lists_programs.contains(&rank.programs.len()) {
            let firsts = || rank.programs.iter().map(|&(first, _)| first);
            let ends = firsts().skip(1).chain([rank.size]);
            let sizes = firsts().zip(ends).map(|(first, end)| (end - first).to_string());
            let firsts: Vec<_> = firsts().map(|first| first.to_string()).collect();
            texts.push(("OMPI_FIRST_RANKS", firsts.join(" ").into()));
            texts.push(("OMPI_APP_CTX_NUM_PROCS", sizes.collect::<Vec<_>>().join(" ").into()));
        }
        if rank.dialect == Some(Dialect::OpenMpi4) && rank.world.job == LOCAL_JOB {
            // Outside a job, JAX finds its first rank's host by this, and a port by all but the last
            // 12 bits of the number. Nothing dials it. With it, the library connects to another
            // world only if the second has any value.
            let uri =
                format!("{}.0;tcp://127.0.0.1:0", one_at_a_time(&rank.world.namespace()) & !0xfff);
            texts.push(("OMPI_MCA_orte_hnp_uri", uri.clone().into()));
            texts.push(("OMPI_MCA_pmix_server_uri", uri.into()));
        }
        let is_own = rank.dialect.is_none_or(Dialect::is_open_mpi);
        let numbers = numbers.into_iter().map(|(name, number)| (name, number.to_string().into()));
        let all = numbers.chain(texts).filter(|(name, _)| is_own || name.starts_with("OMPI_MCA_"));
        all.map(|(name, value)| join_pair(name.as_bytes(), &value)).collect()
    }

    fn command_variables(&self, argv: &[Bytes], directory: &Bytes) -> Vec<(&'static str, Bytes)> {
        let mut arguments = argv.get(1..).unwrap_or_default().join(&b' ');
        arguments.truncate(MOST_ARGUMENT_BYTES);
        vec![
            ("OMPI_COMMAND", argv.first().cloned().unwrap_or_default()),
            ("OMPI_ARGV", arguments.into()),
            ("OMPI_MCA_initial_wdir", directory.clone()),
        ]
    }

    fn pmix_keys(&self, sizes: &[u32], firsts: &[u32]) -> Vec<(&'static CStr, String)> {
        let list = |numbers: &[u32]| Vec::from_iter(numbers.iter().map(u32::to_string)).join(" ");
        vec![(c"OMPI_APP_SIZES", list(sizes)), (c"OMPI_FIRST_RANKS", list(firsts))]
    }

    fn awaits_children(&self, request: &SpawnRequest) -> bool {
        ports::Ports::of_spawn(request).is_some()
    }

    /// Version 4 keeps 31 bits of the namespace's hash, and version 5 only 16 of its base's.
    fn memory_ids(&self, world: WorldId) -> Vec<u32> {
        let namespace = world.namespace();
        let (base, number) = namespace.split_once('@').unwrap_or_default();
        let family = one_at_a_time(base);
        vec![
            one_at_a_time(&namespace) & !0x8000,
            (family ^ family >> 16) << 16 | number.parse().unwrap_or(0),
        ]
    }

    fn names_memory(&self, file: &str, id: u32) -> bool {
        MEMORY.iter().any(|prefix| file.starts_with(prefix)) && file.contains(&format!(".{id:x}."))
    }

    /// With -1, a rank in a container that has a /dev/shm of its own warns and uses that.
    fn move_memory(&self, directory: &str) -> Pairs {
        vec![
            ("OMPI_MCA_shmem_mmap_relocate_backing_file", "-1".into()),
            ("OMPI_MCA_shmem_mmap_backing_file_base_dir", directory.into()),
        ]
    }
}

/// Bob Jenkins's hash.
fn one_at_a_time(text: &str) -> u32 {
    let mixed = text.bytes().fold(0_u32, |hash, byte| {
        let hash = hash.wrapping_add(byte.into()).wrapping_mul(1 + (1 << 10));
        hash ^ hash >> 6
    });
    let hash = mixed.wrapping_mul(1 + (1 << 3));
    (hash ^ hash >> 11).wrapping_mul(1 + (1 << 15))
}
