//! Which lane of a heap each thread keeps to.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

pub(super) const LANES: usize = 16;

thread_local! {
    // It has no destructor, so it works while a thread ends.
    static LANE: Cell<Option<usize>> = const { Cell::new(None) };
}

/// The caller's lane. A thread that has none yet calls `prepare` first.
#[inline]
pub(super) fn current(prepare: fn()) -> usize {
    LANE.get().unwrap_or_else(|| assign(prepare))
}

/// Threads take the lanes in turn, except that one which replaces a thread that has ended takes
/// over its lane. Otherwise a series of short-lived threads would leave free blocks in every lane.
///
/// A thread is known by the address of its thread-local, which the C library gives to a later thread
/// along with the stack. A destructor would be exact, but registering one aborts if memory is short.
#[cold]
fn assign(prepare: fn()) -> usize {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    static LAST_THREAD: [AtomicUsize; LANES] = [const { AtomicUsize::new(0) }; LANES];
    prepare();
    let thread = LANE.with(|lane| ptr::from_ref(lane).addr());
    let inherited = LAST_THREAD.iter().position(|last| last.load(Relaxed) == thread);
    let lane = inherited.unwrap_or_else(|| THREADS.fetch_add(1, Relaxed) % LANES);
    LAST_THREAD[lane].store(thread, Relaxed);
    LANE.set(Some(lane));
    lane
}
