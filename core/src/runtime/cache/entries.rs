//! The entries of all of a runtime's inline caches.
//!
//! While a way points at an entry, the entry is listed under its key, so that invalidating a key
//! visits only the caches that have it. It then waits in a queue until its epoch has expired, since
//! a thread may still be reading it.

use core::cell::Cell;
use core::mem::offset_of;
use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use intrusive_collections::{LinkedList, LinkedListLink, UnsafeRef, intrusive_adapter};

use crate::collections::{Boxed, Node, Tree};
use crate::platform::RuntimePlatform;
use crate::runtime::Key;
use crate::runtime::reclaim::{Epoch, GlobalEpoch, Snapshot};
use crate::sync::{AtomicPtr, AtomicUsize};

/// One of the places of an inline cache, each of which remembers one key.
pub(crate) type Way = AtomicPtr<CacheEntry>;

/// What a way points at. The key of an empty way is zero, which matches nothing.
#[derive(Debug)]
#[repr(C)]
pub struct CacheEntry {
    pub(super) key: usize,
    pub(super) payload: usize,
}

impl CacheEntry {
    /// Where the key's word is.
    pub const KEY_OFFSET: usize = offset_of!(Self, key);
    /// Where the payload's word is.
    pub const PAYLOAD_OFFSET: usize = offset_of!(Self, payload);
}

static EMPTY: CacheEntry = CacheEntry { key: 0, payload: 0 };

pub(super) fn empty() -> *mut CacheEntry {
    ptr::from_ref(&EMPTY).cast_mut()
}

/// A [`CacheEntry`], followed by what the runtime needs to free it.
#[repr(C)]
pub(crate) struct Entry {
    visible: CacheEntry,
    /// It is released when the entry is freed.
    pub(crate) object: Option<Key>,
    /// The way that points here, while it is listed by key.
    way: Cell<NonNull<Way>>,
    /// The epoch in which it was invalidated.
    epoch: Cell<Epoch>,
    link: LinkedListLink,
}

intrusive_adapter!(pub(crate) EntryAdapter = UnsafeRef<Entry>: Entry { link => LinkedListLink });

pub(crate) type EntryList = LinkedList<EntryAdapter>;

impl Entry {
    pub(super) fn new(visible: CacheEntry, object: Option<Key>) -> Self {
        let (way, epoch) = (Cell::new(NonNull::dangling()), Cell::default());
        Self { visible, object, way, epoch, link: LinkedListLink::new() }
    }
}

const STRIPES: usize = if cfg!(loom) { 2 } else { 64 };

/// Counts the invalidations of each key, so that a fill can tell whether one happened while it
/// worked. The counters are striped: keys share them by a hash, which at worst costs another miss.
pub(crate) struct KeyVersions([AtomicUsize; STRIPES]);

impl KeyVersions {
    pub(crate) fn new() -> Self {
        Self(core::array::from_fn(|_| AtomicUsize::new(0)))
    }

    pub(super) fn of(&self, key: Key) -> usize {
        self.stripe(key).load(Acquire)
    }

    pub(crate) fn advance(&self, key: Key) {
        self.stripe(key).fetch_add(1, Release);
    }

    fn stripe(&self, key: Key) -> &AtomicUsize {
        let mixed = (key.get() as u32).wrapping_mul(0x9e37_79b9);
        &self.0[(mixed >> (u32::BITS - STRIPES.ilog2())) as usize]
    }
}

/// Owns the entries. The runtime's lock protects it.
pub(crate) struct CacheEntries<P: RuntimePlatform> {
    by_key: Tree<usize, EntryList, P>,
    awaiting_guards: EntryList,
}

impl<P: RuntimePlatform> CacheEntries<P> {
    pub(crate) fn new() -> Self {
        Self { by_key: Tree::new(), awaiting_guards: EntryList::default() }
    }

    /// Lists `entry` under its key and points `way` at it, unless memory is short.
    ///
    /// # Safety
    ///
    /// `way` is empty, and is [cleared](Self::clear_ways) before it is freed.
    pub(super) unsafe fn insert(
        &mut self,
        platform: &P,
        entry: Boxed<Entry, P>,
        way: &Way,
    ) -> Option<()> {
        let key = entry.visible.key;
        if self.by_key.get(key).is_none() {
            self.by_key.insert(Node::new(platform, key, EntryList::default()).ok()?);
        }
        entry.way.set(way.into());
        let (listed, entry) = (self.by_key.get_mut(key)?, entry.into_unsafe_ref());
        listed.push_back(entry.clone());
        way.store(UnsafeRef::into_raw(entry).cast(), Release);
        Some(())
    }

    /// Takes the entries for `key` out of their ways, and queues them to be freed.
    pub(crate) fn invalidate(&mut self, key: Key, global: &GlobalEpoch) {
        let Some(mut listed) = self.by_key.remove(key.get()) else { return };
        while let Some(entry) = listed.value_mut().pop_front() {
            // SAFETY: a way is cleared before it is freed, which would have unlisted this entry.
            unsafe { entry.way.get().as_ref() }.store(empty(), Release);
            entry.epoch.set(global.advance());
            self.awaiting_guards.push_back(entry);
        }
    }

    pub(crate) fn oldest_epoch(&self) -> Option<Epoch> {
        self.awaiting_guards.front().get().map(|entry| entry.epoch.get())
    }

    /// Moves the invalidated entries that no thread can be reading to `garbage`.
    pub(crate) fn take_expired(&mut self, snapshot: &Snapshot<P>, garbage: &mut EntryList) {
        while self.oldest_epoch().is_some_and(|epoch| snapshot.has_expired(epoch))
            && let Some(entry) = self.awaiting_guards.pop_front()
        {
            garbage.push_back(entry);
        }
    }

    /// Moves the entries of `ways` to `garbage`.
    ///
    /// # Safety
    ///
    /// `ways` are of this runtime, and nothing else can reach them.
    pub(crate) unsafe fn clear_ways<'a>(
        &mut self,
        ways: impl Iterator<Item = &'a Way>,
        garbage: &mut EntryList,
    ) {
        for entry in ways.map(|way| way.swap(empty(), Relaxed)).filter(|&entry| entry != empty()) {
            // SAFETY: a way that is not empty points at an `Entry` that is listed under its key.
            unsafe {
                let key = (*entry).key;
                let listed = self.by_key.get_mut(key).expect("the entry is listed");
                listed.cursor_mut_from_ptr(entry.cast()).remove();
                garbage.push_back(UnsafeRef::from_raw(entry.cast()));
                if listed.is_empty() {
                    self.by_key.remove(key);
                }
            }
        }
    }
}
