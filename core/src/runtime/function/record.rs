//! The full record of a function, or of a [`Batch`] of them.
//!
//! A [`Builder`](super::Builder) fills the record in, and [`publish`](super::publish) makes it
//! reachable. From then on only its atomics change, and its cells and links under the runtime's
//! lock. Machine code embeds its address, so it never moves.
//! [`reclaim`](crate::runtime::reclaim) describes how it is freed.

use core::ptr::NonNull;
use core::slice;
use core::sync::atomic::Ordering::Relaxed;

use super::{Batch, Dependency, EntryCell, Function, Hold, Lifecycle};
use crate::collections::{Boxed, List, Tree};
use crate::platform::{RuntimePlatform, Span};
use crate::runtime::cache::CachePool;
use crate::runtime::deopt::Exits;
use crate::runtime::generator::FrameLayout;
use crate::runtime::inner::RuntimeRef;
use crate::runtime::lookup::{InlinedCall, OffsetTable};
use crate::runtime::observer::Registration;
use crate::runtime::{GlobalCell, Key};
use crate::sync::AtomicBool;

#[repr(C, align(64))]
pub(crate) struct Record<P: RuntimePlatform> {
    // What a look-up reads comes first, in one cache line.
    /// What users see of it, unless it is the record of a batch.
    pub(crate) head: Function<P>,
    pub(crate) code: Span,
    pub(crate) locations: OffsetTable<P>,
    pub(crate) extras: Option<Boxed<Extras<P>, P>>,
    pub(super) frame_size: u32,
    /// How many low bits of a value in `locations` are its frame state.
    pub(crate) state_bits: u8,
    pub(super) frame_mode: u32,
    pub(crate) key: Option<Key>,
    pub(crate) runtime: RuntimeRef<P>,
    pub(crate) traps: OffsetTable<P>,
    pub(super) exits: Exits<P>,
    pub(super) name: List<u8, P>,
    /// The cell that publishing installs it in.
    pub(crate) entry_cell: Option<EntryCell<P>>,
    pub(super) registration: Option<Registration<P>>,
    /// The batch that it stands for, and owns.
    pub(super) batch: Option<NonNull<Batch<P>>>,
    pub(crate) lifecycle: Lifecycle<P>,
}

// SAFETY: once it is shared, only its atomics change, and its cells and links under the runtime's
// lock. The registration is only ever dropped.
unsafe impl<P: RuntimePlatform> Send for Record<P> {}
// SAFETY: the same.
unsafe impl<P: RuntimePlatform> Sync for Record<P> {}

/// The parts that a simple function lacks. They are allocated separately, to keep the record small.
pub(crate) struct Extras<P: RuntimePlatform> {
    pub(super) arguments: List<Key, P>,
    pub(crate) inlined: List<InlinedCall, P>,
    /// Each value is an index in `slots`. There the safepoint has a count, and then that many
    /// slots.
    pub(crate) safepoints: OffsetTable<P>,
    pub(crate) slots: List<u32, P>,
    pub(super) references: List<Key, P>,
    pub(super) has_released_references: AtomicBool,
    pub(super) dependencies: List<Dependency<P>, P>,
    pub(crate) cache_pools: List<CachePool<P>, P>,
    /// The length of each, by its offset.
    pub(super) patch_sites: Tree<u32, u8, P>,
    pub(crate) frame_layout: Option<FrameLayout<P>>,
    pub(super) resources: List<Resource<P>, P>,
}

/// Something that a function's code reaches by address, and so keeps alive.
pub(super) enum Resource<P: RuntimePlatform> {
    Block(Span),
    Callee(#[expect(dead_code, reason = "only dropped")] Hold<P>),
    EntryCell(#[expect(dead_code, reason = "only dropped")] EntryCell<P>),
    Global(#[expect(dead_code, reason = "only dropped")] GlobalCell<P>),
}

impl<P: RuntimePlatform> Extras<P> {
    pub(super) fn new(platform: &P) -> Self {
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

impl<P: RuntimePlatform> Record<P> {
    /// A record with no code yet.
    pub(super) fn new(runtime: &RuntimeRef<P>) -> Self {
        // Users keep millions of functions, and the allocator's next size class is twice as large.
        const { assert!(cfg!(loom) || size_of::<P>() > 0 || size_of::<Self>() <= 256) };
        let platform = runtime.platform();
        Self {
            head: Function::new(),
            code: Span::of(&[]),
            locations: OffsetTable::empty(platform),
            extras: None,
            frame_size: 0,
            state_bits: 0,
            frame_mode: 0,
            key: None,
            runtime: runtime.clone(),
            traps: OffsetTable::empty(platform),
            exits: Exits::new(platform),
            name: List::new(platform),
            entry_cell: None,
            registration: None,
            batch: None,
            lifecycle: Lifecycle::new(),
        }
    }

    pub(super) fn name(&self) -> &str {
        // SAFETY: the builder copied a whole `str`.
        unsafe { str::from_utf8_unchecked(&self.name) }
    }

    /// The functions that it stands for.
    pub(crate) fn functions(&self) -> &[Function<P>] {
        // SAFETY: it owns the batch.
        self.batch
            .map_or(slice::from_ref(&self.head), |batch| unsafe { batch.as_ref() }.functions())
    }

    pub(super) fn release_references(&self) {
        if let Some(extras) = &self.extras
            && !extras.has_released_references.swap(true, Relaxed)
        {
            extras.references.iter().for_each(|&object| self.runtime.language().release(object));
        }
    }

    /// One of the lists of its extras, which is empty if it has none.
    pub(crate) fn extra_list<T>(&self, list: impl FnOnce(&Extras<P>) -> &List<T, P>) -> &[T] {
        self.extras.as_deref().map_or(&[], |extras| list(extras))
    }

    pub(crate) fn dependencies(&self) -> impl Iterator<Item = &Dependency<P>> {
        self.extra_list(|extras| &extras.dependencies).iter()
    }

    pub(crate) fn heap_bytes(&self) -> usize {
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

impl<P: RuntimePlatform> Drop for Record<P> {
    fn drop(&mut self) {
        // The order matters. Tools may read the code until it is deregistered, and the code points
        // at the references and at the fields that are dropped after this.
        self.registration = None;
        // SAFETY: the function owns its blocks, and nothing runs a function that is being dropped.
        self.blocks().for_each(|block| unsafe { self.runtime.free_block(block.start()) });
        if let Some(batch) = self.batch {
            // SAFETY: it owns the batch.
            unsafe { Batch::free(batch) };
        }
        self.release_references();
    }
}
