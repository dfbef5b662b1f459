//! The entries of all of a runtime's inline caches: by key while they are in a way, and by age after.

use core::cell::Cell;
use core::mem::offset_of;
use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::Key;
use super::epoch::{Epoch, Stamp, Survey};
use crate::collections::{Boxed, Links, Node, Queue, Tree};
use crate::platform::RuntimePlatform;
use crate::sync::{AtomicPtr, AtomicUsize};

pub(super) type Way = AtomicPtr<CacheEntry>;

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

#[repr(C)]
pub(super) struct Entry {
    seen: CacheEntry,
    object: Option<Key>,
    /// The way that points here, while it is listed by key.
    way: Cell<NonNull<Way>>,
    stamp: Cell<Stamp>,
    links: Links<Self>,
}

impl Entry {
    /// `object` is released when the entry is [freed](Dropped::free).
    pub(super) fn new(seen: CacheEntry, object: Option<Key>) -> Self {
        let (way, stamp) = (Cell::new(NonNull::dangling()), Cell::default());
        Self { seen, object, way, stamp, links: Links::new() }
    }
}

fn queue() -> Queue<Entry> {
    Queue::new(|entry| &entry.links)
}

const STRIPES: usize = if cfg!(loom) { 2 } else { 64 };

/// Counts invalidations, so that a fill can tell whether one overtook it. Keys share the counters,
/// which at worst costs another miss.
pub(super) struct Versions([AtomicUsize; STRIPES]);

impl Versions {
    pub(super) fn new() -> Self {
        Self(core::array::from_fn(|_| AtomicUsize::new(0)))
    }

    pub(super) fn of(&self, key: Key) -> usize {
        self.stripe(key).load(Acquire)
    }

    pub(super) fn advance(&self, key: Key) {
        self.stripe(key).fetch_add(1, Release);
    }

    fn stripe(&self, key: Key) -> &AtomicUsize {
        let mixed = (key.get() as u32).wrapping_mul(0x9e37_79b9);
        &self.0[(mixed >> (u32::BITS - STRIPES.ilog2())) as usize]
    }
}

/// The entries that the books own.
pub(super) struct Cached<P: RuntimePlatform> {
    by_key: Tree<usize, Queue<Entry>, P>,
    stamped: Queue<Entry>,
}

impl<P: RuntimePlatform> Cached<P> {
    pub(super) fn new() -> Self {
        Self { by_key: Tree::new(), stamped: queue() }
    }

    /// Lists `entry` under its key and points `way` at it, unless memory is short.
    ///
    /// # Safety
    ///
    /// `way` is empty, and is [emptied](Self::empty_ways) again before it is freed.
    pub(super) unsafe fn place(
        &mut self,
        platform: &P,
        entry: Boxed<Entry, P>,
        way: &Way,
    ) -> Option<()> {
        let key = entry.seen.key;
        if self.by_key.get(key).is_none() {
            self.by_key.insert(Node::new(platform, key, queue()).ok()?);
        }
        entry.way.set(way.into());
        let (listed, entry) = (self.by_key.get_mut(key)?, entry.into_raw());
        // SAFETY: it is new, and is freed only after it has left the queue.
        unsafe { listed.push(entry) };
        way.store(entry.as_ptr().cast(), Release);
        Some(())
    }

    /// Takes the entries for `key` out of their ways, and stamps them.
    pub(super) fn invalidate(&mut self, key: Key, epoch: &Epoch) {
        let Some(mut listed) = self.by_key.remove(key.get()) else { return };
        while let Some(entry) = listed.value_mut().pop() {
            // SAFETY: a function's entries are unlisted before it is freed, so the way is there.
            // The entry goes from one queue to another.
            unsafe {
                entry.as_ref().way.get().as_ref().store(empty(), Release);
                entry.as_ref().stamp.set(epoch.stamp());
                self.stamped.push(entry);
            }
        }
    }

    pub(super) fn oldest_stamp(&self) -> Option<Stamp> {
        // SAFETY: what is in a queue has not been freed.
        self.stamped.first().map(|entry| unsafe { entry.as_ref() }.stamp.get())
    }

    /// Takes the invalidated entries that no thread can be reading.
    pub(super) fn take_due(&mut self, survey: &Survey<P>, into: &mut Dropped) {
        while let Some(entry) = self.stamped.pop_if(|entry| survey.frees(entry.stamp.get())) {
            // SAFETY: it goes from one queue to another.
            unsafe { into.0.push(entry) };
        }
    }

    /// # Safety
    ///
    /// `ways` are of this runtime, and nothing else can reach them.
    pub(super) unsafe fn empty_ways<'a>(
        &mut self,
        ways: impl Iterator<Item = &'a Way>,
        into: &mut Dropped,
    ) {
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
pub(super) struct Dropped(Queue<Entry>);

impl Dropped {
    pub(super) fn new() -> Self {
        Self(queue())
    }

    pub(super) fn append(&mut self, other: &mut Self) {
        // SAFETY: entries have one set of links.
        unsafe { self.0.append(&mut other.0) }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.first().is_none()
    }

    /// `platform` is that of the runtime whose books they came from.
    pub(super) fn free<P: RuntimePlatform>(&mut self, platform: &P, release: impl Fn(Key)) {
        while let Some(entry) = self.0.pop() {
            // SAFETY: `place` unboxed it, and nothing else can reach it.
            let entry = unsafe { Boxed::from_raw(entry, platform.clone()) };
            entry.object.into_iter().for_each(&release);
        }
    }
}
