//! Routing the ORC runtime's calls of static initializers through [`cell::run`].
//!
//! The runtime learns of an object's initializers from an action of the request that loads it. Each
//! entry in the arrays which that action lists is replaced by a thunk.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use jitport_core::connection::sps::{self, Seq};
use jitport_core::memory::slab::{Action, ActionPair, Segment};
use jitport_core::platform::{Access, Addr, Pages, Span};

use super::{cell, is_enabled};
use crate::Os;
use crate::diagnostics::log_error;
use crate::executor::program::jump_to;
use crate::executor::services::code_pages::code_segment_at;
use crate::fork_locks::PerProcess;
use crate::heap::{Block, CodeHeap, HeapError};

/// By the address of the entry that leads to each, with how many had been made before it.
static THUNKS: PerProcess<BTreeMap<Addr, (u64, Block<'static>)>> =
    PerProcess::for_static(BTreeMap::new());
static MADE: AtomicU64 = AtomicU64::new(0);

/// Called for each region that has been loaded, before the controller hears of that.
pub(in crate::executor) fn adopt_initializers(
    segments: &[Segment<'_>],
    actions: &[ActionPair<'_>],
) {
    if !is_enabled() {
        return;
    }
    let is_new = |array: &Span| {
        segments.iter().any(|segment| segment.span().covers(*array))
            && Os.permits(*array, Access::READ | Access::WRITE)
    };
    let arrays = actions.iter().filter_map(|pair| arrays_in(pair.finalize.as_ref()?)).flatten();
    for array in arrays.filter_map(|array| array.round_in(8)).filter(is_new) {
        for entry in (array.start().get()..array.end().get()).step_by(8).map(Addr::new) {
            // SAFETY: it is an aligned word of the new region, of which no code has run yet.
            let word = unsafe { &mut *entry.as_ptr::<u64>() };
            match code_segment_at(Addr::new(*word)).map(|_| thunk_to(*word)) {
                Some(Ok(thunk)) => {
                    *word = thunk.addr().get();
                    THUNKS.lock().insert(entry, (MADE.fetch_add(1, Relaxed), thunk));
                }
                Some(Err(error)) => log_error(format_args!("cannot protect a cell: {error}")),
                None => {}
            }
        }
    }
}

/// The action calls the runtime, with a library's handle and the arrays.
fn arrays_in<'a>(action: &Action<'a>) -> Option<Seq<'a, Span>> {
    code_segment_at(action.function)?;
    sps::decode_exact::<(Addr, Seq<Span>)>(action.args).ok().map(|(_, arrays)| arrays)
}

fn thunk_to(initializer: u64) -> Result<Block<'static>, HeapError> {
    const MOV_RDI: &[u8] = &[0x48, 0xbf];
    static HEAP: OnceLock<Result<CodeHeap, HeapError>> = OnceLock::new();
    let heap = HEAP.get_or_init(CodeHeap::new).as_ref().map_err(Clone::clone)?;
    heap.publish(&[MOV_RDI, &initializer.to_le_bytes(), &jump_to(cell::run as _)].concat())
}

/// How many initializers have been adopted.
pub(in crate::executor) fn adopted() -> u64 {
    MADE.load(Relaxed)
}

/// Empties the initializers that came after the first `kept`, since their link has failed. The
/// runtime would call them with the next cell, when what they refer to has been freed.
pub(super) fn cancel_initializers(kept: u64) {
    extern "C" fn nothing() {}
    for (entry, _) in THUNKS.lock().extract_if(.., |_, (number, _)| *number >= kept) {
        // SAFETY: the lock keeps it from being freed, and the runtime is waiting for that link.
        unsafe { entry.as_ptr::<extern "C" fn()>().write(nothing) };
    }
}

/// Frees the thunks of the entries in `span`, which is being freed.
pub(in crate::executor) fn forget(span: Span) {
    if is_enabled() {
        THUNKS.lock().extract_if(span.start()..span.end(), |_, _| true).for_each(drop);
    }
}
