//! Slurm's functions, from the process that loaded this library or from libslurm.

use super::{RELEASE, installation};
use crate::os::{self, c};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};
use once_cell::sync::OnceCell;
use std::ffi::{CStr, CString, c_char, c_void};
use std::path::PathBuf;
use std::ptr::NonNull;

pub fn required(name: &CStr) -> Result<NonNull<c_void>, String> {
    c::symbol(name).ok_or_else(|| format!("Slurm's {} is not loaded", name.to_string_lossy()))
}

/// One of Slurm's functions.
///
/// # Safety
/// `F` must be the function's pointer type.
pub unsafe fn function<F: Copy>(name: &CStr) -> Result<F, String> {
    // SAFETY: the caller's promise.
    required(name).map(|address| unsafe { std::mem::transmute_copy(&address) })
}

/// Takes a string that Slurm allocated for its caller.
///
/// # Safety
/// `pointer` must be NULL, or a C string from `xmalloc` that nothing else frees.
pub unsafe fn take(mut pointer: *mut c_char) -> Option<CString> {
    // SAFETY: the caller's promise; xfree takes the address of the pointer.
    unsafe {
        let copy = c::text(pointer).map(CStr::to_owned);
        if let Ok(free) = function::<unsafe extern "C" fn(*mut *mut c_char)>(c"slurm_xfree") {
            free(&raw mut pointer);
        }
        copy
    }
}

/// Loads libslurm into the `brood` executable. If Slurm cannot read its configuration, it says so
/// and ends the process, with `failure` as the status.
pub fn load(failure: u8) -> Result<(), String> {
    static LIBRARY: OnceCell<Library> = OnceCell::new();
    let open = || {
        let name = concat!("libslurm.so.", env!("BROOD_SLURM_API"));
        let mut places = installation::libslurm_places(name).into_iter();
        // SAFETY: libslurm's initialisers are meant for any program. Its plugins need its symbols.
        let open =
            |path: PathBuf| unsafe { Library::open(Some(&path), RTLD_LAZY | RTLD_GLOBAL) }.ok();
        let library = places.find_map(open).ok_or_else(|| {
            format!(
                "cannot load {name}: this brood was built for Slurm {RELEASE}; rebuild it for yours"
            )
        })?;
        // SAFETY: this is slurm_init's type, and NULL asks for the default configuration.
        let init = unsafe { function::<unsafe extern "C" fn(*const c_char)>(c"slurm_init")? };
        // SAFETY: as above.
        os::own::exiting_with(failure, || unsafe { init(std::ptr::null()) });
        Ok(library)
    };
    LIBRARY.get_or_try_init(open).map(drop)
}
