//! The record of one compiled function.

use core::cell::Cell;
use core::fmt;
use core::mem::offset_of;
use core::sync::atomic::Ordering::{Acquire, Relaxed};

use super::assumption::Subscription;
use super::deopt::Exits;
use super::generator::Blueprint;
use super::group::Tenure;
use super::hub::Hub;
use super::inline_cache::CachePool;
use super::observer::Registration;
use super::position::Inlined;
use super::table::Table;
use super::{EntryCell, GlobalCell, Hold, Key};
use crate::collections::{Boxed, List, Shared, Tree};
use crate::platform::{Addr, RuntimePlatform, Span};
use crate::sync::{AtomicBool, AtomicU32};

/// A published function: its code, and all that is known about it.
///
/// It is reached through a [`Hold`], a [`Lookup`](super::Lookup), or an address that its own code
/// passes to [`from_addr`](Self::from_addr).
#[repr(C, align(64))]
pub struct Function<P: RuntimePlatform> {
    pub(super) guard_word: AtomicU32,
    pub(super) frame_size: u32,
    pub(super) code: Span,
    pub(super) key: Option<Key>,
    pub(super) locations: Table<P>,
    pub(super) extras: Option<Boxed<Extras<P>, P>>,
    pub(super) hub: Shared<Hub<P>, P>,
    pub(super) frame_mode: u32,
    /// How many low bits of a location are its frame state.
    pub(super) state_bits: u8,
    pub(super) is_retired: AtomicBool,
    /// How many are visiting the group that it leads.
    pub(super) visitors: Cell<u16>,
    pub(super) traps: Table<P>,
    pub(super) exits: Exits<P>,
    pub(super) name: List<u8, P>,
    /// Where it is installed.
    pub(super) cell: Option<EntryCell<P>>,
    pub(super) registration: Option<Registration<P>>,
    pub(super) tenure: Tenure<P>,
}

// SAFETY: by R5 and R1. The registration is only ever dropped.
unsafe impl<P: RuntimePlatform> Send for Function<P> {}
// SAFETY: the same.
unsafe impl<P: RuntimePlatform> Sync for Function<P> {}

/// What a plain function does without.
pub(super) struct Extras<P: RuntimePlatform> {
    pub(super) arguments: List<Key, P>,
    pub(super) inlined: List<Inlined, P>,
    /// The value of each is where its count of slots, and then those, are in `slots`.
    pub(super) safepoints: Table<P>,
    pub(super) slots: List<u32, P>,
    pub(super) references: List<Key, P>,
    pub(super) has_released: AtomicBool,
    pub(super) subscriptions: List<Subscription<P>, P>,
    pub(super) pools: List<CachePool<P>, P>,
    /// The length of each, by its offset.
    pub(super) patch_sites: Tree<u32, u8, P>,
    pub(super) generator: Option<Blueprint<P>>,
    pub(super) uses: List<Use<P>, P>,
}

/// Something that a function's code reaches by address, and so keeps alive.
pub(super) enum Use<P: RuntimePlatform> {
    Block(Span),
    Callee(#[expect(dead_code, reason = "only dropped")] Hold<P>),
    Entry(#[expect(dead_code, reason = "only dropped")] EntryCell<P>),
    Global(#[expect(dead_code, reason = "only dropped")] GlobalCell<P>),
}

impl<P: RuntimePlatform> Extras<P> {
    pub(super) fn new(platform: &P) -> Self {
        Self {
            arguments: List::new(platform),
            inlined: List::new(platform),
            safepoints: Table::empty(platform),
            slots: List::new(platform),
            references: List::new(platform),
            has_released: AtomicBool::new(false),
            subscriptions: List::new(platform),
            pools: List::new(platform),
            patch_sites: Tree::new(),
            generator: None,
            uses: List::new(platform),
        }
    }
}

impl<P: RuntimePlatform> Function<P> {
    /// Where the guard word is: 32 bits that are zero until the function is invalidated.
    pub const GUARD_WORD_OFFSET: usize = offset_of!(Self, guard_word);

    /// A function with no code yet.
    pub(super) fn blank(hub: &Shared<Hub<P>, P>) -> Self {
        let platform = hub.platform();
        Self {
            guard_word: AtomicU32::new(0),
            frame_size: 0,
            code: Span::of(&[]),
            key: None,
            locations: Table::empty(platform),
            extras: None,
            hub: hub.clone(),
            frame_mode: 0,
            state_bits: 0,
            is_retired: AtomicBool::new(false),
            visitors: Cell::new(0),
            traps: Table::empty(platform),
            exits: Exits::new(platform),
            name: List::new(platform),
            cell: None,
            registration: None,
            tenure: Tenure::new(),
        }
    }

    /// The function whose record is at `addr`.
    ///
    /// # Safety
    ///
    /// `addr` is [`Builder::addr`](super::Builder::addr) of a function that was published, and is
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
        self.part(|extras| &extras.arguments)
    }

    /// Whether none of its assumptions has been invalidated.
    pub fn is_valid(&self) -> bool {
        self.guard_word.load(Acquire) == 0
    }

    /// Whether it has been retired.
    pub fn is_retired(&self) -> bool {
        self.is_retired.load(Relaxed)
    }

    /// The bytes of its tables of locations, traps and safepoints.
    #[doc(hidden)] // For the benchmark.
    pub fn table_bytes(&self) -> usize {
        let safepoints = self.extras.as_ref().map_or(0, |extras| extras.safepoints.bytes());
        self.locations.bytes() + self.traps.bytes() + safepoints
    }

    /// One of the lists of its extras, which is empty if it has none.
    pub(super) fn part<T>(&self, list: impl FnOnce(&Extras<P>) -> &List<T, P>) -> &[T] {
        self.extras.as_deref().map_or(&[], |extras| list(extras))
    }

    /// What it has of the heap.
    pub(super) fn blocks(&self) -> impl Iterator<Item = Span> {
        let data = self.part(|extras| &extras.uses).iter().filter_map(|used| match used {
            Use::Block(span) => Some(*span),
            Use::Callee(_) | Use::Entry(_) | Use::Global(_) => None,
        });
        Some(self.code).filter(|code| !code.is_empty()).into_iter().chain(data)
    }
}

impl<P: RuntimePlatform> Drop for Function<P> {
    fn drop(&mut self) {
        // Tools may read the code until they are told, and the code points at all the rest.
        self.registration = None;
        // SAFETY: the builder took each block's handle, and nothing runs a function that is dropped.
        self.blocks().for_each(|block| unsafe { self.hub.free_block(block.start()) });
        self.release_references();
    }
}

impl<P: RuntimePlatform> fmt::Debug for Function<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Function({:?}, {})", self.name(), self.code)
    }
}
