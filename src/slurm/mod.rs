//! Slurm's ABI and its `srun`.
//!
//! Nothing links to Slurm. Its functions are looked up in the process when they are first needed,
//! so the library also loads where there is no Slurm.
#![allow(unsafe_code)]

pub mod allocation;
pub mod child;
pub mod controller;
pub mod environment;
pub mod ffi;
pub mod log;
pub mod options;
pub mod plan;
pub mod spank;
pub mod step;

use crate::link::ports;
use crate::link::rendezvous::Realm;
use crate::model::Settings;
use crate::sys::{self, munge::Munge};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};
use once_cell::sync::OnceCell;
use std::ffi::{CStr, CString, c_char, c_void};
use std::path::{Path, PathBuf};
use std::ptr::NonNull;

/// The release whose headers this was built with, as `24.11.5`.
pub const RELEASE: &str = env!("BROOD_SLURM_RELEASE");

/// The address of a function or a variable that some part of this process exports.
pub fn symbol(name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: the name is a C string, and a lookup has no other effect.
    NonNull::new(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) })
}

fn required(name: &CStr) -> Result<NonNull<c_void>, String> {
    symbol(name).ok_or_else(|| format!("Slurm's {} is not loaded", name.to_string_lossy()))
}

/// One of Slurm's functions.
///
/// # Safety
/// `F` must be the function's pointer type.
unsafe fn function<F: Copy>(name: &CStr) -> Result<F, String> {
    // SAFETY: the caller's promise.
    required(name).map(|address| unsafe { std::mem::transmute_copy(&address) })
}

/// Copies a string that Slurm keeps.
///
/// # Safety
/// `pointer` must be NULL or a C string.
unsafe fn text(pointer: *const c_char) -> String {
    // SAFETY: the caller's promise.
    let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) });
    text.map(|text| text.to_string_lossy().into_owned()).unwrap_or_default()
}

/// Takes a string that Slurm allocated for its caller.
///
/// # Safety
/// `pointer` must be NULL, or a C string from `xmalloc` that nothing else frees.
unsafe fn take(mut pointer: *mut c_char) -> Option<CString> {
    // SAFETY: the caller's promise; xfree takes the address of the pointer.
    unsafe {
        let copy = (!pointer.is_null()).then(|| CStr::from_ptr(pointer).to_owned());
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
        let prefix = Path::new(env!("BROOD_SLURM_PREFIX"));
        let mut places =
            [prefix.join("lib").join(name), prefix.join("lib64").join(name), name.into()]
                .into_iter();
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
        sys::process::exiting_with(failure, || unsafe { init(std::ptr::null()) });
        Ok(library)
    };
    LIBRARY.get_or_try_init(open).map(drop)
}

/// slurm.conf, as this process read it.
fn conf() -> Option<&'static ffi::slurm_conf_t> {
    // SAFETY: it is a static of this public type, which only daemons change after start-up.
    symbol(c"slurm_conf").map(|address| unsafe { address.cast().as_ref() })
}

/// A file beside slurm.conf.
pub fn conf_path(file: &str) -> PathBuf {
    // SAFETY: this is the function's type; it reads the name and gives a string of its own.
    let extra = unsafe {
        let call =
            function::<unsafe extern "C" fn(*const c_char) -> *mut c_char>(c"get_extra_conf_path");
        call.ok().zip(CString::new(file).ok()).and_then(|(call, name)| take(call(name.as_ptr())))
    };
    let path = extra.map(|path| PathBuf::from(path.to_string_lossy().as_ref())).or_else(|| {
        // SAFETY: the field is NULL or a string.
        conf().map(|conf| Path::new(&unsafe { text(conf.slurm_conf) }).with_file_name(file))
    });
    // Without a slurm.conf on disk, Slurm keeps a copy in which no other file can lie.
    let fetched = |path: &PathBuf| path.starts_with("/proc") || path.starts_with("/run/slurm/conf");
    path.filter(|path| !fetched(path)).unwrap_or_else(|| Path::new("/etc/slurm").join(file))
}

/// The site's `brood.conf`, overridden by this process's `BROOD_*` variables.
pub fn settings() -> Result<Settings, String> {
    let (mut settings, path) = (Settings::default(), conf_path("brood.conf"));
    match sys::read_text_file(&path) {
        Ok(text) => settings.read_file(&text).map_err(|why| format!("{}:{why}", path.display()))?,
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
        Err(error) => {
            return Err(format!("cannot read {}: {}", path.display(), sys::describe(&error)));
        }
    }
    settings.read_variables(|name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()))?;
    Ok(settings)
}

/// What the rendezvous needs of slurm.conf.
pub fn realm() -> Result<Realm, String> {
    let conf = conf().ok_or("Slurm's configuration is not loaded")?;
    // SAFETY: the strings are NULL or valid, and the range is NULL or two numbers.
    let (cluster, auth, range) = unsafe {
        (
            text(conf.cluster_name),
            text(conf.authinfo),
            conf.srun_port_range.cast::<[u16; 2]>().as_ref(),
        )
    };
    let socket = auth
        .split(',')
        .find_map(|item| item.strip_prefix("socket=").or(item.starts_with('/').then_some(item)));
    Ok(Realm {
        cluster,
        slurm_user: conf.slurm_user_id,
        ports: range
            .filter(|range| range[0] > 0)
            .map_or(ports::DEFAULT_RANGE, |&[low, high]| low..=high),
        munge: Munge { socket: socket.and_then(|socket| CString::new(socket).ok()) },
    })
}

/// The names in a host list such as `n[1-4],gpu7`.
pub fn expand_hosts(list: &str) -> Option<Vec<String>> {
    type List = *mut c_void;
    let list = CString::new(list).ok()?;
    // SAFETY: these are the functions' types; each name is from malloc, and the list is not used
    // after it is destroyed.
    unsafe {
        let create =
            function::<unsafe extern "C" fn(*const c_char) -> List>(c"slurm_hostlist_create")
                .ok()?;
        let shift =
            function::<unsafe extern "C" fn(List) -> *mut c_char>(c"slurm_hostlist_shift").ok()?;
        let destroy = function::<unsafe extern "C" fn(List)>(c"slurm_hostlist_destroy").ok()?;
        let list = NonNull::new(create(list.as_ptr()))?.as_ptr();
        let mut names = Vec::new();
        while let Some(name) = NonNull::new(shift(list)) {
            names.push(text(name.as_ptr()));
            libc::free(name.as_ptr().cast());
        }
        destroy(list);
        Some(names)
    }
}

/// The `brood` executable that belongs to this library: `bin/brood` under the nearest prefix.
pub fn executable() -> Result<PathBuf, String> {
    let library = sys::process::own_file().ok_or("cannot tell where the library is installed")?;
    let mut places = library.ancestors().skip(2).take(3).map(|prefix| prefix.join("bin/brood"));
    places.find(|path| path.is_file()).ok_or_else(|| {
        format!(
            "there is no bin/brood that belongs to {} on {}: install all of brood on every node",
            library.display(),
            sys::hostname()
        )
    })
}
