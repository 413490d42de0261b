//! Checks the pointers that C passes. Each helper takes the argument's name, for the message.

use super::result::{BROOD_ERR_INVALID, BROOD_ERR_NOT_FOUND, BROOD_ERR_SYSTEM, Error, Outcome};
use crate::os;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::NonNull;
use std::time::{Duration, Instant};

pub fn invalid(why: impl Into<String>) -> Error {
    Error(BROOD_ERR_INVALID, why.into())
}

pub fn given<T>(argument: Option<T>, name: &str) -> Outcome<T> {
    argument.ok_or_else(|| invalid(format!("`{name}` is NULL")))
}

/// Where to write a result. All are checked before any work, so that a failure changes nothing.
pub fn output<T>(pointer: *mut T, name: &str) -> Outcome<NonNull<T>> {
    given(NonNull::new(pointer), name)
}

/// # Safety
/// `pointer` must be NULL or a C string.
pub unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Outcome<&'a CStr> {
    // SAFETY: the caller's promise.
    given(unsafe { os::c::text(pointer) }, name)
}

/// # Safety
/// `pointer` must be NULL or point to `count` values.
pub unsafe fn array<'a, T>(pointer: *const T, count: usize, name: &str) -> Outcome<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    if count > isize::MAX as usize / size_of::<T>() {
        return Err(invalid(format!("`{name}` cannot have a length of {count}")));
    }
    // SAFETY: the caller's promise.
    given((!pointer.is_null()).then(|| unsafe { std::slice::from_raw_parts(pointer, count) }), name)
}

pub fn nth<'a, T>(list: &'a [T], index: usize, name: &str) -> Outcome<&'a T> {
    list.get(index).ok_or_else(|| not_found(name, index))
}

pub fn not_found(name: &str, index: usize) -> Error {
    Error(BROOD_ERR_NOT_FOUND, format!("there is no {name} {index}"))
}

pub fn new_handle<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

/// # Safety
/// `handle` must be NULL or from [`new_handle`], and not be used again.
pub unsafe fn free_handle<T>(handle: *mut T) {
    if !handle.is_null() {
        // SAFETY: the caller's promise.
        os::guard((), || drop(unsafe { Box::from_raw(handle) }));
    }
}

/// A copy that C frees with `free`.
pub fn malloc_copy(bytes: &[u8]) -> Outcome<*mut c_void> {
    // SAFETY: the new block has room for the bytes, and overlaps nothing.
    unsafe {
        let copy = NonNull::new(libc::malloc(bytes.len().max(1)));
        let copy = copy.ok_or_else(|| Error(BROOD_ERR_SYSTEM, "out of memory".into()))?.as_ptr();
        copy.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        Ok(copy)
    }
}

/// When a call must give up, if ever.
#[derive(Clone, Copy)]
pub struct Deadline(Option<Instant>);

impl Deadline {
    /// As for `poll`, a negative time is no limit.
    pub fn after(milliseconds: c_int) -> Self {
        let time = u64::try_from(milliseconds).ok().map(Duration::from_millis);
        Self(time.map(|time| Instant::now() + time))
    }

    pub fn left(self) -> Option<Duration> {
        self.0.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }
}
