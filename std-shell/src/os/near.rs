//! Reserving address space near an address.

use jitport_core::platform::{Addr, PlatformError, Span};
use rustix::mm::{self, ProtFlags};

use super::pages::{HUGE_PAGE, LAZY};
use super::refused;

/// Places are tried a sixteenth of the length apart, so a gap is missed only if it is tight.
const STEPS_PER_LENGTH: usize = 16;
const MOST_STEPS: usize = 1024;

/// Reserves `len` bytes in `window`, trying places from the middle outwards.
///
/// Those below come first: above a program lies the room for its `brk` heap, and above the shared
/// libraries the room for the stack.
pub(super) fn reserve_within(len: usize, window: Span) -> Result<Option<Span>, PlatformError> {
    let step = (len / STEPS_PER_LENGTH).max(window.len() / MOST_STEPS);
    let step = step.next_multiple_of(HUGE_PAGE).max(HUGE_PAGE);
    let Some(aligned) = window.round_in(HUGE_PAGE) else { return Ok(None) };
    let Some(last) = aligned.len().checked_sub(len) else { return Ok(None) };
    let middle = (aligned.len() / 2).next_multiple_of(HUGE_PAGE);
    let below = middle.checked_sub(len.next_multiple_of(HUGE_PAGE)).map(|first| first.min(last));
    let downwards = below.into_iter().flat_map(|first| (0..=first).rev().step_by(step));

    for offset in downwards.chain((middle..=last).step_by(step)) {
        let hint = aligned.split_at(offset).1.start().as_ptr();
        // SAFETY: without `MAP_FIXED` the kernel picks other addresses if these are in use.
        let start = unsafe { mm::mmap_anonymous(hint, len, ProtFlags::empty(), LAZY) };
        let start = start.map_err(refused("mmap"))?;
        let span = Span::new(Addr::from_ptr(start), len).filter(|&span| window.covers(span));
        if span.is_some() {
            return Ok(span);
        }
        // SAFETY: the mapping is new, so nothing uses it.
        unsafe { mm::munmap(start, len) }.map_err(refused("munmap"))?;
    }
    Ok(None)
}
