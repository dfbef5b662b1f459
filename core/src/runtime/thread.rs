//! Entering and leaving a runtime's code.

use core::cell::Cell;
use core::fmt;
use core::hint::cold_path;
use core::marker::PhantomData;
use core::ptr::{self, NonNull};

use super::epoch::Presence;
use super::hub::Hub;
use super::pool::Pool;
use super::shelf::Shelves;
use super::{Function, Runtime, RuntimeError};
use crate::collections::{Boxed, Shared};
use crate::platform::RuntimePlatform;

/// What only the thread itself touches. It lives while its [`Thread`] or any [`Guard`] does.
pub(super) struct Local<P: RuntimePlatform> {
    presence: Shared<Presence<P>, P>,
    /// How many guards it has besides the first.
    nested: Cell<usize>,
    /// Whether the last guard must do more than leave.
    pub(super) has_chores: Cell<bool>,
    is_orphan: Cell<bool>,
    pub(super) shelves: Shelves<P>,
    pub(super) pool: Pool<P>,
}

impl<P: RuntimePlatform> Local<P> {
    /// # Safety
    ///
    /// `local` has neither a handle nor a guard.
    unsafe fn free(local: NonNull<Self>) {
        // SAFETY: the caller's promise.
        let local = unsafe { Boxed::from_raw(local, local.as_ref().pool.platform().clone()) };
        local.presence.part();
    }
}

/// One thread's ticket into one runtime. Keep it in a thread-local.
pub struct Thread<P: RuntimePlatform>(NonNull<Local<P>>);

impl<P: RuntimePlatform> Thread<P> {
    /// Whether its runtime has been dropped, which makes it useless.
    pub fn is_stale(&self) -> bool {
        self.local().presence.has_parted()
    }

    #[inline]
    fn local(&self) -> &Local<P> {
        // SAFETY: it lives while this handle does.
        unsafe { self.0.as_ref() }
    }
}

impl<P: RuntimePlatform> Drop for Thread<P> {
    fn drop(&mut self) {
        let local = self.local();
        if !local.presence.is_inside() {
            // SAFETY: this was the handle, and there is no guard.
            unsafe { Local::free(self.0) }
        } else {
            local.is_orphan.set(true);
            local.has_chores.set(true);
        }
    }
}

impl<P: RuntimePlatform> fmt::Debug for Thread<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Thread").field("is_inside", &self.local().presence.is_inside()).finish()
    }
}

impl<P: RuntimePlatform> Runtime<P> {
    /// Lets the calling thread enter.
    pub fn register_thread(&self) -> Result<Thread<P>, RuntimeError> {
        let platform = self.hub.platform();
        let presence = Presence::new(address_of(&self.hub), platform.current_thread());
        let presence = Shared::new(platform, presence)?;
        let local = Local {
            presence: presence.clone(),
            nested: Cell::new(0),
            has_chores: Cell::new(false),
            is_orphan: Cell::new(false),
            shelves: Shelves::new(),
            pool: Pool::new(platform),
        };
        let thread = Thread(Boxed::new(platform, local)?.into_raw());
        self.hub.locked(|books| books.presences.add(presence))?;
        Ok(thread)
    }

    /// Enters the runtime's code, unless `thread` is of another runtime. Guards nest.
    #[inline]
    pub fn enter_as(&self, thread: &Thread<P>) -> Option<Guard<'_, P>> {
        let local = thread.local();
        if !local.presence.is_with(address_of(&self.hub)) {
            return None;
        }
        if local.presence.is_inside() {
            cold_path();
            local
                .nested
                .update(|guards| guards.checked_add(1).expect("too many guards were leaked"));
        } else {
            local.presence.enter(&self.hub.epoch);
        }
        Some(Guard { local: thread.0, runtime: PhantomData })
    }
}

fn address_of<P: RuntimePlatform>(hub: &Hub<Function<P>>) -> usize {
    ptr::from_ref(hub).addr()
}

/// Says that this thread may be running the runtime's code. Nothing that it can reach meanwhile is
/// reclaimed, so a guard that is kept for ever stops all reclamation.
#[must_use]
pub struct Guard<'runtime, P: RuntimePlatform> {
    local: NonNull<Local<P>>,
    runtime: PhantomData<&'runtime Runtime<P>>,
}

impl<P: RuntimePlatform> Guard<'_, P> {
    #[inline]
    pub(super) fn local(&self) -> &Local<P> {
        // SAFETY: it lives while this guard does.
        unsafe { self.local.as_ref() }
    }

    #[inline]
    pub(super) fn is_in(&self, hub: &Hub<Function<P>>) -> bool {
        self.local().presence.is_with(address_of(hub))
    }

    #[cold]
    fn do_chores(&mut self) {
        let local = self.local();
        local.has_chores.set(false);
        local.shelves.clear(&local.pool);
        if local.is_orphan.get() {
            // SAFETY: this was the last guard, and the handle has gone.
            unsafe { Local::free(self.local) }
        }
    }
}

impl<P: RuntimePlatform> Drop for Guard<'_, P> {
    #[inline]
    fn drop(&mut self) {
        let local = self.local();
        if let Some(fewer) = local.nested.get().checked_sub(1) {
            cold_path();
            local.nested.set(fewer);
        } else {
            local.presence.leave();
            if local.has_chores.get() {
                self.do_chores();
            }
        }
    }
}

impl<P: RuntimePlatform> fmt::Debug for Guard<'_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guard").finish_non_exhaustive()
    }
}
