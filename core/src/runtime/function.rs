//! The record of one compiled function, and the holds on it (R2). A function holds its callees.

use core::cell::Cell;
use core::fmt;
use core::mem::offset_of;
use core::ops::Deref;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::blueprint::Blueprint;
use super::cached::Way;
use super::deopt::Exits;
use super::entry_word::EntryWord;
use super::group::{DOOMED, Member, Tenure};
use super::hub::Hub;
use super::observer::Registration;
use super::subscription::Subscription;
use super::table::Table;
use super::ways::{CachePool, Ways};
use super::{FrameState, GlobalCell, Key};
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
    pub(super) hub: Shared<Hub<Self>, P>,
    pub(super) frame_mode: u32,
    /// How many low bits of a location are its frame state.
    pub(super) state_bits: u8,
    is_retired: AtomicBool,
    visitors: Cell<u16>,
    pub(super) traps: Table<P>,
    pub(super) exits: Exits<P>,
    pub(super) name: List<u8, P>,
    /// Where it is installed.
    pub(super) cell: Option<Shared<EntryWord<Self>, P>>,
    pub(super) registration: Option<Registration<P>>,
    pub(super) tenure: Tenure<Self>,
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
    pub(super) subscriptions: List<Subscription<Function<P>>, P>,
    pub(super) pools: List<CachePool<Function<P>>, P>,
    /// The length of each, by its offset.
    pub(super) patch_sites: Tree<u32, u8, P>,
    pub(super) generator: Option<Blueprint<P>>,
    pub(super) uses: List<Use<P>, P>,
}

/// A call that was inlined.
#[derive(Clone, Copy)]
pub(super) struct Inlined {
    pub(super) callee: Key,
    pub(super) caller: FrameState,
    pub(super) call_offset: u32,
}

/// Something that a function's code reaches by address, and so keeps alive.
pub(super) enum Use<P: RuntimePlatform> {
    Block(Span),
    Callee(#[expect(dead_code, reason = "only dropped")] Hold<P>),
    Entry(#[expect(dead_code, reason = "only dropped")] Shared<EntryWord<Function<P>>, P>),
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
    pub(super) fn blank(hub: &Shared<Hub<Self>, P>) -> Self {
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

    /// A hold on it. That fails only if a [`Lookup`](super::Lookup) found it when it was retired and
    /// no thread could be running it.
    pub fn hold(&self) -> Option<Hold<P>> {
        let more = |holds: usize| {
            assert!(holds == DOOMED || holds < usize::MAX / 2, "too many holds were leaked");
            holds.checked_add(1)
        };
        self.leader().tenure.holds.fetch_update(Acquire, Relaxed, more).ok()?;
        Some(Hold(self.into()))
    }

    /// Releases what the builder [referenced](super::Builder::reference), ahead of reclamation, so
    /// that a collector can break a cycle. They are released only once.
    pub fn release_references(&self) {
        if let Some(extras) = &self.extras
            && !extras.has_released.swap(true, Relaxed)
        {
            extras.references.iter().for_each(|&object| self.hub.language.release(object));
        }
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

    pub(super) fn subscriptions(&self) -> impl Iterator<Item = &Subscription<Self>> {
        self.part(|extras| &extras.subscriptions).iter()
    }

    /// What it has of the heap.
    fn blocks(&self) -> impl Iterator<Item = Span> {
        let data = self.part(|extras| &extras.uses).iter().filter_map(|used| match used {
            Use::Block(span) => Some(*span),
            Use::Callee(_) | Use::Entry(_) | Use::Global(_) => None,
        });
        Some(self.code).filter(|code| !code.is_empty()).into_iter().chain(data)
    }
}

impl<P: RuntimePlatform> Member for Function<P> {
    type Platform = P;

    fn platform(&self) -> &P {
        self.hub.platform()
    }

    fn tenure(&self) -> &Tenure<Self> {
        &self.tenure
    }

    fn tenure_mut(&mut self) -> &mut Tenure<Self> {
        &mut self.tenure
    }

    fn visitors(&self) -> &Cell<u16> {
        &self.visitors
    }

    fn bytes(&self) -> usize {
        self.blocks().map(Span::len).sum()
    }

    fn ways(&self) -> impl Iterator<Item = &Way> {
        self.part(|extras| &extras.pools).iter().flat_map(CachePool::taken).flat_map(Ways::usable)
    }

    fn withdraw(&self) -> bool {
        if self.is_retired.swap(true, Relaxed) {
            return false;
        }
        self.cell.iter().for_each(|cell| cell.vacate(self));
        true
    }

    fn unlist(&self) {
        self.hub.index.remove(self.code);
        self.subscriptions().for_each(Subscription::unsubscribe);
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

/// Keeps a function from being reclaimed, even after it is retired. Dropping a hold does not retire
/// the function.
pub struct Hold<P: RuntimePlatform>(NonNull<Function<P>>);

// SAFETY: a hold gives only shared access to a function, which any thread may free.
unsafe impl<P: RuntimePlatform> Send for Hold<P> {}
// SAFETY: the same.
unsafe impl<P: RuntimePlatform> Sync for Hold<P> {}

impl<P: RuntimePlatform> Hold<P> {
    /// # Safety
    ///
    /// The caller has one of the holds that are counted for `function`, and gives it up.
    #[inline]
    pub(super) unsafe fn from_raw(function: NonNull<Function<P>>) -> Self {
        Self(function)
    }

    #[inline]
    pub(super) fn into_raw(self) -> NonNull<Function<P>> {
        core::mem::ManuallyDrop::new(self).0
    }

    /// The start of its code as a function pointer of type `F`.
    ///
    /// # Safety
    ///
    /// The code starts with a function of type `F`. That is only called while the function has a
    /// hold, or under a [`Guard`](super::Guard) from when it had one. Code that calls through
    /// an entry cell or reads an inline cache runs under a guard in any case.
    pub unsafe fn entry<F: Copy>(&self) -> F {
        // SAFETY: the caller's promise.
        unsafe { self.code.start().as_entry() }
    }

    #[cold]
    fn drop_last(&mut self) {
        // Once the count is zero, another thread may free the function and its share of the hub.
        let hub = self.hub.clone();
        let leader = self.leader_ptr();
        // SAFETY: this hold is counted, and ends here.
        let must_sweep = hub.locked(|books| unsafe {
            books.lifetimes.let_go(leader, &hub.epoch);
            books.lifetimes.claim_sweep()
        });
        if must_sweep {
            hub.sweep();
        }
    }
}

impl<P: RuntimePlatform> Deref for Hold<P> {
    type Target = Function<P>;

    #[inline]
    fn deref(&self) -> &Function<P> {
        // SAFETY: a group with a hold is not doomed.
        unsafe { self.0.as_ref() }
    }
}

impl<P: RuntimePlatform> Clone for Hold<P> {
    fn clone(&self) -> Self {
        self.hold().expect("a group with a hold is not doomed")
    }
}

impl<P: RuntimePlatform> Drop for Hold<P> {
    fn drop(&mut self) {
        let fewer = |holds: usize| (holds > 1).then(|| holds - 1);
        if self.leader().tenure.holds.fetch_update(Release, Relaxed, fewer).is_err() {
            self.drop_last();
        }
    }
}

impl<P: RuntimePlatform> fmt::Debug for Hold<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
