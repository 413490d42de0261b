//! `brood hooks`: tools for a site's Lua script.

use crate::hooks::{Hook, Limits, Script, Site, Trust};
use crate::os;
use std::io::Write;
use std::path::{Path, PathBuf};

/// Work with a site's Lua hooks
#[derive(clap::Args)]
pub struct Options {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Load a script and report its faults; needs no cluster
    ///
    /// Runs the script's top level, as you and within the default limits, but none of its hooks.
    /// Exits with 1 if a step would fail on loading it.
    Check {
        /// The Lua script
        file: PathBuf,
    },
}

pub fn run(options: &Options) -> Result<(), String> {
    let Command::Check { file } = &options.command;
    let hooks = check(file)?;
    writeln!(std::io::stdout(), "{}: ok, with {}", file.display(), hooks.join(", "))
        .map_err(|error| format!("cannot write the report: {}", os::describe(&error)))
}

/// The hooks that the script defines.
fn check(path: &Path) -> Result<Vec<&'static str>, String> {
    let name = path.display();
    let site = || Site { cluster: Some("cluster".into()), codes: crate::slurm::spank::codes() };
    let script = Script::read(path.into(), Limits::default(), Trust::Anyone, site)?;
    let script = script.ok_or_else(|| format!("{name} does not exist"))?;
    let mut defined = script.inspect(|_, text| eprintln!("lua: {text}"))?;
    defined.sort();

    let known = Hook::REQUIRED.into_iter().chain(Hook::OPTIONAL).map(Hook::name);
    let hooks: Vec<_> = known.filter(|hook| defined.iter().any(|name| name == hook)).collect();
    for stray in defined.iter().filter(|name| !hooks.contains(&name.as_str())) {
        os::say(&format!("warning: {name}: {stray} is not the name of a hook"));
    }
    // Only a warning: a script is usually checked before it is installed, and SlurmUser is unknown.
    if let Err(weakness) = Trust::Admins(0).check(path) {
        os::say(&format!("warning: as it stands, {weakness}"));
    }
    Ok(hooks)
}
