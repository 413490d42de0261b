//! Calls into libpmix: starting it, and telling it of worlds and of what befalls them.

use super::completion::{self, Completion};
use super::ffi::*;
use super::greeting::Greeting;
use super::info::{self, Infos};
use super::library::{self, Api};
use super::mailbox::{self, Upcall};
use super::stand_in::{self, Neighbour};
use super::world::{self, NodeView};
use super::{carried, gate, helper, proofs, remapped, upcalls};
use crate::model::variables::PMIX_SERVER;
use crate::model::{Failure, Notice, Proc, Reply, WorldId, WorldInfo};
use crate::os::worker::Worker;
use crate::os::{c, describe, guard};
use crate::wire::link::Welcome;
use crate::wire::local::PmixChoice;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::{c_char, c_void};
use std::io::{self, Write};
use std::net::{Shutdown, TcpStream};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering;

/// Red Hat 8 and 9, for example, package a libpmix that is too old.
pub const HOW_TO_GET_LIBPMIX: &str = "install libpmix2 (Debian 12, Ubuntu 22.04 and later). Where \
    the system's package is older, build OpenPMIx or take conda-forge's libpmix, and give the path \
    of its libpmix.so.2 as PmixLibrary in brood.conf or as BROOD_PMIX_LIBRARY";

/// libpmix makes files only for tools, which it does not serve here. No one can make this directory.
const NO_DIRECTORY: &str = "/proc/self/none";

/// It is never finalized: the process ends with its ranks.
pub struct Server {
    api: &'static Api,
    /// The node's own, once that has been presented.
    world: WorldId,
    /// Where libpmix itself listens.
    port: u16,
    hostname: String,
    /// That of the first client of the ranks' present programs.
    greeting: Option<Greeting>,
    /// The worlds that libpmix has been told of.
    introduced: HashSet<WorldId>,
    neighbours: HashMap<WorldId, Arc<Neighbour>>,
    /// Has the stand-ins join connects, for which they wait for libpmix.
    joiner: Worker,
}

fn explain(hostname: &str, error: &io::Error) -> String {
    format!("cannot reach libpmix on {hostname}: {}", describe(error))
}

unsafe extern "C" fn ignore(_: pmix_status_t, _: *mut c_void) {}

unsafe extern "C" fn release(_: pmix_status_t, lent: *mut c_void) {
    // SAFETY: libpmix passes back, once, what `lend` gave.
    unsafe { completion::release(lent) }
}

impl Server {
    pub fn start(choice: &PmixChoice) -> Result<Self, String> {
        let hostname = choice.hostname.clone();
        let api = library::load(&choice.libraries).map_err(|why| {
            format!(
                "a rank on {hostname} speaks PMIx, but no libpmix of version 4.1 or later can be \
                 loaded ({why}): {HOW_TO_GET_LIBPMIX}"
            )
        })?;
        gate::guard();
        for (name, value) in carried::variables(&api.path) {
            // SAFETY: the node server has no other thread until libpmix has started.
            unsafe { std::env::set_var(name, value) };
        }
        // libpmix passes what it has from other servers to a client in its own format, and version
        // 3 can read no later one.
        if choice.is_for_version_3 {
            // SAFETY: the node server has no other thread until libpmix has started.
            unsafe { std::env::set_var("PMIX_MCA_bfrops", "v3") };
        }

        let mut infos = Infos::default();
        infos.text(PMIX_SERVER_NSPACE, PMIX_SERVER).rank(PMIX_SERVER_RANK, 0);
        infos.text(PMIX_SERVER_TMPDIR, NO_DIRECTORY).text(PMIX_SYSTEM_TMPDIR, NO_DIRECTORY);
        infos.text(PMIX_HOSTNAME, &hostname).u32(PMIX_NODEID, choice.node);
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
        let mut server = Self {
            api,
            world: WorldId::of_step(0, 0),
            port: 0,
            hostname,
            greeting: None,
            introduced: HashSet::new(),
            neighbours: HashMap::new(),
            joiner: Worker::new("brood stand-in", usize::MAX),
        };
        server.prove().map_err(|why| {
            let (path, version, host) = (api.path.display(), &api.version, &server.hostname);
            format!(
                "cannot use {path} ({version}) on {host}, since {why}: rebuild brood with make, or \
                 set PmixLibrary to a libpmix of version 4.1 to 6.1"
            )
        })?;
        Ok(server)
    }

    /// The file that was loaded.
    pub fn library(&self) -> &Path {
        &self.api.path
    }

    fn prove(&mut self) -> Result<(), String> {
        let mut infos = Infos::default();
        infos.u32(PMIX_JOB_SIZE, proofs::RANKS.len() as u32);
        self.register(proofs::NAMESPACE, proofs::RANKS.len(), infos)?;
        self.port = self.find_port().ok_or("it does not say where it listens")?;
        // libpmix takes no client that it has not been told of, so it is safe until then.
        gate::prove(self.port)?;
        self.register_clients(proofs::NAMESPACE, &proofs::RANKS)?;
        let fault = proofs::find_fault(self.api, self.port);
        self.deregister(proofs::NAMESPACE);
        let fault = fault.map_err(|error| format!("it serves no client: {}", describe(&error)))?;
        fault.map_or(Ok(()), |fault| Err(fault.into()))
    }

    /// Tells libpmix of the node's own world, in place of all that it has from earlier programs.
    pub fn present_world(
        &mut self,
        welcome: &Welcome,
        view: &NodeView,
        greeting: Option<Greeting>,
    ) -> Result<(), String> {
        for world in self.introduced.clone() {
            self.forget(world);
        }
        self.world = welcome.world.id;
        self.introduced.insert(self.world);
        self.greeting = greeting;
        let (infos, local) = (world::own(welcome, view), view.local);
        let namespace = self.world.namespace();
        self.register(&namespace, local.len(), infos)?;
        self.register_clients(&namespace, &Vec::from_iter(local.iter().map(|local| local.rank)))
    }

    fn register_clients(&self, namespace: &str, local: &[u32]) -> Result<(), String> {
        let (uid, gid) = (crate::os::uid(), rustix::process::getgid().as_raw());
        for (index, &rank) in local.iter().enumerate() {
            let proc = pmix_proc_t { nspace: info::name(namespace.as_bytes()), rank };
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

    fn register(&self, namespace: &str, local: usize, mut infos: Infos) -> Result<(), String> {
        let name: pmix_nspace_t = info::name(namespace.as_bytes());
        let (items, count) = (infos.items.as_mut_ptr(), infos.items.len());
        // SAFETY: with no callback, libpmix is done with the array when it returns.
        let status = unsafe {
            (self.api.register_nspace)(name.as_ptr(), local as _, items, count, None, null_mut())
        };
        self.api.check("PMIx_server_register_nspace", status)
    }

    /// Reads the port from the variables that libpmix would give a rank.
    fn find_port(&self) -> Option<u16> {
        let proc = pmix_proc_t { nspace: info::name(proofs::NAMESPACE.as_bytes()), rank: 0 };
        let mut variables = null_mut();
        // SAFETY: it makes an array of strings that ends in NULL, which is left to the process's end.
        let variables = unsafe {
            (self.api.setup_fork)(&raw const proc, &raw mut variables);
            c::copy_texts(variables)
        };
        let uri = variables.iter().find(|entry| entry.starts_with(b"PMIX_SERVER_URI"))?;
        String::from_utf8_lossy(uri).rsplit(':').next()?.parse().ok()
    }

    /// Lets libpmix serve a connection that the gate has accepted. A helper is one that comes while
    /// its rank has another.
    pub fn admit(&self, stream: TcpStream, is_helper: bool) -> Result<(), String> {
        let admit = || {
            let client = remapped::correct(stream)?;
            gate::admit(if is_helper { helper::shield(client)? } else { client }, self.port)
        };
        admit().map_err(|error| explain(&self.hostname, &error))
    }

    /// Opens and closes a connection in the name of a local rank. It must be kept until libpmix has
    /// told of its loss.
    pub fn connect_and_leave(&self, rank: u32) -> Result<UnixStream, String> {
        // libpmix keeps one format for a whole world, so this must have that of the others.
        let traits = self.greeting.as_ref().map_or(&[][..], |greeting| &greeting.traits);
        let connect = || {
            let (mut ours, theirs) = UnixStream::pair()?;
            ours.write_all(&stand_in::greeting(&self.world.namespace(), rank, traits).0)?;
            ours.shutdown(Shutdown::Write)?;
            gate::admit(theirs.into(), self.port).map(|()| ours)
        };
        connect().map_err(|error| explain(&self.hostname, &error))
    }

    /// Has libpmix pass on, and not wait for, whatever names a local rank that it has lost.
    pub fn strike_out(&self, rank: u32) {
        let proc = info::to_proc(Proc { world: self.world, rank });
        // SAFETY: libpmix copies the name before it returns.
        unsafe { (self.api.deregister_client)(&raw const proc, Some(ignore), null_mut()) };
    }

    /// Tells libpmix of another world.
    pub fn introduce(&mut self, other: &WorldInfo) -> Result<(), String> {
        let node = (0..).zip(other.layout.names()).find(|(_, name)| *name == self.hostname);
        let ranks: Vec<_> =
            node.into_iter().flat_map(|(at, _)| other.layout.ranks_on(at)).collect();
        if !ranks.is_empty() {
            self.neighbours.insert(other.id, Arc::new(Neighbour::new(other.id)));
        }
        self.introduced.insert(other.id);
        self.register(&other.id.namespace(), 0, world::other(other, &ranks))
    }

    /// Gives libpmix an answer, even if what goes before that fails. A connect that succeeds must
    /// describe those of its worlds that share this node, so their stand-ins join it first.
    pub fn answer(&mut self, completion: Completion, reply: Reply) {
        let members = if let Reply::Collected { .. } = reply { completion.connects() } else { &[] };
        let worlds = BTreeSet::from_iter(members.iter().map(|member| member.world));
        let neighbours = worlds.iter().filter_map(|world| self.neighbours.get(world).cloned());
        let neighbours: Vec<_> = neighbours.collect();
        if neighbours.is_empty() {
            return completion.answer(reply);
        }
        for neighbour in &neighbours {
            neighbour.registered.call_once(|| {
                // If this fails, so does the stand-in's connection.
                let _ = self.register_clients(&neighbour.namespace, &[stand_in::RANK]);
            });
        }
        let (port, hostname) = (self.port, self.hostname.clone());
        let join = move || {
            for neighbour in neighbours {
                if let Err(error) = neighbour.join(completion.connects(), port)
                    && !neighbour.is_forgotten.load(Ordering::Acquire)
                {
                    mailbox::post(Upcall::Failed(explain(&hostname, &error)));
                }
            }
            completion.answer(reply);
        };
        if !self.joiner.submit(0, join) {
            let why = format!("cannot start a thread on {}: see `ulimit -u`", self.hostname);
            mailbox::post(Upcall::Failed(why));
        }
    }

    pub fn forget(&mut self, world: WorldId) {
        self.neighbours
            .remove(&world)
            .inspect(|old| old.is_forgotten.store(true, Ordering::Release));
        self.introduced.remove(&world);
        self.deregister(&world.namespace());
    }

    fn deregister(&self, namespace: &str) {
        let name: pmix_nspace_t = info::name(namespace.as_bytes());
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
                mailbox::post(Upcall::Provided { rank, outcome });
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
        // libpmix would give it to the tasks' next programs too.
        infos.flag(PMIX_EVENT_DO_NOT_CACHE);
        self.notify(PMIX_ERR_PROC_TERM_WO_SYNC, (lost, PMIX_RANGE_LOCAL), infos);
    }

    pub fn raise(&self, notice: &Notice) {
        let mut infos = Infos::default();
        notice.values.iter().for_each(|(key, value)| _ = infos.value(key, value));
        self.notify(notice.code, (notice.source, notice.range), infos);
    }

    fn notify(&self, code: i32, (source, range): (Proc, u8), infos: Infos) {
        let sources = vec![info::to_proc(source)];
        let (items, count, source) = (infos.items.as_ptr(), infos.items.len(), sources.as_ptr());
        let lent = completion::lend((infos, sources));
        // SAFETY: both stay alive until they are released. libpmix 6 copies neither before it returns.
        unsafe { (self.api.notify)(code, source, range, items, count, Some(release), lent) };
    }
}
