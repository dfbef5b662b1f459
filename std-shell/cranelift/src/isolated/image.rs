//! Objects that are loaded together, laid out in one slab: code, constants, then variables.

use cranelift_codegen::isa::TargetIsa;
use jitport::connection::sps;
use jitport::controller::{self, Region, Remote, Slab};
use jitport::heap::Section;
use jitport::{Access, Action, ActionPair, Addr, Os, Segment, Span};

use crate::object::Object;
use crate::{Error, link, unwind};

const SEGMENTS: [(Section, Access); 3] = [
    (Section::Code, Access::READ_EXECUTE),
    (Section::ReadOnly, Access::READ),
    (Section::Writable, Access::READ_WRITE),
];

const REGISTER_UNWIND_TABLE: &str = "llvm_orc_registerEHFrameAllocAction";
const DEREGISTER_UNWIND_TABLE: &str = "llvm_orc_deregisterEHFrameAllocAction";

/// Objects that have their addresses, and are being linked.
pub(super) struct Image {
    slab: Slab,
    /// Where each object lies, without its veneers.
    pub(super) spans: Vec<Span>,
    /// In the order of [`SEGMENTS`]. Zeros follow the bytes.
    segments: [(Span, Vec<u8>); 3],
    unwind_table: Span,
}

impl Image {
    pub(super) fn reserve(
        remote: &Remote,
        isa: &dyn TargetIsa,
        objects: &[&Object],
    ) -> Result<Self, Error> {
        let frames = |addr: &dyn Fn(usize) -> Addr| {
            let described = objects.iter().enumerate();
            let described =
                described.filter_map(|(index, it)| Some((addr(index), it.notes.unwind.as_ref()?)));
            unwind::table(isa, described)
        };
        let page = usize::try_from(remote.page_size()).unwrap_or(usize::MAX);
        let table_len = frames(&|_| Addr::NULL)?.len();
        let layout = Layout::new(objects, table_len, page)
            .ok_or_else(|| Error::Invalid("the definitions exceed the address space".into()))?;

        let slab = remote.reserve(layout.len + layout.align - page)?;
        let base = slab.span().start().get().checked_next_multiple_of(layout.align as u64);
        let room = base.and_then(|base| Span::new(Addr::new(base), layout.len)).unwrap_or_default();
        if !slab.span().covers(room) {
            let misplaced = sps::DecodeError::Invalid("a slab that starts inside a page");
            return Err(controller::Error::from(misplaced).into());
        }
        let span = |offset, len| room.split_at(offset).1.split_at(len).0;
        let spans: Vec<_> =
            layout.offsets.iter().zip(objects).map(|(&at, it)| span(at, it.len)).collect();
        let mut segments = layout.segments.map(|(at, len)| (span(at, len), Vec::new()));
        segments[0].1 = frames(&|index| spans[index].start())?;
        Ok(Self { slab, spans, unwind_table: segments[0].0.split_at(table_len).0, segments })
    }

    /// Takes the linked bytes of the object at `index`.
    pub(super) fn write(&mut self, index: usize, section: Section, bytes: &[u8]) {
        let segment = SEGMENTS.iter().position(|it| it.0 == section).expect("there are three");
        let (span, content) = &mut self.segments[segment];
        let start = (self.spans[index].start().get() - span.start().get()) as usize;
        if !bytes.is_empty() {
            content.resize(content.len().max(start + bytes.len()), 0);
            content[start..][..bytes.len()].copy_from_slice(bytes);
        }
    }

    pub(super) fn load(&self, remote: &Remote) -> Result<Region, controller::Error> {
        let segments = self.segments.iter().zip(SEGMENTS).filter(|((span, _), _)| !span.is_empty());
        let segments =
            segments.map(|((span, bytes), (_, access))| Segment::new(*span, access, bytes));
        let args = sps::encode(&Os, &self.unwind_table)?;
        let action = |name| remote.symbol(name).map(|function| Action { function, args: &args });
        let unwinding = ActionPair {
            finalize: action(REGISTER_UNWIND_TABLE),
            dealloc: action(DEREGISTER_UNWIND_TABLE),
        };
        let actions = Some(unwinding).filter(|_| !self.unwind_table.is_empty());
        self.slab.initialize(&Vec::from_iter(segments), actions.as_slice())
    }
}

/// Offsets from an address that is a multiple of `align`.
struct Layout {
    offsets: Vec<usize>,
    /// The offset and length of each. The code starts with the unwind table, so that a function
    /// takes one page and no mapping of its own.
    segments: [(usize, usize); 3],
    len: usize,
    align: usize,
}

impl Layout {
    fn new(objects: &[&Object], unwind_table_len: usize, page: usize) -> Option<Self> {
        let align = objects.iter().map(|object| object.align).fold(page, usize::max);
        let (mut offsets, mut segments, mut end) = (vec![0; objects.len()], [(0, 0); 3], 0usize);
        for ((section, _), segment) in SEGMENTS.into_iter().zip(&mut segments) {
            let start = end.checked_next_multiple_of(page)?;
            end = start.checked_add(if section == Section::Code { unwind_table_len } else { 0 })?;
            let members = objects.iter().zip(&mut offsets).filter(|(it, _)| it.section == section);
            for (object, offset) in members {
                let veneers =
                    object.fixups.iter().filter(|it| it.may_need_veneer(u64::MAX)).count();
                *offset = end.checked_next_multiple_of(object.align)?;
                // Even an empty object has an address of its own.
                end = offset.checked_add(link::len_with_veneers(object.len, veneers).max(1))?;
            }
            *segment = (start, end - start);
        }
        end.checked_add(align).map(|_| Self { offsets, segments, len: end, align })
    }
}
