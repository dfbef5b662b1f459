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
//!
//! # Unwind tables
//!
//! A table is an `.eh_frame` section of version 1 or 3, with 32-bit lengths and with absolute
//! addresses of one word each. It is copied. It is refused if it has another form or describes
//! anything outside the function, but its instructions are not checked. On Windows, a table is an
//! array of x86-64 `RUNTIME_FUNCTION`, and the block also holds the `UNWIND_INFO`.
//!
//! Tables go to every unwinder that the process has loaded: libgcc's and LLVM's libunwind. One that
//! is loaded later gets all tables at the next registration.
//!
//! libgcc up to version 12 searches a list of tables for each frame of a throw and for each
//! removal. So once a heap has 512 tables, jitport gives libgcc one sorted table for them all, and
//! the cost stays about the same as the heap grows. Later versions of libgcc use a tree. LLVM's
//! libunwind gets each function separately, and searches them in turn.
//!
//! A table that is passed directly to `__register_frame` hides the merged functions above it from
//! libgcc 12. If it was there before the 512th table, nothing is merged. Otherwise they stay hidden
//! until the next registration or removal in that heap, which goes back to separate tables.
//!
//! # gdb
//!
//! gdb finds functions through `__jit_debug_descriptor` and `__jit_debug_register_code`, and stops
//! the process at each registration. jitport's definitions are weak, so a program may also link
//! LLVM or another library that defines them. jitport never changes that library's list.
//!
//! The kernel refuses a debugger's write to a heap's shared memory. So under gdb, code runs in a
//! private copy that is never writable, and the heap repeats each of its writes there. The strategy
//! stays the same, but each publication, patch and release makes a few system calls. A breakpoint
//! stays until its own instruction is changed.
//!
//! After gdb attaches to a running program, the copy is made at the next registration with gdb, the
//! next new heap, or a call of `jitport_allow_breakpoints`. Breakpoints that are set before then do
//! not fire.
//!
//! # perf
//!
//! perf reads a map only for anonymous memory, while a jitdump works with any heap. A jitdump has
//! no lines or unwind tables. Its timestamps let perf tell apart functions that have had the same
//! address.
//!
//! If a file cannot be written, the registration is undone as far as possible, and the error says
//! why. A map whose path is a link or belongs to another user is refused. If the program closes the
//! files' descriptors, the map is opened again and a new jitdump is started. Neither file is ever
//! removed.
//!
//! # Names and forks
//!
//! Control characters in a name are escaped. A function without a name is called
//! `function_ADDRESS`.
//!
//! A forked child inherits the registrations with the unwinder and gdb. It starts a jitdump of its
//! own, and at its first registration a map that begins as a copy of the parent's.

#![allow(unsafe_code, reason = "unwinders and debuggers read raw memory")]

#[cfg(target_os = "linux")]
mod append_file;
#[cfg(feature = "tools")]
mod block;
#[cfg(all(target_os = "linux", feature = "tools"))]
mod dwarf;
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
