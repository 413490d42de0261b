//! Names, processes, and arrays of keys and values, in the form that libpmix takes.

use super::ffi::*;
use super::library::{OwnedValue, api};
use crate::model::{Proc, Value, WorldId};
use std::any::Any;
use std::ffi::{CStr, c_char};
use std::ptr::NonNull;

/// A fixed-size name, cut to fit with its NUL.
pub fn name<const N: usize>(text: &[u8]) -> [c_char; N] {
    let mut name = [0; N];
    name[..N - 1].iter_mut().zip(text).for_each(|(slot, &byte)| *slot = byte as c_char);
    name
}

pub fn name_bytes(name: &[c_char]) -> Vec<u8> {
    name.iter().map(|&c| c.to_ne_bytes()[0]).take_while(|&byte| byte != 0).collect()
}

pub fn to_proc(proc: Proc) -> pmix_proc_t {
    pmix_proc_t { nspace: name(proc.world.namespace().as_bytes()), rank: proc.rank }
}

/// Absent if the namespace is not one of brood's.
pub fn from_proc(proc: &pmix_proc_t) -> Option<Proc> {
    Some(Proc { world: WorldId::from_namespace(&name_bytes(&proc.nspace))?, rank: proc.rank })
}

/// An array for libpmix, with all that its values point to.
#[derive(Default)]
pub struct Infos {
    pub items: Vec<pmix_info_t>,
    storage: Vec<Box<dyn Any>>,
    /// The items whose bytes are from malloc.
    allocated: Vec<usize>,
}

impl Drop for Infos {
    fn drop(&mut self) {
        for &index in &self.allocated {
            // SAFETY: `bytes` made this item, whose pointer is still its own or else NULL.
            unsafe { libc::free(self.items[index].value.data.bo.bytes.cast()) };
        }
    }
}

impl Infos {
    fn keep<T: 'static>(&mut self, mut items: Vec<T>) -> *mut T {
        let pointer = items.as_mut_ptr();
        self.storage.push(Box::new(items));
        pointer
    }

    fn push(&mut self, key: &[u8], value: pmix_value_t) -> &mut Self {
        self.items.push(pmix_info_t { key: name(key), flags: 0, value });
        self
    }

    fn add(&mut self, key: &CStr, kind: i32, data: Data) -> &mut Self {
        self.push(key.to_bytes(), pmix_value_t { type_: kind as _, data })
    }

    pub fn flag(&mut self, key: &CStr) -> &mut Self {
        self.add(key, PMIX_BOOL, Data { flag: true })
    }

    pub fn u16(&mut self, key: &CStr, number: u32) -> &mut Self {
        self.add(key, PMIX_UINT16, Data { uint16: number as u16 })
    }

    pub fn u32(&mut self, key: &CStr, number: u32) -> &mut Self {
        self.add(key, PMIX_UINT32, Data { uint32: number })
    }

    pub fn size(&mut self, key: &CStr, number: u64) -> &mut Self {
        self.add(key, PMIX_SIZE, Data { size: number as usize })
    }

    pub fn rank(&mut self, key: &CStr, rank: u32) -> &mut Self {
        self.add(key, PMIX_PROC_RANK, Data { rank })
    }

    pub fn text(&mut self, key: &CStr, text: impl AsRef<[u8]>) -> &mut Self {
        let string = self.keep([text.as_ref(), &[0]].concat()).cast();
        self.add(key, PMIX_STRING, Data { string })
    }

    /// libpmix may take these bytes over, and then leaves NULL in their place.
    pub fn bytes(&mut self, key: &CStr, bytes: &[u8]) -> &mut Self {
        // SAFETY: the copy is made only into a block of its size.
        let block = unsafe {
            let Some(block) = NonNull::new(libc::malloc(bytes.len())) else { return self };
            libc::memcpy(block.as_ptr(), bytes.as_ptr().cast(), bytes.len())
        };
        self.allocated.push(self.items.len());
        let bo = pmix_byte_object_t { size: bytes.len(), bytes: block.cast() };
        self.add(key, PMIX_BYTE_OBJECT, Data { bo })
    }

    pub fn proc(&mut self, key: &CStr, proc: Proc) -> &mut Self {
        let proc_ = self.keep(vec![to_proc(proc)]);
        self.add(key, PMIX_PROC, Data { proc_ })
    }

    fn list<T: 'static>(&mut self, key: &CStr, kind: i32, items: Vec<T>) -> &mut Self {
        let list = pmix_data_array_t {
            type_: kind as _,
            size: items.len(),
            array: self.keep(items).cast(),
        };
        let darray = self.keep(vec![list]);
        self.add(key, PMIX_DATA_ARRAY, Data { darray })
    }

    pub fn procs(&mut self, key: &CStr, procs: Vec<pmix_proc_t>) -> &mut Self {
        self.list(key, PMIX_PROC, procs)
    }

    pub fn nested(&mut self, key: &CStr, mut inner: Self) -> &mut Self {
        debug_assert!(inner.allocated.is_empty());
        self.storage.append(&mut inner.storage);
        self.list(key, PMIX_INFO, std::mem::take(&mut inner.items))
    }

    /// Adds a value that was read by [`Directives::values`], unless it cannot be unpacked.
    pub fn value(&mut self, key: &[u8], value: &Value) -> Option<pmix_value_t> {
        let value = match value {
            Value::Text(text) => {
                let string = self.keep([text, &[0][..]].concat()).cast();
                pmix_value_t { type_: PMIX_STRING as _, data: Data { string } }
            }
            Value::Packed(packed) => {
                let owned: OwnedValue = api().unpack(packed)?;
                let value = owned.0;
                self.storage.push(Box::new(owned));
                value
            }
        };
        self.push(key, value);
        Some(value)
    }
}
