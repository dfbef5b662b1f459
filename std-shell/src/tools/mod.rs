//! Making JIT'd functions known to the unwinder, gdb and perf.
//!
//! A runtime that is given [`Tools`] registers each function as it is published, and undoes that
//! before the code is freed. A plain block of a heap is registered by hand:
//!
//! ```
//! use jitport::heap::CodeHeap;
//! use jitport::tools::Tools;
//!
//! let (heap, tools) = (CodeHeap::new()?, Tools::new().gdb(true));
//! let block = heap.publish(&[0xb8, 42, 0, 0, 0, 0xc3])?;
//! // SAFETY: there is no unwind table, so none is wrong.
//! let block = unsafe { tools.register_block(block, "answer", &[]) }?;
//! drop(block);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`Observer::register`] takes any other code. Of the tools, Windows has only the unwinder.

#![allow(unsafe_code, reason = "unwinders and debuggers read raw memory")]

#[cfg(target_os = "linux")]
mod append_file;
#[cfg(feature = "tools")]
mod block;
#[cfg(all(target_os = "linux", feature = "tools"))]
mod eh_frame;
#[cfg(target_os = "linux")]
mod elf;
#[cfg(any(windows, all(test, feature = "tools")))]
mod function_table;
#[cfg(target_os = "linux")]
pub(crate) mod gdb;
#[cfg(feature = "tools")]
#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod host;
#[cfg(target_os = "linux")]
pub(crate) mod jitdump;
#[cfg(feature = "tools")]
mod observer;
#[cfg(all(target_os = "linux", feature = "tools"))]
mod perf_map;
#[cfg(target_os = "linux")]
pub(crate) mod unwinder;

use std::slice;

use jitport_core::platform::Span;
#[cfg(feature = "tools")]
pub use {
    block::RegisteredBlock,
    jitport_core::runtime::{Listing, Observer},
    observer::{Registration, Tools},
};

/// # Safety
///
/// `span` is readable for as long as the bytes are used.
pub(crate) unsafe fn bytes_of<'a>(span: Span) -> &'a [u8] {
    match span.len() {
        0 => &[],
        // SAFETY: the caller's promise.
        len => unsafe { slice::from_raw_parts(span.start().as_ptr(), len) },
    }
}
