//! Which lane of a heap each thread keeps to.

use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

pub(super) const LANES: usize = 16;

thread_local! {
    // It has no destructor, so it works while a thread ends.
    static LANE: Cell<Option<usize>> = const { Cell::new(None) };
}

/// The caller's lane.
#[inline]
pub(super) fn current() -> usize {
    LANE.get().unwrap_or_else(assign)
}

/// Threads take the lanes in turn.
#[cold]
fn assign() -> usize {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    #[cfg(unix)]
    super::unix::install_handlers();
    let lane = THREADS.fetch_add(1, Relaxed) % LANES;
    LANE.set(Some(lane));
    lane
}
