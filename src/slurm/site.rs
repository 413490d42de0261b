//! The little that brood needs of a site's configuration, and its own files beside that.
#![forbid(unsafe_code)]

use crate::model::Settings;
use crate::net::munge::Munge;
use crate::net::ports;
use crate::net::rendezvous::Cluster;
use crate::os;
use std::ffi::CString;
use std::path::{Path, PathBuf};

pub const SETTINGS_FILE: &str = "brood.conf";

pub struct Site {
    pub cluster: Cluster,
    /// Whether a suspended job is in a frozen cgroup, where no part of it can act or be made to end.
    pub freezes_suspended_jobs: bool,
    /// Where `brood.conf` would be.
    pub settings_file: Option<PathBuf>,
}

impl Site {
    /// This host by itself. Each user has a cluster of their own there.
    pub fn local() -> Self {
        let cluster = Cluster {
            cluster: format!("local-{}", os::uid()),
            slurm_user: 0,
            ports: ports::DEFAULT_RANGE,
            munge: Munge::default(),
        };
        Self { cluster, freezes_suspended_jobs: false, settings_file: None }
    }

    /// The site's `brood.conf`, overridden by this process's `BROOD_*` variables.
    pub fn settings(&self) -> Result<Settings, String> {
        let mut settings = Settings::default();
        if let Some(path) = &self.settings_file {
            let name = path.display();
            match os::read_text_file(path) {
                Ok(text) => settings.read_file(&text).map_err(|why| format!("{name}:{why}"))?,
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
                Err(error) => return Err(format!("cannot read {name}: {}", os::describe(&error))),
            }
        }
        settings
            .read_variables(|name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()))?;
        Ok(settings)
    }
}

/// The munged that `AuthInfo` names.
pub(super) fn munge(auth_info: &str) -> Munge {
    let socket = auth_info
        .split(',')
        .find_map(|item| item.strip_prefix("socket=").or(item.starts_with('/').then_some(item)));
    Munge { socket: socket.and_then(|socket| CString::new(socket).ok()) }
}

/// Where one of brood's files is, given where it would be `beside` the `main` file, slurm.conf.
/// The controller hands out Slurm's own files, such as plugstack.conf, and none of brood's.
pub(super) fn own_file(file: &str, beside: Option<PathBuf>, main: Option<&Path>) -> PathBuf {
    let configless = beside.as_deref().into_iter().chain(main).any(is_fetched);
    beside
        .filter(|path| !configless || path.exists())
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

#[test]
fn the_copies_of_a_configless_host_are_told_from_a_sites_files() {
    let fetched = |file| is_fetched(Path::new(file));
    assert!(fetched("/proc/71/fd/3") && fetched("/var/spool/slurmd/conf-cache/slurm.conf"));
    assert!(fetched("/run/slurm/conf/slurm.conf") && fetched("/run/slurm-one/conf/slurm.conf"));
    assert!(!fetched("/etc/slurm/slurm.conf") && !fetched("/opt/slurm/conf/slurm.conf"));
}
