//! The libpmix that the wheel carries, for hosts that have none that will do.

use std::path::{Path, PathBuf};

fn home() -> Option<PathBuf> {
    Some(std::env::current_exe().ok()?.parent()?.parent()?.join("lib/brood/pmix"))
}

/// Absent unless this executable is the wheel's.
pub fn library() -> Option<PathBuf> {
    Some(home()?.join("lib/libpmix.so.2")).filter(|path| path.is_file())
}

/// The variables with which it finds its own plugins and messages, if it is the one that is `loaded`.
/// The user's may name those of the ranks' older libpmix.
pub fn variables(loaded: &Path) -> Vec<(&'static str, PathBuf)> {
    let Some(home) = home().filter(|home| loaded.starts_with(home)) else { return Vec::new() };
    vec![
        ("PMIX_LIBDIR", home.join("lib")),
        ("PMIX_DATADIR", home.join("share")),
        ("PMIX_MCA_mca_base_component_path", home.join("lib/pmix")),
        ("PMIX_PREFIX", home),
    ]
}
