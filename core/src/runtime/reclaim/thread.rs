//! A thread's handle on a runtime, and the guards with which it pins the [epoch](super::epoch).

use core::cell::Cell;
use core::fmt;
use core::hint::cold_path;
use core::marker::PhantomData;
use core::ptr::{self, NonNull};

use super::epoch::Participant;
use crate::collections::{Boxed, Shared};
use crate::platform::RuntimePlatform;
use crate::runtime::generator::FrameCache;
use crate::runtime::inner::RuntimeInner;
use crate::runtime::{Runtime, RuntimeError};

/// What only the thread itself touches. It lives while its [`Thread`] or any [`Guard`] does.
struct Local<P: RuntimePlatform> {
    participant: Shared<Participant<P>, P>,
    /// How many guards it has besides the first.
    nested: Cell<usize>,
    /// Whether dropping the outermost guard must [clean up](Guard::clean_up) as well as unpin.
    needs_cleanup: Cell<bool>,
    /// Whether its [`Thread`] has been dropped, which leaves the last guard to free it.
    is_orphan: Cell<bool>,
    frames: FrameCache<P>,
}

impl<P: RuntimePlatform> Local<P> {
    /// # Safety
    ///
    /// `local` has neither a [`Thread`] nor a [`Guard`].
    unsafe fn free(local: NonNull<Self>) {
        // SAFETY: the caller's promise.
        let local = unsafe { Boxed::from_raw(local, local.as_ref().frames.platform().clone()) };
        local.participant.unregister();
    }
}

/// One thread's registration with one runtime. Keep it in a thread-local.
pub struct Thread<P: RuntimePlatform>(NonNull<Local<P>>);

impl<P: RuntimePlatform> Thread<P> {
    pub(crate) fn register(runtime: &RuntimeInner<P>) -> Result<Self, RuntimeError> {
        let platform = runtime.platform();
        let participant = Participant::new(address_of(runtime), platform.current_thread());
        let participant = Shared::new(platform, participant)?;
        let local = Local {
            participant: participant.clone(),
            nested: Cell::new(0),
            needs_cleanup: Cell::new(false),
            is_orphan: Cell::new(false),
            frames: FrameCache::new(platform),
        };
        let thread = Self(Boxed::new(platform, local)?.into_raw());
        runtime.locked(|state| state.participants.add(participant))?;
        Ok(thread)
    }

    #[inline]
    pub(crate) fn enter<'runtime>(
        &self,
        runtime: &'runtime RuntimeInner<P>,
    ) -> Option<Guard<'runtime, P>> {
        let Local { participant, nested, .. } = self.local();
        if !participant.belongs_to(address_of(runtime)) {
            return None;
        }
        if participant.is_pinned() {
            cold_path();
            nested.update(|guards| guards.checked_add(1).expect("too many guards were leaked"));
        } else {
            participant.pin(&runtime.epoch);
        }
        Some(Guard { local: self.0, runtime: PhantomData })
    }

    /// A number that no other live handle has.
    #[inline]
    pub fn id(&self) -> usize {
        self.0.addr().get()
    }

    /// How many guards it has.
    #[inline]
    pub fn guards(&self) -> usize {
        let Local { participant, nested, .. } = self.local();
        if participant.is_pinned() { nested.get() + 1 } else { 0 }
    }

    /// Stands in for a guard whose destructor a `longjmp` or a trap has skipped. Drop it.
    ///
    /// # Safety
    ///
    /// It has such a guard, which will never be used or dropped, and its runtime still exists.
    pub unsafe fn recover_guard<'runtime>(&self) -> Guard<'runtime, P> {
        Guard { local: self.0, runtime: PhantomData }
    }

    /// Whether its runtime has been dropped, which makes it useless.
    pub fn is_stale(&self) -> bool {
        self.local().participant.is_unregistered()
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
        if local.participant.is_pinned() {
            local.is_orphan.set(true);
            local.needs_cleanup.set(true);
        } else {
            // SAFETY: this was the handle, and there is no guard.
            unsafe { Local::free(self.0) }
        }
    }
}

impl<P: RuntimePlatform> fmt::Debug for Thread<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Thread").field("is_pinned", &self.local().participant.is_pinned()).finish()
    }
}

fn address_of<P: RuntimePlatform>(runtime: &RuntimeInner<P>) -> usize {
    ptr::from_ref(runtime).addr()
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
    pub(crate) fn belongs_to(&self, runtime: &RuntimeInner<P>) -> bool {
        self.local().participant.belongs_to(address_of(runtime))
    }

    #[inline]
    pub(crate) fn frames(&self) -> &FrameCache<P> {
        &self.local().frames
    }

    /// Makes the last guard release the holds that the frame cache has.
    pub(crate) fn request_cleanup(&self) {
        self.local().needs_cleanup.set(true);
    }

    #[inline]
    fn local(&self) -> &Local<P> {
        // SAFETY: it lives while this guard does.
        unsafe { self.local.as_ref() }
    }

    /// Releases the frame cache's holds, and frees the thread's state if its [`Thread`] is gone.
    #[cold]
    fn clean_up(&mut self) {
        let local = self.local();
        local.needs_cleanup.set(false);
        local.frames.unassign_all();
        if local.is_orphan.get() {
            // SAFETY: this was the last guard, and the `Thread` has been dropped.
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
            local.participant.unpin();
            if local.needs_cleanup.get() {
                self.clean_up();
            }
        }
    }
}

impl<P: RuntimePlatform> fmt::Debug for Guard<'_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guard").finish_non_exhaustive()
    }
}
