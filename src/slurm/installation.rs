//! How the plugin and the executable find each other, and whether they suit a Slurm.
#![forbid(unsafe_code)]

use crate::os;
use std::path::{Path, PathBuf};

pub const PLUGIN: &str = "mpi_brood.so";

/// Where `make install` puts the plugin that belongs to an executable.
pub fn plugin_of(executable: &Path) -> PathBuf {
    executable.ancestors().nth(2).unwrap_or(Path::new("/")).join("lib/slurm").join(PLUGIN)
}

/// The executable that belongs to a library: `bin/brood` under the nearest prefix.
pub fn executable_of(library: &Path) -> Option<PathBuf> {
    let library = library.canonicalize().unwrap_or_else(|_| library.into());
    let prefixes = library.ancestors().skip(2).take(3);
    prefixes.map(|prefix| prefix.join("bin/brood")).find(|path| path.is_file())
}

/// The executable that belongs to this library.
pub fn executable() -> Result<PathBuf, String> {
    let library = os::own::file().ok_or("cannot tell where the library is installed")?;
    executable_of(&library).ok_or_else(|| {
        let (library, host) = (library.display(), os::hostname());
        format!(
            "there is no bin/brood that belongs to {library} on {host}: install all of brood on \
             every node"
        )
    })
}

/// The release in what one of Slurm's programs prints for `--version`, as `22.05.8`.
pub fn release_in(output: &str) -> Option<&str> {
    output.lines().last()?.split_whitespace().nth(1)?.split('-').next()
}

#[test]
fn a_release_is_read_without_its_package_or_candidate() {
    assert_eq!(release_in("slurm-wlm 22.05.8\n"), Some("22.05.8"));
    assert_eq!(release_in("srun: a warning\nslurm 26.05.0-0rc1"), Some("26.05.0"));
    assert_eq!(release_in(""), None);
}
