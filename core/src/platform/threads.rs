//! What a JIT runtime must know of the host's threads.

use core::fmt::Debug;

use super::HeapPlatform;

/// A platform that can carry a JIT runtime. The defaults suit a host that cannot fork.
///
/// # Safety
///
/// [`was_left_behind`](Self::was_left_behind) is true only of threads that will never run again in
/// this process, and [`generation`](Self::generation) changes only in the child of a fork.
pub unsafe trait RuntimePlatform: HeapPlatform {
    /// How reports name a thread.
    type ThreadId: Copy + Debug + Send + Sync;

    /// The caller's.
    fn current_thread(&self) -> Self::ThreadId;

    /// Whether a fork has left `thread` in the parent of this process.
    fn was_left_behind(&self, _thread: Self::ThreadId) -> bool {
        false
    }

    /// A number that is higher in the child of a fork than in its parent. After the first call, it
    /// may be called in a signal handler.
    fn generation(&self) -> u32 {
        0
    }

    /// Whether a fork has left behind the thread that had this
    /// [`token`](super::Lanes::thread_token) in an earlier `generation`. It must be true only of a
    /// thread that will never run again in this process.
    fn token_was_left_behind(&self, _token: usize, _generation: u32) -> bool {
        false
    }
}
