//! Regions, and the plan for one: an `initialize` request that has been validated, with all its
//! bookkeeping allocated, so that recording its outcome cannot fail.

use super::{Action, ActionPair, Lifetime, Segment, SlabError};
use crate::collections::{Bytes, List, Node, Tree};
use crate::platform::{Addr, Platform, Span};

/// The pages of segments, by their start. No two overlap.
pub(super) struct Extents<P: Platform>(Tree<Addr, Span, P>);

impl<P: Platform> Extents<P> {
    pub(super) const fn new() -> Self {
        Self(Tree::new())
    }

    /// Fails if `pages`, which is not empty, overlaps an extent.
    pub(super) fn check_free<E>(&self, pages: Span) -> Result<(), SlabError<E>> {
        match self.0.at_or_below(Addr::new(pages.end().get() - 1)) {
            Some((_, &other)) if other.overlaps(pages) => {
                Err(SlabError::Overlap { segment: pages, other })
            }
            _ => Ok(()),
        }
    }

    pub(super) fn absorb(&mut self, mut others: Self) {
        while let Some(extent) = others.0.pop_last() {
            self.0.insert(extent);
        }
    }

    pub(super) fn remove_all(&mut self, extents: &[Span]) {
        for pages in extents {
            self.0.remove(pages.start());
        }
    }
}

/// The segments of one `initialize`, and how to undo its actions.
pub(super) struct Region<P: Platform> {
    pub(super) slab: Addr,
    /// How many regions were complete before this one.
    pub(super) serial: u64,
    pub(super) extents: List<Span, P>,
    pub(super) deallocs: List<Dealloc<P>, P>,
}

/// A region in a tree: by key in the table, by serial once it is removed.
pub(super) type RegionNode<P> = Node<u64, Region<P>, P>;

/// A dealloc action with its own copy of the arguments.
pub(super) struct Dealloc<P: Platform> {
    function: Addr,
    args: Bytes<P>,
}

impl<P: Platform> Dealloc<P> {
    pub(super) fn as_action(&self) -> Action<'_> {
        Action { function: self.function, args: &self.args }
    }
}

/// A request that is consistent in itself. Nothing has been claimed or written for it yet.
pub(super) struct Plan<P: Platform> {
    pub(super) key: Addr,
    pub(super) region: RegionNode<P>,
    pub(super) finalize_only: List<Span, P>,
    /// The extents of both lifetimes.
    pub(super) claims: Extents<P>,
}

impl<P: Platform> Plan<P> {
    pub(super) fn new<E>(
        platform: &P,
        page_size: usize,
        segments: &[Segment<'_>],
        actions: &[ActionPair<'_>],
    ) -> Result<Self, SlabError<E>> {
        let (mut extents, mut finalize_only) = (List::new(platform), List::new(platform));
        let mut claims = Extents::new();
        for segment in segments {
            let Some(pages) = checked_pages(segment, page_size)? else { continue };
            claims.check_free(pages)?;
            claims.0.insert(Node::new(platform, pages.start(), pages)?);
            match segment.lifetime {
                Lifetime::Standard => extents.push(pages)?,
                Lifetime::FinalizeOnly => finalize_only.push(pages)?,
            }
        }
        let key = extents.iter().map(|pages| pages.start()).min();
        let key = key.ok_or(SlabError::NoStandardSegment)?;

        let mut deallocs = List::new(platform);
        for Action { function, args } in actions.iter().filter_map(|pair| pair.dealloc) {
            deallocs.push(Dealloc { function, args: Bytes::copy_of(platform, args)? })?;
        }
        let region = Region { slab: Addr::NULL, serial: 0, extents, deallocs };
        Ok(Self { key, region: Node::new(platform, key.get(), region)?, finalize_only, claims })
    }

    pub(super) fn all_extents(&self) -> impl Iterator<Item = Span> {
        self.region.value().extents.iter().chain(self.finalize_only.iter()).copied()
    }
}

/// The pages of a well-formed segment. An empty one, as `lli` sends, has none.
fn checked_pages<E>(segment: &Segment<'_>, page_size: usize) -> Result<Option<Span>, SlabError<E>> {
    let (span, content_len) = (segment.span, segment.content.map_or(0, <[u8]>::len));
    if content_len > span.len() {
        return Err(SlabError::ContentTooLong { segment: span, content_len });
    }
    if span.is_empty() {
        return Ok(None);
    }
    match span.round_out(page_size) {
        Some(pages) if pages.start() == span.start() => Ok(Some(pages)),
        Some(_) => Err(SlabError::Misaligned(span)),
        None => Err(SlabError::OutsideSlab(span)),
    }
}
