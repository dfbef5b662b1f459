//! Threads, on a host that cannot fork.

use jitport_core::platform::{Caller, Lanes, RuntimePlatform};
use windows_sys::Win32::System::Threading::GetCurrentThreadId;

use crate::os::{Os, OsThread, shards};

// SAFETY: the process never forks.
unsafe impl Lanes for Os {
    const LANES: usize = shards::SHARDS;

    #[inline]
    fn enter<R>(&self, operation: impl FnOnce(Caller) -> R) -> R {
        operation(Caller::new(shards::current(|| {}), 0))
    }

    fn thread_token(&self) -> usize {
        // SAFETY: this has no preconditions.
        unsafe { GetCurrentThreadId() as usize }
    }
}

// SAFETY: the defaults are those of a process that never forks.
unsafe impl RuntimePlatform for Os {
    type ThreadId = OsThread;

    fn current_thread(&self) -> OsThread {
        // SAFETY: this has no preconditions.
        OsThread { tid: unsafe { GetCurrentThreadId() }.into() }
    }
}
