//! The little that brood needs of a site's configuration, and its own files beside that.
#![forbid(unsafe_code)]

use crate::model::{Grace, Proctrack, Settings};
use crate::net::munge::Munge;
use crate::net::ports;
use crate::net::rendezvous::Cluster;
use crate::os;
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::ffi::{CString, OsString};
use std::path::{Path, PathBuf};
use std::time::Duration;

pub const SETTINGS_FILE: &str = "brood.conf";

/// What [`Site::from_file`] reads of slurm.conf.
const READ_KEYS: [&str; 5] =
    ["slurmuser", "srunportrange", "authinfo", "proctracktype", "killwait"];

#[derive(Clone, Serialize, Deserialize)]
pub struct Site {
    pub cluster: Cluster,
    pub proctrack: Proctrack,
    pub kill_wait: Duration,
    /// Where `brood.conf` would be.
    pub settings_file: Option<OsString>,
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
        Self {
            cluster,
            proctrack: Proctrack::Descendants,
            kill_wait: Duration::ZERO,
            settings_file: None,
        }
    }

    /// Whether a suspended job is in a frozen cgroup, where no part of it can act or be made to end.
    pub fn freezes_suspended_jobs(&self) -> bool {
        self.proctrack == Proctrack::Cgroup
    }

    /// That of this process's job, if its slurm.conf is at hand and plain. Asking the controller
    /// instead would add a twentieth to the time of a launch.
    pub fn from_file() -> Option<Self> {
        let path = PathBuf::from(std::env::var_os("SLURM_CONF")?);
        let text = String::from_utf8_lossy(&os::read_text_file(&path).ok()?).into_owned();
        let pairs = plain_pairs(&text)?;
        let value = |key: &str, default| pairs.get(key).copied().unwrap_or(default);
        Some(Self {
            cluster: Cluster {
                cluster: std::env::var("SLURM_CLUSTER_NAME").ok()?,
                slurm_user: os::user_id(value("slurmuser", "root"))?,
                ports: ports::parse_range(value("srunportrange", ""))
                    .unwrap_or(ports::DEFAULT_RANGE),
                munge: munge(value("authinfo", "")),
            },
            proctrack: Proctrack::parse(value("proctracktype", "cgroup")),
            kill_wait: kill_wait(value("killwait", "")),
            settings_file: Some(settings_beside(&path)),
        })
    }

    /// The site's `brood.conf`, overridden by this process's `BROOD_*` variables.
    pub fn settings(&self) -> Result<Settings, String> {
        let mut settings = Settings::default();
        settings.grace.of_slurm = self.kill_wait;
        if let Some(path) = self.settings_file.as_deref().map(Path::new) {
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

/// The `Key=Value` pairs of a slurm.conf, with the keys in lower case. Absent if it includes another
/// file, or has a word that only Slurm is sure to read rightly.
fn plain_pairs(text: &str) -> Option<HashMap<String, &str>> {
    let lines = text.lines().filter_map(|line| line.split('#').next());
    let mut pairs = HashMap::new();
    for word in lines.flat_map(str::split_whitespace) {
        let key = word.split('=').next()?.to_ascii_lowercase();
        if key == "include" || READ_KEYS.contains(&key.as_str()) {
            let (_, value) = word.split_once('=')?;
            let is_plain = !value.is_empty() && !value.contains(['"', '\\']);
            pairs.insert(key, is_plain.then_some(value)?);
        }
    }
    Some(pairs)
}

/// Reads `30`, which Slurm shows as `30 sec`.
pub(super) fn kill_wait(text: &str) -> Duration {
    text.trim_end_matches(" sec").parse().map_or(Grace::DEFAULT, Duration::from_secs)
}

/// The munged that `AuthInfo` names.
pub(super) fn munge(auth_info: &str) -> Munge {
    let socket = auth_info
        .split(',')
        .find_map(|item| item.strip_prefix("socket=").or(item.starts_with('/').then_some(item)));
    Munge { socket: socket.and_then(|socket| CString::new(socket).ok()) }
}

pub(super) fn settings_beside(main: &Path) -> OsString {
    own_file(SETTINGS_FILE, Some(main.with_file_name(SETTINGS_FILE)), None).into()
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

#[test]
fn only_a_plain_file_is_read_without_slurm() {
    let pairs = plain_pairs("A=b SrunPortRange=60-63 # SlurmUser=x\r\n  slurmuser=me\n").unwrap();
    assert_eq!((pairs["srunportrange"], pairs["slurmuser"], pairs.len()), ("60-63", "me", 2));
    for text in ["Include more.conf", "SlurmUser = me", "SlurmUser= me", "AuthInfo=\"a b\""] {
        assert_eq!(plain_pairs(text), None, "{text}");
    }
}
