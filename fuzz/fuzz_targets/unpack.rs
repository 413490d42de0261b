//! The unpackers of the C API, of direct modex and of a child `srun`'s socket.
#![no_main]

use brood_fuzz::wire::local::{ChildReport, Orders};
use brood_fuzz::wire::spawn::{Packed, Request, Response};
use brood_fuzz::wire::{self, modex};
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::fmt::Debug;

thread_local!(static ALLOCATED: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size());
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// One byte of input may stand for an element of each of the nested lists.
fn in_proportion<T>(bytes: &[u8], unpack: impl FnOnce(&[u8]) -> T) -> T {
    ALLOCATED.set(0);
    let value = unpack(bytes);
    assert!(ALLOCATED.get() <= 1024 + 256 * bytes.len(), "allocated {} bytes", ALLOCATED.get());
    value
}

fn round_trip<T: Packed + PartialEq + Debug>(bytes: &[u8]) -> Option<T> {
    let value = in_proportion(bytes, T::unpack).ok()?;
    assert_eq!(T::unpack(&value.pack().unwrap()).as_ref(), Ok(&value));
    Some(value)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = round_trip::<Request>(bytes).map(|request| request.to_model(Vec::new()).check());
    round_trip::<Response>(bytes);
    let _ = in_proportion(bytes, modex::decode);
    let _ = (wire::unpack::<Orders>(bytes), wire::unpack::<ChildReport>(bytes));
});
