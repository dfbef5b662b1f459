//! All the runtimes of this process, so that a signal handler can find one by an address in its heap.
//!
//! A runtime is listed for as long as it has code, which a hold can keep after the runtime's handle
//! is dropped. Its language lives just that long, so the entry is given up with the language.

#![allow(unsafe_code, reason = "a signal handler cannot take the lock")]

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};
use std::{iter, ptr};

use jitport_core::runtime::{Function, Key, Language, Runtime, RuntimeError};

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
    /// Whether the original handle exists. Look-ups keep functions from being freed only till then.
    has_handle: AtomicBool,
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
/// The code at `addr` stays while the result is used, as when this thread is running it. The result
/// is used only to look that code up, since the runtime may have been dropped.
pub unsafe fn runtime_at<'a>(addr: Addr) -> Option<&'a Runtime<Os>> {
    // SAFETY: the cell was written before the range, and the caller's promise keeps it so.
    entry_at(addr).map(|entry| unsafe { (*entry.runtime.get()).assume_init_ref() })
}

/// Lends the runtime whose heap has `addr`, unless it has been dropped. `read` runs under a lock, and
/// may only look things up.
pub fn with_runtime_at<R>(addr: Addr, read: impl FnOnce(&Runtime<Os>) -> Option<R>) -> Option<R> {
    locked(&VACANT, |_| {
        let entry = entry_at(addr).filter(|entry| entry.has_handle.load(Relaxed))?;
        // SAFETY: a runtime is not dropped until its registration has taken the lock.
        read(unsafe { (*entry.runtime.get()).assume_init_ref() })
    })
}

/// Lets [`with_runtime_at`] lend a runtime, until it is dropped.
pub(super) struct Registration(&'static Entry);

impl Registration {
    /// Lists the runtime that `make` makes for `language`.
    ///
    /// # Safety
    ///
    /// The runtime has the language that `make` was given, and is dropped after the registration.
    pub(super) unsafe fn new<L: Language<Os>>(
        language: L,
        make: impl FnOnce(Listed<L>) -> Result<Runtime<Os>, RuntimeError>,
    ) -> Result<(Self, Runtime<Os>), RuntimeError> {
        let entry = locked(&VACANT, |vacant| vacant.pop().unwrap_or_else(new_entry));
        let runtime = make(Listed { entry, language })?;
        locked(&VACANT, |_| {
            // SAFETY: the entry is ours and has no range yet, and the copy is never dropped.
            unsafe { (*entry.runtime.get()).write(ptr::read(&raw const runtime)) };
            entry.has_handle.store(true, Relaxed);
            entry.range.store(pack(runtime.heap().range()), Release);
        });
        Ok((Self(entry), runtime))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        locked(&VACANT, |_| self.0.has_handle.store(false, Relaxed));
    }
}

/// The caller holds the lock.
fn new_entry() -> &'static Entry {
    let (range, has_handle) = Default::default();
    let runtime = UnsafeCell::new(MaybeUninit::uninit());
    let entry: &Entry = Box::leak(Box::new(Entry { range, runtime, has_handle, older: newest() }));
    NEWEST.store(ptr::from_ref(entry).cast_mut(), Release);
    entry
}

/// A language that vacates its runtime's entry when it is dropped.
pub(super) struct Listed<L> {
    entry: &'static Entry,
    language: L,
}

impl<L> Drop for Listed<L> {
    fn drop(&mut self) {
        locked(&VACANT, |vacant| {
            self.entry.range.store(0, Release);
            vacant.push(self.entry);
        });
    }
}

#[deny(clippy::missing_trait_methods, reason = "each hook must be passed on")]
impl<L: Language<Os>> Language<Os> for Listed<L> {
    fn retain(&self, object: Key) {
        self.language.retain(object);
    }

    fn release(&self, object: Key) {
        self.language.release(object);
    }

    fn invalidated(&self, function: &Function<Os>) {
        self.language.invalidated(function);
    }

    fn guard_failed(&self, function: &Function<Os>, exit: u32, count: u32) {
        self.language.guard_failed(function, exit, count);
    }
}
