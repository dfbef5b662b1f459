//! A heap for code and its data: dense, within branch reach, never writable and executable at one
//! address, and safe across `fork`.
//!
//! ```
//! use jitport::heap::CodeHeap;
//!
//! # #[cfg(target_arch = "x86_64")] {
//! let heap = CodeHeap::new()?;
//! let block = heap.publish(&[0xb8, 42, 0, 0, 0, 0xc3])?; // mov eax, 42; ret
//! // SAFETY: that is a function of this type, and the block outlives the call.
//! let answer = unsafe { block.entry::<extern "C" fn() -> u32>() };
//! assert_eq!(answer(), 42);
//! # }
//! # Ok::<(), jitport::heap::HeapError>(())
//! ```
//!
//! Code that depends on its own address starts as a [`Draft`], and so does data:
//!
//! ```
//! use jitport::heap::{CodeHeap, Reach, Section};
//!
//! let heap = CodeHeap::new()?;
//! let mut table = heap.draft(Section::ReadOnly, 4096)?;
//! table.write_at(0, b"constants")?;
//! table.shrink(9)?;
//! let table = table.publish()?;
//!
//! let code = heap.draft(Section::Code, 200)?;
//! assert!(Reach::REL32.displacement(code.addr(), table.addr()).is_some());
//! # Ok::<(), jitport::heap::HeapError>(())
//! ```
//!
//! The methods are those of [`Heap`], [`heap::Draft`] and [`heap::Block`].

use jitport_core::memory::heap::{self, Heap};
pub use jitport_core::memory::heap::{
    Found, HeapError, HeapOptions, HeapStats, Reach, Reason, Section, Strategy,
};

use crate::Os;

/// A heap for code and its data in this process.
pub type CodeHeap = Heap<Os>;

/// A block of a [`CodeHeap`] that has its final address and is being written.
pub type Draft<'heap> = heap::Draft<'heap, Os>;

/// Published code or data in a [`CodeHeap`]. Safe code has no way to write to it:
///
/// ```compile_fail,E0599
/// let heap = jitport::heap::CodeHeap::new().unwrap();
/// let mut block = heap.publish(&[0xc3]).unwrap();
/// block.write_at(0, &[0xcc]);
/// ```
pub type Block<'heap> = heap::Block<'heap, Os>;
