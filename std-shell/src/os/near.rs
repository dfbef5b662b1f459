//! Where to look for address space near an address.

use std::iter;

use jitport_core::platform::{Addr, Span};

/// The first places are multiples of this, which suits every host's large pages and reservations.
const GRID: usize = 2 << 20;
/// They lie a sixteenth of the length apart, so they miss a gap only if it is tight or small.
const STEPS_PER_LENGTH: usize = 16;
const MOST_STEPS: usize = 1024;

/// Addresses at which `len` bytes would lie in `window`. A coarse grid comes first, since it costs
/// nothing to work out and its first place is usually free.
pub(super) fn places(len: usize, window: Span) -> impl Iterator<Item = Addr> {
    on_grid(len, window).chain(iter::once_with(move || in_gaps(len, window)).flatten())
}

/// Both ends of each gap that the kernel's list of mappings shows, from the middle outwards. One
/// end may be of no use, as below a stack or at a multiple of 4 GiB.
#[cfg(target_os = "linux")]
fn in_gaps(len: usize, window: Span) -> Vec<Addr> {
    let Some(window) = window.round_in(rustix::param::page_size()) else { return Vec::new() };
    let (mut places, mut free_from) = (Vec::new(), window.start());
    let mut skip = |start: Addr, end: Addr| {
        let gap = Span::between(free_from, start.min(window.end()));
        if let Some(gap) = gap.filter(|gap| gap.len() >= len) {
            places.extend([gap.split_at(gap.len() - len).1.start(), gap.start()]);
        }
        free_from = free_from.max(end);
    };
    super::host::each_mapping(|mapping, _| skip(mapping.start(), mapping.end()));
    skip(window.end(), window.end());
    let middle = window.split_at(window.len() / 2).1.start();
    places.retain(|&at| at != Addr::NULL);
    places.sort_unstable_by_key(|&at| (at >= middle, at.get().abs_diff(middle.get())));
    places
}

/// Each address at which Windows can start a reservation. Only a length that is too short for the
/// grid is worth so many attempts.
#[cfg(not(target_os = "linux"))]
fn in_gaps(len: usize, window: Span) -> impl Iterator<Item = Addr> {
    const STEP: usize = 64 << 10;
    const MOST: usize = 1 << 16;
    let aligned = window.round_in(STEP).filter(|aligned| len < GRID && aligned.len() >= len);
    let starts = move |aligned: Span| {
        (0..=aligned.len() - len).step_by(STEP).map(move |at| aligned.split_at(at).1.start())
    };
    aligned.into_iter().flat_map(starts).filter(|&at| at != Addr::NULL).take(MOST)
}

/// Places on the grid, from the middle outwards.
///
/// Those below come first: on Linux, above a program lies the room for its `brk` heap, and above
/// the shared libraries the room for the stack.
fn on_grid(len: usize, window: Span) -> impl Iterator<Item = Addr> {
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
    fn places_on_the_grid_fit_the_window_and_start_just_below_its_middle() {
        let window = Span::new(Addr::new(1), 64 * GRID).unwrap();
        for len in [4096, GRID, 5 * GRID + 4096, 30 * GRID] {
            let all: Vec<_> = on_grid(len, window).map(|at| Span::new(at, len).unwrap()).collect();
            let is_fit = |&span: &Span| {
                window.covers(span) && span.start().get().is_multiple_of(GRID as u64)
            };
            assert!(all.len() > 1 && all.iter().all(is_fit));
            assert_eq!(all[0].end().get().div_ceil(GRID as u64), 33);
        }
        assert_eq!(on_grid(64 * GRID, window).next(), None);
        assert!(places(GRID, Span::new(Addr::NULL, 4 * GRID).unwrap()).all(|at| at != Addr::NULL));
    }
}
