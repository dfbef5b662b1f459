//! One compiled function, and everything that changes it.
//!
//! A [`Function`] is only 16 bytes, and the rest lies beside it in one of two forms. One that a
//! [`Builder`] made is the head of a full [`Record`]. One that was published in a [`Batch`] is a row
//! of that batch's table. So a look-up can lend either kind, without allocating.

mod assumption;
mod batch;
mod builder;
mod entry_cell;
mod exits;
mod group;
mod hold;
mod member;
mod patch;
mod publish;
mod record;

use core::fmt;
use core::marker::PhantomData;
use core::mem::offset_of;
use core::ptr;
use core::sync::atomic::Ordering::{Acquire, Relaxed};

pub use assumption::Assumption;
use assumption::Dependency;
pub(super) use batch::Batch;
pub use builder::Builder;
pub use entry_cell::EntryCell;
pub(super) use group::Group;
use group::Lifecycle;
pub(super) use hold::DEAD;
pub use hold::Hold;
pub use member::Member;
pub(super) use publish::publish_group;
pub(super) use record::Record;
use record::{Extras, Resource};

use super::Key;
use super::inner::RuntimeRef;
use crate::collections::List;
use crate::platform::{Addr, RuntimePlatform, Span};
use crate::sync::{AtomicBool, AtomicU32};

/// A published function: its code, and all that is known about it.
///
/// It is reached through a [`Hold`], a [`Lookup`](super::Lookup), or an address that its own code
/// passes to [`from_addr`](Self::from_addr).
#[repr(C)]
pub struct Function<P: RuntimePlatform> {
    guard_word: AtomicU32,
    pub(super) is_retired: AtomicBool,
    /// How many rows further on its [`Batch`] is, or zero if it is the head of a [`Record`].
    rows_to_batch: u8,
    /// In a batch: where its code starts in the block, and how long that is.
    offset: u16,
    len: u32,
    /// In a batch: where its [details](member) are. In a record: the bin of a thread's frame cache
    /// that has its generator frames, which is here so that the cache need not ask which it is.
    pub(super) details_or_bin: u32,
    platform: PhantomData<fn() -> P>,
}

/// Where the rest of a [`Function`] is.
pub(super) enum Form<'a, P: RuntimePlatform> {
    Record(&'a Record<P>),
    Batch(&'a Batch<P>),
}

impl<P: RuntimePlatform> Function<P> {
    /// Where the guard word is: 32 bits that are zero until the function is invalidated.
    pub const GUARD_WORD_OFFSET: usize = offset_of!(Self, guard_word);

    /// The head of a record.
    fn new() -> Self {
        Self {
            guard_word: AtomicU32::new(0),
            is_retired: AtomicBool::new(false),
            rows_to_batch: 0,
            offset: 0,
            len: 0,
            details_or_bin: 0,
            platform: PhantomData,
        }
    }

    /// Only for a function that is published.
    #[inline]
    pub(super) fn form(&self) -> Form<'_, P> {
        let addr = ptr::from_ref(self).addr();
        // SAFETY: a function lies in a record or a batch, where `rows_to_batch` says. Publishing
        // exposed the provenance of that whole allocation.
        unsafe {
            match usize::from(self.rows_to_batch) {
                0 => Form::Record(&*ptr::with_exposed_provenance(addr)),
                rows => {
                    Form::Batch(&*ptr::with_exposed_provenance(addr + rows * size_of::<Self>()))
                }
            }
        }
    }

    /// The record that it is the head of. A function of a batch has none of its own.
    #[inline]
    pub(super) fn record(&self) -> Option<&Record<P>> {
        if let Form::Record(record) = self.form() { Some(record) } else { None }
    }

    #[inline]
    pub(super) fn runtime(&self) -> &RuntimeRef<P> {
        match self.form() {
            Form::Record(record) => &record.runtime,
            Form::Batch(batch) => batch.runtime(),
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
    #[inline]
    pub fn code(&self) -> Span {
        match self.form() {
            Form::Record(record) => record.code,
            Form::Batch(batch) => batch.code_of(self),
        }
    }

    /// What tools call it.
    pub fn name(&self) -> &str {
        match self.form() {
            Form::Record(record) => record.name(),
            Form::Batch(batch) => batch.details_of(self).name,
        }
    }

    /// The language's object for it.
    pub fn key(&self) -> Option<Key> {
        self.record()?.key
    }

    /// The bytes of its stack frame.
    pub fn frame_size(&self) -> u32 {
        match self.form() {
            Form::Record(record) => record.frame_size,
            Form::Batch(batch) => batch.details_of(self).frame_size,
        }
    }

    /// The kind of frame that it keeps, as the language numbers them.
    pub fn frame_mode(&self) -> u32 {
        self.record().map_or(0, |record| record.frame_mode)
    }

    /// The [`Member::exception_table`] that it was published with, or nothing.
    pub fn exception_table(&self) -> &[u8] {
        match self.form() {
            Form::Record(_) => &[],
            Form::Batch(batch) => batch.details_of(self).exception_table,
        }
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
        self.is_retired.load(Relaxed)
    }

    /// Takes it out of its entry cell, and lets a later [`reclaim`](super::Runtime::reclaim) free
    /// it. Its own code may call this, and calling it again does nothing.
    ///
    /// A function of a batch stays until its publisher [releases](super::Runtime::release) it.
    pub fn retire(&self) {
        match self.record() {
            Some(record) => record.runtime.locked(|state| state.queues.retire(record)),
            None => self.is_retired.store(true, Relaxed),
        }
    }

    /// Calls `visit` for each reference that the function has, those in its inline caches too.
    pub fn visit_references(&self, mut visit: impl FnMut(Key)) {
        let Some(extras) = self.extras() else { return };
        if !extras.has_released_references.load(Relaxed) {
            extras.references.iter().copied().for_each(&mut visit);
        }
        self.caches().flat_map(|cache| cache.objects()).for_each(visit);
    }

    /// Releases what the builder [referenced](Builder::reference), ahead of reclamation, so
    /// that a collector can break a cycle. They are released only once.
    pub fn release_references(&self) {
        self.record().into_iter().for_each(Record::release_references);
    }

    #[inline]
    pub(super) fn extras(&self) -> Option<&Extras<P>> {
        self.record()?.extras.as_deref()
    }

    /// One of the lists of its extras, which is empty if it has none.
    pub(super) fn extra_list<T>(&self, list: impl FnOnce(&Extras<P>) -> &List<T, P>) -> &[T] {
        self.extras().map_or(&[], |extras| list(extras))
    }
}

impl<P: RuntimePlatform> fmt::Debug for Function<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Function({:?}, {})", self.name(), self.code())
    }
}
