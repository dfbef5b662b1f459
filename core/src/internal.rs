//! Items that only jitport's own crates, tests and fuzz targets use. They may change in any release.

use crate::Errors;
pub use crate::collections::{Escaped, List, Node, Tree, write_truncated};
#[cfg(feature = "connection")]
pub use crate::connection::{leader_follower::LeaderFollower, sps::sequences::Raw};
use crate::memory::heap::Heap;
pub use crate::platform::wrapper::{WrapperResult, c_string};
use crate::platform::{HeapPlatform, Platform};
#[cfg(any(feature = "device", feature = "ring"))]
pub use crate::ports::chain::Chain;

/// A platform for tests, models and fuzzers.
#[cfg(feature = "fake")]
pub mod fake {
    pub use crate::platform::fake::*;
}

/// The device's side of the ports, libc's requests, and the means to run handlers outside a server.
#[cfg(feature = "device")]
pub mod mailbox {
    pub use crate::ports::mailbox::internal::*;
}

/// What the shell needs of a ring server and its clients.
#[cfg(feature = "ring")]
pub mod ring {
    pub use crate::ports::ring::client::client_doorbell;
    pub use crate::ports::ring::server::{doorbell, handle_remaining, poll_awake, rang};
}

/// What jitport's executor and controller add to LLVM's protocol.
#[cfg(feature = "connection")]
pub mod extension {
    pub use crate::connection::extension::{FATAL_SIGNALS, HELLO, Hello, KEY, REPORT, offer};
}

/// The parts from which the `jitport` crate makes its executor.
#[cfg(feature = "connection")]
pub mod executor {
    pub use crate::connection::llvm::access::MemoryAccess;
    pub use crate::connection::llvm::create;
    pub use crate::connection::llvm::dylib::{DylibManager, Loader};
    pub use crate::connection::llvm::launch::Launch;
    pub use crate::connection::llvm::memory::MemoryManager;
    pub use crate::connection::llvm::run::{FunctionRunner, Main, Start};
    pub use crate::connection::llvm::slabs::{LoadObserver, WrapperSlabs};

    /// The names under which LLVM expects each service.
    pub mod names {
        pub use crate::connection::llvm::names::*;
    }
}

/// `error` alone, as the errors of an operation. For the C library.
pub fn single_error<E, P: Platform>(platform: &P, error: impl Into<E>) -> Errors<E, P> {
    let mut errors = Errors::new(platform);
    errors.push(error);
    errors
}

/// A hint that blocks of code are about to be drafted, with `len` bytes in all.
pub fn will_draft_code<P: HeapPlatform>(heap: &Heap<P>, len: usize) {
    heap.will_draft_code(len);
}
