//! The one heap of a process, for a JIT whose hooks have no room for a handle.

use core::ptr::{self, null, null_mut};
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{jitport_heap, jitport_heap_free, jitport_heap_new};
use crate::arguments::output;
use crate::status::*;

static SHARED: AtomicPtr<jitport_heap> = AtomicPtr::new(null_mut());

/// Gives a heap with the default options that the whole process shares. The first call makes it,
/// and `jitport_heap_free` refuses it.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_heap_shared(heap: Option<&mut *const jitport_heap>) -> jitport_status {
    let heap = match output(heap, "heap") {
        Ok(heap) => heap,
        Err(failure) => return status_of(Err(failure)),
    };
    *heap = SHARED.load(Acquire);
    if heap.is_null() { make(heap) } else { JITPORT_OK }
}

/// Whether `heap` is the shared one. Whoever has its address has seen it stored.
pub(super) fn is_shared(heap: &jitport_heap) -> bool {
    ptr::eq(heap, SHARED.load(Relaxed))
}

/// Threads that race each make a heap, and the losers free theirs. A lock could be left held in the
/// child of a `fork`.
#[cold]
fn make(heap: &mut *const jitport_heap) -> jitport_status {
    let mut own = null_mut();
    // SAFETY: null options are valid.
    let status = unsafe { jitport_heap_new(null(), Some(&mut own)) };
    if status == JITPORT_OK {
        if SHARED.compare_exchange(null_mut(), own, Release, Relaxed).is_err() {
            // SAFETY: no other thread has seen it.
            unsafe { jitport_heap_free(own) };
        }
        *heap = SHARED.load(Acquire);
    }
    status
}
