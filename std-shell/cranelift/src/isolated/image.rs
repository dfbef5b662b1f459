//! Objects that do not go on a heap, laid out in one slab: code, constants, then variables.

use jitport::connection::sps;
use jitport::controller::{self, Region, Slab};
use jitport::heap::Section;
use jitport::internal::isolation::IsolatedExecutor;
use jitport::slab::Segment;
use jitport::{Access, Addr, Span};

use crate::object::Object;
use crate::{JitError, link};

const SECTIONS: [(Section, Access); 3] = [
    (Section::Code, Access::READ_EXECUTE),
    (Section::ReadOnly, Access::READ),
    (Section::Writable, Access::READ_WRITE),
];

/// A longer run of zeros ends its segment, so that it is not sent and takes no memory until used.
const MAX_GAP: usize = 64 * 1024;

/// Objects that have their addresses, and are being linked.
pub(super) struct Image {
    slab: Slab,
    /// Where each object lies, without its veneers.
    pub(super) spans: Vec<Span>,
    /// In ascending order. Zeros follow the bytes.
    segments: Vec<(Span, Access, Vec<u8>)>,
}

impl Image {
    /// Lays out `objects`, of which there is at least one, and reserves their slab.
    pub(super) fn reserve(
        remote: &IsolatedExecutor,
        objects: &[&Object],
    ) -> Result<Self, JitError> {
        let page = usize::try_from(remote.page_size()).unwrap_or(usize::MAX);
        let layout = Layout::new(objects, page)
            .ok_or_else(|| JitError::Invalid("the definitions exceed the address space".into()))?;

        let slab = remote.reserve(layout.len + layout.align - page)?;
        remote.note_slab(slab.span());
        let base = slab.span().start().get().checked_next_multiple_of(layout.align as u64);
        let room = base.and_then(|base| Span::new(Addr::new(base), layout.len)).unwrap_or_default();
        if !slab.span().covers(room) {
            let misplaced = sps::DecodeError::Invalid("a slab that starts inside a page");
            return Err(controller::ControllerError::from(misplaced).into());
        }
        let span = |offset, len| room.split_at(offset).1.split_at(len).0;
        let spans: Vec<_> =
            layout.offsets.iter().zip(objects).map(|(&at, it)| span(at, it.len)).collect();
        let segment = |&(at, len, access)| (span(at, len), access, Vec::new());
        Ok(Self { slab, spans, segments: layout.segments.iter().map(segment).collect() })
    }

    /// Takes the linked bytes of the object at `index`.
    pub(super) fn write(&mut self, index: usize, bytes: &[u8]) {
        if bytes.is_empty() {
            return;
        }
        let addr = self.spans[index].start();
        let segment = self.segments.partition_point(|(span, ..)| span.end() <= addr);
        let (span, _, content) = &mut self.segments[segment];
        let start = (addr.get() - span.start().get()) as usize;
        content.resize(content.len().max(start + bytes.len()), 0);
        content[start..][..bytes.len()].copy_from_slice(bytes);
    }

    pub(super) fn load(&self) -> Result<Region, controller::ControllerError> {
        let segments =
            self.segments.iter().map(|(span, access, bytes)| Segment::new(*span, *access, bytes));
        self.slab.initialize(&Vec::from_iter(segments), &[])
    }
}

/// Offsets from an address that is a multiple of `align`.
struct Layout {
    offsets: Vec<usize>,
    /// The offset, length and access of each.
    segments: Vec<(usize, usize, Access)>,
    len: usize,
    align: usize,
}

impl Layout {
    fn new(objects: &[&Object], page: usize) -> Option<Self> {
        let align = objects.iter().map(|object| object.align).fold(page, usize::max);
        let (mut offsets, mut segments, mut end) = (vec![0; objects.len()], Vec::new(), 0usize);
        for (section, access) in SECTIONS {
            let mut start = end.checked_next_multiple_of(page)?;
            end = start;
            let mut filled = end;
            let members = objects.iter().zip(&mut offsets).filter(|(it, _)| it.section == section);
            for (object, offset) in members {
                *offset = end.checked_next_multiple_of(object.align)?;
                if !object.bytes.is_empty() {
                    if *offset - filled > MAX_GAP {
                        segments.push((start, end - start, access));
                        *offset = offset.checked_next_multiple_of(page)?;
                        start = *offset;
                    }
                    filled = offset.checked_add(object.bytes.len())?;
                }
                let veneers =
                    object.fixups.iter().filter(|it| it.may_need_veneer(u64::MAX)).count();
                // Even an empty object has an address of its own.
                end = offset.checked_add(link::len_with_veneers(object.len, veneers).max(1))?;
            }
            segments.push((start, end - start, access));
        }
        segments.retain(|&(_, len, _)| len > 0);
        end.checked_add(align).map(|_| Self { offsets, segments, len: end, align })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::object::Metadata;

    #[test]
    fn objects_lie_apart_in_segments_of_their_access_and_few_zeros_are_sent() {
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (count, page) = (random.usize(1..9), 4096 << random.u8(..5));
            let object = |_| {
                let len = random.usize(..3) << random.u8(..30);
                Object {
                    section: SECTIONS[random.usize(..3)].0,
                    align: 1 << random.u8(..22),
                    len,
                    bytes: vec![1; random.usize(..=len.min(9))].into(),
                    fixups: Box::default(),
                    targets: Box::default(),
                    metadata: Metadata::default(),
                }
            };
            let objects = Vec::from_iter((0..count).map(object));
            let layout = Layout::new(&Vec::from_iter(&objects), page).unwrap();
            let (mut taken, mut sent) = (Vec::new(), vec![0; layout.segments.len()]);
            for (object, &at) in objects.iter().zip(&layout.offsets) {
                let end = at + object.len.max(1);
                let index = layout.segments.iter().position(|it| it.0 <= at && end <= it.0 + it.1);
                let (start, _, access) = layout.segments[index.unwrap()];
                assert!(SECTIONS.contains(&(object.section, access)), "seed {seed}");
                assert!(at % object.align == 0 && start % page == 0 && end <= layout.len);
                assert!(taken.iter().all(|&(from, to)| to <= at || end <= from), "seed {seed}");
                taken.push((at, end));
                if !object.bytes.is_empty() {
                    sent[index.unwrap()] = at - start;
                }
            }
            assert!(layout.segments.is_sorted_by(|a, b| a.0 + a.1 <= b.0), "seed {seed}");
            assert!(sent.iter().sum::<usize>() <= count * (MAX_GAP + 99), "seed {seed}");
        }
    }
}
