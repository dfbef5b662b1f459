//! The traits through which the core reaches its host. It makes no system call of its own.
//!
//! A port implements [`Pages`] and [`Platform`]. [`FixedRegion`] is a complete platform over one
//! block of memory, for hosts without an operating system, and a board gives it its [`Mmu`].
//!
//! A code heap needs the three further traits of [`HeapPlatform`], whose methods all have defaults.
//! A JIT runtime needs [`RuntimePlatform`] too.
//! A GPU's back end implements [`Device`] and [`Image`].

#![allow(unsafe_code, reason = "pages and foreign calls are unsafe by nature")]

mod addr;
mod device;
mod doorbell;
mod error;
#[cfg(any(test, feature = "fake"))]
#[cfg_attr(not(feature = "fake"), allow(unreachable_pub, dead_code, reason = "for other crates"))]
pub(crate) mod fake;
mod fixed_region;
mod lock;
mod mmu;
mod pages;
mod poison;
pub(crate) mod records;
mod shards;
mod switch;
mod threads;
mod views;
pub(crate) mod wrapper;

use core::ptr::NonNull;

pub use addr::{Addr, Span};
pub use device::{Device, Image, SharedMemory, Signal, Wiring};
pub use doorbell::Doorbell;
pub use error::PlatformError;
pub use fixed_region::FixedRegion;
pub use lock::{Lock, SpinLock};
pub use mmu::Mmu;
pub(crate) use pages::map_pages;
pub use pages::{Access, Pages};
pub use records::Records;
pub use shards::{Caller, HeapPlatform, Lanes};
pub(crate) use switch::NO_SWITCHED_PAGES;
pub use switch::WriteSwitch;
pub use threads::RuntimePlatform;
pub use views::{SecondView, Views};
pub use wrapper::{RawResult, WrapperFn};

/// Everything that the core needs from its host, as a handle that is cheap to clone.
///
/// # Safety
///
/// All clones of a handle share one set of pages and one [`Records`], which no other platform
/// uses. [`allocate_result`](Self::allocate_result) returns memory that nothing else uses until it
/// is freed. [`reserve_aligned`](Self::reserve_aligned) does what it says.
pub unsafe trait Platform: Pages + Clone + Send + Sync + 'static {
    /// The host's lock. Prefer one that sleeps: it may be held across a call into [`Pages`].
    type Lock<T: Send>: Lock<T>;

    /// Whether the core's allocator gives back the pages of small records that were freed. It then
    /// takes them 64 KiB or more at a time, which suits a host where untouched pages cost nothing.
    const RETURNS_RECORDS: bool = false;

    /// Where the core's allocator keeps its state.
    ///
    /// # Safety
    ///
    /// The caller leaves the [`Records`] in place. In another platform they would hand out blocks
    /// of pages that this one may release. So safe code cannot reach them:
    ///
    /// ```compile_fail,E0133
    /// use jitport_core::platform::{Lock, Platform};
    ///
    /// fn swap(one: &impl Platform, other: &impl Platform) {
    ///     one.records().with(|one| other.records().with(|other| core::mem::swap(one, other)));
    /// }
    /// ```
    unsafe fn records(&self) -> &Self::Lock<Records>;

    /// Makes a reservation that holds `len` bytes at a multiple of `len`, which is a power of two
    /// and whole pages. The default reserves nearly twice as much.
    fn reserve_aligned(&self, len: usize) -> Result<Span, PlatformError> {
        self.reserve(len + (len - self.page_size()))
    }

    /// Starts any slow setup that [`sync_cores`](Pages::sync_cores) needs, without waiting for it.
    /// `false` if a barrier would be slow now, so that one which can be put off should be.
    fn prepare_sync_cores(&self) -> bool {
        true
    }

    /// Calls `read` with the value of an environment variable, if it is set and may be trusted.
    fn read_variable<R>(&self, _name: &str, _read: impl FnOnce(&[u8]) -> R) -> Option<R> {
        None
    }

    /// Allocates the bytes of a [`RawResult`].
    ///
    /// JIT'd code frees these with the C library's `free`, so a host that has one must use its
    /// `malloc`. The default uses the core's allocator.
    fn allocate_result(&self, len: usize) -> Result<NonNull<u8>, PlatformError> {
        records::allocate_sized(self, len)
    }

    /// Frees the bytes of a [`RawResult`].
    ///
    /// # Safety
    ///
    /// `bytes` came from [`allocate_result`](Self::allocate_result), or from the allocator behind
    /// it, and is not used again.
    unsafe fn free_result(&self, bytes: NonNull<u8>) {
        // SAFETY: by the caller's promise, `bytes` came from `allocate_sized`.
        unsafe { records::free_sized(self, bytes) }
    }

    /// Calls the wrapper function at `function`. A host replaces this if an address is not enough
    /// to make the call, or to stand in for the function in a test.
    ///
    /// # Safety
    ///
    /// `function` is a [`WrapperFn`] that is sound to call with `args`.
    unsafe fn call_wrapper(&self, function: Addr, args: &[u8]) -> RawResult {
        // SAFETY: the caller promises that this is the function's type and that the call is sound.
        unsafe {
            let function = core::mem::transmute::<*mut u8, WrapperFn>(function.as_ptr());
            function(args.as_ptr(), args.len())
        }
    }
}
