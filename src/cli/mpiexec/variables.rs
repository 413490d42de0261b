//! The variables that hydra and Intel MPI obey. Only the dialect's own rows count.

use super::line::Line;
use super::row::Effect::{Accepted, As, Reading, Refused, World};
use super::row::{Row, row};
use super::values;
use super::words::Given;

#[rustfmt::skip]
pub const VARIABLES: &[Row] = &[
    row("hi45", "MPIEXEC_TIMEOUT", "SECONDS", "", As("timeout")),
    row("hi", "HYDRA_HOST_FILE", "FILE", "", As("f")),
    row("h", "HYDRA_CONFIG_FILE", "FILE", "Options that the command line overrides. The default is ~/.mpiexec.hydra.conf", Reading),
    row("h", "HYDRA_BINDING", "WHAT", "", As("bind-to")),
    row("h", "HYDRA_MAPPING", "WHAT", "", As("map-by")),
    row("h", "HYDRA_IFACE", "NAME", "", As("iface")),
    row("h", "HYDRA_DEBUG HYDRA_TOPO_DEBUG", "", "", As("report-bindings")),
    row("i", "I_MPI_HYDRA_HOST_FILE", "FILE", "", As("f")),
    row("i", "I_MPI_HYDRA_HOSTS_GROUP", "LIST", "", As("hosts-group")),
    row("i", "I_MPI_PERHOST", "N", "", As("ppn")),
    row("i", "I_MPI_JOB_TIMEOUT I_MPI_MPIEXEC_TIMEOUT", "SECONDS", "", As("timeout")),
    row("i", "I_MPI_FAULT_CONTINUE", "", "", As("disable-auto-cleanup")),
    row("i", "I_MPI_HYDRA_DEBUG", "", "", As("verbose")),
    row("i", "I_MPI_PIN I_MPI_PIN_DOMAIN I_MPI_PIN_ORDER I_MPI_PIN_CELL I_MPI_PIN_PROCESSOR_LIST I_MPI_PIN_PROCESSOR_EXCLUDE_LIST", "WHAT", "Pinning", Reading),
    row("hi45", "I_MPI_PMI_LIBRARY", "FILE", "Ranks do not get it: sites set it for srun, and Intel MPI heeds it under any launcher but its own", World(values::withhold)),
    row("i", "I_MPI_JOB_TIMEOUT_SIGNAL MPIEXEC_TIMEOUT_SIGNAL I_MPI_JOB_ABORT_SIGNAL", "N", "Only 9, as ranks are ended by SIGKILL", World(values::check_signal)),

    row("h", "HYDRA_LAUNCHER* HYDRA_BOOTSTRAP* HYDRA_RMK HYDRA_TOPOLIB HYDRA_HOSTNAME_PROPAGATION HYDRA_PROXY_RETRY_COUNT HYDRA_USE_* MPIEXEC_PORT_RANGE MPIEXEC_PORTRANGE", "VALUE", "How nodes are reached", Accepted),
    row("i", "I_MPI_HYDRA_BOOTSTRAP* I_MPI_HYDRA_RMK I_MPI_HYDRA_IFACE I_MPI_HYDRA_BRANCH_COUNT I_MPI_HYDRA_TOPOLIB I_MPI_PORT_RANGE I_MPI_JOB_STARTUP_TIMEOUT", "VALUE", "The same", Accepted),
    row("h", "HYDRA_ENV", "VALUE", "As -genvnone and -genvall", Accepted),
    row("i", "I_MPI_JOB_RESPECT_PROCESS_PLACEMENT I_MPI_PIN_RESPECT_CPUSET I_MPI_PIN_RESPECT_HCA", "VALUE", "-ppn always counts, and ranks keep to the job's CPUs", Accepted),

    row("h", "HYDRA_MEMBIND", "VALUE", "start the program with numactl", Refused),
    row("i", "I_MPI_BIND_NUMA I_MPI_BIND_ORDER I_MPI_HBW_POLICY I_MPI_HBM_POLICY", "VALUE", "start the program with numactl", Refused),
    row("i", "I_MPI_PIN_PROCS", "VALUE", "set I_MPI_PIN_PROCESSOR_LIST", Refused),
    row("i", "I_MPI_JOB_CHECK_LIBS I_MPI_JOB_TRACE_LIBS", "VALUE", "give the libraries with -genv LD_PRELOAD", Refused),
    row("i", "I_MPI_FAULT_NODE_CONTINUE", "", "give -disable-auto-cleanup", Refused),
    row("i", "I_MPI_GTOOL", "VALUE", "put the tool before the program", Refused),
    row("i", "I_MPI_HYDRA_NAMESERVER", "VALUE", "unset it, as runs find each other's names by themselves", Refused),
    row("i", "I_MPI_OFFLOAD_CELL_LIST I_MPI_OFFLOAD_DEVICES I_MPI_OFFLOAD_DEVICE_LIST I_MPI_OFFLOAD_DOMAIN I_MPI_OFFLOAD_DOMAIN_SIZE", "VALUE", "set BROOD_GPUS_PER_TASK, or ZE_AFFINITY_MASK in a wrapper", Refused),
];

/// Applies those that are set. A later row overrides an earlier one.
pub fn obey(line: &mut Line) -> Result<(), String> {
    let dialect = line.dialect;
    let rows = VARIABLES.iter().filter(|row| row.is_of(dialect) && !matches!(row.effect, Accepted));
    for (row, name) in rows.flat_map(|row| row.names.split(' ').map(move |name| (row, name))) {
        if let Some(value) = line.launchers_variable(name)? {
            line.apply(&Given { row, name: name.into(), values: vec![value], program: None })?;
        }
    }
    Ok(())
}
