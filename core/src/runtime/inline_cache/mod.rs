//! Inline caches: what one site of a function has learnt, by key.
//!
//! A way of a cache points at an entry that never changes, so a reader needs no fence and cannot pair
//! one key with another's payload. An entry that is invalidated waits for its readers as a function
//! does (R3).

mod entries;
mod pool;

use core::fmt;
use core::mem::offset_of;
use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::{Acquire, Relaxed};

pub(super) use entries::{Cached, Dropped, Versions};
pub(super) use pool::CachePool;

use super::hub::Hub;
use super::{Guard, Key};
use crate::platform::{Addr, RuntimePlatform};
use crate::sync::{AtomicBool, AtomicPtr};

const MOST_WAYS: usize = 4;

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

/// What a way points at. The key of an empty way is zero, which matches nothing.
#[derive(Debug)]
#[repr(C)]
pub struct CacheEntry {
    key: usize,
    payload: usize,
}

impl CacheEntry {
    /// Where the key's word is.
    pub const KEY_OFFSET: usize = offset_of!(Self, key);
    /// Where the payload's word is.
    pub const PAYLOAD_OFFSET: usize = offset_of!(Self, payload);
}

static EMPTY: CacheEntry = CacheEntry { key: 0, payload: 0 };

fn empty() -> *mut CacheEntry {
    ptr::from_ref(&EMPTY).cast_mut()
}

/// The cache of one site. Machine code reads a way once, and then both words of its [`CacheEntry`].
#[repr(C)]
pub struct InlineCache<P: RuntimePlatform> {
    /// They change under the runtime's lock.
    ways: [AtomicPtr<CacheEntry>; MOST_WAYS],
    /// The function that has this cache keeps it alive.
    hub: NonNull<Hub<P>>,
    kind: CacheKind,
    has_overflowed: AtomicBool,
}

// SAFETY: `hub` is as good as a shared reference.
unsafe impl<P: RuntimePlatform> Send for InlineCache<P> {}
// SAFETY: the same.
unsafe impl<P: RuntimePlatform> Sync for InlineCache<P> {}

impl<P: RuntimePlatform> InlineCache<P> {
    /// Where the ways are: a word each, which is never null.
    pub const WAYS_OFFSET: usize = offset_of!(Self, ways);

    fn new(hub: &Hub<P>, kind: CacheKind) -> Self {
        let ways = core::array::from_fn(|_| AtomicPtr::new(empty()));
        Self { ways, hub: hub.into(), kind, has_overflowed: AtomicBool::new(false) }
    }

    /// The cache at `addr`.
    ///
    /// # Safety
    ///
    /// `addr` came from [`Builder::cache`](super::Builder::cache) of a function that was published,
    /// and is not reclaimed during `'a`. That holds in a helper that the function's code has called.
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

    /// The payload for `key`. If that is an object, it lives until the guard is dropped.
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
    /// [invalidated](super::Runtime::invalidate_key) while `resolve` ran.
    pub fn fill(&self, key: Key, resolve: impl FnOnce() -> Option<usize>) -> Option<usize> {
        let version = self.hub().versions.of(key);
        let payload = resolve()?;
        if self.vacant_way().is_some() {
            self.remember(CacheEntry { key: key.get(), payload }, version);
        } else if !self.has_overflowed.load(Relaxed) {
            // SAFETY: no entry leaves its way while the lock is held.
            self.hub().locked(|_| unsafe { self.way_for(key) });
        }
        Some(payload)
    }

    /// The objects that it retains now.
    pub(super) fn objects(&self) -> impl Iterator<Item = Key> {
        let payloads = || {
            // SAFETY: no entry leaves its way while the lock is held.
            self.ways.each_ref().map(|way| unsafe { (*way.load(Relaxed)).payload })
        };
        let payloads = self.kind.has_objects.then(|| self.hub().locked(|_| payloads()));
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

    /// The way that an entry for `key` should take, unless one has it already or none is left.
    ///
    /// # Safety
    ///
    /// The caller holds the lock.
    unsafe fn way_for(&self, key: Key) -> Option<&AtomicPtr<CacheEntry>> {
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

    fn vacant_way(&self) -> Option<&AtomicPtr<CacheEntry>> {
        self.ways().iter().find(|way| way.load(Relaxed) == empty())
    }

    #[inline]
    fn ways(&self) -> &[AtomicPtr<CacheEntry>] {
        &self.ways[..self.kind.ways.into()]
    }

    #[inline]
    fn hub(&self) -> &Hub<P> {
        // SAFETY: the function that has this cache keeps it alive.
        unsafe { self.hub.as_ref() }
    }
}

impl<P: RuntimePlatform> fmt::Debug for InlineCache<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "InlineCache({}, {:?})", self.kind.id, self.state())
    }
}
