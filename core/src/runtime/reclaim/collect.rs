//! A collection: taking the garbage out of the queues under the lock, and freeing it outside.

use core::mem;

use super::queues::Garbage;
use crate::collections::Boxed;
use crate::platform::RuntimePlatform;
use crate::runtime::function::{Batch, Group};
use crate::runtime::inner::{LockedState, RuntimeInner, RuntimeRef};

/// Frees all that can be freed. It repeats, since freeing a function drops its holds on its
/// callees.
pub(crate) fn collect<P: RuntimePlatform>(runtime: &RuntimeRef<P>) {
    while let Some(garbage) = runtime.locked(|state| {
        let garbage = take_garbage(runtime, state);
        if garbage.is_none() {
            state.queues.end_collection();
        }
        garbage
    }) {
        Collection { runtime, garbage }.free();
    }
}

/// Retires and collects everything, as the `Runtime` is dropped. No guard or look-up is in use,
/// since those borrow it.
pub(crate) fn shut_down<P: RuntimePlatform>(runtime: &RuntimeRef<P>) {
    // SAFETY: for that reason, and since no other thread collects before the queues are shut down.
    unsafe { Batch::free_unrecorded(runtime) };
    runtime.locked(|state| {
        state.participants.unregister_all();
        state.queues.shut_down();
    });
    collect(runtime);
}

fn take_garbage<P: RuntimePlatform>(
    runtime: &RuntimeInner<P>,
    LockedState { queues, participants, cache_entries, .. }: &mut LockedState<P>,
) -> Option<Garbage<P>> {
    if queues.is_empty() && cache_entries.oldest_epoch().is_none() {
        return None;
    }
    queues.take_garbage(runtime, &participants.snapshot(&runtime.epoch), cache_entries)
}

/// Garbage that is being freed. It is dropped only if a hook panics, and then puts the rest back.
struct Collection<'runtime, P: RuntimePlatform> {
    runtime: &'runtime RuntimeRef<P>,
    garbage: Garbage<P>,
}

impl<P: RuntimePlatform> Collection<'_, P> {
    fn free(mut self) {
        let (runtime, Garbage { groups, blocks, cache_entries }) =
            (self.runtime, &mut self.garbage);
        // SAFETY: the garbage owns its items, which were boxed on this platform, and nothing else
        // can reach them.
        unsafe {
            // Blocks go first. They call no hook, so none ever has to be put back.
            while let Some(block) = blocks.pop_front() {
                runtime.free_block(Boxed::from_unsafe_ref(block, runtime.platform()).span.start());
            }
            while let Some(leader) = groups.pop_front() {
                drop(Group::from_leader(leader.leader_ptr()));
            }
            while let Some(entry) = cache_entries.pop_front() {
                if let Some(object) = Boxed::from_unsafe_ref(entry, runtime.platform()).object {
                    runtime.language().release(object);
                }
            }
        }
        mem::forget(self);
    }
}

impl<P: RuntimePlatform> Drop for Collection<'_, P> {
    fn drop(&mut self) {
        self.runtime.locked(|state| state.queues.put_back(&mut self.garbage));
    }
}
