//! Which lane of a heap each thread keeps to.

use std::cell::Cell;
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

/// Threads take the lanes in turn.
#[cold]
fn assign(prepare: fn()) -> usize {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    prepare();
    let lane = THREADS.fetch_add(1, Relaxed) % LANES;
    LANE.set(Some(lane));
    lane
}
