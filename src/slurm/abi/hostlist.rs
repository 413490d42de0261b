//! Host ranges, which only Slurm's own code is sure to read as Slurm does.

use super::library::function;
use crate::os::c;
use std::ffi::{CString, c_char, c_void};
use std::ptr::NonNull;

type List = *mut c_void;
type Create = unsafe extern "C" fn(*const c_char) -> List;
type Shift = unsafe extern "C" fn(List) -> *mut c_char;
type Destroy = unsafe extern "C" fn(List);

/// Whether this process has Slurm's code for it.
pub fn can_expand_hosts() -> bool {
    c::symbol(c"slurm_hostlist_create").is_some()
}

/// The names in a host list such as `n[1-4],gpu7`.
pub fn expand_hosts(list: &str) -> Option<Vec<String>> {
    let list = CString::new(list).ok()?;
    // SAFETY: these are the functions' types; each name is from malloc, and the list is not used
    // after it is destroyed.
    unsafe {
        let create = function::<Create>(c"slurm_hostlist_create").ok()?;
        let shift = function::<Shift>(c"slurm_hostlist_shift").ok()?;
        let destroy = function::<Destroy>(c"slurm_hostlist_destroy").ok()?;
        let list = NonNull::new(create(list.as_ptr()))?.as_ptr();
        let mut names = Vec::new();
        while let Some(name) = NonNull::new(shift(list)) {
            names.push(c::string(name.as_ptr()));
            libc::free(name.as_ptr().cast());
        }
        destroy(list);
        Some(names)
    }
}
