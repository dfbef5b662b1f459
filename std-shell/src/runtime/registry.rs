//! All the runtimes of this process, so that a signal handler can find one by an address in its heap.

#![allow(unsafe_code, reason = "a signal handler cannot take the lock")]

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64};
use std::{iter, ptr};

use jitport_core::runtime::Runtime;

use crate::fork_locks::locked;
use crate::{Addr, Os, Span};

/// Entries are reused and never freed, so the list can be read at any time.
static NEWEST: AtomicPtr<Entry> = AtomicPtr::new(ptr::null_mut());
/// Entries change only under this lock.
static VACANT: Mutex<Vec<&'static Entry>> = Mutex::new(Vec::new());

struct Entry {
    /// The heap's range, [packed](pack) so that no reader sees half of a change. Zero if vacant.
    range: AtomicU64,
    /// A copy of the runtime's handle, which is only a pointer.
    runtime: UnsafeCell<MaybeUninit<Runtime<Os>>>,
    older: Option<&'static Entry>,
}

const _: () = assert!(size_of::<Runtime<Os>>() == size_of::<usize>());

// SAFETY: the cell is written only while the entry is vacant, and read only while it is not.
unsafe impl Sync for Entry {}

/// A range is whole pages, and at most 2 GiB.
const PAGE_BITS: u32 = 12;
const LEN_BITS: u32 = 20;

fn pack(range: Span) -> u64 {
    range.start().get() >> PAGE_BITS << LEN_BITS | range.len() as u64 >> PAGE_BITS
}

fn entry_at(addr: Addr) -> Option<&'static Entry> {
    iter::successors(newest(), |entry| entry.older).find(|entry| {
        let range = entry.range.load(Acquire);
        (addr.get() >> PAGE_BITS).wrapping_sub(range >> LEN_BITS) < range % (1 << LEN_BITS)
    })
}

fn newest() -> Option<&'static Entry> {
    // SAFETY: it is null, or an entry that was leaked.
    unsafe { NEWEST.load(Acquire).as_ref() }
}

/// Whether `addr` is in any runtime's heap. Async-signal-safe.
pub(crate) fn contains(addr: Addr) -> bool {
    entry_at(addr).is_some()
}

/// The runtime whose heap has `addr`. Async-signal-safe.
///
/// # Safety
///
/// That runtime is not dropped while the result is used, as when this thread is running its code.
pub(crate) unsafe fn runtime_at<'a>(addr: Addr) -> Option<&'a Runtime<Os>> {
    // SAFETY: the cell was written before the range, and the caller's promise keeps it so.
    entry_at(addr).map(|entry| unsafe { (*entry.runtime.get()).assume_init_ref() })
}

/// Lends the runtime whose heap has `addr`. `read` runs under a lock, and may only look things up.
pub fn with_runtime_at<R>(addr: Addr, read: impl FnOnce(&Runtime<Os>) -> Option<R>) -> Option<R> {
    // SAFETY: a runtime is not dropped until its registration has taken the lock.
    locked(&VACANT, |_| read(unsafe { runtime_at(addr) }?))
}

/// Lists a runtime until it is dropped.
pub(super) struct Registration(&'static Entry);

impl Registration {
    /// # Safety
    ///
    /// The result is dropped before `runtime` is.
    pub(super) unsafe fn new(runtime: &Runtime<Os>) -> Self {
        locked(&VACANT, |vacant| {
            let entry = vacant.pop().unwrap_or_else(|| {
                let runtime = UnsafeCell::new(MaybeUninit::uninit());
                let entry =
                    Box::into_raw(Box::new(Entry { range: 0.into(), runtime, older: newest() }));
                NEWEST.store(entry, Release);
                // SAFETY: it is never freed.
                unsafe { &*entry }
            });
            // SAFETY: the entry is vacant, and the copy is never dropped.
            unsafe { (*entry.runtime.get()).write(ptr::read(runtime)) };
            entry.range.store(pack(runtime.heap().range()), Release);
            Self(entry)
        })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        locked(&VACANT, |vacant| {
            self.0.range.store(0, Release);
            vacant.push(self.0);
        });
    }
}
