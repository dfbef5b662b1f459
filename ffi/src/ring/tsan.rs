//! Telling ThreadSanitizer that a message orders its sender's work before its receiver's.
//!
//! The two ends of a port share no address, so all ports share one mark for each direction. That
//! can hide a race between threads that use rings, but never invents one.

#[cfg(feature = "std")]
use jitport::internal;

/// Its address is what the sanitizer synchronises on.
pub(super) struct Mark(#[allow(dead_code, reason = "gives each mark its own address")] u64);

pub(super) static TO_SERVER: Mark = Mark(0);
pub(super) static TO_CLIENT: Mark = Mark(1);
#[cfg(feature = "std")]
pub(super) static STREAMS: Mark = Mark(2);

impl Mark {
    /// Call it before the message is sent.
    #[inline(always)]
    pub(super) fn release(&self) {
        #[cfg(feature = "std")]
        internal::happens_before(self);
    }

    /// Call it after the message has come.
    #[inline(always)]
    pub(super) fn acquire(&self) {
        #[cfg(feature = "std")]
        internal::happens_after(self);
    }
}
