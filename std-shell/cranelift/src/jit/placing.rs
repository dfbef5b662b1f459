//! From an object to a block of the heap, and from there to a function of the runtime.

use std::iter;
use std::num::NonZeroU8;

use cranelift_codegen::ir::{SourceLoc, TrapCode};
use cranelift_codegen::isa::TargetIsa;
use jitport::Addr;
use jitport::heap::{Block, CodeHeap, Draft, HeapError, Section};
use jitport::runtime::{Builder, FrameState, Hold, Position};

use crate::link::{self, Fixup};
use crate::object::{Metadata, Object};
use crate::{JitError, unwind};

/// Allocates room for `len` bytes of code and the veneers that they may need. Each fixup comes with the
/// address that it refers to, or `None` for one that will be somewhere in `heap`.
pub(super) fn draft<'heap, 'a>(
    heap: &'heap CodeHeap,
    len: usize,
    align: usize,
    fixups: impl Iterator<Item = (&'a Fixup, Option<Addr>)>,
) -> Result<Draft<'heap>, JitError> {
    let range = heap.range();
    let farthest = |target: Option<Addr>| {
        let ends = [range.start(), range.end()];
        let to_outside = target.map(|target| ends.map(|end| end.get().abs_diff(target.get())));
        to_outside.map_or(range.len() as u64, |[first, second]| first.max(second))
    };
    let veneers = fixups.filter(|(fixup, target)| fixup.may_need_veneer(farthest(*target))).count();
    Ok(heap.draft_aligned(Section::Code, link::len_with_veneers(len, veneers), align)?)
}

/// Publishes the linked `bytes`, and gives back the room of the veneers that were not needed.
pub(super) fn fill<'heap>(
    mut draft: Draft<'heap>,
    bytes: &[u8],
) -> Result<Block<'heap>, HeapError> {
    draft.write_at(0, bytes)?;
    if bytes.len() < draft.span().len() {
        draft.shrink(bytes.len())?;
    }
    draft.publish()
}

/// Fewer zeros than this are written, which is quicker than mapping pages for them.
const MANY_ZEROS: usize = 1 << 20;

/// A data object that has its address. It has only absolute fixups, and so no veneers.
pub(super) enum DataDraft<'heap> {
    Plain(Draft<'heap>),
    /// For a variable that ends in many zeros, which a draft would write.
    Zeros(&'heap CodeHeap, Block<'heap>),
}

impl<'heap> DataDraft<'heap> {
    pub(super) fn new(heap: &'heap CodeHeap, data: &Object) -> Result<Self, HeapError> {
        let &Object { section, len, align, .. } = data;
        let draft = |section| heap.draft_aligned(section, len, align).map(Self::Plain);
        match section {
            _ if len - data.bytes.len() < MANY_ZEROS => draft(section),
            Section::Writable => Ok(Self::Zeros(heap, heap.zeros(len, align)?)),
            // Such a draft has fresh pages of its own, which are zeros already.
            _ => draft(Section::ReadOnlyInPlace),
        }
    }

    pub(super) fn addr(&self) -> Addr {
        match self {
            Self::Plain(draft) => draft.addr(),
            Self::Zeros(_, block) => block.addr(),
        }
    }

    /// Publishes the object, which starts with `bytes`.
    pub(super) fn fill(self, bytes: &[u8]) -> Result<Block<'heap>, HeapError> {
        match self {
            Self::Plain(mut draft) => draft.write_at(0, bytes).and_then(|()| draft.publish()),
            // SAFETY: nothing uses the block yet.
            Self::Zeros(heap, block) => unsafe { heap.patch(block.addr(), bytes) }.map(|()| block),
        }
    }
}

/// Publishes `code` with the `metadata` that its compiler made. `locate` gives a source location its
/// meaning.
pub(super) fn publish(
    mut builder: Builder<'_>,
    code: Block<'_>,
    metadata: &Metadata,
    isa: &dyn TargetIsa,
    locate: impl Fn(SourceLoc) -> (FrameState, u32),
) -> Result<Hold, JitError> {
    for (offset, source) in locations(metadata, code.span().len()) {
        match source.map(&locate) {
            Some((state, bytecode_offset)) => builder.location(offset, state, bytecode_offset)?,
            None => builder.no_location(offset)?,
        }
    }
    traps(metadata).try_for_each(|(offset, code)| builder.trap(offset, code))?;
    for (return_offset, slots) in &metadata.stack_maps {
        builder.safepoint(*return_offset, slots)?;
    }
    let table = unwind::table(isa, code.addr(), metadata.unwind.as_ref())?;
    // SAFETY: Cranelift made it for this code, and it has this code's address.
    unsafe { builder.unwind_table(&table) }?;
    Ok(builder.publish(code)?)
}

/// The source location, or none, from each offset on, in a function of `len` bytes.
pub(super) fn locations(
    metadata: &Metadata,
    len: usize,
) -> impl Iterator<Item = (u32, Option<SourceLoc>)> {
    metadata.sources.iter().enumerate().flat_map(move |(index, (range, source))| {
        let next = metadata.sources.get(index + 1).map_or(len, |(next, _)| next.start as usize);
        let gap = ((range.end as usize) < next).then_some((range.end, None));
        iter::once((range.start, Some(*source))).chain(gap)
    })
}

/// Each offset that may trap, with the number that [`trap_code`] decodes.
pub(super) fn traps(metadata: &Metadata) -> impl Iterator<Item = (u32, u32)> {
    metadata.traps.iter().map(|&(offset, trap)| (offset, trap.as_raw().get().into()))
}

/// The default meaning of a source location: its bits are an offset in the function's own bytecode.
pub(super) fn outermost(source: SourceLoc) -> (FrameState, u32) {
    (FrameState::OUTERMOST, source.bits())
}

/// Why the instruction at `position` traps, if Cranelift compiled it and it may. Like the look-up
/// that gave the position, this is safe in a signal handler.
pub fn trap_code(position: &Position<'_>) -> Option<TrapCode> {
    NonZeroU8::new(position.trap()?.try_into().ok()?).map(TrapCode::from_raw)
}
