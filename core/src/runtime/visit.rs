//! Going through a runtime's functions, as a collector does.
//!
//! A visit is not a hold. A hold that comes and goes makes a retired group wait anew for the threads
//! that are inside, so a collector that visits and then reclaims under one guard would free nothing.

use core::ptr::NonNull;

use super::group::Member;
use super::hub::Hub;
use super::{Function, Runtime};
use crate::platform::RuntimePlatform;

impl<P: RuntimePlatform> Runtime<P> {
    /// Calls `visit` for each function that a thread could be running, retired or not. One that is
    /// published meanwhile may be among them.
    pub fn visit_functions(&self, mut visit: impl FnMut(&Function<P>)) {
        let mut visitor = Visitor { hub: &self.hub, leader: None };
        while let Some(leader) = visitor.advance() {
            leader.members().for_each(&mut visit);
        }
    }
}

struct Visitor<'hub, P: RuntimePlatform> {
    hub: &'hub Hub<Function<P>>,
    /// It counts this visitor, and so stays among the living (R4).
    leader: Option<NonNull<Function<P>>>,
}

impl<P: RuntimePlatform> Visitor<'_, P> {
    fn advance(&mut self) -> Option<&Function<P>> {
        let hub = self.hub;
        // SAFETY: a group that is visited is among the living, and so is the one after it.
        hub.locked(|books| unsafe {
            let living = &books.lifetimes.living;
            let next = self.leader.map_or(living.first(), |last| living.after(last.as_ref()));
            if let Some(visitors) = next.map(|next| next.as_ref().visitors()) {
                visitors.set(visitors.get().checked_add(1).expect("too many visits at once"));
            }
            if let Some(last) = core::mem::replace(&mut self.leader, next) {
                books.lifetimes.end_visit(last, &hub.epoch);
            }
            Some(next?.as_ref())
        })
    }
}

impl<P: RuntimePlatform> Drop for Visitor<'_, P> {
    fn drop(&mut self) {
        if let Some(last) = self.leader {
            // SAFETY: it counts this visitor.
            self.hub.locked(|books| unsafe { books.lifetimes.end_visit(last, &self.hub.epoch) });
        }
    }
}
