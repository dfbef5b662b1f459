//! The entries of all of a runtime's inline caches: by key while they are in a way, and by age after.

use core::cell::Cell;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{CacheEntry, InlineCache, empty};
use crate::collections::{Boxed, Links, Node, Queue, Tree};
use crate::platform::RuntimePlatform;
use crate::runtime::epoch::{Stamp, Survey};
use crate::runtime::hub::Hub;
use crate::runtime::{Function, Key, Runtime};
use crate::sync::{AtomicPtr, AtomicUsize};

#[repr(C)]
struct Entry {
    seen: CacheEntry,
    object: Option<Key>,
    /// The way that points here, while it is listed by key.
    way: Cell<NonNull<AtomicPtr<CacheEntry>>>,
    stamp: Cell<Stamp>,
    links: Links<Self>,
}

fn queue() -> Queue<Entry> {
    Queue::new(|entry| &entry.links)
}

const STRIPES: usize = if cfg!(loom) { 2 } else { 64 };

/// Counts invalidations, so that a fill can tell whether one overtook it. Keys share the counters,
/// which at worst costs another miss.
pub(in crate::runtime) struct Versions([AtomicUsize; STRIPES]);

impl Versions {
    pub(in crate::runtime) fn new() -> Self {
        Self(core::array::from_fn(|_| AtomicUsize::new(0)))
    }

    pub(super) fn of(&self, key: Key) -> usize {
        self.stripe(key).load(Acquire)
    }

    fn stripe(&self, key: Key) -> &AtomicUsize {
        let mixed = (key.get() as u32).wrapping_mul(0x9e37_79b9);
        &self.0[(mixed >> (u32::BITS - STRIPES.ilog2())) as usize]
    }
}

/// The entries that the books own.
pub(in crate::runtime) struct Cached<P: RuntimePlatform> {
    by_key: Tree<usize, Queue<Entry>, P>,
    stamped: Queue<Entry>,
}

impl<P: RuntimePlatform> Cached<P> {
    pub(in crate::runtime) fn new() -> Self {
        Self { by_key: Tree::new(), stamped: queue() }
    }

    pub(in crate::runtime) fn oldest_stamp(&self) -> Option<Stamp> {
        // SAFETY: what is in a queue has not been freed.
        self.stamped.first().map(|entry| unsafe { entry.as_ref() }.stamp.get())
    }

    /// Takes the invalidated entries that no thread can be reading.
    pub(in crate::runtime) fn take_due(&mut self, survey: &Survey<P>, into: &mut Dropped) {
        while let Some(entry) = self.stamped.pop_if(|entry| survey.frees(entry.stamp.get())) {
            // SAFETY: it goes from one queue to another.
            unsafe { into.0.push(entry) };
        }
    }

    /// # Safety
    ///
    /// `function` is of this runtime, and nothing else can reach it.
    pub(in crate::runtime) unsafe fn empty_caches(
        &mut self,
        function: &Function<P>,
        into: &mut Dropped,
    ) {
        let ways = function.caches().flat_map(|cache| cache.ways());
        for entry in ways.map(|way| way.swap(empty(), Relaxed)).filter(|&entry| entry != empty()) {
            // SAFETY: a way that is not empty points at an entry that is listed under its key.
            unsafe {
                let (entry, key) = (NonNull::new_unchecked(entry).cast::<Entry>(), (*entry).key);
                let listed = self.by_key.get_mut(key).expect("the entry is listed");
                listed.remove(entry.as_ref());
                if listed.first().is_none() {
                    self.by_key.remove(key);
                }
                into.0.push(entry);
            }
        }
    }
}

/// Entries that nothing else can reach.
pub(in crate::runtime) struct Dropped(Queue<Entry>);

impl Dropped {
    pub(in crate::runtime) fn new() -> Self {
        Self(queue())
    }

    pub(in crate::runtime) fn append(&mut self, other: &mut Self) {
        // SAFETY: entries have one set of links.
        unsafe { self.0.append(&mut other.0) }
    }

    pub(in crate::runtime) fn is_empty(&self) -> bool {
        self.0.first().is_none()
    }

    /// `hub` is the one whose books they came from, and its lock is not held.
    pub(in crate::runtime) fn free<P: RuntimePlatform>(&mut self, hub: &Hub<P>) {
        while let Some(entry) = self.0.pop() {
            // SAFETY: `remember` unboxed it, and nothing else can reach it.
            let entry = unsafe { Boxed::from_raw(entry, hub.platform().clone()) };
            entry.object.into_iter().for_each(|object| hub.language.release(object));
        }
    }
}

impl<P: RuntimePlatform> InlineCache<P> {
    /// Puts `seen` in a way, unless its key's version is no longer `version`.
    pub(super) fn remember(&self, seen: CacheEntry, version: usize) {
        let hub = self.hub();
        let Some(key) = Key::new(seen.key) else { return };
        let object = Key::new(seen.payload).filter(|_| self.kind.has_objects);
        let (way, stamp) = (Cell::new(NonNull::dangling()), Cell::default());
        let entry = Entry { seen, object, way, stamp, links: Links::new() };
        let Ok(entry) = Boxed::new(hub.platform(), entry) else { return };

        object.into_iter().for_each(|object| hub.language.retain(object));
        let placed = hub.locked(|books| {
            // SAFETY: the lock is held.
            let way = (hub.versions.of(key) == version).then(|| unsafe { self.way_for(key) })??;
            let by_key = &mut books.cached.by_key;
            if by_key.get(key.get()).is_none() {
                by_key.insert(Node::new(hub.platform(), key.get(), queue()).ok()?);
            }
            entry.way.set(way.into());
            let (listed, entry) = (by_key.get_mut(key.get())?, entry.into_raw());
            // SAFETY: it is new, and is freed only after it has left the queue.
            unsafe { listed.push(entry) };
            way.store(entry.as_ptr().cast(), Release);
            Some(())
        });
        if let (None, Some(object)) = (placed, object) {
            hub.language.release(object);
        }
    }
}

impl<P: RuntimePlatform> Runtime<P> {
    /// Makes every inline cache forget `key`. Call it after changing what the key stands for, and
    /// before its word is used for another object. It allocates nothing and cannot fail.
    pub fn invalidate_key(&self, key: Key) {
        self.hub.locked(|books| {
            self.hub.versions.stripe(key).fetch_add(1, Release);
            let Some(mut listed) = books.cached.by_key.remove(key.get()) else { return };
            while let Some(entry) = listed.value_mut().pop() {
                // SAFETY: a function's entries are unlisted before it is freed, so the way is there.
                // The entry goes from one queue to another.
                unsafe {
                    entry.as_ref().way.get().as_ref().store(empty(), Release);
                    entry.as_ref().stamp.set(self.hub.epoch.stamp());
                    books.cached.stamped.push(entry);
                }
            }
        });
    }
}
