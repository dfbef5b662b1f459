//! Write access that one thread turns on and off without a system call.

use super::{Access, Pages, PlatformError, Span, Views};

const NO_SWITCH: PlatformError =
    PlatformError::new("write_switch", PlatformError::UNSUPPORTED, "the host has no write switch");

const NO_LASTING_SWITCH: PlatformError = PlatformError::new(
    "begin_write",
    PlatformError::UNSUPPORTED,
    "this host cannot leave its write switch on",
);

/// What a host answers that does not implement [`WriteSwitch::commit_switched`].
pub(crate) const NO_SWITCHED_PAGES: PlatformError = PlatformError::new(
    "SwitchedPages",
    PlatformError::UNSUPPORTED,
    "this host has no per-thread write switch for code",
);

/// A per-thread write switch, such as a protection key, and writes that stay open between a heap's
/// calls. A host with no switch keeps the defaults, unless it has second views and can fork.
///
/// # Safety
///
/// The methods do what they say, on every thread, however old.
pub unsafe trait WriteSwitch: Pages {
    /// Succeeds if the switch can guard the alias of [`Views`].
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

    /// Turns the switch on for this thread, which is about to write to `span`, and returns a ticket
    /// for [`end_write`](Self::end_write). A thread may hold many, and end them in any order.
    ///
    /// If `span` lies in an alias, `views` are the whole chunks around it. The child of a fork must
    /// get new memory for them, with the same contents, while the parent keeps what it has.
    ///
    /// # Safety
    ///
    /// This and the next two methods are called inside [`Lanes::enter`](super::Lanes::enter). No
    /// other process maps the memory of `views`, and they stay as they are until the write ends.
    unsafe fn begin_write(
        &self,
        _span: Span,
        views: Option<Views>,
    ) -> Result<usize, PlatformError> {
        views.filter(|views| !views.guarded).map(|_| 0).ok_or(NO_LASTING_SWITCH)
    }

    /// Ends a write. If this thread began it and has no other, that turns its switch off.
    ///
    /// # Safety
    ///
    /// `ticket` came from [`begin_write`](Self::begin_write), and is not used again.
    unsafe fn end_write(&self, _ticket: usize) {}

    /// Calls `visit` with the main view of each open write that no other process maps, in any heap.
    /// A host that cannot fork may leave them out.
    fn for_each_open_write(&self, _visit: impl FnMut(Span)) {}
}
