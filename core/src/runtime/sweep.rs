//! Freeing, outside the lock, what the books have given up.

use core::mem;

use super::group::{Group, Member};
use super::hub::{Books, Hub};
use super::lifetimes::Harvest;
use crate::collections::Boxed;

impl<F: Member> Hub<F> {
    /// Frees all that can be, including the callees that this lets go of.
    pub(super) fn sweep(&self) {
        while let Some(harvest) = self.locked(|books| {
            let harvest = self.harvest(books);
            if harvest.is_none() {
                books.lifetimes.end_sweep();
            }
            harvest
        }) {
            Freeing(self, harvest).finish();
        }
    }

    /// Retires everything. No guard or look-up is in use, since they borrow the runtime.
    pub(super) fn close(&self) {
        self.locked(|Books { lifetimes, presences, .. }| {
            presences.part_with_all();
            lifetimes.close(&self.epoch);
        });
        self.sweep();
    }

    fn harvest(&self, books: &mut Books<F>) -> Option<Harvest<F>> {
        let Books { lifetimes, presences, cached, .. } = books;
        if !lifetimes.is_waiting() && cached.oldest_stamp().is_none() {
            return None;
        }
        lifetimes.harvest(&self.index, &presences.survey(&self.epoch), cached)
    }
}

/// A harvest that is being freed. If a hook panics, the next sweep gets the rest.
struct Freeing<'hub, F: Member>(&'hub Hub<F>, Harvest<F>);

impl<F: Member> Freeing<'_, F> {
    fn finish(mut self) {
        let Self(hub, Harvest { groups, blocks, entries }) = &mut self;
        // SAFETY: the books have given all these up, as nothing can reach them (R3, R4).
        unsafe {
            // Blocks come first, since they call no hook.
            while let Some(block) = blocks.pop() {
                hub.free_block(Boxed::from_raw(block, hub.platform().clone()).span.start());
            }
            while let Some(leader) = groups.pop() {
                drop(Group::from_leader(leader));
            }
        }
        entries.free(hub.platform(), |object| hub.language.release(object));
        mem::forget(self);
    }
}

impl<F: Member> Drop for Freeing<'_, F> {
    fn drop(&mut self) {
        self.0.locked(|books| books.lifetimes.put_back(&mut self.1));
    }
}
