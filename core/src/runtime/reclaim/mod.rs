//! Freeing functions that may still be running: reference counts, then epoch-based reclamation.
//!
//! A count alone would cost an atomic operation for each call into compiled code, and epochs alone
//! cannot cover a suspended generator, which belongs to no thread. So whatever keeps a function for
//! long has a counted [`Hold`](super::Hold), and a thread that merely runs code pins the epoch with
//! a [`Guard`]. The unit that is freed is a *group*: the functions that were published together.
//!
//! 1. **Held.** A group's count includes one hold for each member that is not retired.
//!    [`Function::retire`](super::Function::retire) takes the function out of its entry cell and
//!    gives up that hold.
//! 2. **Awaiting guards.** When the count reaches zero, which happens only under the lock, no
//!    thread that enters from then on can reach the group. It is queued with the current epoch,
//!    until every thread that was pinned then has unpinned ([`epoch`]). Look-ups still find it
//!    meanwhile, since it may be running, and so it can gain a hold again.
//! 3. **Awaiting look-ups.** If it has gained no hold and has no [visitor](visit), its count is set
//!    to `DEAD`, which refuses new holds. It is removed from the index of addresses and from its
//!    assumptions, and waits for the look-ups that may already have found it
//!    ([`Readers`](super::lookup::Readers)).
//! 4. **Garbage.** Nothing can reach it. Dropping each member's record deregisters it from the
//!    tools, frees its code and releases its references. That calls the language's hooks and the
//!    heap, so it is done outside the lock.
//!
//! [`queues`] moves a group through these stages. It reaches stages 3 and 4 only in [`collect()`],
//! which is what `Runtime::reclaim` calls. Retired blocks and invalidated entries of inline caches
//! go through stages 2 and 4 only. A [`Batch`](super::function::Batch) is a group of one record, which
//! is retired when the last of its functions is released.

mod collect;
mod epoch;
mod queues;
mod thread;
mod visit;

pub(super) use collect::{collect, shut_down};
pub(super) use epoch::{Epoch, GlobalEpoch, Participants, Snapshot};
pub(super) use queues::{Queues, Stage};
pub use thread::{Guard, Thread};
pub(super) use visit::visit_functions;

use super::RuntimeError;
use super::inner::{LockedState, RuntimeInner};
use crate::collections::Boxed;
use crate::memory::heap::Block;
use crate::platform::RuntimePlatform;
use queues::RetiredBlock;

/// What has been retired and not yet reclaimed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Backlog<ThreadId> {
    /// How many functions.
    pub functions: usize,
    /// How many bytes of the heap they and the retired blocks take.
    pub bytes: usize,
    /// The thread with the oldest guard, if that guard keeps something from being freed. Anything
    /// else in the backlog has a hold, waits for a look-up, or will be freed by the next reclaim.
    pub held_up_by: Option<ThreadId>,
}

pub(super) fn backlog<P: RuntimePlatform>(runtime: &RuntimeInner<P>) -> Backlog<P::ThreadId> {
    runtime.locked(|LockedState { queues, participants, cache_entries, .. }| {
        let snapshot = participants.snapshot(&runtime.epoch);
        let epochs = queues.oldest_epochs().into_iter().chain([cache_entries.oldest_epoch()]);
        Backlog {
            functions: queues.retired_functions,
            bytes: queues.retired_bytes,
            held_up_by: epochs.flatten().find_map(|epoch| snapshot.blocking_thread(epoch)),
        }
    })
}

pub(super) fn retire_block<P: RuntimePlatform>(
    runtime: &RuntimeInner<P>,
    block: Block<'_, P>,
) -> Result<(), RuntimeError> {
    let (is_ours, span) = (block.is_of(&runtime.heap), block.span());
    // Even a failure must not free it, since a thread may be running it.
    block.into_addr();
    if !is_ours {
        return Err(RuntimeError::Foreign("block"));
    }
    let retired = Boxed::new(runtime.platform(), RetiredBlock::new(span))?;
    runtime.locked(|state| state.queues.retire_block(retired, &runtime.epoch));
    Ok(())
}
