//! The addresses at which an executor has ever held the controller's code, data or buffers.

use std::collections::BTreeMap;

use jitport_core::platform::{Addr, Span};

/// Ranges that are no further apart than this are joined, so that a dense heap makes few.
const MAX_GAP: u64 = 64 * 1024;

/// The end of each range, by its start.
#[derive(Default)]
pub(in crate::controller) struct Footprint(BTreeMap<u64, u64>);

impl Footprint {
    pub(super) fn add(&mut self, span: Span) {
        let (mut start, mut end) = (span.start().get(), span.end().get());
        while let Some((&from, &to)) = self.0.range(..=end.saturating_add(MAX_GAP)).next_back()
            && to.saturating_add(MAX_GAP) >= start
        {
            self.0.remove(&from);
            (start, end) = (start.min(from), end.max(to));
        }
        self.0.insert(start, end);
    }

    pub(in crate::controller) fn overlaps(&self, start: Addr, len: usize) -> bool {
        let last = self.0.range(..start.get().saturating_add(len as u64)).next_back();
        last.is_some_and(|(_, &end)| end > start.get())
    }

    pub(super) fn spans(&self) -> impl Iterator<Item = Span> {
        self.0.iter().filter_map(|(&start, &end)| Span::between(Addr::new(start), Addr::new(end)))
    }
}

impl FromIterator<Span> for Footprint {
    fn from_iter<I: IntoIterator<Item = Span>>(spans: I) -> Self {
        let mut this = Self::default();
        spans.into_iter().for_each(|span| this.add(span));
        this
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded::seeded;

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn it_covers_what_was_added_in_ranges_that_lie_apart(
            added in prop::collection::vec((0..4u64 << 20, 1..200_000usize), 1..20),
        ) {
            let added = added.into_iter().map(|(at, len)| Span::new(Addr::new(at), len).unwrap());
            let added = Vec::from_iter(added);
            let footprint = Footprint::from_iter(added.iter().copied());
            let spans = Vec::from_iter(footprint.spans());
            prop_assert!(added.iter().all(|&one| spans.iter().any(|span| span.covers(one))));
            prop_assert!(spans.is_sorted_by(|a, b| a.end().get() + MAX_GAP < b.start().get()));
            for span in spans {
                let before = Addr::new(span.start().get().saturating_sub(1));
                prop_assert!(footprint.overlaps(before, 2) && !footprint.overlaps(span.end(), 1));
                prop_assert!(added.iter().any(|one| one.start() == span.start()));
                prop_assert!(added.iter().any(|one| one.end() == span.end()));
            }
        }
    }
}
