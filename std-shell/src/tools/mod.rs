//! Making JIT'd functions known to the unwinder, gdb and perf.
//!
//! A runtime that is given [`Tools`] registers each function as it is published, and undoes that
//! before the code is freed. Code that is kept in some other way is registered by hand:
//!
//! ```
//! use jitport::heap::CodeHeap;
//! use jitport::tools::{Listing, Observer, Tools};
//!
//! let (heap, tools) = (CodeHeap::new()?, Tools::new().gdb(true));
//! let block = heap.publish(&[0xb8, 42, 0, 0, 0, 0xc3])?;
//! // SAFETY: the registration is dropped before the block.
//! let registration = unsafe { tools.register(&Listing::new("answer", block.span(), &[])) }?;
//! drop(registration);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![allow(unsafe_code, reason = "unwinders and debuggers read raw memory")]

mod append_file;
#[cfg(feature = "tools")]
mod eh_frame;
mod elf;
pub(crate) mod gdb;
pub(crate) mod jitdump;
#[cfg(feature = "tools")]
mod observer;
#[cfg(feature = "tools")]
mod perf_map;
pub(crate) mod unwinder;

use std::slice;

use jitport_core::platform::Span;
#[cfg(feature = "tools")]
pub use {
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
