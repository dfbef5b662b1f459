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
//!
//! The cargo features `connection`, `ring`, `device` (the mailbox) and `runtime` select the parts.
//! All are on by default.

#![no_std]
#![cfg_attr(docsrs, feature(doc_cfg))]
#![cfg_attr(
    not(all(feature = "connection", feature = "device", feature = "ring", feature = "runtime")),
    allow(dead_code, unused_imports, reason = "the parts share helpers, and each uses only some")
)]

#[cfg(feature = "alloc")]
extern crate alloc;
#[cfg(any(test, feature = "fake"))]
extern crate std;

mod collections;
#[cfg(feature = "connection")]
#[allow(clippy::disallowed_types, reason = "stores atomically at addresses that a peer gives")]
pub mod connection;
#[doc(hidden)]
pub mod internal;
pub mod memory;
pub mod platform;
#[cfg(any(feature = "device", feature = "ring"))]
pub mod ports;
mod prefetch;
#[cfg(feature = "runtime")]
pub mod runtime;
mod sync;

pub use collections::{Bytes, Errors, Text};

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
