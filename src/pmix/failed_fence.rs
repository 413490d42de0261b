//! The status of a fence that has failed, whether in brood or in libpmix itself, as by a timeout.
//!
//! From late in the series 4.2 up to 6.1, libpmix gives it only to the first local rank. It shows
//! each answer to its store, and takes the store's "success" for the status of the next answer. No
//! supported call avoids that. So the store's function, which does nothing, is replaced by one that
//! makes every answer a copy of the first. How libpmix was linked does not matter to that.

use super::ffi::*;
use super::library::Api;
use crate::os::c;
use bytes::Bytes;
use once_cell::sync::OnceCell;
use std::cell::RefCell;
use std::ffi::{c_char, c_void};
use std::ops::RangeInclusive;

/// The series that have the fault. All their releases have the layouts below.
const FAULTY: RangeInclusive<(u32, u32)> = (4, 2)..=(6, 1);

/// In words: where `mark_modex_complete` is in a store's table, where a class has the size of its
/// objects, and how far into an object its class can be. Its reference count comes next.
const MARK_COMPLETE: usize = 17;
const CLASS_SIZE: usize = 7;
const CLASS_WITHIN: usize = 8;

/// The address of the class of lists, and the size of a buffer.
static LAYOUT: OnceCell<(usize, usize)> = OnceCell::new();

thread_local! {
    static FIRST_ANSWER: RefCell<Bytes> = const { RefCell::new(Bytes::new()) };
}

/// For a libpmix that has shown the fault, while it serves no fence. Absent if it is of a series
/// whose insides are not known.
pub fn mend(api: &Api) -> Option<()> {
    type FindStore = unsafe extern "C" fn(*const pmix_info_t, usize) -> *mut usize;
    FAULTY.contains(&api.series()?).then_some(())?;
    // SAFETY: these series have such symbols and layouts, and a store's table is not constant.
    unsafe {
        let lists = api.symbol::<*const usize>("pmix_list_t_class")?;
        let buffers = api.symbol::<*const usize>("pmix_buffer_t_class")?;
        let store = api.symbol::<FindStore>("pmix_gds_base_assign_module")?(std::ptr::null(), 0);
        (c::text(*store.cast::<*const c_char>().as_ref()?)? == c"hash").then_some(())?;
        LAYOUT.set((lists.addr(), *buffers.add(CLASS_SIZE))).ok()?;
        store.add(MARK_COMPLETE).write(repeat_first_answer as *const () as usize);
    }
    Some(())
}

/// libpmix makes the list `worlds` anew for each fence, and never reads its reference count. So
/// that can say whether the fence has had its first answer.
unsafe extern "C" fn repeat_first_answer(
    _rank: *mut c_void,
    worlds: *mut usize,
    answer: *mut c_void,
) -> Status {
    let Some(&(lists, buffer_size)) = LAYOUT.get() else { return PMIX_ERROR };
    // SAFETY: both objects are libpmix's, and a buffer ends with the fields of a public one.
    FIRST_ANSWER.with_borrow_mut(|first| unsafe {
        let class = (0..CLASS_WITHIN).find(|&word| *worlds.add(word) == lists);
        let Some(class) = class else { return PMIX_ERROR };
        let answer = answer.byte_add(buffer_size - size_of::<pmix_data_buffer_t>());
        let answer = &mut *answer.cast::<pmix_data_buffer_t>();
        if worlds.add(class + 1).cast::<i32>().replace(2) == 1 {
            *first = c::copy_bytes(answer.base_ptr, answer.bytes_used);
        } else if first.len() <= answer.bytes_allocated {
            answer.base_ptr.copy_from(first.as_ptr().cast(), first.len());
            (answer.pack_ptr, answer.bytes_used) = (answer.base_ptr.add(first.len()), first.len());
        } else {
            return PMIX_ERROR;
        }
        PMIX_SUCCESS
    })
}
