//! One reservation, shared out among small slabs so that they stay within reach of each other.
//!
//! It is a best-fit allocator that coalesces free extents, with one tree by address and one by length.
//! The records lie outside the range, since its free pages are not accessible.
//!
//! A released slab's addresses first wait in a quarantine, so that a stale one faults and does not
//! reach another slab's code. A queue would need a record for each slab. Two generations let
//! neighbours coalesce meanwhile: when the newer is full, the older becomes free.

use core::mem;

use crate::collections::{Node, Tree};
use crate::platform::{Addr, Pages, Platform, PlatformError, Span};

/// A slab is small if the range could hold this many of its size.
const SMALL_SLABS: usize = 8;

/// A generation is full when it has this share of the range, or this many extents. Each may
/// keep the kernel from merging the mappings on either side, and a process may have only so many.
const GENERATIONS_IN_RANGE: usize = 4;
const GENERATION_EXTENTS: usize = 2048;

pub(super) fn is_small(len: usize, range_len: usize) -> bool {
    len <= range_len / SMALL_SLABS
}

/// The range, and its unused extents: those that are free, and the two generations in quarantine.
pub(super) struct Range<P: Platform> {
    span: Span,
    free: Extents<P>,
    older: Extents<P>,
    newer: Extents<P>,
}

struct Extents<P: Platform> {
    by_start: Tree<Addr, Span, P>,
    by_len: Tree<(usize, Addr), (), P>,
    count: usize,
    total_len: usize,
}

/// A part of the range. It carries the tree nodes that it will need as a free extent, so that
/// giving it back cannot fail.
pub(super) struct Lease<P: Platform> {
    span: Span,
    by_start: Node<Addr, Span, P>,
    by_len: Node<(usize, Addr), (), P>,
}

impl<P: Platform> Lease<P> {
    fn empty(platform: &P) -> Result<Self, PlatformError> {
        Ok(Self {
            span: Span::default(),
            by_start: Node::new(platform, Addr::NULL, Span::default())?,
            by_len: Node::new(platform, (0, Addr::NULL), ())?,
        })
    }

    pub(super) fn span(&self) -> Span {
        self.span
    }
}

impl<P: Platform> Range<P> {
    /// Reserves `wanted` bytes, or less where address space is short.
    pub(super) fn reserve(
        platform: &P,
        pages: &impl Pages,
        wanted: usize,
    ) -> Result<Self, PlatformError> {
        let lease = Lease::empty(platform)?;
        let mut page_count = wanted / pages.page_size();
        let span = loop {
            match reserve_leaving_as_much(pages, page_count * pages.page_size()) {
                Ok(span) => break span,
                Err(error) if page_count / 2 < SMALL_SLABS => return Err(error),
                Err(_) => page_count /= 2,
            }
        };
        let mut range =
            Self { span, free: Extents::new(), older: Extents::new(), newer: Extents::new() };
        range.free.insert(Lease { span, ..lease });
        Ok(range)
    }

    pub(super) fn span(&self) -> Span {
        self.span
    }

    pub(super) fn is_unused(&self) -> bool {
        self.free.total_len + self.older.total_len + self.newer.total_len == self.span.len()
    }

    /// Takes `len` bytes, if some extent holds them.
    pub(super) fn take(
        &mut self,
        platform: &P,
        len: usize,
    ) -> Result<Option<Lease<P>>, PlatformError> {
        let spare = Lease::empty(platform)?;
        while self.free.best_fit(len).is_none() && self.older.count + self.newer.count > 0 {
            self.end_generation();
        }
        Ok(self.free.best_fit(len).and_then(|start| self.free.remove(start)).map(|extent| {
            // Address space is handed out downwards, so the top is nearest to the C library.
            let (rest, taken) = extent.span.split_at(extent.span.len() - len);
            if !rest.is_empty() {
                self.free.insert(Lease { span: rest, ..spare });
            }
            Lease { span: taken, ..extent }
        }))
    }

    pub(super) fn give_back(&mut self, lease: Lease<P>) {
        if self.newer.total_len >= self.span.len() / GENERATIONS_IN_RANGE
            || self.newer.count >= GENERATION_EXTENTS
        {
            self.end_generation();
        }
        self.newer.coalesce(lease);
    }

    fn end_generation(&mut self) {
        while let Some((start, _)) = self.older.by_start.at_or_above(Addr::NULL)
            && let Some(extent) = self.older.remove(start)
        {
            self.free.coalesce(extent);
        }
        mem::swap(&mut self.older, &mut self.newer);
    }
}

impl<P: Platform> Extents<P> {
    const fn new() -> Self {
        Self { by_start: Tree::new(), by_len: Tree::new(), count: 0, total_len: 0 }
    }

    /// The start of the shortest extent that holds `len` bytes.
    fn best_fit(&self, len: usize) -> Option<Addr> {
        self.by_len.at_or_above((len, Addr::NULL)).map(|((_, start), ())| start)
    }

    /// Adds an extent, and merges it with its neighbours.
    fn coalesce(&mut self, lease: Lease<P>) {
        let (start, end) = (lease.span.start(), lease.span.end());
        let below = self.by_start.at_or_below(start).filter(|(_, extent)| extent.end() == start);
        let below = below.map(|(start, _)| start).and_then(|start| self.remove(start));
        let above = self.remove(end);
        let joined = Span::between(
            below.map_or(start, |extent| extent.span.start()),
            above.map_or(end, |extent| extent.span.end()),
        );
        self.insert(Lease { span: joined.expect("neighbours are in order"), ..lease });
    }

    fn insert(&mut self, Lease { span, mut by_start, by_len }: Lease<P>) {
        *by_start.value_mut() = span;
        self.by_start.insert(by_start.with_key(span.start()));
        self.by_len.insert(by_len.with_key((span.len(), span.start())));
        self.count += 1;
        self.total_len += span.len();
    }

    fn remove(&mut self, start: Addr) -> Option<Lease<P>> {
        let by_start = self.by_start.remove(start)?;
        let span = *by_start.value();
        self.count -= 1;
        self.total_len -= span.len();
        Some(Lease { span, by_start, by_len: self.by_len.remove((span.len(), start))? })
    }
}

/// Reserves `len` bytes only if twice as many are available. Under an address-space limit, stacks
/// and the C library's heap need room too.
fn reserve_leaving_as_much(pages: &impl Pages, len: usize) -> Result<Span, PlatformError> {
    let probe = pages.reserve(len.checked_mul(2).ok_or(PlatformError::TOO_LARGE)?)?;
    // SAFETY: the reservation is new, and unused.
    unsafe { pages.release(probe)? };
    pages.reserve(len)
}

#[cfg(test)]
mod tests {
    use std::vec::Vec;

    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;
    use crate::platform::fake::Fake;
    use crate::testing::seeded;

    const PAGE: usize = 256;

    proptest! {
        #![proptest_config(seeded(32))]

        /// So little is leased at once that there is always room outside the quarantine.
        #[test]
        fn addresses_come_back_only_after_a_quarter_of_the_range(
            steps in prop::collection::vec((1..4usize, any::<Index>()), 1000),
        ) {
            let fake = Fake::with_page_size(PAGE);
            let mut range = Range::reserve(&fake, &fake, 512 * PAGE).unwrap();
            let (mut leases, mut released) = (Vec::<Lease<Fake>>::new(), Vec::<Span>::new());
            for (pages, pick) in steps {
                let lease = range.take(&fake, pages * PAGE).unwrap().unwrap();
                prop_assert!(leases.iter().all(|other| !other.span.overlaps(lease.span)));
                if let Some(last) = released.iter().rposition(|it| it.overlaps(lease.span)) {
                    let since: usize = released[last + 1..].iter().map(|it| it.len()).sum();
                    prop_assert!(since >= 128 * PAGE, "after {since} bytes");
                }
                leases.push(lease);
                if leases.len() > 8 {
                    let lease = leases.swap_remove(pick.index(leases.len()));
                    released.push(lease.span);
                    range.give_back(lease);
                }
            }
            prop_assert!(!range.is_unused());
            leases.into_iter().for_each(|lease| range.give_back(lease));
            prop_assert!(range.is_unused());
            let whole = range.take(&fake, 512 * PAGE).unwrap();
            prop_assert_eq!(whole.map(|it| it.span), Some(range.span()));
        }
    }
}
