//! How reports name a thread.

use std::fmt;

/// A thread of this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OsThread {
    pub(super) tid: u64,
    /// Unlike the system's id, this is never reused and is the same in the child of a fork.
    #[cfg(unix)]
    pub(super) serial: u64,
}

impl OsThread {
    /// The system's id for it, which debuggers show. That is what `gettid`,
    /// `pthread_threadid_np` or `GetCurrentThreadId` gives.
    pub fn tid(self) -> u64 {
        cfg_select! {
            unix => { super::unix::tid_of(self) }
            _ => { self.tid }
        }
    }
}

impl fmt::Display for OsThread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "thread {}", self.tid())
    }
}
