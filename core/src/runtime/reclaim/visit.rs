//! Visiting each of a runtime's functions, as the language's garbage collector does.
//!
//! The lock cannot be held while the language's code runs, so the group that is being visited is
//! kept live by a count of visitors. A hold would not do: dropping it would make a retired group
//! wait again for the threads that are pinned, so a collector that visits and then reclaims under
//! one guard would never free anything.

use intrusive_collections::UnsafeRef;

use crate::platform::RuntimePlatform;
use crate::runtime::Function;
use crate::runtime::function::{Batch, Record};
use crate::runtime::inner::RuntimeInner;

pub(crate) fn visit_functions<P: RuntimePlatform>(
    runtime: &RuntimeInner<P>,
    mut visit: impl FnMut(&Function<P>),
) {
    Batch::record_all(runtime);
    let mut visitor = Visitor { runtime, leader: None };
    while let Some(leader) = visitor.advance() {
        leader.members().flat_map(Record::functions).for_each(&mut visit);
    }
}

struct Visitor<'runtime, P: RuntimePlatform> {
    runtime: &'runtime RuntimeInner<P>,
    /// The group that is being visited. It counts this visitor, and so stays live.
    leader: Option<UnsafeRef<Record<P>>>,
}

impl<P: RuntimePlatform> Visitor<'_, P> {
    fn advance(&mut self) -> Option<&Record<P>> {
        self.runtime.locked(|state| {
            let live = &state.queues.live;
            // SAFETY: a group that is being visited is live.
            let last = self.leader.as_deref().map(|last| unsafe { live.cursor_from_ptr(last) });
            let next = last.unwrap_or(live.cursor()).peek_next().clone_pointer();
            if let Some(visitors) = next.as_ref().map(|next| &next.lifecycle.visitors) {
                visitors.update(|count| count.checked_add(1).expect("too many visits at once"));
            }
            if let Some(last) = core::mem::replace(&mut self.leader, next) {
                // SAFETY: it counts this visitor.
                unsafe { state.queues.end_visit(&last) };
            }
        });
        self.leader.as_deref()
    }
}

impl<P: RuntimePlatform> Drop for Visitor<'_, P> {
    fn drop(&mut self) {
        if let Some(last) = self.leader.take() {
            // SAFETY: it counts this visitor.
            self.runtime.locked(|state| unsafe { state.queues.end_visit(&last) });
        }
    }
}
