//! One reservation, shared out among small slabs so that they stay within reach of each other.

use crate::collections::{Node, Tree};
use crate::platform::{Addr, Pages, Platform, PlatformError, Span};

/// A slab is small if the range could hold this many of its size.
const SMALL_SLABS: usize = 8;

pub(super) fn is_small(len: usize, range_len: usize) -> bool {
    len <= range_len / SMALL_SLABS
}

/// The range and its gaps. The best-fitting gap is used, and freed neighbours join.
pub(super) struct Range<P: Platform> {
    span: Span,
    gaps_by_start: Tree<Addr, Span, P>,
    gaps_by_len: Tree<(usize, Addr), (), P>,
}

/// A part of the range. It carries the records of the gap that it will leave, so that giving it
/// back cannot fail.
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
        let mut range = Self { span, gaps_by_start: Tree::new(), gaps_by_len: Tree::new() };
        range.add_gap(Lease { span, ..lease });
        Ok(range)
    }

    pub(super) fn span(&self) -> Span {
        self.span
    }

    pub(super) fn is_unused(&self) -> bool {
        self.gaps_by_start.get(self.span.start()) == Some(&self.span)
    }

    /// Takes `len` bytes, if some gap holds them.
    pub(super) fn take(
        &mut self,
        platform: &P,
        len: usize,
    ) -> Result<Option<Lease<P>>, PlatformError> {
        let spare = Lease::empty(platform)?;
        let best = self.gaps_by_len.at_or_above((len, Addr::NULL)).map(|((_, start), ())| start);
        Ok(best.and_then(|start| self.remove_gap(start)).map(|gap| {
            // Address space is handed out downwards, so the top is nearest to the C library.
            let (rest, taken) = gap.span.split_at(gap.span.len() - len);
            if !rest.is_empty() {
                self.add_gap(Lease { span: rest, ..spare });
            }
            Lease { span: taken, ..gap }
        }))
    }

    pub(super) fn give_back(&mut self, lease: Lease<P>) {
        let (start, end) = (lease.span.start(), lease.span.end());
        let below = self.gaps_by_start.at_or_below(start).filter(|(_, gap)| gap.end() == start);
        let below = below.map(|(start, _)| start).and_then(|start| self.remove_gap(start));
        let above = self.remove_gap(end);
        let joined = Span::between(
            below.map_or(start, |gap| gap.span.start()),
            above.map_or(end, |gap| gap.span.end()),
        );
        self.add_gap(Lease { span: joined.expect("neighbours are in order"), ..lease });
    }

    fn add_gap(&mut self, Lease { span, mut by_start, by_len }: Lease<P>) {
        *by_start.value_mut() = span;
        self.gaps_by_start.insert(by_start.with_key(span.start()));
        self.gaps_by_len.insert(by_len.with_key((span.len(), span.start())));
    }

    fn remove_gap(&mut self, start: Addr) -> Option<Lease<P>> {
        let by_start = self.gaps_by_start.remove(start)?;
        let span = *by_start.value();
        Some(Lease { span, by_start, by_len: self.gaps_by_len.remove((span.len(), start))? })
    }
}

/// Under an address-space limit, stacks and the C library's heap need room too.
fn reserve_leaving_as_much(pages: &impl Pages, len: usize) -> Result<Span, PlatformError> {
    let probe = pages.reserve(len.checked_mul(2).ok_or(PlatformError::TOO_LARGE)?)?;
    // SAFETY: the reservation is new, and unused.
    unsafe { pages.release(probe)? };
    pages.reserve(len)
}
