//! jitport as a C library. `include/jitport.h` is made from this crate by cbindgen, so the names
//! and the documentation here are C's. The rules at the top of that header bind every caller:
//!
//! - C1. A pointer is null, or valid for what its type and any length beside it say.
//! - C2. A handle that is not `const` is in one call at a time, and none is used once it is freed.
//! - C3. A callback does what its documentation says, on any thread, and does not unwind.
//! - C4. An address of code or of a controller's choosing is one that is sound to act on.
//!
//! With the `std` feature the host is Linux. Without it, the host is a table of callbacks.

#![no_std]
#![allow(unsafe_code, reason = "the boundary with C")]
#![allow(non_camel_case_types, reason = "types have their C names")]
#![allow(clippy::missing_safety_doc, reason = "C1 to C4 are every function's contract")]
#![cfg_attr(
    not(all(
        feature = "executor",
        feature = "ring",
        any(feature = "device", not(feature = "std"))
    )),
    allow(dead_code, unused_imports, reason = "the parts share helpers, and each uses only some")
)]

#[cfg(feature = "std")]
extern crate std;

mod arguments;
#[cfg(feature = "std")]
mod descriptor;
mod owned;

// The header has this order. Where a part implies `std`, that is named too, so that the header
// marks the part as hosted.
pub mod version;

pub mod error;
pub mod status;

pub mod heap;

#[cfg(all(feature = "std", feature = "traps"))]
pub mod traps;

pub mod buffer;

pub mod result;
pub mod slab;

#[cfg(feature = "executor")]
pub mod orc_rt;

#[cfg(feature = "executor")]
pub mod executor;
#[cfg(feature = "ring")]
pub mod ring;

#[cfg(all(feature = "std", feature = "device"))]
pub mod device;
pub mod host;
#[cfg(not(feature = "std"))]
pub mod platform;
