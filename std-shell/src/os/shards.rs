//! Which shard of a heap each thread allocates from.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

pub(super) const SHARDS: usize = 16;

thread_local! {
    // It has no destructor, so it works while a thread ends.
    static SHARD: Cell<Option<usize>> = const { Cell::new(None) };
}

/// The caller's shard. A thread that has none yet calls `prepare` first.
#[inline]
pub(super) fn current(prepare: fn()) -> usize {
    SHARD.get().unwrap_or_else(|| assign(prepare))
}

/// Threads take the shards in turn, except that one which replaces a thread that has ended takes
/// over its shard. Otherwise a series of short-lived threads would leave free blocks in every
/// shard.
///
/// A thread is known by the address of its thread-local, which the C library gives to a later
/// thread along with the stack. A destructor would be exact, but registering one aborts if memory
/// is short.
#[cold]
fn assign(prepare: fn()) -> usize {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    static LAST_THREAD: [AtomicUsize; SHARDS] = [const { AtomicUsize::new(0) }; SHARDS];
    prepare();
    let thread = SHARD.with(|shard| ptr::from_ref(shard).addr());
    let inherited = LAST_THREAD.iter().position(|last| last.load(Relaxed) == thread);
    let shard = inherited.unwrap_or_else(|| THREADS.fetch_add(1, Relaxed) % SHARDS);
    LAST_THREAD[shard].store(thread, Relaxed);
    SHARD.set(Some(shard));
    shard
}
