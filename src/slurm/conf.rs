//! What brood reads of slurm.conf, and its own files beside that.

use super::ffi;
use super::library::{function, take};
use crate::model::Settings;
use crate::net::munge::Munge;
use crate::net::ports;
use crate::net::rendezvous::Cluster;
use crate::os::{self, c};
use std::ffi::{CString, c_char, c_int, c_void};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

/// slurm.conf, as this process read it.
pub fn conf() -> Option<&'static ffi::slurm_conf_t> {
    // SAFETY: it is a static of this public type, which only daemons change after start-up.
    c::symbol(c"slurm_conf").map(|address| unsafe { address.cast().as_ref() })
}

/// A file beside slurm.conf, unless its path is absolute.
pub fn conf_path(file: &str) -> PathBuf {
    if file.starts_with('/') {
        return file.into();
    }
    // SAFETY: this is the function's type; it reads the name and gives a string of its own.
    let extra = unsafe {
        let call =
            function::<unsafe extern "C" fn(*const c_char) -> *mut c_char>(c"get_extra_conf_path");
        call.ok().zip(CString::new(file).ok()).and_then(|(call, name)| take(call(name.as_ptr())))
    };
    // SAFETY: the field is NULL or a string.
    let main = conf().map(|conf| PathBuf::from(unsafe { c::string(conf.slurm_conf) }));
    let path = extra.map(|path| PathBuf::from(path.to_string_lossy().as_ref()));
    let path = path.or_else(|| Some(main.as_ref()?.with_file_name(file)));
    // The controller hands out Slurm's own files, such as plugstack.conf, and none of brood's.
    let configless = path.iter().chain(&main).any(|path| is_fetched(path));
    path.filter(|path| !configless || path.exists())
        .unwrap_or_else(|| Path::new("/etc/slurm").join(file))
}

/// Whether this lies where a configless host keeps what the controller has sent: in a command's
/// memory, in slurmd's spool directory, or in that of sackd or behind slurmd's link under /run.
fn is_fetched(file: &Path) -> bool {
    let place = file.parent().unwrap_or(file);
    place.starts_with("/proc")
        || place.ends_with("conf-cache")
        || place.starts_with("/run") && place.ends_with("conf")
}

/// The site's `brood.conf`, overridden by this process's `BROOD_*` variables.
pub fn settings() -> Result<Settings, String> {
    let (mut settings, path) = (Settings::default(), conf_path("brood.conf"));
    match os::read_text_file(&path) {
        Ok(text) => settings.read_file(&text).map_err(|why| format!("{}:{why}", path.display()))?,
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
        Err(error) => {
            return Err(format!("cannot read {}: {}", path.display(), os::describe(&error)));
        }
    }
    settings.read_variables(|name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()))?;
    Ok(settings)
}

/// What the rendezvous needs of slurm.conf.
pub fn cluster() -> Result<Cluster, String> {
    let conf = conf().ok_or("Slurm's configuration is not loaded")?;
    // SAFETY: the strings are NULL or valid, and the range is NULL or two numbers.
    let (cluster, auth, range) = unsafe {
        (
            c::string(conf.cluster_name),
            c::string(conf.authinfo),
            conf.srun_port_range.cast::<[u16; 2]>().as_ref(),
        )
    };
    let socket = auth
        .split(',')
        .find_map(|item| item.strip_prefix("socket=").or(item.starts_with('/').then_some(item)));
    Ok(Cluster {
        cluster,
        slurm_user: conf.slurm_user_id,
        ports: range
            .filter(|range| range[0] > 0)
            .map_or(ports::DEFAULT_RANGE, |&[low, high]| low..=high),
        munge: Munge { socket: socket.and_then(|socket| CString::new(socket).ok()) },
    })
}

/// Whether a suspended job is in a frozen cgroup, where no part of it can act or be made to end.
pub fn freezes_suspended_jobs() -> bool {
    // SAFETY: the field is NULL or a string.
    conf().is_some_and(|conf| unsafe { c::string(conf.proctrack_type) }.contains("cgroup"))
}

pub fn has_task_plugin(name: &str) -> bool {
    // SAFETY: the field is NULL or a string.
    conf().is_some_and(|conf| unsafe { c::string(conf.task_plugin) }.contains(name))
}

/// The name of the cluster that `-M` has chosen for this process, if any.
pub fn chosen_cluster() -> Option<String> {
    let record = c::symbol(c"working_cluster_rec")?;
    // SAFETY: the shim expects that variable, and gives NULL or a string.
    unsafe { c::text(ffi::shim_cluster_name(record.as_ptr())) }?.to_str().ok().map(String::from)
}

/// The address at which Slurm reaches a node: its `NodeAddr`. This may wait for DNS.
pub fn node_address(name: &str) -> Option<IpAddr> {
    type Get = unsafe extern "C" fn(*const c_char, *mut c_void, u16) -> c_int;
    let name = CString::new(name).ok()?;
    // SAFETY: this is the function's type, and on success it has filled in a sockaddr_storage.
    let (_, address) = unsafe {
        let get = function::<Get>(c"slurm_conf_get_addr").ok()?;
        socket2::SockAddr::try_init(|storage, _| match get(name.as_ptr(), storage.cast(), 0) {
            0 => Ok(()),
            _ => Err(std::io::ErrorKind::NotFound.into()),
        })
    }
    .ok()?;
    Some(address.as_socket()?.ip().to_canonical()).filter(|address| !address.is_unspecified())
}

/// The cluster's name and SlurmUser's uid, if this is one of Slurm's processes.
pub fn name_and_admin() -> Option<(String, u32)> {
    // SAFETY: the name is NULL or a string.
    conf().map(|conf| (unsafe { c::string(conf.cluster_name) }, conf.slurm_user_id))
}

#[test]
fn the_copies_of_a_configless_host_are_told_from_a_sites_files() {
    let fetched = |file| is_fetched(Path::new(file));
    assert!(fetched("/proc/71/fd/3") && fetched("/var/spool/slurmd/conf-cache/slurm.conf"));
    assert!(fetched("/run/slurm/conf/slurm.conf") && fetched("/run/slurm-one/conf/slurm.conf"));
    assert!(!fetched("/etc/slurm/slurm.conf") && !fetched("/opt/slurm/conf/slurm.conf"));
}
