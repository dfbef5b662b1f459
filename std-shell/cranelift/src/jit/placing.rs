//! From an object to a block of the heap, and from there to a function of the runtime.

use std::num::NonZeroU8;

use cranelift_codegen::ir::{SourceLoc, TrapCode};
use cranelift_codegen::isa::TargetIsa;
use jitport::Addr;
use jitport::heap::{Block, CodeHeap, Draft};
use jitport::runtime::{Builder, FrameState, Hold, Position};

use crate::object::{Metadata, Object};
use crate::{JitError, link, unwind};

/// Allocates room for `object` and the veneers that it may need. `targets` has the address that each
/// fixup refers to, or `None` for one that will be somewhere in `heap`.
pub(super) fn draft<'heap>(
    heap: &'heap CodeHeap,
    object: &Object,
    targets: impl IntoIterator<Item = Option<Addr>>,
) -> Result<Draft<'heap>, JitError> {
    let range = heap.range();
    let farthest = |target: Option<Addr>| {
        let ends = [range.start(), range.end()];
        let to_outside = target.map(|target| ends.map(|end| end.get().abs_diff(target.get())));
        to_outside.map_or(range.len() as u64, |[first, second]| first.max(second))
    };
    let fixups = object.fixups.iter().zip(targets);
    let veneers = fixups.filter(|(fixup, target)| fixup.may_need_veneer(farthest(*target))).count();
    let len = link::len_with_veneers(object.len, veneers);
    Ok(heap.draft_aligned(object.section, len, object.align)?)
}

/// Links `object` into its draft, and gives back the room of the veneers that it did not need.
pub(super) fn fill<'heap>(
    mut draft: Draft<'heap>,
    name: &str,
    object: &Object,
    targets: impl IntoIterator<Item = Addr>,
) -> Result<Block<'heap>, JitError> {
    let bytes = link::link(name, &object.bytes, draft.addr(), &object.fixups, targets)?;
    draft.write_at(0, &bytes)?;
    let len = object.len.max(bytes.len());
    if len < draft.span().len() {
        draft.shrink(len)?;
    }
    Ok(draft.publish()?)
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
    for (index, (range, source)) in metadata.sources.iter().enumerate() {
        let (state, bytecode_offset) = locate(*source);
        builder.location(range.start, state, bytecode_offset)?;
        let next = metadata.sources.get(index + 1).map(|(next, _)| next.start as usize);
        if (range.end as usize) < next.unwrap_or(code.span().len()) {
            builder.no_location(range.end)?;
        }
    }
    for &(offset, trap) in &metadata.traps {
        builder.trap(offset, trap.as_raw().get().into())?;
    }
    for (return_offset, slots) in &metadata.stack_maps {
        builder.safepoint(*return_offset, slots)?;
    }
    if let Some(frame) = &metadata.unwind {
        let table = unwind::table(isa, [(code.addr(), frame)])?;
        // SAFETY: Cranelift made it for this code, and it has this code's address.
        unsafe { builder.unwind_table(&table) }?;
    }
    Ok(builder.publish(code)?)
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
