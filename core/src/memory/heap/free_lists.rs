//! Segregated-fit free lists: an arena's holes, in one doubly linked list for each size class.
//!
//! The classes are those of TLSF. Short holes have a class for each length, and longer ones have
//! eight for each power of two. A bitmap of the lists that are not empty finds a fit in constant
//! time. Unlike TLSF, a search first tries the head of the request's own class, so that a freed
//! block serves another of the same length. The nodes lie in an array, not in the holes.
//!
//! Holes in chunks that are copy-on-write have a second set of lists, since using one costs a copy.

use super::geometry::{Extent, GRANULE};
use crate::collections::List;
use crate::platform::{Platform, PlatformError};

const EXACT_CLASSES: usize = 32;
const STEPS_PER_DOUBLING: usize = 8;
/// The last holds everything from just under 2 GiB.
const CLASSES: usize = 192;
const LISTS: usize = 2 * CLASSES;

const NONE: u32 = u32::MAX;

/// Names a hole while it is listed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct HoleId(pub(super) u32);

/// Which set of lists a hole is in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    /// This process can write it as it is.
    Own = 0,
    /// It was copy-on-write when the hole was listed.
    Inherited = 1,
}

#[derive(Clone, Copy)]
struct Node {
    start: u32,
    len: u32,
    previous: u32,
    next: u32,
}

pub(super) struct FreeLists<P: Platform> {
    /// The lists are circular, and the first nodes are their sentinels, which have no length. An
    /// arena that has never been used has none.
    nodes: List<Node, P>,
    /// The head of the list of unused nodes, which is linked through `next`.
    unused: u32,
    occupied: [u64; LISTS / 64],
}

/// The class that lists a hole of `len` bytes.
#[inline]
fn class_of(len: usize) -> usize {
    let granules = len / GRANULE;
    if granules < EXACT_CLASSES {
        return granules;
    }
    let log = granules.ilog2();
    let doublings = (log - EXACT_CLASSES.ilog2()) as usize;
    let step = (granules >> (log - STEPS_PER_DOUBLING.ilog2())) - STEPS_PER_DOUBLING;
    (EXACT_CLASSES + doublings * STEPS_PER_DOUBLING + step).min(CLASSES - 1)
}

impl<P: Platform> FreeLists<P> {
    pub(super) fn new(platform: &P) -> Self {
        Self { nodes: List::new(platform), unused: NONE, occupied: [0; _] }
    }

    /// Makes room for `count` holes in all. Room that is never used takes no memory.
    pub(super) fn reserve(&mut self, count: usize) -> Result<(), PlatformError> {
        self.nodes.reserve((LISTS + count).saturating_sub(self.nodes.len()))?;
        (self.nodes.len()..LISTS).try_for_each(|list| {
            self.nodes.push(Node { start: 0, len: 0, previous: list as u32, next: list as u32 })
        })
    }

    /// A hole of at least `len` bytes, which is whole granules: the first of `len`'s own class if
    /// it fits, and else the first of the next class that has any.
    #[inline(always)]
    pub(super) fn find(&self, origin: Origin, len: usize) -> Option<HoleId> {
        let list = origin as usize * CLASSES + class_of(len);
        let first = |list: usize| HoleId(self.nodes[list].next);
        if self.extent(first(list)).len() >= len {
            return Some(first(list));
        }
        let mut index = list / 64;
        let mut higher = self.occupied[index] & !1 << (list % 64);
        while higher == 0 {
            index += 1;
            if index == (origin as usize + 1) * CLASSES / 64 {
                return None;
            }
            higher = self.occupied[index];
        }
        Some(first(index * 64 + higher.trailing_zeros() as usize))
    }

    #[inline]
    pub(super) fn insert(&mut self, origin: Origin, extent: &Extent) -> HoleId {
        let (start, len) = (extent.start as u32, extent.len() as u32);
        let node = Node { start, len, previous: NONE, next: NONE };
        let id = match self.unused {
            NONE => {
                self.nodes.push(node).expect("room was reserved");
                self.nodes.len() as u32 - 1
            }
            id => {
                self.unused = core::mem::replace(self.node(id), node).next;
                id
            }
        };
        self.push_front(origin as usize * CLASSES + class_of(extent.len()), id);
        HoleId(id)
    }

    #[inline]
    pub(super) fn remove(&mut self, hole: HoleId) -> Extent {
        self.unlink(hole.0);
        self.node(hole.0).next = core::mem::replace(&mut self.unused, hole.0);
        self.extent(hole)
    }

    /// Cuts `len` bytes off the front of an own `hole` that is longer. It keeps its name.
    #[inline]
    pub(super) fn cut_front(&mut self, hole: HoleId, len: usize) {
        let node = self.node(hole.0);
        let classes = [node.len as usize, node.len as usize - len].map(class_of);
        (node.start, node.len) = (node.start + len as u32, node.len - len as u32);
        if classes[0] != classes[1] {
            self.unlink(hole.0);
            self.push_front(classes[1], hole.0);
        }
    }

    /// Makes every hole an inherited one, in a time that does not depend on how many there are.
    pub(super) fn inherit_all(&mut self) {
        for own in 0..CLASSES as u32 {
            let (Node { next: first, previous: last, .. }, inherited) =
                (*self.node(own), own + CLASSES as u32);
            if first != own {
                let older = self.node(inherited).next;
                self.link(inherited, first);
                self.link(last, older);
                self.link(own, own);
            }
        }
        for index in 0..CLASSES / 64 {
            self.occupied[CLASSES / 64 + index] |= core::mem::take(&mut self.occupied[index]);
        }
    }

    #[inline]
    pub(super) fn extent(&self, hole: HoleId) -> Extent {
        let node = &self.nodes[hole.0 as usize];
        node.start as usize..node.start as usize + node.len as usize
    }

    #[inline]
    fn push_front(&mut self, list: usize, id: u32) {
        let first = self.nodes[list].next;
        self.link(list as u32, id);
        self.link(id, first);
        self.occupied[list / 64] |= 1 << (list % 64);
    }

    #[inline]
    fn unlink(&mut self, id: u32) {
        let Node { previous, next, .. } = *self.node(id);
        self.link(previous, next);
        if previous == next {
            // Only the sentinel is left.
            self.occupied[next as usize / 64] &= !(1 << (next % 64));
        }
    }

    #[inline]
    fn link(&mut self, previous: u32, next: u32) {
        self.node(previous).next = next;
        self.node(next).previous = previous;
    }

    #[inline]
    fn node(&mut self, id: u32) -> &mut Node {
        &mut self.nodes[id as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_rise_with_length_and_cover_the_largest_range() {
        let lengths = (1..100_000).map(|granules| granules * GRANULE);
        assert!(lengths.into_iter().all(|len| class_of(len) - class_of(len - GRANULE) <= 1));
        assert_eq!([31, 32, 35, 36, 64].map(|n| class_of(n * GRANULE)), [31, 32, 32, 33, 40]);
        assert_eq!([(1 << 31) - GRANULE, 1 << 31].map(class_of), [CLASSES - 1; 2]);
    }
}
