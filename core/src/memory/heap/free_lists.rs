//! Segregated-fit free lists: an arena's holes, in one doubly linked list for each size class.
//!
//! The classes are those of TLSF. Short holes have a class for each length, and longer ones have
//! eight for each power of two. A bitmap of the lists that are not empty finds a fit in constant
//! time. Unlike TLSF, a search first tries the head of the request's own class, so that a freed
//! block serves another of the same length. The nodes lie in an array, not in the holes.

use super::geometry::{Extent, GRANULE};
use crate::collections::List;
use crate::platform::{Platform, PlatformError};

const EXACT_CLASSES: usize = 32;
const STEPS_PER_DOUBLING: usize = 8;
/// Enough for a hole of 2 GiB, and for looking one class further.
const CLASSES: usize = 256;

const NONE: u32 = u32::MAX;

/// Names a hole while it is listed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct HoleId(pub(super) u32);

#[derive(Clone, Copy)]
struct Node {
    start: u32,
    end: u32,
    previous: u32,
    next: u32,
}

pub(super) struct FreeLists<P: Platform> {
    nodes: List<Node, P>,
    /// The head of the list of unused nodes, which is linked through `next`.
    unused: u32,
    heads: [u32; CLASSES],
    occupied: [u64; CLASSES / 64],
}

/// The class that lists a hole of `len` bytes.
#[inline]
fn class_of(len: usize) -> usize {
    let granules = len / GRANULE;
    if granules < EXACT_CLASSES {
        return granules;
    }
    let doublings = (granules / EXACT_CLASSES).ilog2() as usize;
    let step = granules >> (granules / STEPS_PER_DOUBLING).ilog2();
    EXACT_CLASSES + doublings * STEPS_PER_DOUBLING + step - STEPS_PER_DOUBLING
}

impl<P: Platform> FreeLists<P> {
    pub(super) fn new(platform: &P) -> Self {
        let (heads, occupied) = ([NONE; CLASSES], [0; CLASSES / 64]);
        Self { nodes: List::new(platform), unused: NONE, heads, occupied }
    }

    /// Makes room for `count` holes in all. Room that is never used takes no memory.
    pub(super) fn reserve(&mut self, count: usize) -> Result<(), PlatformError> {
        self.nodes.reserve(count.saturating_sub(self.nodes.len()))
    }

    /// A hole of at least `len` bytes, which is whole granules: the first of `len`'s own class if
    /// it fits, and else the first of the next class that has any.
    pub(super) fn find(&self, len: usize) -> Option<HoleId> {
        let class = class_of(len);
        let first = *self.heads.get(class)?;
        if first != NONE && self.extent(HoleId(first)).len() >= len {
            return Some(HoleId(first));
        }
        let mut higher = !1 << (class % 64);
        (class / 64..CLASSES / 64).find_map(|index| {
            let word = self.occupied[index] & core::mem::replace(&mut higher, !0);
            (word != 0).then(|| HoleId(self.heads[index * 64 + word.trailing_zeros() as usize]))
        })
    }

    pub(super) fn insert(&mut self, extent: &Extent) -> HoleId {
        let class = class_of(extent.len());
        let next = self.heads[class];
        let node =
            Node { start: extent.start as u32, end: extent.end as u32, previous: NONE, next };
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
        if next != NONE {
            self.node(next).previous = id;
        }
        self.heads[class] = id;
        self.occupied[class / 64] |= 1 << (class % 64);
        HoleId(id)
    }

    pub(super) fn remove(&mut self, hole: HoleId) -> Extent {
        let (extent, Node { previous, next, .. }) = (self.extent(hole), *self.node(hole.0));
        if next != NONE {
            self.node(next).previous = previous;
        }
        if previous != NONE {
            self.node(previous).next = next;
        } else {
            let class = class_of(extent.len());
            self.heads[class] = next;
            self.occupied[class / 64] &= !(u64::from(next == NONE) << (class % 64));
        }
        self.node(hole.0).next = core::mem::replace(&mut self.unused, hole.0);
        extent
    }

    fn extent(&self, hole: HoleId) -> Extent {
        let node = &self.nodes[hole.0 as usize];
        node.start as usize..node.end as usize
    }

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
        assert!(class_of(1 << 31) < CLASSES);
    }
}
