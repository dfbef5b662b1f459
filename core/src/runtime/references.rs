//! The language's objects that code keeps alive.

use core::sync::atomic::Ordering::Relaxed;

use super::{Builder, Function, Key, Runtime, RuntimeError};
use crate::collections::Node;
use crate::platform::RuntimePlatform;

impl<P: RuntimePlatform> Builder<'_, P> {
    /// Retains `object` now, and releases it when the function goes.
    pub fn reference(&mut self, object: Key) -> Result<(), RuntimeError> {
        self.extras()?.references.reserve(1)?;
        // First, so that a hook which panics leaves nothing to release.
        self.runtime.hub.language.retain(object);
        Ok(self.extras()?.references.push(object)?)
    }
}

impl<P: RuntimePlatform> Function<P> {
    /// Calls `visit` for each reference that the function has, those in its inline caches too.
    pub fn visit_references(&self, mut visit: impl FnMut(Key)) {
        let Some(extras) = &self.extras else { return };
        if !extras.has_released.load(Relaxed) {
            extras.references.iter().copied().for_each(&mut visit);
        }
        self.caches().flat_map(|cache| cache.objects()).for_each(visit);
    }
}

impl<P: RuntimePlatform> Runtime<P> {
    /// Retains `object` for the runtime as a whole, unless it already has.
    pub fn reference(&self, object: Key) -> Result<(), RuntimeError> {
        let node = Node::new(self.hub.platform(), object, ())?;
        // First, since another thread may release it as soon as it is in the books.
        self.hub.language.retain(object);
        let is_new = self.hub.locked(|books| {
            books.references.get(object).is_none().then(|| books.references.insert(node)).is_some()
        });
        if !is_new {
            self.hub.language.release(object);
        }
        Ok(())
    }

    /// Calls `visit` for each reference that the runtime as a whole has.
    pub fn visit_references(&self, mut visit: impl FnMut(Key)) {
        let mut from = Key::new(1);
        while let Some(object) = from.and_then(|from| {
            self.hub.locked(|books| books.references.at_or_above(from).map(|(object, ())| object))
        }) {
            visit(object);
            from = Key::new(object.get().wrapping_add(1));
        }
    }

    /// Releases each reference that the runtime as a whole has. Dropping it does so too.
    pub fn release_references(&self) {
        self.hub.release_references();
    }
}
