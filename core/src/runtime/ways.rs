//! What a function stores for its inline caches.

use core::ptr::NonNull;

use super::cached::{Way, empty};
use super::group::Member;
use super::hub::Hub;
use crate::collections::List;
use crate::platform::PlatformError;
use crate::sync::AtomicBool;

const MOST_WAYS: usize = 4;

/// A kind of inline cache, as the language defines it: for methods, say, or for attribute loads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheKind {
    id: u8,
    ways: u8,
    pub(super) has_objects: bool,
}

impl CacheKind {
    /// The kind that the language numbers `id`, whose caches remember `ways` keys each.
    ///
    /// # Panics
    ///
    /// Unless `ways` is 1 to 4.
    pub const fn new(id: u8, ways: usize) -> Self {
        assert!(matches!(ways, 1..=MOST_WAYS), "a cache has 1 to 4 ways");
        Self { id, ways: ways as u8, has_objects: false }
    }

    /// Makes payloads keys of objects, each retained while any thread can get it from a cache.
    pub const fn of_objects(self) -> Self {
        Self { has_objects: true, ..self }
    }

    /// The language's number for it.
    pub const fn id(self) -> u8 {
        self.id
    }
}

/// The record of one [`InlineCache`](super::InlineCache).
#[repr(C)]
pub(super) struct Ways<F: Member> {
    /// They change under the runtime's lock.
    pub(super) all: [Way; MOST_WAYS],
    /// The function that has this cache keeps it alive.
    pub(super) hub: NonNull<Hub<F>>,
    pub(super) kind: CacheKind,
    pub(super) has_overflowed: AtomicBool,
}

impl<F: Member> Ways<F> {
    fn new(hub: &Hub<F>, kind: CacheKind) -> Self {
        let all = core::array::from_fn(|_| Way::new(empty()));
        Self { all, hub: hub.into(), kind, has_overflowed: AtomicBool::new(false) }
    }

    /// As many as its kind has.
    #[inline]
    pub(super) fn usable(&self) -> &[Way] {
        &self.all[..self.kind.ways.into()]
    }
}

/// A function's inline caches of one kind.
pub(super) struct CachePool<F: Member> {
    kind: CacheKind,
    /// It never grows, so no cache moves.
    caches: List<Ways<F>, F::Platform>,
    taken: usize,
}

impl<F: Member> CachePool<F> {
    pub(super) fn new(hub: &Hub<F>, kind: CacheKind, count: usize) -> Result<Self, PlatformError> {
        let caches = List::from_fn(hub.platform(), count, |_| Ways::new(hub, kind))?;
        Ok(Self { kind, caches, taken: 0 })
    }

    /// Its next cache, if it has one left and that is of `kind`.
    pub(super) fn take(&mut self, kind: CacheKind) -> Option<&Ways<F>> {
        let cache = self.caches.get(self.taken).filter(|_| self.kind == kind)?;
        self.taken += 1;
        Some(cache)
    }

    pub(super) fn taken(&self) -> &[Ways<F>] {
        &self.caches[..self.taken]
    }
}
