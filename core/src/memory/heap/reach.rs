//! How far an instruction can refer.

use crate::platform::{Addr, Span};

/// The displacements that an instruction can hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reach(u64);

impl Reach {
    /// A signed 32-bit displacement, as in x86-64's calls: 2 GiB each way.
    pub const REL32: Self = Self(1 << 31);
    /// AArch64's direct branch: 128 MiB each way.
    pub const AARCH64_BRANCH: Self = Self(1 << 27);

    /// The displacements from `-distance` up to, and not including, `distance`.
    pub const fn new(distance: u64) -> Self {
        Self(distance)
    }

    /// The displacement that leads from `from` to `to`, if it is in reach. It is never truncated.
    pub fn displacement(self, from: Addr, to: Addr) -> Option<i64> {
        let displacement = i128::from(to.get()) - i128::from(from.get());
        let limit = i128::from(self.0);
        (-limit..limit).contains(&displacement).then(|| displacement.try_into().ok())?
    }

    /// The length of the longest range whose bytes all reach each other.
    pub(super) fn range_len(self) -> usize {
        usize::try_from(self.0).unwrap_or(usize::MAX)
    }

    /// The addresses that reach `addr`, and that it reaches.
    pub(super) fn window_around(self, addr: Addr) -> Span {
        let distance = self.0.saturating_sub(1).min(usize::MAX as u64 / 2);
        let (start, end) =
            (addr.get().saturating_sub(distance), addr.get().saturating_add(distance));
        Span::between(Addr::new(start), Addr::new(end)).expect("the distance was limited")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reach_ends_exactly_where_the_encoding_does() {
        for (reach, limit) in [(Reach::REL32, 1i64 << 31), (Reach::AARCH64_BRANCH, 1 << 27)] {
            let from = Addr::new(1 << 40);
            let over = |by| reach.displacement(from, Addr::new(from.get().strict_add_signed(by)));
            assert_eq!([limit - 1, limit, limit + 1].map(over), [Some(limit - 1), None, None]);
            assert_eq!(
                [1 - limit, -limit, -limit - 1].map(over),
                [Some(1 - limit), Some(-limit), None]
            );

            let window = reach.window_around(from);
            for edge in [window.start(), window.end()] {
                assert!(
                    reach.displacement(edge, from).and(reach.displacement(from, edge)).is_some()
                );
            }
        }
    }

    #[test]
    fn the_ends_of_the_address_space_are_not_neighbours() {
        let (low, high) = (Addr::new(1), Addr::new(u64::MAX));
        assert_eq!(Reach::REL32.displacement(high, low), None);
        assert_eq!(Reach::new(u64::MAX).displacement(low, high), None);
        assert_eq!(Reach::REL32.window_around(low).start(), Addr::NULL);
        assert_eq!(Reach::REL32.window_around(high).end(), high);
    }
}
