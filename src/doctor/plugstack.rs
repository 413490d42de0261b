//! The library's line in plugstack.conf, and the Lua script that it leads to.

use super::host::Config;
use super::{Finding, failure, warning};
use crate::hooks::{HookOptions, Script};
use crate::os;
use crate::slurm::{self, installation::PLUGIN};
use std::path::{Path, PathBuf};

/// How deep `include` is followed, in case a file includes itself.
const MOST_INCLUDES: u32 = 8;

pub struct Line {
    file: PathBuf,
    required: bool,
    library: PathBuf,
    arguments: Vec<String>,
}

fn main_file(config: &Config) -> PathBuf {
    // On a configless host, libslurm keeps what it has fetched in files that have no directory.
    let descriptors = os::procfs::descriptors().unwrap_or_default().into_iter();
    let mut open = descriptors.map(|fd| PathBuf::from(format!("/proc/self/fd/{fd}")));
    let is_fetched = |link: PathBuf| link.to_string_lossy().starts_with("/memfd:plugstack.conf");
    open.find(|path| path.read_link().is_ok_and(is_fetched)).unwrap_or_else(|| {
        slurm::conf_path(config.get("PlugStackConfig").unwrap_or("plugstack.conf"))
    })
}

impl Line {
    pub fn find(config: &Config) -> Option<Self> {
        Self::search(&main_file(config), MOST_INCLUDES)
    }

    fn search(file: &Path, depth: u32) -> Option<Self> {
        let text = os::read_text_file(file).ok()?;
        String::from_utf8_lossy(&text).lines().find_map(|line| {
            let mut words = line.split('#').next()?.split_whitespace();
            let (keyword, path) = (words.next()?, Path::new(words.next()?));
            if keyword == "include" {
                let (pattern, depth) = (file.with_file_name(path), depth.checked_sub(1)?);
                let mut files = glob::glob(pattern.to_str()?).ok()?.flatten();
                return files.find_map(|file| Self::search(&file, depth));
            }
            path.ends_with(PLUGIN).then(|| Self {
                file: file.into(),
                required: keyword == "required",
                library: path.into(),
                arguments: words.map(str::to_owned).collect(),
            })
        })
    }

    /// Loads the script as slurmstepd would, but as this user.
    pub fn script(&self, config: &Config) -> Finding {
        let options = HookOptions::parse(self.arguments.iter().map(String::as_str));
        let options =
            options.map_err(|why| failure(why, format!("edit {}", self.file.display())))?;
        let name = options.path().display().to_string();
        let broken = |why| failure(why, format!("correct it, and try `brood hooks check {name}`"));
        let for_root = config.get("SlurmdUser").is_none_or(|user| user.ends_with("(0)"));
        let Some(script) = Script::configured(&options, for_root).map_err(broken)? else {
            return Ok(format!("{name} is absent, so there are no hooks"));
        };
        script.inspect(|_, _| {}).map_err(broken)?;
        Ok(format!("{name} loads"))
    }
}

pub fn check(line: Option<&Line>, config: &Config, plugin: &Path) -> Finding {
    let wanted = format!("`optional {}`", plugin.display());
    let Some(Line { file, required, library, .. }) = line else {
        return Err(warning(
            "brood has no line: Lua hooks are off, and a step may take a second longer to end",
            format!("add {wanted} to {} on every host", main_file(config).display()),
        ));
    };
    let (file, fix) = (file.display(), format!("change the line to {wanted}"));
    // A relative name is looked up in PluginDir, as the MPI plugin is.
    if library.is_absolute() && library.canonicalize().ok() != plugin.canonicalize().ok() {
        let what = format!("{file} names {}, which is not the MPI plugin", library.display());
        return Err(failure(what, fix));
    }
    if *required {
        let what = format!("{file} says `required`: slurmd would not start after Slurm's upgrade");
        return Err(warning(what, fix));
    }
    Ok(format!("{file} lists the plugin"))
}
