//! The types and constants of libpmix's public headers.
#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals, dead_code)]
#![allow(clippy::all, clippy::undocumented_unsafe_blocks)]

include!(concat!(env!("OUT_DIR"), "/pmix.rs"));

/// Keys that not every version's headers have.
pub const GROUP_INFO: &std::ffi::CStr = c"pmix.grp.info";
pub const GROUP_INFO_ARRAY: &std::ffi::CStr = c"pmix.grp.infoarray";
pub const GROUP_ENDPOINTS: &std::ffi::CStr = c"pmix.grp.endpt";
pub const PROC_DATA: &std::ffi::CStr = c"pmix.pdata";
