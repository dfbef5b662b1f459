//! The run-time half of a JIT compiler, without `std` or `alloc`.
//!
//! The core decides and its host acts: there are no threads, clocks or descriptors here. The
//! `jitport` crate puts it on an operating system.
//!
//! - [`platform`] is the one door to the host: pages, locks and result buffers.
//! - [`memory`] keeps code and its data.
//! - [`connection`] speaks LLVM's out-of-process JIT protocol, as executor or controller.
//! - [`ports`] carry calls over shared memory.
//! - [`runtime`] keeps what must be known about compiled functions, and frees them safely.

#![no_std]

#[cfg(feature = "alloc")]
extern crate alloc;
#[cfg(any(test, feature = "fake"))]
extern crate std;

mod collections;
pub mod connection;
#[doc(hidden)]
pub mod internal;
pub mod memory;
pub mod platform;
pub mod ports;
mod prefetch;
pub mod runtime;
mod sync;

pub use collections::{Bytes, Errors, Escaped, Text};

#[cfg(test)]
mod testing {
    use proptest::test_runner::{Config, RngSeed};

    /// Property tests draw the same cases on every run.
    pub(crate) fn seeded(cases: u32) -> Config {
        Config {
            cases,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        }
    }
}
