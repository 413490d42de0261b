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

/// The version in what one of Slurm's programs prints for `--version`, as `22.05.8`.
pub fn version_in(output: &str) -> Option<&str> {
    output.lines().last()?.split_whitespace().nth(1)?.split('-').next()
}

/// A version without its patch level, as `22.05`.
pub fn release_of(version: &str) -> &str {
    version.match_indices('.').nth(1).map_or(version, |(end, _)| &version[..end])
}

/// Where libslurm may be, best first. It loads only plugins of its own patch level, so the one
/// beside the user's `srun` comes before the one that brood was built with. If that `srun` has only
/// another release's, so has the cluster, and none will do.
pub fn libslurm_places(name: &str) -> Vec<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let srun =
        std::env::split_paths(&path).find_map(|place| place.join("srun").canonicalize().ok());
    let multiarch = format!("lib/{}-linux-gnu", std::env::consts::ARCH);
    let directories = |prefix: &Path| ["lib", "lib64", &multiarch].map(|lib| prefix.join(lib));
    let users = srun.as_deref().and_then(|srun| srun.ancestors().nth(2)).map(directories);
    let users = Vec::from_iter(users.into_iter().flatten());
    if !users.iter().any(|place| place.join(name).exists()) && users.iter().any(has_libslurm) {
        return Vec::new();
    }
    let built = directories(Path::new(env!("BROOD_SLURM_PREFIX")));
    users.into_iter().chain(built).map(|place| place.join(name)).chain([name.into()]).collect()
}

fn has_libslurm(directory: impl AsRef<Path>) -> bool {
    let mut files = std::fs::read_dir(directory).into_iter().flatten().flatten();
    files.any(|file| file.file_name().as_encoded_bytes().starts_with(b"libslurm.so."))
}

#[test]
fn a_version_is_read_without_its_package_or_candidate() {
    assert_eq!(version_in("slurm-wlm 22.05.8\n"), Some("22.05.8"));
    assert_eq!(version_in("srun: a warning\nslurm 26.05.0-0rc1"), Some("26.05.0"));
    assert_eq!(version_in(""), None);
}

#[test]
fn a_release_is_a_version_without_its_patch_level() {
    assert_eq!(
        ["22.05.11", "22.05", "22.05.8.1", ""].map(release_of),
        ["22.05", "22.05", "22.05", ""]
    );
}
