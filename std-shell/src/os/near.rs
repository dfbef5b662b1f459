//! Where to look for address space near an address.

use jitport_core::platform::{Addr, Span};

/// Places are multiples of this, which suits every host's large pages and reservations.
const GRID: usize = 2 << 20;
/// Places are tried a sixteenth of the length apart, so a gap is missed only if it is tight.
const STEPS_PER_LENGTH: usize = 16;
const MOST_STEPS: usize = 1024;

/// Addresses at which `len` bytes would lie in `window`, from the middle outwards.
///
/// Those below come first: on Linux, above a program lies the room for its `brk` heap, and above
/// the shared libraries the room for the stack.
pub(super) fn places(len: usize, window: Span) -> impl Iterator<Item = Addr> {
    let step = (len / STEPS_PER_LENGTH).max(window.len() / MOST_STEPS);
    let step = step.next_multiple_of(GRID).max(GRID);
    let aligned = window.round_in(GRID).filter(|aligned| aligned.len() >= len);
    aligned.into_iter().flat_map(move |aligned| {
        let last = aligned.len() - len;
        let middle = (aligned.len() / 2).next_multiple_of(GRID);
        let below = middle.checked_sub(len.next_multiple_of(GRID));
        let below = below.map(|first| first.min(last / GRID * GRID));
        let downwards = below.into_iter().flat_map(move |first| (0..=first).rev().step_by(step));
        let offsets = downwards.chain((middle..=last).step_by(step));
        // To every host, zero means anywhere.
        offsets.map(move |offset| aligned.split_at(offset).1.start()).filter(|&at| at != Addr::NULL)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn places_fit_the_window_and_start_just_below_its_middle() {
        let window = Span::new(Addr::new(1), 64 * GRID).unwrap();
        for len in [4096, GRID, 5 * GRID + 4096, 30 * GRID] {
            let all: Vec<_> = places(len, window).map(|at| Span::new(at, len).unwrap()).collect();
            let is_fit = |&span: &Span| {
                window.covers(span) && span.start().get().is_multiple_of(GRID as u64)
            };
            assert!(all.len() > 1 && all.iter().all(is_fit));
            assert_eq!(all[0].end().get().div_ceil(GRID as u64), 33);
        }
        assert_eq!(places(64 * GRID, window).next(), None);
        assert!(places(GRID, Span::new(Addr::NULL, 4 * GRID).unwrap()).all(|at| at != Addr::NULL));
    }
}
