//! Address space that goes back when it is dropped.

#![allow(unsafe_code, reason = "owns raw memory")]

use core::ops::Range;

use crate::platform::{Addr, Pages, Platform, PlatformError, SecondView, Span};

/// A reservation, or no address space at all. Its owner keeps track of what is committed.
pub(super) struct Reservation<P: Platform> {
    span: Span,
    platform: P,
}

impl<P: Platform> Reservation<P> {
    /// Reserves `len` bytes, rounded up to whole pages.
    pub(super) fn new(platform: &P, len: usize) -> Result<Self, PlatformError> {
        let span = match whole_pages(platform, len) {
            None => return Err(PlatformError::TOO_LARGE),
            Some(0) => Span::default(),
            Some(len) => platform.reserve(len)?,
        };
        Ok(Self { span, platform: platform.clone() })
    }

    /// Reserves `len` bytes, which is whole pages, if there is room inside `window`.
    pub(super) fn within(
        platform: &P,
        len: usize,
        window: Span,
    ) -> Result<Option<Self>, PlatformError> {
        let span = platform.reserve_within(len, window)?;
        Ok(span.map(|span| Self { span, platform: platform.clone() }))
    }

    pub(super) fn platform(&self) -> &P {
        &self.platform
    }

    pub(super) fn span(&self) -> Span {
        self.span
    }

    /// Gives back all but the first `len` bytes, which is whole pages.
    ///
    /// # Safety
    ///
    /// Nothing uses the rest.
    pub(super) unsafe fn truncate(&mut self, len: usize) -> Result<(), PlatformError> {
        if len == 0 {
            *self = Self { span: Span::default(), platform: self.platform.clone() };
        } else if len < self.span.len() {
            // SAFETY: the caller's promise.
            self.span = unsafe { self.platform.truncate(self.span, len) }?;
        }
        Ok(())
    }

    /// Grows to at least `len` bytes, all committed, if the platform can without copying.
    ///
    /// # Safety
    ///
    /// Every page is committed and writable, and may move. `len` is more than there is.
    pub(super) unsafe fn enlarge(&mut self, len: usize) -> bool {
        whole_pages(&self.platform, len)
            .filter(|_| !self.span.is_empty())
            // SAFETY: the caller's promise.
            .and_then(|len| unsafe { self.platform.enlarge(self.span, len) })
            .map(|span| self.span = span)
            .is_some()
    }
}

impl<P: Platform + SecondView> Reservation<P> {
    /// Reserves `len` bytes, which is whole pages, for main views and again for their aliases.
    pub(super) fn pair(
        platform: &P,
        len: usize,
        window: Option<Span>,
    ) -> Result<Option<[Self; 2]>, PlatformError> {
        let pair = platform.reserve_pair(len, window)?;
        Ok(pair.map(|pair| pair.map(|span| Self { span, platform: platform.clone() })))
    }
}

/// How many bytes to keep readable below the first function of a reservation: a page, or none.
pub(super) fn code_prefix_len(platform: &impl Pages) -> usize {
    if platform.code_needs_readable_prefix() { platform.page_size() } else { 0 }
}

fn whole_pages(platform: &impl Platform, len: usize) -> Option<usize> {
    len.checked_next_multiple_of(platform.page_size()).filter(|&len| isize::try_from(len).is_ok())
}

impl<P: Platform> Drop for Reservation<P> {
    fn drop(&mut self) {
        if !self.span.is_empty() {
            // SAFETY: whatever used the pages borrowed them from this value's owner. If the
            // platform will not take them back there is no one to tell, and they stay mapped.
            let _ = unsafe { self.platform.release(self.span) };
        }
    }
}

/// The part of `span` at these offsets.
#[inline]
pub(super) fn part(span: Span, offsets: Range<usize>) -> Span {
    assert!(offsets.start <= offsets.end && offsets.end <= span.len());
    let start = Addr::new(span.start().get() + offsets.start as u64);
    Span::new(start, offsets.len()).expect("a part ends inside the whole")
}

/// Tries `attempt` with `wanted` bytes, and then with half as many for as long as it runs out of
/// memory. `wanted` and `least` count in any unit.
///
/// The first size that fits may leave nothing for the rest of the process, so it is halved once
/// more.
pub(super) fn as_large_as_fits<T, E>(
    wanted: usize,
    least: usize,
    is_shortage: impl Fn(&E) -> bool,
    mut attempt: impl FnMut(usize) -> Result<T, E>,
) -> Result<T, E> {
    let mut len = wanted;
    loop {
        let can_halve = len / 2 >= least;
        match attempt(len) {
            Err(error) if can_halve && is_shortage(&error) => len /= 2,
            Ok(tight) if can_halve && len < wanted => {
                drop(tight);
                return attempt(len / 2);
            }
            outcome => return outcome,
        }
    }
}
