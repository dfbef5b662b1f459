//! The record of one compiled function, and everything that changes it.
//!
//! A [`Builder`] fills the record in, and [`publish`] makes it reachable. From then on only its
//! atomics change, and its cells and links under the runtime's lock. Machine code embeds its
//! address, so it never moves. [`reclaim`](super::reclaim) describes how it is freed.

mod assumption;
mod builder;
mod entry_cell;
mod exits;
mod group;
mod hold;
mod patch;
mod publish;

use core::fmt;
use core::mem::offset_of;
use core::sync::atomic::Ordering::{Acquire, Relaxed};

pub use assumption::Assumption;
use assumption::Dependency;
pub use builder::Builder;
pub use entry_cell::EntryCell;
pub(super) use group::Group;
use group::Lifecycle;
pub(super) use hold::DEAD;
pub use hold::Hold;
pub(super) use publish::publish_group;

use super::cache::CachePool;
use super::deopt::Exits;
use super::generator::FrameLayout;
use super::inner::RuntimeRef;
use super::lookup::{InlinedCall, OffsetTable};
use super::observer::Registration;
use super::{GlobalCell, Key};
use crate::collections::{Boxed, List, Tree};
use crate::platform::{Addr, RuntimePlatform, Span};
use crate::sync::{AtomicBool, AtomicU32};

/// A published function: its code, and all that is known about it.
///
/// It is reached through a [`Hold`], a [`Lookup`](super::Lookup), or an address that its own code
/// passes to [`from_addr`](Self::from_addr).
#[repr(C, align(64))]
pub struct Function<P: RuntimePlatform> {
    // What a look-up reads comes first, in one cache line.
    guard_word: AtomicU32,
    frame_size: u32,
    pub(super) code: Span,
    key: Option<Key>,
    pub(super) locations: OffsetTable<P>,
    pub(super) extras: Option<Boxed<Extras<P>, P>>,
    pub(super) runtime: RuntimeRef<P>,
    frame_mode: u32,
    /// How many low bits of a value in `locations` are its frame state.
    pub(super) state_bits: u8,
    /// Which bin of a thread's frame cache has its generator frames.
    pub(super) frame_bin: u8,
    pub(super) traps: OffsetTable<P>,
    exits: Exits<P>,
    name: List<u8, P>,
    /// The cell that publishing installs it in.
    pub(super) entry_cell: Option<EntryCell<P>>,
    registration: Option<Registration<P>>,
    pub(super) lifecycle: Lifecycle<P>,
}

// SAFETY: once it is shared, only its atomics change, and its cells and links under the runtime's
// lock. The registration is only ever dropped.
unsafe impl<P: RuntimePlatform> Send for Function<P> {}
// SAFETY: the same.
unsafe impl<P: RuntimePlatform> Sync for Function<P> {}

/// The parts that a simple function lacks. They are allocated separately, to keep the record small.
pub(crate) struct Extras<P: RuntimePlatform> {
    arguments: List<Key, P>,
    pub(super) inlined: List<InlinedCall, P>,
    /// Each value is an index in `slots`. There the safepoint has a count, and then that many
    /// slots.
    pub(super) safepoints: OffsetTable<P>,
    pub(super) slots: List<u32, P>,
    references: List<Key, P>,
    has_released_references: AtomicBool,
    dependencies: List<Dependency<P>, P>,
    pub(super) cache_pools: List<CachePool<P>, P>,
    /// The length of each, by its offset.
    patch_sites: Tree<u32, u8, P>,
    pub(super) frame_layout: Option<FrameLayout<P>>,
    resources: List<Resource<P>, P>,
}

/// Something that a function's code reaches by address, and so keeps alive.
enum Resource<P: RuntimePlatform> {
    Block(Span),
    Callee(#[expect(dead_code, reason = "only dropped")] Hold<P>),
    EntryCell(#[expect(dead_code, reason = "only dropped")] EntryCell<P>),
    Global(#[expect(dead_code, reason = "only dropped")] GlobalCell<P>),
}

impl<P: RuntimePlatform> Extras<P> {
    fn new(platform: &P) -> Self {
        Self {
            arguments: List::new(platform),
            inlined: List::new(platform),
            safepoints: OffsetTable::empty(platform),
            slots: List::new(platform),
            references: List::new(platform),
            has_released_references: AtomicBool::new(false),
            dependencies: List::new(platform),
            cache_pools: List::new(platform),
            patch_sites: Tree::new(),
            frame_layout: None,
            resources: List::new(platform),
        }
    }
}

impl<P: RuntimePlatform> Function<P> {
    /// Where the guard word is: 32 bits that are zero until the function is invalidated.
    pub const GUARD_WORD_OFFSET: usize = offset_of!(Self, guard_word);

    /// A function with no code yet.
    fn new(runtime: &RuntimeRef<P>) -> Self {
        let platform = runtime.platform();
        Self {
            guard_word: AtomicU32::new(0),
            frame_size: 0,
            code: Span::of(&[]),
            key: None,
            locations: OffsetTable::empty(platform),
            extras: None,
            runtime: runtime.clone(),
            frame_mode: 0,
            state_bits: 0,
            frame_bin: 0,
            traps: OffsetTable::empty(platform),
            exits: Exits::new(platform),
            name: List::new(platform),
            entry_cell: None,
            registration: None,
            lifecycle: Lifecycle::new(),
        }
    }

    /// The function whose record is at `addr`.
    ///
    /// # Safety
    ///
    /// `addr` is [`Builder::addr`](Builder::addr) of a function that was published, and is
    /// not reclaimed during `'a`. That holds in a helper that the function's code has called.
    pub unsafe fn from_addr<'a>(addr: Addr) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*addr.as_ptr() }
    }

    /// Where this record is.
    pub fn addr(&self) -> Addr {
        Addr::from_ptr(self)
    }

    /// Its code, which starts with its entry.
    pub fn code(&self) -> Span {
        self.code
    }

    /// What tools call it.
    pub fn name(&self) -> &str {
        // SAFETY: the builder copied a whole `str`.
        unsafe { str::from_utf8_unchecked(&self.name) }
    }

    /// The language's object for it.
    pub fn key(&self) -> Option<Key> {
        self.key
    }

    /// The bytes of its stack frame.
    pub fn frame_size(&self) -> u32 {
        self.frame_size
    }

    /// The kind of frame that it keeps, as the language numbers them.
    pub fn frame_mode(&self) -> u32 {
        self.frame_mode
    }

    /// The types of its arguments.
    pub fn argument_types(&self) -> &[Key] {
        self.extra_list(|extras| &extras.arguments)
    }

    /// Whether none of its assumptions has been invalidated.
    pub fn is_valid(&self) -> bool {
        self.guard_word.load(Acquire) == 0
    }

    /// Whether it has been retired.
    pub fn is_retired(&self) -> bool {
        self.lifecycle.is_retired.load(Relaxed)
    }

    /// Takes it out of its entry cell, and lets a later [`reclaim`](super::Runtime::reclaim) free
    /// it. Its own code may call this, and calling it again does nothing.
    pub fn retire(&self) {
        self.runtime.locked(|state| state.queues.retire(self));
    }

    /// Calls `visit` for each reference that the function has, those in its inline caches too.
    pub fn visit_references(&self, mut visit: impl FnMut(Key)) {
        let Some(extras) = &self.extras else { return };
        if !extras.has_released_references.load(Relaxed) {
            extras.references.iter().copied().for_each(&mut visit);
        }
        self.caches().flat_map(|cache| cache.objects()).for_each(visit);
    }

    /// Releases what the builder [referenced](Builder::reference), ahead of reclamation, so
    /// that a collector can break a cycle. They are released only once.
    pub fn release_references(&self) {
        if let Some(extras) = &self.extras
            && !extras.has_released_references.swap(true, Relaxed)
        {
            extras.references.iter().for_each(|&object| self.runtime.language().release(object));
        }
    }

    /// The bytes of its tables of locations, traps and safepoints.
    pub(crate) fn table_bytes(&self) -> usize {
        let safepoints = self.extras.as_ref().map_or(0, |extras| extras.safepoints.bytes());
        self.locations.bytes() + self.traps.bytes() + safepoints
    }

    /// One of the lists of its extras, which is empty if it has none.
    pub(super) fn extra_list<T>(&self, list: impl FnOnce(&Extras<P>) -> &List<T, P>) -> &[T] {
        self.extras.as_deref().map_or(&[], |extras| list(extras))
    }

    pub(super) fn dependencies(&self) -> impl Iterator<Item = &Dependency<P>> {
        self.extra_list(|extras| &extras.dependencies).iter()
    }

    pub(super) fn heap_bytes(&self) -> usize {
        self.blocks().map(Span::len).sum()
    }

    /// The blocks of the heap that it owns.
    fn blocks(&self) -> impl Iterator<Item = Span> {
        let data =
            self.extra_list(|extras| &extras.resources).iter().filter_map(
                |resource| match resource {
                    Resource::Block(span) => Some(*span),
                    Resource::Callee(_) | Resource::EntryCell(_) | Resource::Global(_) => None,
                },
            );
        Some(self.code).filter(|code| !code.is_empty()).into_iter().chain(data)
    }
}

impl<P: RuntimePlatform> Drop for Function<P> {
    fn drop(&mut self) {
        // The order matters. Tools may read the code until it is deregistered, and the code points
        // at the references and at the fields that are dropped after this.
        self.registration = None;
        // SAFETY: the function owns its blocks, and nothing runs a function that is being dropped.
        self.blocks().for_each(|block| unsafe { self.runtime.free_block(block.start()) });
        self.release_references();
    }
}

impl<P: RuntimePlatform> fmt::Debug for Function<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Function({:?}, {})", self.name(), self.code)
    }
}
