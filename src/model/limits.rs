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

/// One message on a link, and so all the data of one fence: 1 KiB for each of a million ranks.
pub const LINK_MESSAGE: usize = 1 << 30;

/// What a peer may send before it has proved who it is.
pub const GREETING: usize = 2048;

/// Connections that have not yet proved who they are. The oldest makes room for a new one.
pub const STRANGERS: usize = 512;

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

/// A packed spawn request: a PMI message and an environment.
pub const SPAWN_BYTES: usize = 4 * PMI_MESSAGE;

/// A host file or a settings file.
pub const TEXT_FILE: u64 = 16 << 20;
