//! The real libpmix as a server, loaded when a rank first speaks PMIx.
//!
//! libpmix calls up on a thread of its own. An upcall copies its arguments into a [`Request`],
//! posts it to the node server's loop and returns; the answer goes back through its [`Ticket`].
//! An upcall that is not in the table is answered NOT_SUPPORTED by libpmix itself.
#![allow(unsafe_code)]

mod directives;
mod ffi;
pub mod gate;
mod info;
mod library;
mod server;
mod ticket;
mod upcalls;
mod world;

pub use server::{Server, Setup};
pub use ticket::Ticket;

use crate::model::{Failure, Proc, Request};
use crate::wire::link::LinkId;
use bytes::Bytes;

/// What libpmix's thread posts to the loop.
pub enum Upcall {
    /// `rank` is absent if libpmix asks for all local ranks at once.
    Request { rank: Option<u32>, request: Request, ticket: Ticket },
    /// The outcome of [`Server::provide`].
    Provided { link: LinkId, sequence: u64, outcome: Result<Bytes, Failure> },
    /// A rank's connection has closed before it finalized.
    Lost(u32),
}

/// The server's own name, which is in the address that clients are given.
const SERVER_NAMESPACE: &str = "brood-server";

/// The variables that send a rank's libpmix, of any version, to a server that may not be loaded
/// yet. `hostname` is the node's name in Slurm.
pub fn client_environment(proc: Proc, port: u16, hostname: &str) -> Vec<(&'static str, String)> {
    let uri = format!("{SERVER_NAMESPACE}.0;tcp4://127.0.0.1:{port}");
    vec![
        ("PMIX_NAMESPACE", proc.world.namespace()),
        ("PMIX_RANK", proc.rank.to_string()),
        ("PMIX_SERVER_URI41", uri.clone()),
        ("PMIX_SERVER_URI4", uri.clone()),
        ("PMIX_SERVER_URI3", uri.clone()),
        ("PMIX_SERVER_URI21", uri.clone()),
        ("PMIX_SERVER_URI2", uri),
        ("PMIX_SECURITY_MODE", "native".into()),
        ("PMIX_GDS_MODULE", "hash".into()),
        ("PMIX_BFROP_BUFFER_TYPE", "PMIX_BFROP_BUFFER_NON_DESC".into()),
        ("PMIX_HOSTNAME", hostname.into()),
    ]
}

/// The variables that the server's libpmix needs. Debian's would offer munge, on which other
/// builds print warnings; shared-memory stores would leave files and shut containers out; and
/// discovering the hardware would take most of its start-up, for a topology that it shows no one.
/// It also allocates for each key and message, which a larger cache in malloc speeds up.
pub const SERVER_ENVIRONMENT: [&std::ffi::CStr; 5] = [
    c"PMIX_MCA_psec=native",
    c"PMIX_MCA_gds=hash",
    c"HWLOC_SYNTHETIC=pu:1",
    c"HWLOC_PLUGINS_PATH=/nonexistent",
    c"GLIBC_TUNABLES=glibc.malloc.tcache_count=64:glibc.malloc.top_pad=1000000",
];
