//! Noticing that this process is the child of a fork, even of one that ran no handlers.
//!
//! `_Fork` and a bare `clone` run none. So the process's generation number lies in a page that the
//! kernel zeroes in every child (`MADV_WIPEONFORK`), and the first thread to find zero there picks
//! a higher one.

use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU32};

use super::install_handlers;

/// Stays zero, so that the first call takes the slow path.
static UNSET: AtomicU32 = AtomicU32::new(0);
/// Holds the number on a host without such pages, where only the fork handler wipes it.
static UNWIPED: AtomicU32 = AtomicU32::new(FIRST);
/// One of those two, or the start of a page that is never unmapped.
static CURRENT: AtomicPtr<AtomicU32> = AtomicPtr::new(ptr::from_ref(&UNSET).cast_mut());
/// The highest value that the word has had in this process or an ancestor.
static LATEST: AtomicU32 = AtomicU32::new(FIRST);

/// The word holds the generation plus this.
const FIRST: u32 = 1;

/// A number that changes in the child of a fork, which has none of its parent's other threads.
/// It starts at zero. Unlike the count that heaps see, it stays the same in the parent. This takes
/// no lock.
#[inline]
pub(crate) fn generation() -> u32 {
    match current().load(Acquire) {
        0 => pick() - FIRST,
        word => word - FIRST,
    }
}

/// Called in the child of a fork, while it has one thread.
pub(super) fn wipe() {
    current().store(0, Relaxed);
}

#[inline]
fn current() -> &'static AtomicU32 {
    // SAFETY: it only ever points to a word that lasts as long as the process.
    unsafe { &*CURRENT.load(Acquire) }
}

#[cold]
fn pick() -> u32 {
    install_handlers();
    if ptr::eq(current(), &UNSET) {
        let word = ptr::from_ref(&UNWIPED).cast_mut();
        #[cfg(target_os = "linux")]
        let word = wiped_word().unwrap_or(word);
        // A thread that loses this race leaves its page behind.
        let _ = CURRENT.compare_exchange(ptr::from_ref(&UNSET).cast_mut(), word, AcqRel, Acquire);
        return generation() + FIRST;
    }
    let next = LATEST.fetch_add(1, Relaxed) + 1;
    current().compare_exchange(0, next, AcqRel, Acquire).map_or_else(|theirs| theirs, |_| next)
}

#[cfg(target_os = "linux")]
fn wiped_word() -> Option<*mut AtomicU32> {
    use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous};

    let (len, access) = (rustix::param::page_size(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the kernel picks addresses that are not in use, and the advice is for those alone.
    unsafe {
        let page = mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE).ok()?;
        // Before Linux 4.14 it is an ordinary page.
        let _ = madvise(page, len, Advice::LinuxWipeOnFork);
        page.cast::<AtomicU32>().write(AtomicU32::new(FIRST));
        Some(page.cast())
    }
}
