//! The settings of `brood.conf`, each of which a `BROOD_*` variable overrides for one job.

use super::mpi::Dialect;
use super::text::{lines, shown};
use serde::{Deserialize, Serialize};
use std::time::Duration;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub oversubscribe: Oversubscribe,
    pub universe_size: Option<u32>,
    /// The most children of a node in the tree that carries fences.
    pub fanout: u32,
    pub spawn_timeout: Duration,
    pub start_timeout: Duration,
    pub modex_timeout: Duration,
    pub suspend_grace: Duration,
    pub pmix_library: Option<String>,
    /// The largest world in which libpmix is told where every rank runs.
    pub pmix_map_size: u32,
    /// The words to put before each spawned program.
    pub spawn_wrapper: Vec<String>,
    pub trace: Trace,
    pub launcher: LauncherKind,
    /// Absent for the default, which differs between `srun` and `brood run`.
    pub pmi: Option<Pmi>,
    pub on_failure: OnFailure,
    /// Whether the ranks' stacks are printed at the job's time limit.
    pub stacks: bool,
    /// Not the user's to set: a parallel debugger has started `brood run`, and the first world's
    /// ranks stop for it.
    pub is_debugged: bool,
    /// Nor is this: the launcher that `mpiexec` stands in for.
    pub dialect: Option<Dialect>,
    pub grace: Grace,
}

/// What a run or a spawn does when too few slots are free.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Oversubscribe {
    /// It shares the least loaded.
    Yes,
    /// It fails.
    No,
    Wait,
}

impl From<bool> for Oversubscribe {
    fn from(is_allowed: bool) -> Self {
        if is_allowed { Self::Yes } else { Self::No }
    }
}

/// How long ranks have to save their work, between SIGTERM and SIGKILL.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grace {
    /// When only `brood run` was signalled.
    pub own: Duration,
    /// When Slurm ends the job: the `KillWait` of slurm.conf.
    pub of_slurm: Duration,
}

impl Grace {
    /// Slurm's.
    pub const DEFAULT: Duration = Duration::from_secs(30);
}

/// How Slurm knows the processes of a step: the `ProctrackType` of slurm.conf.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Proctrack {
    Cgroup,
    /// By their process group.
    Group,
    /// As the descendants of slurmstepd, which is how `linuxproc` does it.
    Descendants,
}

impl Proctrack {
    pub fn parse(name: &str) -> Self {
        match name.rsplit('/').next() {
            Some("cgroup") => Self::Cgroup,
            Some("pgid") => Self::Group,
            _ => Self::Descendants,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Cgroup => "cgroup",
            Self::Group => "pgid",
            Self::Descendants => "linuxproc",
        }
    }
}

/// Who else ends when a rank dies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum OnFailure {
    /// All connected worlds.
    #[default]
    Family,
    /// Its own world, and that world's descendants.
    World,
    /// Nobody.
    Continue,
}

impl OnFailure {
    pub const VARIABLE: &str = "BROOD_ON_FAILURE";

    /// The error says what is expected instead.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        match text.to_ascii_lowercase().as_str() {
            "family" => Ok(Self::Family),
            "world" => Ok(Self::World),
            "continue" => Ok(Self::Continue),
            _ => Err("family, world or continue"),
        }
    }
}

/// What makes the worlds that are spawned under `srun`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum LauncherKind {
    Step,
    Fork,
}

/// How a rank's PMI client reaches its node server.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Pmi {
    /// `PMI_FD`, which is lost behind a wrapper that closes descriptors.
    Descriptor,
    /// `PMI_PORT`, which clients try only if there is no `PMI_FD`.
    Port,
    /// The port, but for a command that knows only the descriptor.
    ByCommand,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Trace {
    Off,
    Stderr,
    /// A timeline for Perfetto.
    File(String),
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            oversubscribe: Oversubscribe::Yes,
            universe_size: None,
            fanout: 16,
            spawn_timeout: Duration::from_secs(120),
            start_timeout: Duration::from_secs(300),
            modex_timeout: Duration::from_secs(60),
            suspend_grace: Duration::from_secs(2),
            pmix_library: None,
            pmix_map_size: 8192,
            spawn_wrapper: Vec::new(),
            trace: Trace::Off,
            launcher: LauncherKind::Step,
            pmi: None,
            on_failure: OnFailure::Family,
            stacks: false,
            is_debugged: false,
            dialect: None,
            grace: Grace { own: Grace::DEFAULT, of_slurm: Grace::DEFAULT },
        }
    }
}

/// Stores a value, or says what is expected instead.
type Setter = fn(&mut Settings, &str) -> Result<(), &'static str>;

/// Each setting's key, variable and parser.
const TABLE: [(&str, &str, Setter); 16] = [
    ("Oversubscribe", "BROOD_OVERSUBSCRIBE", |s, text| {
        s.oversubscribe = match switch(text) {
            Ok(is_allowed) => is_allowed.into(),
            Err(_) if text.eq_ignore_ascii_case("wait") => Oversubscribe::Wait,
            Err(_) => return Err("yes, no or wait"),
        };
        Ok(())
    }),
    ("UniverseSize", "BROOD_UNIVERSE_SIZE", |s, text| {
        let size = text.parse().ok().filter(|size| (1..=i32::MAX as u32).contains(size));
        size.map(|_| s.universe_size = size).ok_or("a whole number from 1 to 2147483647")
    }),
    ("Fanout", "BROOD_FANOUT", |s, text| {
        let width = text.parse().ok().filter(|&width| width >= 2);
        width.map(|width| s.fanout = width).ok_or("a whole number of 2 or more")
    }),
    ("SpawnTimeout", "BROOD_SPAWN_TIMEOUT", |s, text| {
        timeout(text).map(|time| s.spawn_timeout = time)
    }),
    ("StartTimeout", "BROOD_START_TIMEOUT", |s, text| {
        timeout(text).map(|time| s.start_timeout = time)
    }),
    ("ModexTimeout", "BROOD_MODEX_TIMEOUT", |s, text| {
        timeout(text).map(|time| s.modex_timeout = time)
    }),
    ("SuspendGrace", "BROOD_SUSPEND_GRACE", |s, text| {
        seconds(text).map(|time| s.suspend_grace = time)
    }),
    ("KillWait", "BROOD_KILL_WAIT", |s, text| seconds(text).map(|time| s.grace.own = time)),
    ("PmixLibrary", "BROOD_PMIX_LIBRARY", |s, text| {
        let path = (!text.is_empty()).then(|| text.to_owned());
        path.map(|path| s.pmix_library = Some(path)).ok_or("the path of libpmix.so")
    }),
    ("PmixMapSize", "BROOD_PMIX_MAP_SIZE", |s, text| {
        text.parse().map(|size| s.pmix_map_size = size).or(Err("a whole number of ranks"))
    }),
    ("SpawnWrapper", "BROOD_SPAWN_WRAPPER", |s, text| {
        let words = if text == "none" { Some(Vec::new()) } else { shlex::split(text) };
        words.map(|words| s.spawn_wrapper = words).ok_or("a command whose quotes are closed")
    }),
    ("Trace", "BROOD_TRACE", |s, text| {
        s.trace = match switch(text) {
            Ok(false) => Trace::Off,
            Ok(true) => Trace::Stderr,
            Err(_) if text.to_ascii_lowercase().ends_with(".json") => Trace::File(text.to_owned()),
            Err(_) => return Err("0, 1 or a file name that ends in .json"),
        };
        Ok(())
    }),
    ("Stacks", "BROOD_STACKS", |s, text| switch(text).map(|on| s.stacks = on)),
    ("Launcher", "BROOD_LAUNCHER", |s, text| {
        s.launcher = match text.to_ascii_lowercase().as_str() {
            "step" => LauncherKind::Step,
            "fork" => LauncherKind::Fork,
            _ => return Err("step or fork"),
        };
        Ok(())
    }),
    ("Pmi", "BROOD_PMI", |s, text| {
        s.pmi = Some(match text.to_ascii_lowercase().as_str() {
            "fd" => Pmi::Descriptor,
            "port" => Pmi::Port,
            _ => return Err("fd or port"),
        });
        Ok(())
    }),
    ("OnFailure", OnFailure::VARIABLE, |s, text| {
        OnFailure::parse(text).map(|rule| s.on_failure = rule)
    }),
];

fn switch(text: &str) -> Result<bool, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "yes" | "true" | "on" => Ok(true),
        "0" | "no" | "false" | "off" => Ok(false),
        _ => Err("yes or no (1 or 0)"),
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let number = text.parse().ok().filter(|number| (0.0..=1e7).contains(number));
    number.map(Duration::from_secs_f64).ok_or("seconds, as a number from 0 to 10000000")
}

fn timeout(text: &str) -> Result<Duration, &'static str> {
    let time = seconds(text).ok().filter(|time| !time.is_zero());
    time.ok_or("seconds, as a number above 0 and up to 10000000")
}

impl Settings {
    /// Whether the other ranks run on when one dies.
    pub fn continues(&self) -> bool {
        self.on_failure == OnFailure::Continue
    }

    /// Applies a file in the style of `slurm.conf`: `Key=Value` in any letter case, `#` comments
    /// and optional double quotes. An error starts with the line's number.
    pub fn read_file(&mut self, text: &[u8]) -> Result<(), String> {
        for (number, line) in (1..).zip(lines(&String::from_utf8_lossy(text))) {
            self.read_line(line).map_err(|why| format!("{number}: {why}"))?;
        }
        Ok(())
    }

    fn read_line(&mut self, line: &str) -> Result<(), String> {
        if line.contains('\0') {
            return Err("this is not UTF-8 text: save the file as UTF-8".into());
        }
        let mut quoted = false;
        let comment = line.find(|c| {
            quoted ^= c == '"';
            c == '#' && !quoted
        });
        let mut rest = line[..comment.unwrap_or(line.len())].trim();
        while !rest.is_empty() {
            let bad = |why: &str| format!("`{}` {why}", shown(rest.as_bytes()));
            let not_a_pair =
                || bad("is not Key=Value: put a value that has spaces in double quotes");
            let (key, after) = rest.split_once('=').ok_or_else(not_a_pair)?;
            let after = after.trim_start();
            let (value, after) = match after.strip_prefix('"') {
                Some(inner) => inner.split_once('"').ok_or_else(|| bad("lacks a closing quote"))?,
                None => after.split_once(char::is_whitespace).unwrap_or((after, "")),
            };
            let key = key.trim();
            let Some((name, _, set)) = TABLE.iter().find(|row| row.0.eq_ignore_ascii_case(key))
            else {
                let (key, known) = (shown(key.as_bytes()), TABLE.map(|row| row.0).join(", "));
                return Err(format!("unknown setting `{key}`: the settings are {known}"));
            };
            self.set(name, *set, value)?;
            rest = after.trim_start();
        }
        Ok(())
    }

    /// Applies the `BROOD_*` variables. An empty one counts as unset.
    pub fn read_variables(&mut self, get: impl Fn(&str) -> Option<String>) -> Result<(), String> {
        for (_, variable, set) in TABLE {
            if let Some(value) = get(variable).filter(|value| !value.trim().is_empty()) {
                self.set(variable, set, value.trim())?;
            }
        }
        Ok(())
    }

    fn set(&mut self, name: &str, set: Setter, value: &str) -> Result<(), String> {
        set(self, value).map_err(|wanted| {
            format!("{name}={} is not valid: give {wanted}", shown(value.as_bytes()))
        })
    }
}
