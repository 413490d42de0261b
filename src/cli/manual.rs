//! `brood manual`: the man pages and shell completions, for `make install`.

use crate::os;
use clap_complete::Shell;
use std::path::Path;
use std::{fs, io};

/// Where each shell looks, under `share`.
const COMPLETIONS: [(Shell, &str, &str); 3] = [
    (Shell::Bash, "bash-completion/completions", "brood"),
    (Shell::Zsh, "zsh/site-functions", "_brood"),
    (Shell::Fish, "fish/vendor_completions.d", "brood.fish"),
];

pub fn run(whole: &clap::Command, share: &Path) -> Result<(), String> {
    // The completion scripts would offer hidden subcommands too.
    let mut command = clap::Command::new("brood")
        .version(env!("CARGO_PKG_VERSION"))
        .about(whole.get_about().cloned().unwrap_or_default())
        .subcommands(whole.get_subcommands().filter(|each| !each.is_hide_set()).cloned());
    let directory = |name| fs::create_dir_all(share.join(name)).map(|()| share.join(name));
    let mut write = || {
        clap_mangen::generate_to(command.clone(), directory("man/man1")?)?;
        for (shell, place, name) in COMPLETIONS {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command, "brood", &mut script);
            fs::write(directory(place)?.join(name), script)?;
        }
        io::Result::Ok(())
    };
    write()
        .map_err(|error| format!("cannot write to {}: {}", share.display(), os::describe(&error)))
}
