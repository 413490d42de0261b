//! The arguments on the library's line in plugstack.conf.

use crate::model::shown;
use std::path::PathBuf;
use std::time::Duration;

/// What one call may use, loading the script included.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limits {
    pub time: Duration,
    pub mebibytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { time: Duration::from_secs(10), mebibytes: 64 }
    }
}

#[derive(Debug, PartialEq)]
pub struct HookOptions {
    /// Absolute, or relative to the directory of slurm.conf.
    pub script: String,
    pub limits: Limits,
}

impl HookOptions {
    pub fn path(&self) -> PathBuf {
        crate::slurm::conf_path(&self.script)
    }

    pub fn parse<'a>(arguments: impl IntoIterator<Item = &'a str>) -> Result<Self, String> {
        let mut options = Self { script: "brood.lua".into(), limits: Limits::default() };
        for argument in arguments {
            let bad = |remedy: &str| {
                format!("bad argument `{}` in plugstack.conf: {remedy}", shown(argument.as_bytes()))
            };
            match argument.split_once('=') {
                _ if argument.starts_with('/') => options.script = argument.into(),
                Some(("script", path)) if !path.is_empty() => options.script = path.into(),
                Some(("timeout", seconds)) => {
                    let seconds = seconds.parse().ok().filter(|s| (0.1..=3600.0).contains(s));
                    let seconds = seconds.ok_or_else(|| bad("give 0.1 to 3600 seconds"))?;
                    options.limits.time = Duration::from_secs_f64(seconds);
                }
                Some(("memory", size)) => {
                    let size = size.parse().ok().filter(|size| (1..=2048).contains(size));
                    options.limits.mebibytes = size.ok_or_else(|| bad("give 1 to 2048 MiB"))?;
                }
                _ => return Err(bad("write script=PATH, timeout=SECONDS or memory=MIB")),
            }
        }
        Ok(options)
    }
}
