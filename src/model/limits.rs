//! Every size limit, with its reason. `docs/settings.md` lists them for users.

use std::time::Duration;

/// One PMI message, or all the blocks of one PMI-1 spawn. Twice Linux's usual 2 MiB of arguments.
pub const PMI_MESSAGE: usize = 4 << 20;

/// The name, key and value lengths that PMI-1 clients are told. Longer ones are accepted, but
/// MPICH 4.0 reads replies into 1024 bytes and asserts on larger figures. The value limit must be
/// even, or MPICH's writer and reader cut long values differently.
pub const PMI_MAXES: (usize, usize, usize) = (256, 64, 1024);

/// The longest process mapping that every client can read: MPICH 4.0 and 4.1 lower the value
/// limit to 994 less the other two.
pub const PROCESS_MAPPING: usize = 994 - PMI_MAXES.0 - PMI_MAXES.1 - 1;

/// All the data of one fence: 1 KiB for each of a million ranks.
pub const FENCE_DATA: usize = 1 << 30;

/// One message on a link: a fence's data, and the list of its members.
pub const LINK_MESSAGE: usize = FENCE_DATA + (64 << 20);

/// Requests that wait for an answer on one node. A rank has one for each of its threads.
pub const WAITING_REQUESTS: usize = 1 << 16;

/// The published names of one job, each counted with 256 bytes more than its key and value.
pub const NAMES: usize = 256 << 20;

/// Spawns that one hub prepares at once, and that it launches at once. The others wait their turn.
pub const SPAWNS_AT_ONCE: usize = 64;

/// The descriptors that a spawned step takes in its hub, beside one for each of its nodes.
pub const DESCRIPTORS_PER_STEP: u64 = 2;

/// Names in one list of hosts, once its ranges are expanded: several times the largest machine.
pub const HOST_LIST: usize = 500_000;

/// CPUs in one list of a placement, and in all the lines of a rank file.
pub const CPU_LIST: usize = 1 << 16;
pub const RANK_FILE_CPUS: usize = 1 << 24;

/// How many of a job's steps and runs, and of a family's forked worlds, a port of Open MPI is compared with.
pub const PORT_OPENERS: u32 = 4096;

/// How many of a user's jobs are searched for a port that seems to be of none of their steps.
pub const UNLIKELY_JOBS: usize = 32;

/// Text that waits for a standard stream or a trace file that is not taking it.
pub const OUTPUT_BACKLOG: usize = 16 << 20;

/// A line of a forked rank's output that is passed on whole. A longer one goes in pieces.
pub const OUTPUT_LINE: usize = 1 << 20;

/// Output that a keeper has sent and the launcher has yet to write. Beyond it, ranks wait.
pub const OUTPUT_WINDOW: usize = 256 << 10;

/// The same for the keepers of a first world of this many nodes, of which the launcher has room for more.
pub fn output_window(nodes: u32) -> usize {
    if nodes <= 16 { 4 * OUTPUT_WINDOW } else { OUTPUT_WINDOW }
}

/// How long a process that a forked rank has left behind may hold the rank's output.
pub const OUTPUT_HOLDERS_TIME: Duration = Duration::from_secs(10);

/// And how long if it is a filter that is at work, such as a `sort` of gigabytes.
pub const OUTPUT_FILTER_TIME: Duration = Duration::from_secs(600);

/// When Slurm ends a job, a node may lose the launcher this long before it gets its own SIGTERM.
/// A run that was killed holds its slots for a second, so its ranks must be gone within that.
pub const WARNING_TIME: Duration = Duration::from_millis(800);

/// How long a pool that has had several runs waits for another.
pub const POOL_LINGER: Duration = Duration::from_secs(3);

/// How long a pool that starts waits for a hub to tell what it holds.
pub const RECRUIT_TIME: Duration = Duration::from_secs(2);

/// How long ranks that Slurm has sent SIGTERM run on without a launcher. If the job is ending,
/// Slurm kills them before that.
pub fn orphan_time(slurm_kill_wait: Duration) -> Duration {
    slurm_kill_wait + Duration::from_secs(5)
}

/// How many different complaints are remembered, so as not to be repeated.
pub const REMEMBERED_COMPLAINTS: usize = 256;

/// Requests for a hub's key that wait for munged. More are told to try again.
pub const WAITING_KEY_REQUESTS: usize = 64;

/// What a peer may send before it has proved who it is.
pub const GREETING: usize = 2048;

/// Connections that have not yet proved who they are. The oldest makes room for a new one.
pub const STRANGERS: usize = 512;

/// Connections that have greeted with the key, and have yet to show that this was no replay.
pub const GREETED_STRANGERS: usize = 1 << 16;

/// How long another host may leave what is sent to it unacknowledged. A stopped process is no
/// such case, as its kernel still answers.
pub const SILENCE: Duration = Duration::from_secs(60);

/// Connections that a loop takes from one listener before it turns to its other work.
pub const ACCEPTS_PER_TURN: usize = 64;

/// The job owner's connections to a PMIx port that have yet to greet. The oldest makes room.
pub const UNGREETED_PMIX_CLIENTS: usize = 4096;

/// How long a connection may take to open and to prove who it is.
pub const GREETING_TIME: Duration = Duration::from_secs(20);

/// How long a rank may leave a message unfinished.
pub const MESSAGE_TIME: Duration = Duration::from_secs(8);

/// Processes in one spawn.
pub const SPAWN_PROCESSES: u32 = 1 << 22;

/// Ranks of one world on one node under `brood run`: several times the threads of any node.
pub const FORKED_PER_NODE: u32 = 4096;

/// A packed spawn request: a PMI message and an environment.
pub const SPAWN_BYTES: usize = 4 * PMI_MESSAGE;

/// The script that starts a spawned program in a container. Linux takes 128 KiB in one variable.
pub const CONTAINED_COMMAND: usize = 127 << 10;

/// A host file or a settings file.
pub const TEXT_FILE: u64 = 16 << 20;

/// The ports of Open MPI that a hub remembers as closed, since their owners have died.
pub const CLOSED_PORTS: usize = 1024;
