//! The core's platform on an operating system.
//!
//! `host` is the folder of the target's operating system.
//! `unix` holds what Linux and macOS share, which includes everything about `fork`.

#![allow(unsafe_code, reason = "system calls on raw memory")]

#[cfg(unix)]
mod aligned;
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
        aligned::reserve(len)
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
