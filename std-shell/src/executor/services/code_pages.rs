//! A wrapper around the slabs' pages that cleans the process's registries when memory is freed.
//!
//! The controller cannot be relied on for that: released LLVMs never deregister a debug object, and
//! a controller that dies deregisters nothing.

use std::collections::BTreeMap;
use std::sync::Mutex;

use jitport_core::platform::{Access, Addr, Pages, PlatformError, SecondView, Span};

use super::{debugger, postponed, unwind};
use crate::Os;
use crate::executor::{program, recovery};
use crate::fork_locks::locked;
use crate::os::lock;

/// Every executable segment, by its start.
static CODE: Mutex<BTreeMap<Addr, Span>> = Mutex::new(BTreeMap::new());

/// The executable segment that holds `addr`.
pub(in crate::executor) fn code_segment_at(addr: Addr) -> Option<Span> {
    segment_in(&lock(&CODE), addr)
}

/// Like [`code_segment_at`], but it never waits, so a signal handler may use it.
pub(in crate::executor) fn try_code_segment_at(addr: Addr) -> Option<Span> {
    segment_in(&*CODE.try_lock().ok()?, addr)
}

/// Changes the access to every executable segment, as far as the system allows.
pub(in crate::executor) fn protect_all_code(access: Access) {
    for pages in lock(&CODE).values().filter_map(|span| span.round_out(Os.page_size())) {
        // SAFETY: they stay readable, and the lock keeps them from being freed.
        let _ = unsafe { Os.protect(pages, access) };
    }
}

fn segment_in(code: &BTreeMap<Addr, Span>, addr: Addr) -> Option<Span> {
    code.range(..=addr).next_back().map(|(_, &span)| span).filter(|span| span.contains(addr))
}

fn forget(span: Span) {
    program::forget(span);
    recovery::forget(span);
    debugger::forget(span);
    unwind::forget(span);
    locked(&CODE, |code| code.extract_if(span.start()..span.end(), |_, _| true).for_each(drop));
}

pub(super) struct CodePages;

// It does not pass `hold_off_forks` on: `forget` holds forks off itself, and a forked child never
// uses the slabs of an executor that was serving.
// SAFETY: every method passes its call, and its caller's promise, on to `Os`. A change that
// is postponed is made before any later one, and before the pages are filled.
unsafe impl Pages for CodePages {
    fn page_size(&self) -> usize {
        Os.page_size()
    }

    fn reserve(&self, len: usize) -> Result<Span, PlatformError> {
        // SAFETY: there is no alias, and `release` removes the range. Unwind tables are joined in it.
        Os.reserve(len).inspect(|&range| unsafe { Os.add_range(range, None) })
    }

    unsafe fn commit(&self, span: Span) -> Result<(), PlatformError> {
        forget(span);
        // SAFETY: the caller's promise.
        postponed::apply(move || unsafe { Os.commit(span) })
    }

    unsafe fn protect(&self, span: Span, access: Access) -> Result<(), PlatformError> {
        // SAFETY: the caller's promise.
        postponed::apply(move || unsafe { Os.protect(span, access) })
    }

    unsafe fn discard(&self, span: Span) -> Result<(), PlatformError> {
        forget(span);
        // SAFETY: the caller's promise.
        postponed::apply(move || unsafe { Os.discard(span) })
    }

    unsafe fn release(&self, span: Span) -> Result<(), PlatformError> {
        forget(span);
        Os.remove_range(span);
        // SAFETY: the caller's promise.
        postponed::apply(move || unsafe { Os.release(span) })
    }

    fn code_needs_readable_prefix(&self) -> bool {
        Os.code_needs_readable_prefix()
    }

    unsafe fn discard_to_zeros(&self, span: Span) -> Result<(), PlatformError> {
        forget(span);
        // SAFETY: the caller's promise.
        unsafe { Os.discard_to_zeros(span) }
    }

    fn fetch_is_coherent(&self) -> bool {
        Os.fetch_is_coherent()
    }

    unsafe fn sync_instruction_cache(&self, span: Span) {
        // This is called for each executable segment, before any of its code can run.
        locked(&CODE, |code| code.insert(span.start(), span));
        // SAFETY: the caller's promise.
        unsafe { Os.sync_instruction_cache(span) }
    }

    fn sync_cores(&self) -> Result<(), PlatformError> {
        Os.sync_cores()
    }

    unsafe fn set_dumped(&self, span: Span, is_dumped: bool) {
        // SAFETY: the caller's promise.
        unsafe { Os.set_dumped(span, is_dumped) }
    }

    unsafe fn will_fill(&self, span: Span) {
        // SAFETY: the caller's promise.
        unsafe { Os.will_fill(span) }
    }
}
