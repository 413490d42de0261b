//! Finding and loading libpmix.

use super::destruct;
use super::ffi::*;
use crate::os::c;
use bytes::Bytes;
use libloading::Library;
use once_cell::sync::OnceCell;
use std::error::Error;
use std::ffi::{c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

/// libpmix's functions. The ones used here have the same types from version 4.1 on.
pub struct Api {
    pub init: unsafe extern "C" fn(*mut c_void, *mut pmix_info_t, usize) -> Status,
    pub register_nspace: unsafe extern "C" fn(
        *const c_char,
        c_int,
        *mut pmix_info_t,
        usize,
        pmix_op_cbfunc_t,
        *mut c_void,
    ) -> Status,
    pub deregister_nspace: unsafe extern "C" fn(*const c_char, pmix_op_cbfunc_t, *mut c_void),
    pub register_client: unsafe extern "C" fn(
        *const pmix_proc_t,
        u32,
        u32,
        *mut c_void,
        pmix_op_cbfunc_t,
        *mut c_void,
    ) -> Status,
    pub deregister_client: unsafe extern "C" fn(*const pmix_proc_t, pmix_op_cbfunc_t, *mut c_void),
    pub setup_fork: unsafe extern "C" fn(*const pmix_proc_t, *mut *mut *mut c_char) -> Status,
    pub dmodex_request:
        unsafe extern "C" fn(*const pmix_proc_t, pmix_dmodex_response_fn_t, *mut c_void) -> Status,
    pub notify: unsafe extern "C" fn(
        Status,
        *const pmix_proc_t,
        pmix_data_range_t,
        *const pmix_info_t,
        usize,
        pmix_op_cbfunc_t,
        *mut c_void,
    ) -> Status,
    pub register_handler: unsafe extern "C" fn(
        *mut Status,
        usize,
        *mut pmix_info_t,
        usize,
        pmix_notification_fn_t,
        *mut c_void,
        *mut c_void,
    ) -> Status,
    pack: unsafe extern "C" fn(
        *const pmix_proc_t,
        *mut pmix_data_buffer_t,
        *const c_void,
        i32,
        pmix_data_type_t,
    ) -> Status,
    unpack: unsafe extern "C" fn(
        *const pmix_proc_t,
        *mut pmix_data_buffer_t,
        *mut c_void,
        *mut i32,
        pmix_data_type_t,
    ) -> Status,
    /// The address of the function with which it sorts processes, if it does.
    pub compare_procs: Option<usize>,
    destruct_value: unsafe extern "C" fn(*mut pmix_value_t),
    error_string: unsafe extern "C" fn(Status) -> *const c_char,
    library: Library,
    pub path: PathBuf,
    /// Such as `OpenPMIx 5.0.8`.
    pub version: String,
}

static API: OnceCell<Api> = OnceCell::new();

/// The library, which is loaded before any upcall or completion can exist.
pub fn api() -> &'static Api {
    loaded().expect("libpmix is loaded")
}

pub fn loaded() -> Option<&'static Api> {
    API.get()
}

/// Loads the first of `candidates` that will do, or says what is wrong with each.
pub fn load(candidates: &[PathBuf]) -> Result<&'static Api, String> {
    API.get_or_try_init(|| {
        let mut reasons = Vec::new();
        for path in candidates {
            match open(path) {
                Ok(api) => return Ok(api),
                Err(why) if reasons.contains(&why) => {}
                Err(why) => reasons.push(why),
            }
        }
        Err(reasons.join("; "))
    })
}

/// Takes a library for what it exports, whatever its version says.
fn open(path: &Path) -> Result<Api, String> {
    let explain =
        |error: libloading::Error| error.source().map_or(error.to_string(), ToString::to_string);
    // SAFETY: the library is the user's or the site's choice, in a process of the user's. The
    // types are those of pmix.h and pmix_server.h, and the version is a static string.
    unsafe {
        let library = Library::new(path).map_err(explain)?;
        let version = library.get::<unsafe extern "C" fn() -> *const c_char>("PMIx_Get_version");
        let version = c::string(version.map_err(explain)?());
        let version = version.split(['(', ',']).next().unwrap_or_default().trim();
        // This came with 4.1. Older versions export all that is called here, but serve less.
        if library.get::<*const c_void>("PMIx_Data_load").is_err() {
            return Err(format!("{} is too old: {version}", path.display()));
        }
        let bind = |library: Library| {
            Ok(Api {
                init: *library.get("PMIx_server_init")?,
                register_nspace: *library.get("PMIx_server_register_nspace")?,
                deregister_nspace: *library.get("PMIx_server_deregister_nspace")?,
                register_client: *library.get("PMIx_server_register_client")?,
                deregister_client: *library.get("PMIx_server_deregister_client")?,
                setup_fork: *library.get("PMIx_server_setup_fork")?,
                dmodex_request: *library.get("PMIx_server_dmodex_request")?,
                notify: *library.get("PMIx_Notify_event")?,
                register_handler: *library.get("PMIx_Register_event_handler")?,
                pack: *library.get("PMIx_Data_pack")?,
                unpack: *library.get("PMIx_Data_unpack")?,
                compare_procs: library.get("pmix_util_compare_proc").ok().map(|own| *own),
                destruct_value: library
                    .get("PMIx_Value_destruct")
                    .map_or(destruct::value as _, |own| *own),
                error_string: *library.get("PMIx_Error_string")?,
                library,
                path: path.into(),
                version: version.into(),
            })
        };
        bind(library).map_err(explain)
    }
}

/// A value that libpmix has unpacked, and must free.
pub struct OwnedValue(pub pmix_value_t);

impl Drop for OwnedValue {
    fn drop(&mut self) {
        // SAFETY: the value is from `Api::unpack`, and copies of it do not outlive this.
        unsafe { (api().destruct_value)(&raw mut self.0) };
    }
}

impl Api {
    /// The first two numbers of its version.
    pub fn series(&self) -> Option<(u32, u32)> {
        let mut numbers = self.version.rsplit(' ').next()?.split('.').map(str::parse);
        numbers.next()?.ok().zip(numbers.next()?.ok())
    }

    /// # Safety
    /// `T` must be the symbol's type, which for data is a pointer to it.
    pub unsafe fn symbol<T: Copy>(&self, name: &str) -> Option<T> {
        // SAFETY: the caller's promise; the library is never unloaded.
        unsafe { self.library.get(name).ok().map(|symbol| *symbol) }
    }

    /// Turns a failed call into a message.
    pub fn check(&self, call: &str, status: Status) -> Result<(), String> {
        if let PMIX_SUCCESS | PMIX_OPERATION_SUCCEEDED = status {
            return Ok(());
        }
        // SAFETY: it gives a static string for any number.
        let why = unsafe { c::string((self.error_string)(status)) };
        Err(format!("libpmix's {call} failed with {why}"))
    }

    /// A value of any type, as bytes for another server.
    ///
    /// # Safety
    /// The pointers in `value` must be valid.
    pub unsafe fn pack(&self, value: &pmix_value_t) -> Option<Bytes> {
        let mut buffer = pmix_data_buffer_t::default();
        // SAFETY: the caller's promise; the buffer's bytes are from malloc, and ours.
        unsafe {
            let source = std::ptr::from_ref(value).cast();
            let status = (self.pack)(null(), &raw mut buffer, source, 1, PMIX_VALUE as _);
            let packed = c::copy_bytes(buffer.base_ptr, buffer.bytes_used);
            libc::free(buffer.base_ptr.cast());
            (status == PMIX_SUCCESS).then_some(packed)
        }
    }

    pub fn unpack(&self, packed: &[u8]) -> Option<OwnedValue> {
        let mut value = pmix_value_t::default();
        // SAFETY: the types agree.
        unsafe { self.read(packed, PMIX_VALUE, &mut value) }.map(|_| OwnedValue(value))
    }

    /// A group's endpoint data is in sections, each a number and a byte object. The first has
    /// what the ranks have put.
    pub fn without_first_section(&self, packed: &[u8]) -> Bytes {
        let (mut number, mut object) = (0_u32, pmix_byte_object_t::default());
        // SAFETY: the types agree, and the object's bytes are NULL or from malloc.
        unsafe {
            let rest = self.read(packed, PMIX_UINT32, &mut number);
            let rest = rest.and_then(|rest| self.read(rest, PMIX_BYTE_OBJECT, &mut object));
            libc::free(object.bytes.cast());
            Bytes::copy_from_slice(rest.unwrap_or_default())
        }
    }

    /// Unpacks one item, and gives the bytes that follow it.
    ///
    /// # Safety
    /// `T` must be the type that `kind` stands for.
    unsafe fn read<'a, T>(&self, packed: &'a [u8], kind: i32, item: &mut T) -> Option<&'a [u8]> {
        let mut bytes = packed.to_vec();
        let range = bytes.as_mut_ptr_range();
        let mut buffer = pmix_data_buffer_t {
            base_ptr: range.start.cast(),
            unpack_ptr: range.start.cast(),
            pack_ptr: range.end.cast(),
            bytes_allocated: packed.len(),
            bytes_used: packed.len(),
        };
        let (item, mut count) = (std::ptr::from_mut(item).cast(), 1);
        // SAFETY: the buffer describes `bytes`, which libpmix only reads, and there is room for one.
        let status =
            unsafe { (self.unpack)(null_mut(), &raw mut buffer, item, &raw mut count, kind as _) };
        let used = buffer.unpack_ptr.addr().checked_sub(range.start.addr())?;
        packed.get(used..).filter(|_| status == PMIX_SUCCESS)
    }
}
