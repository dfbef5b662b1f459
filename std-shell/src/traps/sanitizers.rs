//! Keeping a program's sanitizer right, if it has one, when frames are skipped.

use std::ffi::c_int;
use std::ops::Range;

use crate::os::tsan::weak;

type Sigaction = unsafe extern "C" fn(c_int, *const libc::sigaction, *mut libc::sigaction) -> c_int;

pub(super) fn has_thread_sanitizer() -> bool {
    weak!("__tsan_func_exit": extern "C" fn()).is_some()
}

/// `sigaction`, without ThreadSanitizer's wrapper. That holds a timer's signal back until the thread
/// next calls libc, which a loop in compiled code never does.
pub(super) fn real_sigaction() -> Sigaction {
    weak!("__sigaction": Sigaction).filter(|_| has_thread_sanitizer()).unwrap_or(libc::sigaction)
}

/// How many frames ThreadSanitizer believes this thread to have.
#[inline(always)]
pub(super) fn shadow_stack_depth() -> usize {
    weak!("__tsan_testonly_shadow_stack_current_size": extern "C" fn() -> usize)
        .map_or(0, |depth| depth())
}

/// Does what the epilogues of the frames in `skipped` would have done. It is inlined so that it
/// measures the depth from the same frame as before.
#[inline(always)]
pub(super) fn forget_frames(skipped: Range<u64>, shadow_depth: usize) {
    if let Some(exit) = weak!("__tsan_func_exit": extern "C" fn()) {
        for _ in shadow_depth..shadow_stack_depth() {
            exit();
        }
    }
    if let Some(unpoison) = weak!("__asan_unpoison_memory_region": extern "C" fn(u64, u64)) {
        unpoison(skipped.start, skipped.end.saturating_sub(skipped.start));
    }
    // This lets AddressSanitizer reuse the copies of those frames that it keeps on the heap.
    if let Some(no_return) = weak!("__asan_handle_no_return": extern "C" fn()) {
        no_return();
    }
}
