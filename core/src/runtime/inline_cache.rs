//! Inline caches: what one site of a function has learnt, by key.
//!
//! A way of a cache points at an entry that never changes, so a reader needs no fence and cannot pair
//! one key with another's payload. An entry that is invalidated waits for its readers as a function
//! does (R3).

use core::fmt;
use core::mem::offset_of;
use core::ptr;
use core::sync::atomic::Ordering::{Acquire, Relaxed};

use super::cached::{Entry, Way, empty};
use super::hub::Hub;
use super::ways::{CachePool, Ways};
use super::{Builder, CacheEntry, CacheKind, Function, Guard, Key, Runtime, RuntimeError};
use crate::collections::Boxed;
use crate::platform::{Addr, RuntimePlatform};

/// How many keys a cache has met.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CacheState {
    /// It has none.
    Empty,
    /// It has one.
    Monomorphic,
    /// It has several.
    Polymorphic,
    /// It has had to turn one away. Those that it has still hit.
    Megamorphic,
}

/// The cache of one site. Machine code reads a way once, and then both words of its [`CacheEntry`].
#[repr(C)]
pub struct InlineCache<P: RuntimePlatform> {
    ways: Ways<Function<P>>,
}

// SAFETY: its pointer to the hub is as good as a shared reference.
unsafe impl<P: RuntimePlatform> Send for InlineCache<P> {}
// SAFETY: the same.
unsafe impl<P: RuntimePlatform> Sync for InlineCache<P> {}

impl<P: RuntimePlatform> Builder<'_, P> {
    /// Gives the function a pool of `count` inline caches of `kind`.
    pub fn cache_pool(&mut self, kind: CacheKind, count: usize) -> Result<(), RuntimeError> {
        let pool = CachePool::new(&self.runtime.hub, kind, count)?;
        Ok(self.extras()?.pools.push(pool)?)
    }

    /// Takes the next cache from the newest pool of `kind` that has one, and gives its address.
    ///
    /// # Errors
    ///
    /// [`RuntimeError::PoolExhausted`] if no pool has one.
    pub fn cache(&mut self, kind: CacheKind) -> Result<Addr, RuntimeError> {
        let mut pools =
            self.function.extras.iter_mut().flat_map(|extras| extras.pools.iter_mut()).rev();
        let cache = pools.find_map(|pool| pool.take(kind));
        cache.map(|cache| Addr::from_ptr(cache)).ok_or(RuntimeError::PoolExhausted(kind.id()))
    }
}

impl<P: RuntimePlatform> Function<P> {
    /// The inline caches that were taken: pool by pool, in the order in which they were.
    pub fn caches(&self) -> impl Iterator<Item = &InlineCache<P>> {
        self.part(|extras| &extras.pools).iter().flat_map(CachePool::taken).map(InlineCache::of)
    }
}

impl<P: RuntimePlatform> Runtime<P> {
    /// Makes every inline cache forget `key`. Call it after changing what the key stands for, and
    /// before its word is used for another object. It allocates nothing and cannot fail.
    pub fn invalidate_key(&self, key: Key) {
        self.hub.locked(|books| {
            self.hub.versions.advance(key);
            books.cached.invalidate(key, &self.hub.epoch);
        });
    }
}

impl<P: RuntimePlatform> InlineCache<P> {
    /// Where the ways are: a word each, which is never null.
    pub const WAYS_OFFSET: usize = offset_of!(Self, ways.all);

    fn of(ways: &Ways<Function<P>>) -> &Self {
        // SAFETY: it is `repr(C)`, and has no other field.
        unsafe { &*ptr::from_ref(ways).cast() }
    }

    /// The cache at `addr`.
    ///
    /// # Safety
    ///
    /// `addr` came from [`Builder::cache`] of a function that was published, and is not reclaimed
    /// during `'a`. That holds in a helper that the function's code has called.
    pub unsafe fn from_addr<'a>(addr: Addr) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*addr.as_ptr() }
    }

    /// Its kind.
    pub fn kind(&self) -> CacheKind {
        self.ways.kind
    }

    /// How many keys it has met.
    pub fn state(&self) -> CacheState {
        match self.ways.usable().iter().filter(|way| way.load(Relaxed) != empty()).count() {
            _ if self.ways.has_overflowed.load(Relaxed) => CacheState::Megamorphic,
            0 => CacheState::Empty,
            1 => CacheState::Monomorphic,
            _ => CacheState::Polymorphic,
        }
    }

    /// The payload for `key`. If that is an object, it lives until the guard is dropped or the function
    /// is reclaimed. A function that was only looked up or visited can go first.
    ///
    /// # Panics
    ///
    /// If the guard is of another runtime.
    #[inline]
    pub fn get(&self, guard: &Guard<'_, P>, key: Key) -> Option<usize> {
        assert!(guard.is_in(self.hub()), "the guard is of another runtime");
        // SAFETY: an entry waits for the guards from before it left its way.
        unsafe { self.find(key) }
    }

    /// Serves a miss: asks `resolve` for the payload of `key`, and remembers it if it can.
    ///
    /// It cannot if it is full, if memory is short, or if `key` may have been
    /// [invalidated](Runtime::invalidate_key) while `resolve` ran.
    pub fn fill(&self, key: Key, resolve: impl FnOnce() -> Option<usize>) -> Option<usize> {
        let version = self.hub().versions.of(key);
        let payload = resolve()?;
        if self.vacant_way().is_some() {
            self.remember(CacheEntry { key: key.get(), payload }, version);
        } else if !self.ways.has_overflowed.load(Relaxed) {
            // SAFETY: no entry leaves its way while the lock is held.
            self.hub().locked(|_| unsafe { self.way_for(key) });
        }
        Some(payload)
    }

    /// Puts `seen` in a way, unless its key's version is no longer `version`.
    fn remember(&self, seen: CacheEntry, version: usize) {
        let hub = self.hub();
        let Some(key) = Key::new(seen.key) else { return };
        let object = Key::new(seen.payload).filter(|_| self.ways.kind.has_objects);
        let Ok(entry) = Boxed::new(hub.platform(), Entry::new(seen, object)) else { return };

        object.into_iter().for_each(|object| hub.language.retain(object));
        // SAFETY: the lock is held, and a function's ways are emptied before it is freed.
        let placed = hub.locked(|books| unsafe {
            let way = (hub.versions.of(key) == version).then(|| self.way_for(key))??;
            books.cached.place(hub.platform(), entry, way)
        });
        if let (None, Some(object)) = (placed, object) {
            hub.language.release(object);
        }
    }

    /// The objects that it retains now.
    pub(super) fn objects(&self) -> impl Iterator<Item = Key> {
        let payloads = || {
            // SAFETY: no entry leaves its way while the lock is held.
            self.ways.all.each_ref().map(|way| unsafe { (*way.load(Relaxed)).payload })
        };
        let payloads = self.ways.kind.has_objects.then(|| self.hub().locked(|_| payloads()));
        payloads.into_iter().flatten().filter_map(Key::new)
    }

    /// # Safety
    ///
    /// No entry that is in a way now is freed during the call.
    #[inline]
    unsafe fn find(&self, key: Key) -> Option<usize> {
        // SAFETY: the caller's promise.
        let mut entries = self.ways.usable().iter().map(|way| unsafe { &*way.load(Acquire) });
        entries.find(|entry| entry.key == key.get()).map(|entry| entry.payload)
    }

    /// The way that an entry for `key` should take, unless one has it already or none is left.
    ///
    /// # Safety
    ///
    /// The caller holds the lock.
    unsafe fn way_for(&self, key: Key) -> Option<&Way> {
        // SAFETY: the caller's promise.
        if unsafe { self.find(key) }.is_some() {
            return None;
        }
        let way = self.vacant_way();
        if way.is_none() {
            self.ways.has_overflowed.store(true, Relaxed);
        }
        way
    }

    fn vacant_way(&self) -> Option<&Way> {
        self.ways.usable().iter().find(|way| way.load(Relaxed) == empty())
    }

    #[inline]
    fn hub(&self) -> &Hub<Function<P>> {
        // SAFETY: the function that has this cache keeps it alive.
        unsafe { self.ways.hub.as_ref() }
    }
}

impl<P: RuntimePlatform> fmt::Debug for InlineCache<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "InlineCache({}, {:?})", self.ways.kind.id(), self.state())
    }
}
