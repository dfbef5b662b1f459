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
mod writes;

pub use barrier::Barrier;
#[cfg(feature = "tools")]
pub(crate) use debugger::allow_breakpoints_if_set_at;
pub(crate) use descriptor::{Descriptor, Waker, above_standard_streams};
pub(super) use error::out_of_memory;
pub(crate) use error::{last_errno, memory_limit, refused};
pub(crate) use file::check_file_size;
pub use holes::can_punch_holes;
pub(super) use proc::each_mapping;
pub(super) use writes::Snapshot;

use super::Os;

pub(super) fn thread_id() -> u64 {
    rustix::thread::gettid().as_raw_nonzero().get().unsigned_abs().into()
}
