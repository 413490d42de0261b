//! Freeing an unpacked value under libpmix 4.1, which exports no function for it.

use super::ffi::*;
use std::ffi::c_void;

/// Frees what a value points to. Types that only tools use, such as a topology, are left to the
/// end of the process.
///
/// # Safety
/// libpmix must have unpacked the value, and nothing may use it afterwards.
pub unsafe extern "C" fn value(value: *mut pmix_value_t) {
    // SAFETY: the caller's promise. The type says which member is set, and each pointer is NULL or
    // from malloc.
    unsafe {
        let pmix_value_t { type_, data } = value.replace(pmix_value_t::default());
        match type_.into() {
            PMIX_STRING => free(data.string),
            PMIX_BYTE_OBJECT | PMIX_COMPRESSED_STRING => free(data.bo.bytes),
            PMIX_PROC => free(data.proc_),
            PMIX_ENVAR => variable(&data.envar),
            PMIX_DATA_ARRAY if !data.darray.is_null() => {
                array(&*data.darray);
                free(data.darray);
            }
            _ => {}
        }
    }
}

/// # Safety
/// As for [`value`].
unsafe fn array(list: &pmix_data_array_t) {
    // SAFETY: the caller's promise; the type says what the items are.
    unsafe {
        match list.type_.into() {
            PMIX_STRING => each(list, |text: &mut *mut c_void| free(*text)),
            PMIX_BYTE_OBJECT => each(list, |object: &mut pmix_byte_object_t| free(object.bytes)),
            PMIX_ENVAR => each(list, |item: &mut pmix_envar_t| variable(item)),
            PMIX_VALUE => each(list, |item: &mut pmix_value_t| value(item)),
            PMIX_INFO => each(list, |info: &mut pmix_info_t| value(&raw mut info.value)),
            _ => {}
        }
        free(list.array);
    }
}

/// # Safety
/// The array must be NULL, or hold its number of `T`.
unsafe fn each<T>(list: &pmix_data_array_t, action: impl Fn(&mut T)) {
    if !list.array.is_null() {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(list.array.cast(), list.size) }
            .iter_mut()
            .for_each(action);
    }
}

/// # Safety
/// As for [`value`].
unsafe fn variable(variable: &pmix_envar_t) {
    // SAFETY: the caller's promise.
    unsafe {
        free(variable.envar);
        free(variable.value);
    }
}

/// # Safety
/// As for `free`.
unsafe fn free<T>(block: *mut T) {
    // SAFETY: the caller's promise.
    unsafe { libc::free(block.cast()) }
}
