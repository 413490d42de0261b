//! Reading the keys and values that come with an upcall.

use super::ffi::*;
use super::info::{from_proc, name_bytes};
use super::library::api;
use crate::model::{Failure, Proc, Value, join_pair};
use crate::os::c::{array, copy_bytes, copy_text};
use bytes::Bytes;
use std::ffi::CStr;
use std::time::Duration;

/// An array that libpmix lends for the length of an upcall.
#[derive(Clone, Copy)]
pub struct Directives<'a>(&'a [pmix_info_t]);

impl<'a> Directives<'a> {
    /// # Safety
    /// `items` must be NULL or point to `count` valid items that outlive this.
    pub unsafe fn new(items: *const pmix_info_t, count: usize) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { array(items, count) })
    }

    fn all(self, key: &'a CStr) -> impl Iterator<Item = (i32, &'a Data)> {
        let named = self.0.iter().filter(move |info| name_bytes(&info.key) == key.to_bytes());
        named.map(|info| (info.value.type_.into(), &info.value.data))
    }

    pub fn keys(self) -> impl Iterator<Item = Vec<u8>> {
        self.0.iter().map(|info| name_bytes(&info.key))
    }

    /// Refuses a directive that is marked as required, unless it is served here or by libpmix.
    pub fn require_only(self, is_served: impl Fn(&[u8]) -> bool) -> Result<Self, Failure> {
        let is_open = |flags| flags & (PMIX_INFO_REQD | PMIX_INFO_REQD_PROCESSED) == PMIX_INFO_REQD;
        let mut required = self.0.iter().filter(|info| is_open(info.flags));
        required
            .all(|info| is_served(&name_bytes(&info.key)))
            .then_some(self)
            .ok_or(Failure::Unsupported)
    }

    /// [`Directives::require_only`] for a list of keys.
    pub fn serving(self, keys: &[&CStr]) -> Result<Self, Failure> {
        self.require_only(|key| keys.iter().any(|served| served.to_bytes() == key))
    }

    /// A number of any type; for a flag, 0 or 1. A key with no value is a flag that is set.
    pub fn number(self, key: &'a CStr) -> Option<i64> {
        let (kind, data) = self.all(key).next()?;
        // SAFETY: the type says which member is set.
        Some(unsafe {
            match kind {
                PMIX_UNDEF => 1,
                PMIX_BOOL | PMIX_UINT8 | PMIX_PERSIST => data.uint8.into(),
                PMIX_INT8 => data.int8.into(),
                PMIX_INT16 => data.int16.into(),
                PMIX_UINT16 => data.uint16.into(),
                PMIX_INT | PMIX_INT32 | PMIX_STATUS => data.int32.into(),
                PMIX_UINT | PMIX_UINT32 => data.uint32.into(),
                PMIX_INT64 | PMIX_UINT64 | PMIX_SIZE | PMIX_TIME => data.int64,
                _ => return None,
            }
        })
    }

    pub fn is_flag(self, key: &'a CStr) -> bool {
        self.all(key).next().is_some_and(|(kind, _)| matches!(kind, PMIX_BOOL | PMIX_UNDEF))
    }

    /// `PMIX_TIMEOUT`, for which 0 means none.
    pub fn timeout(self) -> Option<Duration> {
        let seconds = self.number(PMIX_TIMEOUT).filter(|&seconds| seconds > 0)?;
        Some(Duration::from_secs(seconds.min(u32::MAX.into()) as u64))
    }

    /// A string or a byte object.
    pub fn bytes(self, key: &'a CStr) -> Option<Bytes> {
        // SAFETY: the type says which member is set, and its pointer is valid.
        self.all(key).find_map(|(kind, data)| unsafe {
            match kind {
                PMIX_STRING => Some(copy_text(data.string)),
                PMIX_BYTE_OBJECT => Some(copy_bytes(data.bo.bytes, data.bo.size)),
                _ => None,
            }
        })
    }

    /// Each `PMIX_SET_ENVAR`, as `NAME=value`.
    pub fn variables(self) -> impl Iterator<Item = Bytes> {
        let set = self.all(PMIX_SET_ENVAR).filter(|&(kind, _)| kind == PMIX_ENVAR);
        // SAFETY: the type says that this member is set, and its pointers are valid.
        set.map(|(_, data)| unsafe {
            join_pair(&copy_text(data.envar.envar), &copy_text(data.envar.value))
        })
    }

    pub fn procs(self, key: &'a CStr) -> impl Iterator<Item = Proc> {
        let procs = self.all(key).filter(|&(kind, _)| kind == PMIX_PROC);
        // SAFETY: the type says that this member is set, and its pointer is NULL or valid.
        procs.filter_map(|(_, data)| from_proc(unsafe { data.proc_.as_ref() }?))
    }

    /// Whether each array under `key` starts with the process that it is about.
    pub fn names_owners(self, key: &'a CStr) -> bool {
        // SAFETY: the types say which member is set and what the array holds.
        self.all(key).all(|(kind, data)| unsafe {
            let list = if kind == PMIX_DATA_ARRAY { data.darray.as_ref() } else { None };
            list.filter(|list| i32::from(list.type_) == PMIX_INFO).is_some_and(|list| {
                Self::new(list.array.cast(), list.size.min(1)).all(PMIX_PROCID).next().is_some()
            })
        })
    }

    /// The keys that `wanted` picks, with their values. Absent if one cannot be packed.
    pub fn values(self, wanted: impl Fn(&[u8]) -> bool) -> Option<Vec<(Bytes, Value)>> {
        let keyed = self.0.iter().map(|info| (name_bytes(&info.key), &info.value));
        // SAFETY: the type says which member is set, and the value's pointers are valid.
        let copied = keyed.filter(|(key, _)| wanted(key)).map(|(key, value)| unsafe {
            let value = match value.type_.into() {
                PMIX_STRING => Value::Text(copy_text(value.data.string)),
                _ => Value::Packed(api().pack(value)?),
            };
            Some((key.into(), value))
        });
        copied.collect()
    }
}
