//! The atomics of every protocol that loom models. Under `--cfg loom` they are loom's, so that it
//! checks the code that ships.

#![allow(
    clippy::disallowed_types,
    reason = "the rest of the crate is to use these aliases instead"
)]

#[cfg(not(loom))]
use core::sync::atomic;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::compiler_fence;

pub(crate) use atomic::fence;
#[cfg(loom)]
use loom::sync::atomic;

// Aliases, since clippy would see through a re-export to the types that it forbids.
pub(crate) type AtomicBool = atomic::AtomicBool;
pub(crate) type AtomicPtr<T> = atomic::AtomicPtr<T>;
pub(crate) type AtomicU32 = atomic::AtomicU32;
pub(crate) type AtomicUsize = atomic::AtomicUsize;

/// Whether the CPU makes every `SeqCst` read-modify-write a full fence, as x86-64 does. The
/// language's memory model does not, so loom and Miri are given real fences.
pub(crate) const RMW_IS_A_FENCE: bool = cfg!(all(target_arch = "x86_64", not(any(loom, miri))));

/// A `SeqCst` fence, for just after a `SeqCst` read-modify-write. See [`RMW_IS_A_FENCE`].
#[inline]
pub(crate) fn fence_after_rmw() {
    if RMW_IS_A_FENCE { compiler_fence(SeqCst) } else { fence(SeqCst) }
}
