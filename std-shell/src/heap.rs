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
//!
//! # Layout
//!
//! A block takes a multiple of 64 bytes. The padding after code holds zeros or traps. Zeros do not
//! trap on x86-64, so code that runs past its end may reach the next block. Freed code is filled
//! with traps, or under [`Strategy::FlippedPages`] made to fault.
//!
//! [`Section::Code`] and [`Section::ReadOnly`] lie in shared memory, and the other sections in
//! private memory. Constants start three quarters of the way into the range and variables at seven
//! eighths. So in a heap that has data, the largest block is three quarters of the range.
//!
//! A heap has 16 shards, which threads take in turn as they first use a heap. Two threads that
//! share a shard wait for each other. Before a shard grows, it uses the holes of any other that is
//! more than an eighth empty.
//!
//! # Memory use
//!
//! Memory is committed in chunks of 64 KiB. They are smaller in a range under 16 MiB, and at least
//! a page. A section grows by a quarter at a time, and from
//! [2 MiB on](HeapOptions::huge_pages_from) by huge pages of 2 MiB.
//!
//! Empty chunks go back to the system, with two exceptions. A section keeps up to 4 MiB of them,
//! for its next blocks and to leave huge pages whole. Each thread that has added 2 MiB without
//! giving a chunk back holds up to 2 MiB more. [`Heap::trim`] returns both.
//!
//! [`HeapStats`] leaves out the heap's own records, which take a sixteenth of what is committed
//! plus about 30 KiB. When records are freed, a runtime's included, the process keeps at most 6 MiB
//! of their memory. Where `shmem_enabled` is `always` or `force`, the kernel may back shared memory
//! 2 MiB at a time, which the statistics do not show either.
//!
//! A page that is mapped in both views counts twice in the resident size, so the heap takes pages
//! out of the writable view once it has written them. After a burst of freeing or patching, the
//! pages that were touched count twice until `trim`, or until later calls have caught up. They
//! spend 2% of the time on that.
//!
//! # The system's limits
//!
//! - The range is halved until it fits near the chosen address, under `RLIMIT_AS`, and after
//!   `mlockall` under `RLIMIT_MEMLOCK`.
//! - Memory is backed before it is handed out, so a limit gives an error and not `SIGBUS` or
//!   `SIGXFSZ`.
//! - `RLIMIT_DATA` counts private writable memory, whether or not it is touched: variables, open
//!   buffers and whole slabs. It does not count shared memory.
//! - Under strict overcommit, a growing section counts against the commit limit with up to 8 MiB
//!   more than it has committed: 2 MiB at first, and then as much again as it has.
//! - Each 8 MiB of code costs two mappings. A run of empty chunks between live ones costs up to
//!   six, and a run that is filled again or copied after a fork costs up to four. Holes inside
//!   chunks cost none.
//! - A heap holds no descriptor, so the program may close any. Its shared memory is anonymous, and
//!   `mremap` makes the second view. Valgrind and qemu-user refuse that, so there each step of
//!   growth is a memory file that is closed once it is mapped. `RLIMIT_FSIZE` then bounds a step,
//!   and each step costs two mappings.
//! - Under `PR_SET_MDWE`, flipping pages needs `memfd_create`.
//!
//! # When other cores see code
//!
//! On x86-64, instruction fetch is coherent, so the first use of an address needs no barrier. Freed
//! code waits for one `membarrier(SYNC_CORE)`, which serves 128 blocks or a chunk's worth. On other
//! CPUs, each publication synchronises the instruction cache and then issues that barrier.
//!
//! A process must register for the barrier, which takes about 10 ms once it has threads. So jitport
//! registers as it loads. If it is loaded by `dlopen` into a process that has threads, the first
//! heap starts a short-lived thread to register, and only a barrier that is needed at once waits.
//! [`Os`] describes the substitutes for this barrier.
//!
//! # Fork
//!
//! A fork waits for the threads that are inside a heap, and copies only the chunks that have open
//! writes. Afterwards both processes share the inherited chunks. Each copies a chunk only to write
//! to it, and avoids that where it can:
//!
//! - Code that is freed in an inherited chunk is not filled with traps.
//! - New blocks go to new memory, until holes make up a fifth of the inherited chunks, or one hole
//!   a fifth of a chunk. So a worker that replaces 1% of a 64 MiB heap of 1 KiB functions owns
//!   under 4 MiB.
//! - Once half of the inherited chunks have been copied or freed, the rest are copied too, so that
//!   the old memory can be released. Each call to the heap copies 512 KiB of them. The copies have
//!   small pages.
//!
//! If a chunk cannot be copied, writing to it fails. Freeing needs no copy. A child that has no
//! memory for the copy of an open write faults if it uses those chunks. Dropping a heap or a buffer
//! never affects the other process.
//!
//! jitport registers its fork handlers as it loads, or on macOS with the first heap. Handlers that
//! are registered later may use a heap, or take a lock that is held around calls to one. Earlier
//! handlers run while the heaps are locked, and must do neither. From Linux 4.14, the child of
//! `_Fork` or a bare `clone` notices the fork without any handler.
//!
//! # Under other tools
//!
//! - **Valgrind** is told of each publication, patch and release, so it never runs an old
//!   translation.
//! - **qemu-user** may miss a write through the second view. The first heap rewrites a function of
//!   its own to find out. If the change is missed, each later one makes its pages writable and
//!   executable for a moment, in the emulator's view only, which drops their translations. If that
//!   fails too, the strategies with two views are refused.
//! - **`-fsanitize=undefined`** makes clang read the 8 bytes before a function that it calls. Those
//!   before any code block, code buffer or slab are readable. For that, chunks that a heap has
//!   given back read as zeros, and each slab takes one more page below its start.
//! - **ThreadSanitizer** is told of jitport's locks and mappings, and does not check the heap's own
//!   copying. jitport need not be built with it.
//! - **MemorySanitizer** takes jitport's results for uninitialized, unless jitport is built with
//!   it.
//! - **Core dumps** and `gcore` hold committed memory once, and leave out what is only reserved.
//!   They hold a slab up to its highest region, rounded up to 4 MiB. Code that was sealed under
//!   `PR_SET_MDWE` is a private mapping of a file, which the kernel dumps only if bit 2 of
//!   `coredump_filter` is set.
//! - **libgcc 12** ignores the unwind entry of a function at a multiple of 4 GiB. No heap holds
//!   such an address, nor does a buffer or slab of up to 3 GiB.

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
