//! Publishing a group of functions.
//!
//! Everything that allocates or calls the observer is done first, without the lock. One step under
//! the lock then checks the assumptions and makes the whole group reachable, so no failure has to
//! undo that.

use core::mem;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::Relaxed;

use super::{Builder, Dependency, Group, Hold, Record};
use crate::collections::Boxed;
use crate::memory::heap::Block;
use crate::platform::RuntimePlatform;
use crate::runtime::inner::RuntimeInner;
use crate::runtime::reclaim::Queues;
use crate::runtime::{Listing, RuntimeError};

impl<P: RuntimePlatform> Builder<'_, P> {
    /// Publishes the function with `code` from the runtime's heap.
    ///
    /// The function stays until it is [retired](super::Function::retire), whatever becomes of the hold.
    /// It is not freed, even then, while the hold is kept.
    ///
    /// # Errors
    ///
    /// [`RuntimeError::AssumptionBroken`], which calls for compiling again; the observer's refusal;
    /// or whatever the builder was told that does not fit the code. A failure frees the function
    /// and the code.
    pub fn publish(self, code: Block<'_, P>) -> Result<Hold<P>, RuntimeError> {
        let mut published = None;
        publish_group(self.runtime, [(self, code)], |hold| published = Some(hold))?;
        Ok(published.expect("the group had a member"))
    }

    /// Checks the function against its code, and completes its record.
    fn finish(mut self, code: Block<'_, P>) -> Result<Boxed<Record<P>, P>, RuntimeError> {
        let (runtime, span) = (self.runtime, code.span());
        if !code.is_of(&runtime.heap) {
            return Err(RuntimeError::Foreign("code"));
        }
        if span.is_empty() || !code.is_code() {
            return Err(RuntimeError::NotCode);
        }
        // From here on the function owns the block, and frees it if it is dropped.
        code.into_addr();
        let function = &mut *self.function;
        function.code = span;

        function.locations = function.pack_locations(&self.locations)?;
        function.traps = self.traps.pack(span.len(), |code| code)?;
        if let Some(extras) = &mut function.extras {
            extras.safepoints = self.safepoints.pack(span.len(), |start| start)?;
            extras.frame_layout.iter().try_for_each(|layout| layout.check(span.len()))?;
            function.check_patch_sites()?;
        }
        function.check_exits()?;
        runtime.index.prepare(span)?;
        if let Some(observer) = &runtime.observer {
            let listing = Listing::new(function.name(), span, &self.unwind_table);
            // SAFETY: the function drops this before its code, and `unwind_table` is an unsafe
            // method.
            function.registration =
                Some(unsafe { observer.register_boxed(runtime.platform(), &listing) }?);
        }
        Ok(self.function)
    }
}

pub(crate) fn publish_group<'a, P: RuntimePlatform>(
    runtime: &RuntimeInner<P>,
    functions: impl IntoIterator<Item = (Builder<'a, P>, Block<'a, P>)>,
    mut published: impl FnMut(Hold<P>),
) -> Result<(), RuntimeError> {
    let (mut group, mut members) = (Group::new(), 0);
    for (builder, code) in functions {
        if !builder.runtime.is(runtime) {
            return Err(RuntimeError::Foreign("builder"));
        }
        group.add(builder.finish(code)?);
        members += 1;
    }
    let Some(leader) = group.leader() else { return Ok(()) };
    // Each member has a hold for not being retired, and there is one for the caller.
    leader.lifecycle.holds.store(members + 1, Relaxed);
    // SAFETY: the group is new, and on success it is forgotten here. The caller's hold is taken
    // once.
    let hold = unsafe {
        runtime.locked(|state| make_reachable(leader, &mut state.queues))?;
        Hold::from_raw(NonNull::from(&leader.head))
    };
    mem::forget(group);
    if members == 1 {
        published(hold);
    } else {
        hold.leader().members().filter_map(|member| member.head.hold()).for_each(published);
    }
    Ok(())
}

/// # Safety
///
/// The group of `leader` is new, and on success the caller gives up its ownership of it.
unsafe fn make_reachable<P: RuntimePlatform>(
    leader: &Record<P>,
    queues: &mut Queues<P>,
) -> Result<(), RuntimeError> {
    if !leader.members().flat_map(Record::dependencies).all(Dependency::is_valid) {
        return Err(RuntimeError::AssumptionBroken);
    }
    // SAFETY: the caller's promise. The members' lists no longer change, so no dependency moves,
    // and the queues unlink each before they free its function.
    unsafe {
        queues.add_group(leader);
        for member in leader.members() {
            member.dependencies().for_each(|dependency| dependency.link(member));
            member.runtime.index.insert(&member.head, member.code);
        }
    }
    // The entry cells come last, since a thread that calls one member can reach all the others.
    for member in leader.members() {
        if let Some(replaced) = member.entry_cell.as_ref().and_then(|cell| cell.install(member)) {
            queues.retire(replaced);
        }
    }
    Ok(())
}
