//! Which Slurm has loaded this library.
//!
//! A version has a release and a patch level: 24.11.5 is patch level 5 of release 24.11. Nothing
//! that brood reads changes within a release, so one build serves all of its patch levels.

use super::conf;
use super::library::function;
use crate::os::c;
use libloading::os::unix::{Library, RTLD_LAZY, RTLD_LOCAL};
use std::ffi::c_long;
use std::path::Path;

/// A plugin that every installation of every release has, and that needs no other library.
const STOCK_PLUGIN: &str = "hash_k12.so";

/// The version of the Slurm in this process, in the form of `SLURM_VERSION_NUMBER`. Absent if
/// there is none, or if its release is not that of the version `built`.
///
/// No function of Slurm's tells its patch level, but each of its own plugins states it.
pub fn running_version(built: u32) -> Option<u32> {
    // Another release has another slurm_conf, which must not be read.
    if !has_our_interface() {
        return None;
    }
    // SAFETY: the field is NULL or a string.
    let directories = unsafe { c::string(conf()?.plugindir) };
    let absolute = directories.split(':').map(Path::new).filter(|path| path.is_absolute());
    let mut versions = absolute.filter_map(|path| version_of_plugin(&path.join(STOCK_PLUGIN)));
    versions.find(|version| version >> 8 == built >> 8)
}

/// Each release raises the major number of libslurm, and no patch level does.
fn has_our_interface() -> bool {
    // SAFETY: this is the function's type in every release, and it only returns a constant.
    let api = unsafe {
        function::<unsafe extern "C" fn() -> c_long>(c"slurm_api_version").map(|call| call())
    };
    api.is_ok_and(|api| (api >> 16).to_string() == env!("BROOD_SLURM_API"))
}

fn version_of_plugin(path: &Path) -> Option<u32> {
    // SAFETY: Slurm opens this file in the same way, and loading it runs none of its functions.
    // The symbol is a number, which is copied while the file is still open.
    unsafe {
        let plugin = Library::open(Some(path), RTLD_LAZY | RTLD_LOCAL).ok()?;
        plugin.get::<*const u32>("plugin_version").ok()?.as_ref().copied()
    }
}
