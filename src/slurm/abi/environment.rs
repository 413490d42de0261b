//! The environment arrays that Slurm hands to a plugin to change.

use super::library::function;
use crate::os::c;
use std::ffi::{CStr, CString, c_char, c_int};

pub struct Environment<'a>(&'a mut *mut *mut c_char);

impl Environment<'_> {
    /// # Safety
    /// `array` must point to NULL or to one of Slurm's environment arrays, which nothing else uses
    /// while this lives.
    pub unsafe fn new(array: *mut *mut *mut c_char) -> Option<Self> {
        // SAFETY: the caller's promise.
        unsafe { array.as_mut() }.map(Self)
    }

    /// Each `NAME=value`.
    pub fn entries(&self) -> impl Iterator<Item = &CStr> {
        // SAFETY: the array is NULL or holds C strings up to a NULL, and is borrowed meanwhile.
        unsafe { c::texts(self.0.cast_const().cast()) }
    }

    pub fn get(&self, name: &str) -> Option<String> {
        let value = |entry| CStr::to_bytes(entry).strip_prefix(name.as_bytes())?.strip_prefix(b"=");
        self.entries().find_map(value).map(|value| String::from_utf8_lossy(value).into_owned())
    }

    pub fn set(&mut self, name: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Result<(), String> {
        type Overwrite =
            unsafe extern "C" fn(*mut *mut *mut c_char, *const c_char, *const c_char) -> c_int;
        let text = |bytes: &[u8]| CString::new(bytes).or(Err("a variable holds a NUL byte"));
        let (name, value) = (text(name.as_ref())?, text(value.as_ref())?);
        // SAFETY: this is the function's type, and it copies both strings.
        unsafe {
            function::<Overwrite>(c"slurm_env_array_overwrite")?(
                self.0,
                name.as_ptr(),
                value.as_ptr(),
            )
        };
        Ok(())
    }

    pub fn unset(&mut self, name: &str) -> Result<(), String> {
        type Unset = unsafe extern "C" fn(*mut *mut c_char, *const c_char);
        let name = CString::new(name).or(Err("a variable holds a NUL byte"))?;
        // SAFETY: this is the function's type, and it takes a NULL array.
        unsafe { function::<Unset>(c"unsetenvp")?(*self.0, name.as_ptr()) };
        Ok(())
    }
}
