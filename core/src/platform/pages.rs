//! Address space and what backs it.

use super::{PlatformError, Span};

/// Whether every core fetches what another has stored, with no barrier, from memory that it has
/// not executed before.
pub(super) const FETCH_IS_COHERENT: bool = cfg!(any(target_arch = "x86", target_arch = "x86_64"));

bitflags::bitflags! {
    /// What may be done with a page. The bits are those of LLVM's `MemProt`.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Access: u8 {
        /// Load from it.
        const READ = 1;
        /// Store to it.
        const WRITE = 2;
        /// Run it.
        const EXECUTE = 4;
    }
}

impl Access {
    /// Data that changes.
    pub const READ_WRITE: Self = Self::READ.union(Self::WRITE);
    /// Code.
    pub const READ_EXECUTE: Self = Self::READ.union(Self::EXECUTE);
}

/// The host's pages.
///
/// ```text
///            reserve               commit
///  nothing ----------> reserved ------------> committed --.  protect,
///     ^                 |    ^                  |  |  ^---'  commit
///     |     release     |    '---- discard -----'  |
///     '-----------------'--------------------------'
/// ```
///
/// A method that fails may have changed the access of its span, but the span stays reserved.
///
/// # Safety
///
/// The methods do what they say. In particular, no reservation holds address zero or overlaps
/// another, nothing else uses their memory, and committed pages can be used through
/// [`Addr::as_ptr`](super::Addr::as_ptr).
///
/// # The caller's side
///
/// Each `unsafe` method needs a span that is *owned*: not empty, made of whole pages, inside one
/// reservation of the caller's, and not in use in any way that the change would break.
pub unsafe trait Pages {
    /// The unit of every other method: a power of two, at least 256, that never changes.
    fn page_size(&self) -> usize;

    /// Sets aside `len` bytes of address space, a whole, non-zero number of pages.
    fn reserve(&self, len: usize) -> Result<Span, PlatformError>;

    /// Whether a reservation takes only addresses. If it takes memory too, as on a board, a slab
    /// map sets aside no range ahead of need. The answer never changes.
    fn reserving_is_free(&self) -> bool {
        true
    }

    /// Like [`reserve`](Self::reserve), but inside `window`, and as close to its middle as is
    /// easy. `None` if there is no room.
    fn reserve_within(&self, len: usize, window: Span) -> Result<Option<Span>, PlatformError> {
        let span = self.reserve(len)?;
        if window.covers(span) {
            return Ok(Some(span));
        }
        // SAFETY: the reservation is new, so nothing uses it.
        unsafe { self.release(span) }.map(|()| None)
    }

    /// Makes `span` readable, writable, not executable, and zero, whatever it was before.
    ///
    /// Where the host can, a page takes memory only once it is touched.
    ///
    /// # Safety
    ///
    /// `span` is owned.
    unsafe fn commit(&self, span: Span) -> Result<(), PlatformError>;

    /// Sets the access of `span` and keeps its contents.
    ///
    /// A host that never lets written memory become executable may map a copy in its place. After
    /// a span was made executable, only [`commit`](Self::commit) is sure to make it writable.
    ///
    /// # Safety
    ///
    /// `span` is owned and committed. If `access` lets it execute, it is readable now.
    unsafe fn protect(&self, span: Span, access: Access) -> Result<(), PlatformError>;

    /// Gives the memory of `span` back and leaves it reserved.
    ///
    /// # Safety
    ///
    /// `span` is owned.
    unsafe fn discard(&self, span: Span) -> Result<(), PlatformError>;

    /// Whether the bytes before a function must be readable. A program that is built with clang's
    /// `-fsanitize=function` reads eight of them at each indirect call. The answer never changes.
    fn code_needs_readable_prefix(&self) -> bool {
        false
    }

    /// Like [`discard`](Self::discard). If code
    /// [needs a readable prefix](Self::code_needs_readable_prefix), `span` reads as zeros
    /// afterwards, and neither this nor `commit` makes it unreadable even for a moment.
    ///
    /// # Safety
    ///
    /// `span` is owned.
    unsafe fn discard_to_zeros(&self, span: Span) -> Result<(), PlatformError> {
        // SAFETY: the caller's promise.
        unsafe { self.discard(span) }
    }

    /// Ends a reservation.
    ///
    /// # Safety
    ///
    /// `span` is owned, is a whole reservation, and is not used again.
    unsafe fn release(&self, span: Span) -> Result<(), PlatformError>;

    /// Discards all but the first `len` bytes of `reservation`, and returns what is reserved from
    /// now on. A host that can end part of a reservation returns just those bytes.
    ///
    /// # Safety
    ///
    /// `reservation` is a whole one. Both of its parts are whole pages, and the second is owned.
    unsafe fn truncate(&self, reservation: Span, len: usize) -> Result<Span, PlatformError> {
        // SAFETY: the caller's promise.
        unsafe { self.discard(reservation.split_at(len).1) }.map(|()| reservation)
    }

    /// Replaces `reservation` with one of `len` bytes, all committed, that starts with the same
    /// pages and may lie elsewhere. `None`, and no change, if the host would have to copy.
    ///
    /// # Safety
    ///
    /// `reservation` is a whole one, owned, and all as [`commit`](Self::commit) left it. `len` is
    /// more whole pages than it has.
    unsafe fn enlarge(&self, _reservation: Span, _len: usize) -> Option<Span> {
        None
    }

    /// Whether every core fetches what another has stored, with no barrier, from memory that it
    /// has not executed since the last [`sync_cores`](Self::sync_cores).
    fn fetch_is_coherent(&self) -> bool {
        FETCH_IS_COHERENT
    }

    /// Makes instruction fetches from `span` see what was stored there.
    ///
    /// # Safety
    ///
    /// `span`, which need not be whole pages, is committed and executable.
    unsafe fn sync_instruction_cache(&self, span: Span);

    /// Makes every core drop the instructions that it has fetched ahead.
    fn sync_cores(&self) -> Result<(), PlatformError>;

    /// A hint that all of `span` is about to be written, so that large pages would pay.
    ///
    /// # Safety
    ///
    /// `span`, which need not be whole pages, is the caller's, and committed.
    unsafe fn will_fill(&self, _span: Span) {}

    /// A hint whether a core dump should hold `span`. It should hold what is committed, until this
    /// says otherwise.
    ///
    /// # Safety
    ///
    /// `span` is whole pages of the caller's, and committed.
    unsafe fn set_dumped(&self, _span: Span, _is_dumped: bool) {}

    /// `false` if `access` to some byte of `span` would surely fault. Any span may be asked about.
    fn permits(&self, span: Span, _access: Access) -> bool {
        may_exist(span)
    }

    /// Runs `operation`, during which the process does not fork. It is the core's own code, takes a
    /// lock that a child must not inherit, and neither calls this again nor enters a heap.
    fn hold_off_forks<R>(&self, operation: impl FnOnce() -> R) -> R {
        operation()
    }
}

/// All that is known without asking the host: nothing lies at zero, or beyond a pointer's reach.
pub(super) fn may_exist(span: Span) -> bool {
    span.is_empty() || !span.start().is_null() && usize::try_from(span.end().get() - 1).is_ok()
}

/// Reserves and commits at least `len` bytes, which is not zero.
pub(crate) fn map_pages(pages: &impl Pages, len: usize) -> Result<Span, PlatformError> {
    let len = len.checked_next_multiple_of(pages.page_size()).ok_or(PlatformError::TOO_LARGE)?;
    let span = pages.reserve(len)?;
    // SAFETY: the reservation is new, so nothing uses it.
    unsafe {
        pages.commit(span).inspect_err(|_| {
            // The first refusal is the one to report.
            let _ = pages.release(span);
        })?;
    }
    Ok(span)
}
