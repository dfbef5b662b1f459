//! Publishing: all that can fail comes first, and then one step under the lock.

use core::ptr::NonNull;
use core::sync::atomic::Ordering::Relaxed;

use super::group::{Group, Member};
use super::hub::Books;
use super::subscription::Subscription;
use super::{Builder, Function, Hold, Listing, Runtime, RuntimeError};
use crate::collections::Boxed;
use crate::memory::heap::Block;
use crate::platform::RuntimePlatform;

impl<P: RuntimePlatform> Builder<'_, P> {
    /// Publishes the function with `code` from the runtime's heap.
    ///
    /// The function stays until it is [retired](Function::retire), whatever becomes of the hold.
    /// It is not freed, even then, while the hold is kept.
    ///
    /// # Errors
    ///
    /// [`RuntimeError::AssumptionBroken`], which calls for compiling again; the observer's refusal;
    /// or whatever the builder was told that does not fit the code. A failure frees the function
    /// and the code.
    pub fn publish(self, code: Block<'_, P>) -> Result<Hold<P>, RuntimeError> {
        let mut published = None;
        self.runtime.publish_together([(self, code)], |hold| published = Some(hold))?;
        Ok(published.expect("the group had a member"))
    }

    /// Checks the function against its code, and completes its record.
    fn finish(mut self, code: Block<'_, P>) -> Result<Boxed<Function<P>, P>, RuntimeError> {
        let (hub, span) = (&self.runtime.hub, code.span());
        if !code.is_of(&hub.heap) {
            return Err(RuntimeError::Foreign("code"));
        }
        if span.is_empty() || !code.is_code() {
            return Err(RuntimeError::NotCode);
        }
        code.into_addr();
        let function = &mut *self.function;
        function.code = span;

        function.locations = function.pack_locations(&self.locations)?;
        function.traps = self.traps.pack(span.len(), |code| code)?;
        if let Some(extras) = &mut function.extras {
            extras.safepoints = self.safepoints.pack(span.len(), |start| start)?;
            extras.generator.iter().try_for_each(|generator| generator.check(span.len()))?;
            function.check_patch_sites()?;
        }
        function.check_exits()?;
        hub.index.prepare(span)?;
        if let Some(observer) = &hub.observer {
            let listing = Listing::new(function.name(), span, &self.unwind_table);
            // SAFETY: the function drops this before its code, and the table was vouched for.
            function.registration = Some(unsafe { observer.list(hub.platform(), &listing) }?);
        }
        Ok(self.function)
    }
}

impl<P: RuntimePlatform> Runtime<P> {
    /// Publishes functions that call each other directly: all of them, or none. None is reclaimed
    /// until all can be. `published` is given a hold on each, in order.
    ///
    /// # Errors
    ///
    /// As for [`Builder::publish`].
    pub fn publish_together<'a>(
        &'a self,
        functions: impl IntoIterator<Item = (Builder<'a, P>, Block<'a, P>)>,
        mut published: impl FnMut(Hold<P>),
    ) -> Result<(), RuntimeError> {
        let (mut group, mut members) = (Group::new(), 0);
        for (builder, code) in functions {
            if !builder.runtime.hub.is(&self.hub) {
                return Err(RuntimeError::Foreign("builder"));
            }
            group.add(builder.finish(code)?);
            members += 1;
        }
        let Some(leader) = group.leader() else { return Ok(()) };
        // Each member has a hold for not being retired, and there is one more for the caller.
        leader.tenure.holds.store(members + 1, Relaxed);
        self.hub.locked(|books| books.admit(leader))?;
        // SAFETY: that is the one more.
        let leader = unsafe { Hold::from_raw(NonNull::from(leader)) };
        group.hand_over();
        if members == 1 {
            published(leader);
        } else {
            leader.members().filter_map(Function::hold).for_each(published);
        }
        Ok(())
    }
}

impl<P: RuntimePlatform> Books<Function<P>> {
    fn admit(&mut self, leader: &Function<P>) -> Result<(), RuntimeError> {
        if !leader.members().flat_map(Function::subscriptions).all(Subscription::stands) {
            return Err(RuntimeError::AssumptionBroken);
        }
        // SAFETY: the group is new, and its lists no longer change (R5). It leaves the queue, its
        // assumptions and the index when doomed.
        unsafe {
            self.lifetimes.living.push(leader.leader_ptr());
            for member in leader.members() {
                member.subscriptions().for_each(|one| one.subscribe(member));
                member.hub.index.insert(member, member.code);
            }
        }
        // Only now can a thread run one, and through it any other.
        for member in leader.members() {
            if let Some(replaced) =
                member.cell.as_ref().and_then(|cell| cell.occupy(member, member.code.start()))
            {
                self.lifetimes.retire(replaced, &member.hub.epoch);
            }
        }
        Ok(())
    }
}
