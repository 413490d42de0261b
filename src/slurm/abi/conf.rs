//! What brood reads of slurm.conf.

use super::ffi;
use super::library::{function, take};
use crate::model::Proctrack;
use crate::net::ports;
use crate::net::rendezvous::Cluster;
use crate::os::c;
use crate::slurm::site::{self, Site};
use std::ffi::{CString, c_char, c_int, c_void};
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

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
    site::own_file(file, path, main.as_deref())
}

/// Absent unless this process has read slurm.conf.
pub fn loaded_site() -> Option<Site> {
    let conf = conf()?;
    // SAFETY: the strings are NULL or valid, and the range is NULL or two numbers.
    let (cluster, auth, tracker, range) = unsafe {
        (
            c::string(conf.cluster_name),
            c::string(conf.authinfo),
            c::string(conf.proctrack_type),
            conf.srun_port_range.cast::<[u16; 2]>().as_ref(),
        )
    };
    let ports = range.filter(|range| range[0] > 0).map(|&[low, high]| low..=high);
    Some(Site {
        cluster: Cluster {
            cluster,
            slurm_user: conf.slurm_user_id,
            ports: ports.unwrap_or(ports::DEFAULT_RANGE),
            munge: site::munge(&auth),
        },
        proctrack: Proctrack::parse(&tracker),
        kill_wait: Duration::from_secs(conf.kill_wait.into()),
        settings_file: Some(conf_path(site::SETTINGS_FILE).into()),
    })
}

pub fn has_task_plugin(name: &str) -> bool {
    // SAFETY: the field is NULL or a string.
    conf().is_some_and(|conf| unsafe { c::string(conf.task_plugin) }.contains(name))
}

/// Whether a process that leaves its task's process group is lost to Slurm.
pub fn tracks_only_process_groups() -> bool {
    // SAFETY: the field is NULL or a string.
    conf().is_some_and(|conf| unsafe { c::string(conf.proctrack_type) }.contains("pgid"))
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
