//! Calls into libpmix: starting it, and telling it of worlds and of what befalls them.

use super::ffi::*;
use super::info::{self, Infos};
use super::library::{self, Api};
use super::{Upcall, completion, gate, upcalls, world};
use crate::model::variables::PMIX_SERVER;
use crate::model::{Failure, Proc, WorldId, WorldInfo};
use crate::os::events::Mailbox;
use crate::os::{c, guard};
use crate::wire::link::Welcome;
use std::ffi::{c_char, c_void};
use std::net::TcpStream;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;

/// Red Hat 8 and 9, for example, package a libpmix that is too old.
pub const HOW_TO_GET_LIBPMIX: &str = "install libpmix2 (Debian 12, Ubuntu 22.04 and later). Where \
    the system's package is older, build OpenPMIx or take conda-forge's libpmix, and give the path \
    of its libpmix.so.2 as PmixLibrary in brood.conf or as BROOD_PMIX_LIBRARY";

pub struct Setup<'a> {
    /// Where to look for libpmix, in order.
    pub libraries: &'a [PathBuf],
    pub welcome: &'a Welcome,
    /// A private directory for libpmix's files and the ranks'.
    pub directory: &'a Path,
    pub mailbox: Mailbox<Upcall>,
}

/// It is never finalized: the process ends with its ranks.
pub struct Server {
    api: &'static Api,
    world: WorldId,
    /// Where libpmix itself listens.
    port: u16,
}

unsafe extern "C" fn ignore(_: pmix_status_t, _: *mut c_void) {}

unsafe extern "C" fn release(_: pmix_status_t, lent: *mut c_void) {
    // SAFETY: libpmix passes back, once, what `lend` gave.
    unsafe { completion::release(lent) }
}

impl Server {
    pub fn start(setup: Setup) -> Result<Self, String> {
        let Welcome { world, node, .. } = setup.welcome;
        let hostname = world.layout.name(*node);
        let api = library::load(setup.libraries).map_err(|why| {
            format!(
                "a rank on {hostname} speaks PMIx, but no libpmix of version 4.1 or later can be \
                 loaded ({why}): {HOW_TO_GET_LIBPMIX}"
            )
        })?;
        let _ = upcalls::LOOP.set(setup.mailbox);

        let directory = setup.directory.as_os_str().as_bytes();
        let mut infos = Infos::default();
        infos.text(PMIX_SERVER_NSPACE, PMIX_SERVER).rank(PMIX_SERVER_RANK, 0);
        infos.text(PMIX_SERVER_TMPDIR, directory).text(PMIX_SYSTEM_TMPDIR, directory);
        infos.text(PMIX_HOSTNAME, &hostname).u32(PMIX_NODEID, *node);
        let (mut module, mut code) = (upcalls::module(), PMIX_ERR_LOST_CONNECTION);
        // SAFETY: libpmix copies the table and the array; with no callback, the handler is
        // registered before the call returns.
        unsafe {
            let status =
                (api.init)((&raw mut module).cast(), infos.items.as_mut_ptr(), infos.items.len());
            api.check("PMIx_server_init", status)?;
            let handler = Some(upcalls::lost_connection as _);
            (api.register_handler)(
                &raw mut code,
                1,
                null_mut(),
                0,
                handler,
                null_mut(),
                null_mut(),
            );
        }
        let mut server = Self { api, world: world.id, port: 0 };
        let local: Vec<_> = world.layout.ranks_on(*node).collect();
        server.register(world.id, local.len(), world::own(setup.welcome, &local, directory))?;
        server.port = server.find_port().ok_or("libpmix does not say where it listens")?;
        // libpmix takes no client that it has not been told of, so it is safe until then.
        gate::prove(server.port).map_err(|why| {
            format!(
                "cannot keep other users out of libpmix on {hostname} ({why}): rebuild brood with \
                 make, or set PmixLibrary to a libpmix of version 4.1 to 6"
            )
        })?;
        server.register_clients(&local)?;
        Ok(server)
    }

    fn register_clients(&self, local: &[u32]) -> Result<(), String> {
        let (uid, gid) = (crate::os::uid(), rustix::process::getgid().as_raw());
        for (index, &rank) in local.iter().enumerate() {
            let proc = info::to_proc(Proc { world: self.world, rank });
            // libpmix takes them in order, so only the last need be waited for.
            let done = (index + 1 < local.len()).then_some(ignore as _);
            // SAFETY: libpmix copies the name before it returns.
            let status = unsafe {
                (self.api.register_client)(&raw const proc, uid, gid, null_mut(), done, null_mut())
            };
            self.api.check("PMIx_server_register_client", status)?;
        }
        Ok(())
    }

    fn register(&self, world: WorldId, local: usize, mut infos: Infos) -> Result<(), String> {
        let name: pmix_nspace_t = info::name(world.namespace().as_bytes());
        let (items, count) = (infos.items.as_mut_ptr(), infos.items.len());
        // SAFETY: with no callback, libpmix is done with the array when it returns.
        let status = unsafe {
            (self.api.register_nspace)(name.as_ptr(), local as _, items, count, None, null_mut())
        };
        self.api.check("PMIx_server_register_nspace", status)
    }

    /// Reads the port from the variables that libpmix would give a rank.
    fn find_port(&self) -> Option<u16> {
        let (proc, mut variables) =
            (info::to_proc(Proc { world: self.world, rank: 0 }), null_mut());
        // SAFETY: it makes an array of strings that ends in NULL, which is left to the process's end.
        let variables = unsafe {
            (self.api.setup_fork)(&raw const proc, &raw mut variables);
            c::copy_texts(variables)
        };
        let uri = variables.iter().find(|entry| entry.starts_with(b"PMIX_SERVER_URI"))?;
        String::from_utf8_lossy(uri).rsplit(':').next()?.parse().ok()
    }

    /// Lets libpmix serve a connection that the gate has accepted.
    pub fn admit(&self, stream: TcpStream) -> Result<(), String> {
        gate::admit(stream, self.port).map_err(|error| format!("cannot reach libpmix: {error}"))
    }

    /// Tells libpmix of another world.
    pub fn introduce(&self, other: &WorldInfo) -> Result<(), String> {
        self.register(other.id, 0, world::other(other))
    }

    pub fn forget(&self, world: WorldId) {
        let name: pmix_nspace_t = info::name(world.namespace().as_bytes());
        // SAFETY: libpmix copies the name before it returns.
        unsafe { (self.api.deregister_nspace)(name.as_ptr(), Some(ignore), null_mut()) };
    }

    /// Gets a local rank's data, once it has committed some, as an [`Upcall::Provided`].
    pub fn provide(&self, rank: u32) {
        unsafe extern "C" fn provided(
            status: pmix_status_t,
            bytes: *mut c_char,
            length: usize,
            rank: *mut c_void,
        ) {
            // SAFETY: the bytes are valid during the call.
            guard((), || unsafe {
                let outcome = (status == PMIX_SUCCESS).then(|| c::copy_bytes(bytes, length));
                let (rank, outcome) = (rank.addr() as u32, outcome.ok_or(Failure::NotFound));
                upcalls::post(Upcall::Provided { rank, outcome });
            });
        }
        let proc = info::to_proc(Proc { world: self.world, rank });
        let rank = std::ptr::without_provenance_mut(rank as usize);
        // SAFETY: libpmix copies the name, and calls back once unless it refuses at once.
        unsafe {
            let status = (self.api.dmodex_request)(&raw const proc, Some(provided), rank);
            if status != PMIX_SUCCESS {
                provided(status, null_mut(), 0, rank);
            }
        }
    }

    /// Raises `PMIX_ERR_PROC_TERM_WO_SYNC` in the local ranks that have a handler for it.
    pub fn report_lost(&self, lost: Proc) {
        let mut infos = Infos::default();
        infos.proc(PMIX_EVENT_AFFECTED_PROC, lost).flag(PMIX_EVENT_NON_DEFAULT);
        let (items, count, source) = (infos.items.as_ptr(), infos.items.len(), info::to_proc(lost));
        let (code, range) = (PMIX_ERR_PROC_TERM_WO_SYNC, PMIX_RANGE_LOCAL);
        // SAFETY: libpmix copies the source, and the array stays alive until it is released.
        unsafe {
            (self.api.notify)(
                code,
                &raw const source,
                range,
                items,
                count,
                Some(release),
                completion::lend(infos),
            )
        };
    }
}
