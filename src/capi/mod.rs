//! The C API. `make header` turns this folder into `include/brood.h`, doc comments included.
//!
//! The rules for callers stand once, in `cbindgen.toml`, and are the safety contract of every
//! function here.
#![allow(unsafe_code, non_camel_case_types, clippy::missing_safety_doc)]

// The header has the functions in the order of these lines.
mod result;

mod request;

mod response;

mod launcher;

mod pending;

mod dmdx;
mod driver;

mod arguments;
mod children;
mod messages;

use std::sync::{Mutex, MutexGuard, PoisonError};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
