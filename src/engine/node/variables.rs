//! The variables that the MPIs' own launchers give a rank, for those that brood starts in their place.

use crate::model::{Program, join_pair};
use crate::wire::link::Welcome;
use bytes::Bytes;

/// More than an MPI info value holds, and far less than a variable may.
const MOST_ARGUMENT_BYTES: usize = 1024;

/// Wrapper scripts choose a GPU or a file name by these, and Open MPI 4 fills `MPI_INFO_ENV` from
/// them. `task` is the rank's place among those of its world on the node.
pub fn launchers_variables(
    welcome: &Welcome,
    program: &Program,
    (rank, task): (u32, usize),
) -> Vec<Bytes> {
    let (layout, task_number) = (&welcome.world.layout, task as u32);
    let local_size = layout.ranks_on(welcome.node).count() as u32;
    let mut numbers = vec![
        ("OMPI_COMM_WORLD_RANK", rank),
        ("OMPI_COMM_WORLD_SIZE", layout.size()),
        ("OMPI_COMM_WORLD_LOCAL_RANK", task_number),
        ("OMPI_COMM_WORLD_LOCAL_SIZE", local_size),
        ("OMPI_COMM_WORLD_NODE_RANK", welcome.node_ranks.get(task).copied().unwrap_or(task_number)),
        ("OMPI_MCA_orte_ess_num_procs", layout.size()),
        ("MPI_LOCALRANKID", task_number),
        ("MPI_LOCALNRANKS", local_size),
    ];
    // Open MPI 4 then yields the CPU while it waits.
    numbers.extend(welcome.oversubscribed.then_some(("OMPI_MCA_mpi_oversubscribe", 1)));

    let mut arguments = program.argv.get(1..).unwrap_or_default().join(&b' ');
    arguments.truncate(MOST_ARGUMENT_BYTES);
    let texts = [
        ("OMPI_COMMAND", program.argv.first().cloned().unwrap_or_default()),
        ("OMPI_ARGV", arguments.into()),
        ("OMPI_MCA_initial_wdir", program.directory()),
    ];
    let numbers = numbers.into_iter().map(|(name, number)| (name, number.to_string().into()));
    numbers.chain(texts).map(|(name, value)| join_pair(name.as_bytes(), &value)).collect()
}
