//! The addresses of a heap's range, and those of its writable views.

use super::geometry::Geometry;
use super::{HeapError, HeapOptions};
use crate::memory::reservation::{Reservation, code_prefix_len, part};
use crate::platform::{HeapPlatform, PlatformError, Span};

/// A range, inside a reservation that also has room to align it and for a readable page below it.
pub(super) struct Space<P: HeapPlatform> {
    pub(super) span: Span,
    reservation: Reservation<P>,
}

impl<P: HeapPlatform> Space<P> {
    pub(super) fn reserve(
        platform: &P,
        geometry: Geometry,
        options: &HeapOptions,
    ) -> Result<Self, HeapError> {
        let len = Self::padded_len(platform, geometry);
        let reservation = placed(options, |window| match window {
            None => Reservation::new(platform, len).map(Some),
            Some(window) => Reservation::within(platform, len, window),
        })?;
        Ok(Self::inside(geometry, slack(geometry, &reservation), reservation))
    }

    /// A range as `options` ask, and one for its aliases that may lie anywhere.
    pub(super) fn for_views(
        platform: &P,
        geometry: Geometry,
        options: &HeapOptions,
    ) -> Result<[Self; 2], HeapError> {
        if !P::RESERVES_PAIRS {
            let main = Self::reserve(platform, geometry, options)?;
            return Ok([main, Self::reserve(platform, geometry, &HeapOptions::new())?]);
        }
        let len = Self::padded_len(platform, geometry);
        let pair = placed(options, |window| Reservation::pair(platform, len, window))?;
        let slack = slack(geometry, &pair[0]);
        Ok(pair.map(|reservation| Self::inside(geometry, slack, reservation)))
    }

    pub(super) fn platform(&self) -> &P {
        self.reservation.platform()
    }

    /// The page below `offset`, if the platform needs the bytes before a function to be readable.
    pub(super) fn prefix_of(&self, offset: usize) -> Option<Span> {
        let (reserved, len) = (self.reservation.span(), code_prefix_len(self.platform()));
        let end = (self.span.start().get() - reserved.start().get()) as usize + offset;
        (len > 0).then(|| part(reserved, end - len..end))
    }

    fn padded_len(platform: &P, geometry: Geometry) -> usize {
        geometry.len() + geometry.alignment() - platform.page_size() + code_prefix_len(platform)
    }

    fn inside(geometry: Geometry, slack: usize, reservation: Reservation<P>) -> Self {
        Self { span: part(reservation.span(), slack..slack + geometry.len()), reservation }
    }
}

/// How far into `reserved` an aligned range starts.
fn slack(geometry: Geometry, reserved: &Reservation<impl HeapPlatform>) -> usize {
    let start = reserved.span().start().get();
    let earliest = start + code_prefix_len(reserved.platform()) as u64;
    (earliest.next_multiple_of(geometry.alignment() as u64) - start) as usize
}

/// Calls `reserve` with the window that `options` confine the range to, if there is one.
fn placed<T>(
    options: &HeapOptions,
    reserve: impl FnOnce(Option<Span>) -> Result<Option<T>, PlatformError>,
) -> Result<T, HeapError> {
    let window = options.near.map(|addr| options.reach.window_around(addr));
    reserve(window)?.ok_or(HeapError::NoRoomNear(options.near.unwrap_or_default()))
}
