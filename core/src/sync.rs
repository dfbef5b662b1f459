//! The atomics of every protocol that loom models. Under `--cfg loom` they are loom's, so that it
//! checks the code that ships.

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::compiler_fence;
#[cfg(not(loom))]
pub(crate) use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicUsize, fence};

#[cfg(loom)]
pub(crate) use loom::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicUsize, fence};

/// Whether the CPU makes every `SeqCst` read-modify-write a full fence, as x86-64 does. The
/// language's memory model does not, so loom and Miri are given real fences.
pub(crate) const RMW_IS_A_FENCE: bool = cfg!(all(target_arch = "x86_64", not(any(loom, miri))));

/// A `SeqCst` fence, for just after a `SeqCst` read-modify-write. See [`RMW_IS_A_FENCE`].
#[inline]
pub(crate) fn fence_after_rmw() {
    if RMW_IS_A_FENCE { compiler_fence(SeqCst) } else { fence(SeqCst) }
}
