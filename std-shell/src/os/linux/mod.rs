//! Linux: second views of shared memory, behind a protection key where there is one.

mod access_check;
mod barrier;
mod breakpoints;
pub(crate) mod code_ranges;
mod debugger;
mod descriptor;
mod error;
mod file;
mod holes;
mod key;
mod membarrier;
mod pages;
mod proc;
mod residence;
mod shared;
mod translator;
mod views;
mod waker;
mod writes;

pub use barrier::Barrier;
#[cfg(feature = "tools")]
pub(crate) use debugger::allow_breakpoints_if_set_at;
pub(crate) use descriptor::{Descriptor, above_standard_streams};
pub(super) use error::out_of_memory;
pub(crate) use error::{last_errno, memory_limit, refused};
pub(crate) use file::check_file_size;
pub use holes::can_punch_holes;
pub(super) use proc::each_mapping;
pub(crate) use waker::Waker;
pub(super) use writes::Snapshot;

use super::Os;
use crate::Span;

pub(super) fn thread_id() -> u64 {
    rustix::thread::gettid().as_raw_nonzero().get().unsigned_abs().into()
}

/// # Safety
///
/// `from` is readable, and as many bytes from the start of `to` are writable and lie elsewhere.
unsafe fn copy(from: Span, to: Span) {
    // SAFETY: the caller's promise.
    unsafe { to.start().as_ptr::<u8>().copy_from_nonoverlapping(from.start().as_ptr(), from.len()) }
}
