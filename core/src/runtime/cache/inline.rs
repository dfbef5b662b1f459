//! Polymorphic inline caches: what one site of a function has learnt, by key.
//!
//! The cache is data that the code compares against, so filling it patches no code. Each of its
//! ways points at an entry that never changes, as in read-copy-update, so a reader needs no lock
//! and cannot pair one key with another's payload. An entry that is invalidated is freed once the
//! guards from before then have been dropped.

use core::fmt;
use core::mem::offset_of;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Relaxed};

use super::entries::{CacheEntry, Entry, Way, empty};
use crate::collections::{Boxed, List};
use crate::platform::{Addr, RuntimePlatform};
use crate::runtime::inner::RuntimeInner;
use crate::runtime::{Builder, Function, Guard, Key, RuntimeError};
use crate::sync::AtomicBool;

const MAX_WAYS: usize = 4;

/// A kind of inline cache, as the language defines it: for methods, say, or for attribute loads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheKind {
    id: u8,
    ways: u8,
    has_objects: bool,
}

impl CacheKind {
    /// The kind that the language numbers `id`, whose caches remember `ways` keys each.
    ///
    /// # Panics
    ///
    /// Unless `ways` is 1 to 4.
    pub const fn new(id: u8, ways: usize) -> Self {
        assert!(matches!(ways, 1..=MAX_WAYS), "a cache has 1 to 4 ways");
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
    /// It has had no room for one. The keys that it has still hit.
    Megamorphic,
}

/// The cache of one site. Machine code reads a way once, and then both words of its [`CacheEntry`].
#[repr(C)]
pub struct InlineCache<P: RuntimePlatform> {
    /// They change under the runtime's lock.
    ways: [Way; MAX_WAYS],
    /// The function that has this cache keeps this, and its language, alive.
    runtime: NonNull<RuntimeInner<P>>,
    kind: CacheKind,
    has_overflowed: AtomicBool,
}

// SAFETY: its pointer to the runtime is as good as a shared reference.
unsafe impl<P: RuntimePlatform> Send for InlineCache<P> {}
// SAFETY: the same.
unsafe impl<P: RuntimePlatform> Sync for InlineCache<P> {}

/// A function's inline caches of one kind.
pub(crate) struct CachePool<P: RuntimePlatform> {
    /// It never grows, so no cache moves.
    caches: List<InlineCache<P>, P>,
    taken: usize,
}

impl<P: RuntimePlatform> CachePool<P> {
    /// Its next cache, if it has one left and that is of `kind`.
    fn take(&mut self, kind: CacheKind) -> Option<&InlineCache<P>> {
        let cache = self.caches.get(self.taken).filter(|cache| cache.kind == kind)?;
        self.taken += 1;
        Some(cache)
    }
}

impl<P: RuntimePlatform> Builder<'_, P> {
    /// Gives the function a pool of `count` inline caches of `kind`.
    pub fn cache_pool(&mut self, kind: CacheKind, count: usize) -> Result<(), RuntimeError> {
        let caches = List::from_fn(self.runtime.platform(), count, |_| InlineCache {
            ways: core::array::from_fn(|_| Way::new(empty())),
            runtime: NonNull::from(&**self.runtime),
            kind,
            has_overflowed: AtomicBool::new(false),
        })?;
        Ok(self.extras()?.cache_pools.push(CachePool { caches, taken: 0 })?)
    }

    /// Takes the next cache from the newest pool of `kind` that has one, and gives its address.
    ///
    /// # Errors
    ///
    /// [`RuntimeError::PoolExhausted`] if no pool has one.
    pub fn cache(&mut self, kind: CacheKind) -> Result<Addr, RuntimeError> {
        let mut pools =
            self.function.extras.iter_mut().flat_map(|extras| extras.cache_pools.iter_mut()).rev();
        let cache = pools.find_map(|pool| pool.take(kind));
        cache.map(|cache| Addr::from_ptr(cache)).ok_or(RuntimeError::PoolExhausted(kind.id()))
    }
}

impl<P: RuntimePlatform> Function<P> {
    /// The inline caches that were taken: pool by pool, in the order in which they were.
    pub fn caches(&self) -> impl Iterator<Item = &InlineCache<P>> {
        let pools = self.extra_list(|extras| &extras.cache_pools);
        pools.iter().flat_map(|pool| &pool.caches[..pool.taken])
    }

    pub(crate) fn ways(&self) -> impl Iterator<Item = &Way> {
        self.caches().flat_map(InlineCache::ways)
    }
}

impl<P: RuntimePlatform> InlineCache<P> {
    /// Where the ways are: a word each, which is never null.
    pub const WAYS_OFFSET: usize = offset_of!(Self, ways);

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
        self.kind
    }

    /// How many keys it has met.
    pub fn state(&self) -> CacheState {
        match self.ways().iter().filter(|way| way.load(Relaxed) != empty()).count() {
            _ if self.has_overflowed.load(Relaxed) => CacheState::Megamorphic,
            0 => CacheState::Empty,
            1 => CacheState::Monomorphic,
            _ => CacheState::Polymorphic,
        }
    }

    /// The payload for `key`. If that is an object, it lives until the guard is dropped or the
    /// function is reclaimed. That can come first if the function was only looked up or visited.
    ///
    /// # Panics
    ///
    /// If the guard is of another runtime.
    #[inline]
    pub fn get(&self, guard: &Guard<'_, P>, key: Key) -> Option<usize> {
        assert!(guard.belongs_to(self.runtime()), "the guard is of another runtime");
        // SAFETY: an entry is not freed until the guards from before it left its way are dropped.
        unsafe { self.find(key) }
    }

    /// Serves a miss: asks `resolve` for the payload of `key`, and remembers it if it can.
    ///
    /// It cannot if it is full, if memory is short, or if `key` may have been
    /// [invalidated](crate::runtime::Runtime::invalidate_key) while `resolve` ran.
    pub fn fill(&self, key: Key, resolve: impl FnOnce() -> Option<usize>) -> Option<usize> {
        let version = self.runtime().key_versions.of(key);
        let payload = resolve()?;
        if self.vacant_way().is_some() {
            self.remember(CacheEntry { key: key.get(), payload }, version);
        } else if !self.has_overflowed.load(Relaxed) {
            // This marks the cache as megamorphic, unless another thread has just added the key.
            // SAFETY: the lock is held.
            self.runtime().locked(|_| unsafe { self.way_for(key) });
        }
        Some(payload)
    }

    /// Puts `visible` in a way, unless its key's version is no longer `version`.
    fn remember(&self, visible: CacheEntry, version: usize) {
        let runtime = self.runtime();
        // SAFETY: the function that has this cache has a `RuntimeRef`.
        let language = unsafe { runtime.language_unchecked() };
        let Some(key) = Key::new(visible.key) else { return };
        let object = Key::new(visible.payload).filter(|_| self.kind.has_objects);
        let Ok(entry) = Boxed::new(runtime.platform(), Entry::new(visible, object)) else { return };

        object.into_iter().for_each(|object| language.retain(object));
        // SAFETY: the lock is held, and a function's ways are cleared before it is freed.
        let inserted = runtime.locked(|state| unsafe {
            let way = (runtime.key_versions.of(key) == version).then(|| self.way_for(key))??;
            state.cache_entries.insert(runtime.platform(), entry, way)
        });
        if let (None, Some(object)) = (inserted, object) {
            language.release(object);
        }
    }

    /// The objects that it retains now.
    pub(crate) fn objects(&self) -> impl Iterator<Item = Key> {
        let payloads = || {
            // SAFETY: no entry leaves its way while the lock is held.
            self.ways.each_ref().map(|way| unsafe { (*way.load(Relaxed)).payload })
        };
        let payloads = self.kind.has_objects.then(|| self.runtime().locked(|_| payloads()));
        payloads.into_iter().flatten().filter_map(Key::new)
    }

    /// # Safety
    ///
    /// No entry that is in a way now is freed during the call.
    #[inline]
    unsafe fn find(&self, key: Key) -> Option<usize> {
        // SAFETY: the caller's promise.
        let mut entries = self.ways().iter().map(|way| unsafe { &*way.load(Acquire) });
        entries.find(|entry| entry.key == key.get()).map(|entry| entry.payload)
    }

    /// The way that an entry for `key` should take, unless one has it already or none is left. If
    /// none is left, it notes that the cache has overflowed.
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
            self.has_overflowed.store(true, Relaxed);
        }
        way
    }

    /// As many as its kind has.
    #[inline]
    fn ways(&self) -> &[Way] {
        &self.ways[..self.kind.ways.into()]
    }

    fn vacant_way(&self) -> Option<&Way> {
        self.ways().iter().find(|way| way.load(Relaxed) == empty())
    }

    #[inline]
    fn runtime(&self) -> &RuntimeInner<P> {
        // SAFETY: the function that has this cache keeps it alive.
        unsafe { self.runtime.as_ref() }
    }
}

impl<P: RuntimePlatform> fmt::Debug for InlineCache<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "InlineCache({}, {:?})", self.kind.id(), self.state())
    }
}
