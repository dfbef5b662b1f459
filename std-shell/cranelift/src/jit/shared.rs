//! The runtime of the modules that are given none. Programs make a module for each query or file,
//! and a heap for each of those would take too much address space.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr};

use jitport::heap::{CodeHeap, HeapOptions};
use jitport::runtime::{Runtime, RuntimeError};

use crate::JitError;

struct Shared {
    runtime: Arc<Runtime>,
    /// Whether later modules should get another.
    is_crowded: AtomicBool,
}

/// What it has pointed at is never freed. A lock would not do: the child of a `fork` would wait for
/// ever for a thread that held it.
static LATEST: AtomicPtr<Shared> = AtomicPtr::new(ptr::null_mut());

fn latest() -> Option<&'static Shared> {
    // SAFETY: it is never freed.
    unsafe { LATEST.load(Acquire).as_ref() }
}

fn new_runtime() -> Result<Runtime, RuntimeError> {
    // Compiling takes far longer than publishing, so a small heap is worth more than a quick one.
    Runtime::with_heap(CodeHeap::with_options(HeapOptions::new().huge_pages_from(8 << 20))?, ())
}

pub(super) fn runtime() -> Result<Arc<Runtime>, JitError> {
    let old = latest();
    if old.is_none_or(|old| old.is_crowded.load(Relaxed)) {
        match new_runtime() {
            Ok(runtime) => replace(old, runtime),
            Err(error) if old.is_none() => return Err(error.into()),
            // Where address space is limited, the rest of the old heap is better than none.
            Err(_) => {}
        }
    }
    Ok(Arc::clone(&latest().expect("one has been made").runtime))
}

/// Puts `runtime` in the place of `old`, unless another thread was first.
fn replace(old: Option<&Shared>, runtime: Runtime) {
    let old = old.map_or(ptr::null(), ptr::from_ref).cast_mut();
    let new = Box::into_raw(Box::new(Shared { runtime: runtime.into(), is_crowded: false.into() }));
    if LATEST.compare_exchange(old, new, AcqRel, Acquire).is_err() {
        // SAFETY: no other thread has seen it.
        drop(unsafe { Box::from_raw(new) });
    }
}

/// Says that a dropped module has left something in `runtime` for ever. If that is the shared one
/// and a quarter of its heap is taken, later modules get a new one.
pub(super) fn note_leak(runtime: &Arc<Runtime>) {
    if let Some(shared) = latest().filter(|shared| Arc::ptr_eq(&shared.runtime, runtime)) {
        let heap = runtime.heap().stats();
        shared.is_crowded.fetch_or(heap.committed >= heap.reserved / 4, Relaxed);
    }
}
