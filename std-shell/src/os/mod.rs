//! The core's platform on an operating system.
//!
//! `host` is the folder of the target's operating system.
//! `unix` holds what Linux and macOS share, which includes everything about `fork`.

#![allow(unsafe_code, reason = "system calls on raw memory")]

#[cfg_attr(target_os = "linux", path = "linux/mod.rs")]
#[cfg_attr(target_os = "macos", path = "macos/mod.rs")]
#[cfg_attr(target_os = "windows", path = "windows/mod.rs")]
mod host;
mod near;
#[cfg(any(test, not(target_os = "linux")))]
mod regions;
mod shards;
mod thread;
pub(crate) mod tsan;
#[cfg(unix)]
mod unix;

#[cfg(not(any(target_os = "linux", target_os = "macos", target_os = "windows")))]
compile_error!("jitport knows Linux, macOS and Windows; jitport-core can be ported to other hosts");

use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard, PoisonError};

use jitport_core::platform::{Lock, Platform, PlatformError, Records};

#[cfg(all(target_os = "linux", feature = "tools"))]
pub(crate) use host::allow_breakpoints_if_set_at;
#[cfg(all(target_os = "linux", any(feature = "executor", feature = "tools")))]
pub(crate) use host::code_ranges;
#[cfg(target_os = "linux")]
pub use host::{Barrier, can_punch_holes};
#[cfg(target_os = "linux")]
pub(crate) use host::{
    Descriptor, Waker, above_standard_streams, check_file_size, last_errno, memory_limit, refused,
};
pub use thread::OsThread;
#[cfg(target_os = "linux")]
pub(crate) use unix::generation;

/// This process, as the core's platform.
///
/// The page size is read at run time.
///
/// | | Linux | Windows | macOS |
/// |---|---|---|---|
/// | Instruction cache | `__clear_cache` | `FlushInstructionCache` | `sys_icache_invalidate` |
/// | Barrier on all cores | `membarrier` | `FlushProcessWriteBuffers` | reading each thread's registers |
/// | A data buffer that outgrows its reservation | is moved by `mremap` | is copied | is copied |
/// | `PlatformError::code` | `errno` | `GetLastError` | `errno`, or Mach's code |
///
/// # Old Linux kernels
///
/// | Feature | Since | Without it |
/// |---|---|---|
/// | `memfd_create`, with seals | 3.17 | Under Valgrind or an emulator, heaps flip pages. Rings fail with `Unsupported`, and a spawned executor uses its socket. |
/// | `RLIMIT_DATA` on mappings | 4.7 | `ulimit -d` does not bound jitport's memory. |
/// | protection keys | 4.9 | Heaps use `TwoViews`. |
/// | `MADV_WIPEONFORK` | 4.14 | The child of `_Fork` or a bare `clone` must not use jitport. |
/// | `membarrier(SYNC_CORE)` | 4.16 | One of the substitutes below is used. |
/// | `MAP_FIXED_NOREPLACE` | 4.17 | When a refused commit is undone, the address is only a hint. |
/// | `pidfd_open` | 5.3 | A port outlives its peer until the last copy of the socket closes. |
/// | `waitid(P_PIDFD)` | 5.4 | A controller names its executor by process id, until it knows that the process is gone. |
/// | `openat2` | 5.6 | `Paths::beneath` fails. |
/// | `MADV_POPULATE_READ`, `_WRITE` | 5.14 | A heap's pages are faulted in one by one. A wrong address crashes the executor, with a report. |
/// | `MADV_COLLAPSE` | 6.1 | A heap has small pages. |
/// | `MFD_NOEXEC_SEAL` | 6.3 | Memory files lack that seal. |
/// | `RWF_NOWAIT` on pipes | 6.4 | A read from a pipe polls first, and a write asks how much fits. That takes one or two more system calls. |
/// | `PIDFD_INFO_EXIT` | 6.15 | If the program reaps the executor itself, a `Death` has no exit status. |
/// | `pwritev2(RWF_NOSIGNAL)` | 6.18 | `SIGPIPE` is blocked around each write to a pipe, which takes two more system calls. |
///
/// jitport does not need `clone3`, `statx`, `rseq`, `close_range` or `epoll_pwait2`.
///
/// Under strict overcommit, an older kernel that refuses to commit pages may have unmapped them
/// already. jitport reserves them again at once, but another thread's `mmap` could come in between.
///
/// # Sandboxes
///
/// Without `membarrier(SYNC_CORE)`, the first of these cases applies:
///
/// - A process with one thread needs no barrier.
/// - `membarrier(PRIVATE_EXPEDITED)` is used if it works, as it does under gVisor.
/// - If `sched_setaffinity` works, the calling thread runs on each CPU of its cpuset in turn, and
///   then restores its affinity. The other threads must not run outside that cpuset.
/// - Otherwise the barrier fails. On x86-64, a heap then never reuses freed code, gets slower as
///   that piles up, and fails once its range is used up. On AArch64, no code can be published.
///
/// Both substitutes may take milliseconds. So on x86-64, freed code waits until a shard has 64
/// chunks of it or the room is needed. On AArch64, each publication pays for one barrier.
///
/// Without hole punching, a heap returns shared memory in pieces of up to 256 KiB, once all of a
/// piece is free. Each piece costs two mappings, and there are no huge pages. An executor keeps two
/// copies of what was linked through `--use-memmgr=shared`, until its slab is released.
///
/// gVisor does not say who is at the other end of a socket, but it does say who sent a byte. So
/// there a ring's listener waits for a client's first byte before it admits the client. If over 128
/// are waiting, it refuses the oldest.
///
/// # Windows
///
/// A heap's range is a view of one section of the paging file, and code is written through a second
/// view. No page is writable and executable, but the first view is mapped with both rights, because
/// variables lie in it too.
///
/// - A section's pages cannot be decommitted. Chunks that a heap gives up leave the working set,
///   but count against the commit limit until the heap is dropped. Heaps that flip pages, buffers
///   and slabs do decommit.
/// - A slab counts against the commit limit with its whole length, although it takes memory only as
///   it is touched.
/// - Part of a reservation cannot be released, so a sealed buffer keeps all of its addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Os;

static RECORDS: OsLock<Records> = {
    const LEN: usize = 64 * 1024;
    static mut INITIAL_BUFFER: [MaybeUninit<u8>; LEN] = [MaybeUninit::uninit(); LEN];
    // SAFETY: this is the only use of it.
    let memory = unsafe { std::slice::from_raw_parts_mut((&raw mut INITIAL_BUFFER).cast(), LEN) };
    OsLock(Mutex::new(Records::with_initial_buffer(memory)))
};

// SAFETY: there is one address space and one `RECORDS`, and results come from `malloc`.
unsafe impl Platform for Os {
    type Lock<T: Send> = OsLock<T>;

    const RETURNS_RECORDS: bool = true;

    unsafe fn records(&self) -> &OsLock<Records> {
        #[cfg(unix)]
        unix::install_handlers();
        &RECORDS
    }

    #[cfg(unix)]
    fn reserve_aligned(&self, len: usize) -> Result<crate::Span, PlatformError> {
        unix::mapping::reserve_aligned(len)
    }

    #[cfg(target_os = "linux")]
    #[inline]
    fn prepare_sync_cores(&self) -> bool {
        Barrier::prepare()
    }

    fn read_variable<R>(&self, name: &str, read: impl FnOnce(&[u8]) -> R) -> Option<R> {
        let value = std::env::var_os(name).filter(|_| !is_privileged())?;
        Some(read(value.as_encoded_bytes()))
    }

    fn allocate_result(&self, len: usize) -> Result<NonNull<u8>, PlatformError> {
        // SAFETY: `malloc` has no preconditions.
        NonNull::new(unsafe { libc::malloc(len.max(1)) }.cast())
            .ok_or_else(|| host::out_of_memory("malloc"))
    }

    unsafe fn free_result(&self, bytes: NonNull<u8>) {
        // SAFETY: by the caller's promise, `bytes` came from `malloc`.
        unsafe { libc::free(bytes.as_ptr().cast()) }
    }
}

/// Whether this process has more privileges than the user who started it, as a setuid one has.
pub(crate) fn is_privileged() -> bool {
    cfg_select! {
        // SAFETY: the call has no preconditions.
        target_os = "linux" => { unsafe { libc::getauxval(libc::AT_SECURE) != 0 } }
        // SAFETY: the same.
        target_os = "macos" => { unsafe { libc::issetugid() != 0 } }
        _ => { false }
    }
}

/// The lock of [`Os`]. A thread that waits for it sleeps.
#[derive(Debug)]
pub struct OsLock<T>(Mutex<T>);

// SAFETY: the guard is held for the whole of `f`.
unsafe impl<T: Send> Lock<T> for OsLock<T> {
    fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    fn with<R>(&self, f: impl FnOnce(&mut T) -> R) -> R {
        let mut value = lock(&self.0);
        tsan::happens_after(self);
        let outcome = f(&mut value);
        tsan::happens_before(self);
        outcome
    }
}

/// Locks `mutex`, whether or not a holder has panicked.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
