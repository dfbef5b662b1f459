//! Write access that one thread turns on and off without a system call.

use super::{Access, Pages, PlatformError, Span};

const NO_SWITCH: PlatformError =
    PlatformError::new("write_switch", PlatformError::UNSUPPORTED, "the host has no write switch");

/// What a host answers that does not implement [`WriteSwitch::commit_switched`].
pub(crate) const NO_SWITCHED_PAGES: PlatformError = PlatformError::new(
    "SwitchedPages",
    PlatformError::UNSUPPORTED,
    "this host has no per-thread write switch for code",
);

/// A per-thread write switch, such as a protection key. A host without one keeps the defaults.
///
/// # Safety
///
/// The methods do what they say, on every thread, however old.
pub unsafe trait WriteSwitch: Pages {
    /// Succeeds if the switch can guard the alias of [`Views`](super::Views).
    fn can_guard_views(&self) -> Result<(), PlatformError> {
        Err(NO_SWITCH)
    }

    /// Commits private pages that have `access`, except to a thread inside
    /// [`while_writable`](Self::while_writable), which can write them and cannot run them.
    ///
    /// # Safety
    ///
    /// `span` is owned, in the sense of [`Pages`].
    unsafe fn commit_switched(&self, _span: Span, _access: Access) -> Result<(), PlatformError> {
        Err(NO_SWITCHED_PAGES)
    }

    /// Runs `store`, which writes to `span`, with the switch on for this thread.
    fn while_writable(&self, _span: Span, store: impl FnOnce()) {
        store();
    }
}
