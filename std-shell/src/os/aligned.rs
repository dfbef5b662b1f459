//! Reservations that are aligned to their length.

use jitport_core::platform::{Addr, PlatformError, Span};

use super::unix::mapping::{self, unmap};

/// The kernel puts a mapping beside the last one, or in a gap that another has left. So most are
/// aligned at the first attempt, and their neighbours merge with them into one mapping.
pub(super) fn reserve(len: usize) -> Result<Span, PlatformError> {
    let exact = mapping::reserve(Addr::NULL, len)?;
    if exact.round_in(len) == Some(exact) {
        return Ok(exact);
    }
    // SAFETY: the mappings are new, so nothing uses them. A part that stays is only addresses.
    let give_back = |part: Span| _ = (!part.is_empty()).then(|| unsafe { unmap(part) });
    give_back(exact);
    let padded = mapping::reserve(Addr::NULL, 2 * len)?;
    // Linux maps downwards, so the highest aligned part is the one with a neighbour.
    let excess = padded.end().get() as usize % len;
    let (below, rest) = padded.split_at(len - excess);
    let (aligned, above) = rest.split_at(len);
    give_back(below);
    give_back(above);
    Ok(aligned)
}
