//! libpmix's structures and function types.

use super::{PMIX_MAX_KEYLEN, PMIX_MAX_NSLEN};
use std::ffi::{c_char, c_int, c_void};

pub type pmix_status_t = c_int;
pub type pmix_data_type_t = u16;
pub type pmix_data_range_t = u8;
pub type pmix_group_operation_t = u32;
pub type pmix_nspace_t = [c_char; PMIX_MAX_NSLEN + 1];
pub type pmix_key_t = [c_char; PMIX_MAX_KEYLEN + 1];

#[repr(C)]
#[derive(Clone, Copy)]
pub struct pmix_proc_t {
    pub nspace: pmix_nspace_t,
    pub rank: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct pmix_byte_object_t {
    pub bytes: *mut c_char,
    pub size: usize,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct pmix_envar_t {
    pub envar: *mut c_char,
    pub value: *mut c_char,
    pub separator: c_char,
}

#[repr(C)]
pub struct pmix_data_array_t {
    pub type_: pmix_data_type_t,
    pub size: usize,
    pub array: *mut c_void,
}

#[repr(C)]
#[derive(Default)]
pub struct pmix_data_buffer_t {
    pub base_ptr: *mut c_char,
    pub pack_ptr: *mut c_char,
    pub unpack_ptr: *mut c_char,
    pub bytes_allocated: usize,
    pub bytes_used: usize,
}

/// What a value holds. libpmix has more members, none of them larger than `envar`.
#[repr(C)]
#[derive(Clone, Copy)]
pub union Data {
    pub flag: bool,
    pub int8: i8,
    pub int16: i16,
    pub int32: i32,
    pub int64: i64,
    pub uint8: u8,
    pub uint16: u16,
    pub uint32: u32,
    pub size: usize,
    pub rank: u32,
    pub string: *mut c_char,
    pub proc_: *mut pmix_proc_t,
    pub darray: *mut pmix_data_array_t,
    pub bo: pmix_byte_object_t,
    pub envar: pmix_envar_t,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct pmix_value_t {
    pub type_: pmix_data_type_t,
    pub data: Data,
}

impl Default for pmix_value_t {
    fn default() -> Self {
        // SAFETY: all zeros is a value of the type PMIX_UNDEF.
        unsafe { std::mem::zeroed() }
    }
}

#[repr(C)]
pub struct pmix_info_t {
    pub key: pmix_key_t,
    pub flags: u32,
    pub value: pmix_value_t,
}

#[repr(C)]
pub struct pmix_pdata_t {
    pub proc_: pmix_proc_t,
    pub key: pmix_key_t,
    pub value: pmix_value_t,
}

#[repr(C)]
pub struct pmix_app_t {
    pub cmd: *mut c_char,
    pub argv: *mut *mut c_char,
    pub env: *mut *mut c_char,
    pub cwd: *mut c_char,
    pub maxprocs: c_int,
    pub info: *mut pmix_info_t,
    pub ninfo: usize,
}

/// A pointer to a C function, which may be NULL.
macro_rules! function {
    (($($argument:ty),*) $(-> $result:ty)?) => {
        Option<unsafe extern "C" fn($($argument),*) $(-> $result)?>
    };
}

// Short names for the arguments below. An array is followed by its length.
type Status = pmix_status_t;
type Procs = *const pmix_proc_t;
type Infos = *const pmix_info_t;
type MutInfos = *mut pmix_info_t;
type Keys = *mut *mut c_char;
/// What the caller gave with a callback, to be handed back to it.
type Context = *mut c_void;
type Release = function!((Context));

pub type pmix_op_cbfunc_t = function!((Status, Context));
pub type pmix_modex_cbfunc_t = function!((Status, *const c_char, usize, Context, Release, Context));
pub type pmix_lookup_cbfunc_t = function!((Status, *mut pmix_pdata_t, usize, Context));
pub type pmix_spawn_cbfunc_t = function!((Status, *mut c_char, Context));
pub type pmix_info_cbfunc_t = function!((Status, MutInfos, usize, Context, Release, Context));
pub type pmix_dmodex_response_fn_t = function!((Status, *mut c_char, usize, Context));
pub type pmix_event_notification_cbfunc_fn_t =
    function!((Status, MutInfos, usize, pmix_op_cbfunc_t, Context, Context));
pub type pmix_notification_fn_t =
    function!((usize, Status, Procs, MutInfos, usize, MutInfos, usize, Handled, Context));

type Done = pmix_op_cbfunc_t;
type GotData = pmix_modex_cbfunc_t;
type Found = pmix_lookup_cbfunc_t;
type Spawned = pmix_spawn_cbfunc_t;
type GotInfos = pmix_info_cbfunc_t;
type Handled = pmix_event_notification_cbfunc_fn_t;
/// The place of an upcall that brood does not serve.
type Unused = function!(());

/// The table of upcalls, as far as brood fills it.
#[repr(C)]
#[derive(Default)]
pub struct pmix_server_module_t {
    pub client_connected: function!((Procs, Context, Done, Context) -> Status),
    pub client_finalized: function!((Procs, Context, Done, Context) -> Status),
    pub abort: function!(
        (Procs, Context, c_int, *const c_char, *mut pmix_proc_t, usize, Done, Context) -> Status
    ),
    pub fence_nb: function!((Procs, usize, Infos, usize, *mut c_char, usize, GotData, Context) -> Status),
    pub direct_modex: function!((Procs, Infos, usize, GotData, Context) -> Status),
    pub publish: function!((Procs, Infos, usize, Done, Context) -> Status),
    pub lookup: function!((Procs, Keys, Infos, usize, Found, Context) -> Status),
    pub unpublish: function!((Procs, Keys, Infos, usize, Done, Context) -> Status),
    pub spawn: function!((Procs, Infos, usize, *const pmix_app_t, usize, Spawned, Context) -> Status),
    pub connect: function!((Procs, usize, Infos, usize, Done, Context) -> Status),
    pub disconnect: function!((Procs, usize, Infos, usize, Done, Context) -> Status),
    pub before_notify: [Unused; 3],
    pub notify_event: function!((Status, Procs, pmix_data_range_t, MutInfos, usize, Done, Context) -> Status),
    pub before_log: [Unused; 2],
    pub log: function!((Procs, Infos, usize, Infos, usize, Done, Context)),
    pub before_group: [Unused; 7],
    pub group: function!(
        (pmix_group_operation_t, *mut c_char, Procs, usize, Infos, usize, GotInfos, Context)
            -> Status
    ),
}
