//! Items that only jitport's own crates, tests and fuzz targets use. They may change in any release.

pub use crate::ports::chain::Chain;

/// The device's side of the ports, and what the shell needs to run handlers outside a server.
pub mod mailbox {
    pub use crate::ports::mailbox::internal::*;
}

/// What the shell needs of a ring server.
pub mod ring {
    pub use crate::ports::ring::server::{doorbell, handle_remaining};
}

/// The parts from which the `jitport` crate makes its executor.
pub mod executor {
    pub use crate::connection::llvm::access::MemoryAccess;
    pub use crate::connection::llvm::dylib::{DylibManager, Loader};
    pub use crate::connection::llvm::run::{FunctionRunner, Main, Start};
    pub use crate::connection::llvm::slabs::{LoadObserver, WrapperSlabs};
}
