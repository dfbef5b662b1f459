//! Hints that fetch a cache line before it is needed. Any address will do.

#![allow(unsafe_code, reason = "Rust has no stable prefetch but in assembly")]

cfg_select! {
    all(target_arch = "x86_64", not(miri)) => {
        use core::arch::asm;

        /// The line at `place` will be loaded from.
        #[inline(always)]
        pub(crate) fn will_load<T>(place: *const T) {
            // SAFETY: a prefetch changes nothing, and never faults.
            unsafe { asm!("prefetcht0 [{}]", in(reg) place, options(nostack, preserves_flags, readonly)) }
        }

        /// The line at `place` will be stored to.
        #[inline(always)]
        pub(crate) fn will_store<T>(place: *const T) {
            // SAFETY: as above. A CPU without this prefetch skips it.
            unsafe { asm!("prefetchw [{}]", in(reg) place, options(nostack, preserves_flags, readonly)) }
        }
    }
    _ => {
        #[inline]
        pub(crate) fn will_load<T>(_place: *const T) {}

        #[inline]
        pub(crate) fn will_store<T>(_place: *const T) {}
    }
}
