//! Reading what C lends, and finding what it exports.

use bytes::Bytes;
use std::ffi::{CStr, c_char, c_void};
use std::ptr::NonNull;

/// # Safety
/// `items` must be NULL or point to `count` items that outlive the slice.
pub unsafe fn array<'a, T>(items: *const T, count: impl TryInto<usize>) -> &'a [T] {
    match count.try_into() {
        // SAFETY: the caller's promise.
        Ok(count) if !items.is_null() => unsafe { std::slice::from_raw_parts(items, count) },
        _ => &[],
    }
}

/// # Safety
/// `text` must be NULL or a C string that outlives the result.
pub unsafe fn text<'a>(text: *const c_char) -> Option<&'a CStr> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })
}

/// # Safety
/// `list` must be NULL, or C strings up to a NULL that outlive the result.
pub unsafe fn texts<'a>(list: *const *const c_char) -> impl Iterator<Item = &'a CStr> {
    // SAFETY: the caller's promise; nothing is read beyond the NULL.
    let item = move |index| unsafe { text(*list.add(index)) };
    (0..).take_while(move |_| !list.is_null()).map_while(item)
}

/// A lossy copy, which is empty for NULL.
///
/// # Safety
/// As for [`text`].
pub unsafe fn string(pointer: *const c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { text(pointer) }.unwrap_or_default().to_string_lossy().into_owned()
}

/// An exact copy, which is empty for NULL.
///
/// # Safety
/// As for [`text`].
pub unsafe fn copy_text(pointer: *const c_char) -> Bytes {
    // SAFETY: the caller's promise.
    Bytes::copy_from_slice(unsafe { text(pointer) }.unwrap_or_default().to_bytes())
}

/// # Safety
/// As for [`texts`].
pub unsafe fn copy_texts(list: *const *mut c_char) -> Vec<Bytes> {
    // SAFETY: the caller's promise.
    unsafe { texts(list.cast()) }.map(|text| Bytes::copy_from_slice(text.to_bytes())).collect()
}

/// # Safety
/// As for [`array()`].
pub unsafe fn copy_bytes(bytes: *const c_char, length: usize) -> Bytes {
    // SAFETY: the caller's promise.
    Bytes::copy_from_slice(unsafe { array(bytes.cast(), length) })
}

/// The address of a function or a variable that some part of this process exports.
pub fn symbol(name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: the name is a C string, and a lookup has no other effect.
    NonNull::new(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) })
}

/// Whether `part` occurs in `text`.
pub fn contains(text: &[u8], part: &[u8]) -> bool {
    // SAFETY: it reads no further than the two lengths.
    !unsafe { libc::memmem(text.as_ptr().cast(), text.len(), part.as_ptr().cast(), part.len()) }
        .is_null()
}
