//! Many functions in one block of code, described by one allocation.
//!
//! ```text
//!  | Function | Function | ... | Batch | details | details | ... |
//! ```
//!
//! Publishing a batch takes no lock, and only the index knows of it. It gets a [`Record`] when it
//! first needs one: for a hold, a visit or an observer, or because its last function is released.
//! That record then owns the batch and its code, and is freed as any other is.

use core::mem::{self, ManuallyDrop};
use core::ptr::{self, NonNull};
use core::slice;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::member::{Details, TOO_LARGE};
use super::{Form, Function, Group, Member, Record};
use crate::collections::{Boxed, List};
use crate::memory::heap::{Block, GRANULE};
use crate::platform::{Addr, PlatformError, RuntimePlatform, Span, records};
use crate::runtime::inner::{RuntimeInner, RuntimeRef};
use crate::runtime::{Listing, Lookup, RuntimeError};
use crate::sync::{AtomicPtr, AtomicU32};

/// Set in a function's offset of its details, which is shifted past it, if they are just its name.
const ONLY_A_NAME: u32 = 1;
const MAX_DETAILS: usize = 1 << 30;

pub(crate) struct Batch<P: RuntimePlatform> {
    /// It is not counted. A batch without a record is freed with the `Runtime`.
    runtime: ManuallyDrop<RuntimeRef<P>>,
    /// It is set once, under the lock.
    record: AtomicPtr<Record<P>>,
    /// Where its block starts in the heap.
    start: u32,
    count: u32,
    details_len: u32,
    /// How many of its functions have not been released.
    unreleased: AtomicU32,
}

impl<P: RuntimePlatform> Batch<P> {
    pub(crate) fn publish(
        runtime: &RuntimeRef<P>,
        code: Block<'_, P>,
        members: &[Member<'_>],
    ) -> Result<(), RuntimeError> {
        if !code.is_of(&runtime.heap) {
            return Err(RuntimeError::Foreign("code"));
        }
        if members.is_empty() || !code.is_code() {
            return Err(RuntimeError::NotCode);
        }
        let details_len = check(members, code.span().len())?;
        runtime.index.prepare(code.span())?;
        let record = observed_record(runtime, code.span(), members)?;
        // SAFETY: the members were checked.
        let batch = unsafe { Self::new(runtime, code.addr(), members, details_len) }?;
        code.into_addr();
        runtime.unrecorded_batches.fetch_add(1, Relaxed);
        if let Some(record) = record {
            batch.adopt(record);
        }
        runtime.index.insert(&batch.functions()[0], batch.code());
        Ok(())
    }

    /// # Safety
    ///
    /// [`check`] gave `details_len` for `members`.
    unsafe fn new<'a>(
        runtime: &'a RuntimeRef<P>,
        code: Addr,
        members: &[Member<'_>],
        details_len: usize,
    ) -> Result<&'a Self, PlatformError> {
        const { assert!(size_of::<Function<P>>().is_multiple_of(align_of::<Self>())) };
        let count = members.len();
        let block = records::allocate_zeroed(runtime.platform(), Self::bytes(count, details_len))?;
        // For `Function::form` and `part`, which find one part of the allocation from another.
        block.expose_provenance();
        let rows = block.cast::<Function<P>>();
        // SAFETY: the block is new, and has room for all three parts. The copy of `runtime` is never
        // dropped.
        unsafe {
            let batch = rows.add(count).cast::<Self>();
            let details = slice::from_raw_parts_mut(batch.add(1).cast().as_ptr(), details_len);
            let mut at = 0;
            for (index, member) in members.iter().enumerate() {
                rows.add(index).write(Function {
                    rows_to_batch: (count - index) as u8,
                    offset: member.offset as u16,
                    len: member.len,
                    details_or_bin: (at as u32) << 1 | u32::from(member.has_only_a_name()),
                    ..Function::new()
                });
                at += member.write_details(&mut details[at..]);
            }
            batch.write(Self {
                runtime: ManuallyDrop::new(ptr::read(runtime)),
                record: AtomicPtr::new(ptr::null_mut()),
                start: (code.get() - runtime.index.range().start().get()) as u32,
                count: count as u32,
                details_len: details_len as u32,
                unreleased: AtomicU32::new(count as u32),
            });
            Ok(batch.as_ref())
        }
    }

    /// The length of the allocation. Whole granules make it aligned as the index needs.
    fn bytes(count: usize, details_len: usize) -> usize {
        (count * size_of::<Function<P>>() + size_of::<Self>() + details_len)
            .next_multiple_of(GRANULE)
    }

    /// A pointer into its allocation, `offset` bytes from itself.
    #[inline]
    fn part<T>(&self, offset: isize) -> NonNull<T> {
        let addr = ptr::from_ref(self).addr().wrapping_add_signed(offset);
        // SAFETY: no allocation contains address zero.
        unsafe { NonNull::new_unchecked(ptr::with_exposed_provenance_mut(addr)) }
    }

    #[inline]
    fn rows(&self) -> NonNull<Function<P>> {
        self.part(-(self.count as isize) * size_of::<Function<P>>() as isize)
    }

    #[inline]
    pub(crate) fn functions(&self) -> &[Function<P>] {
        // SAFETY: that many lie just before it.
        unsafe { slice::from_raw_parts(self.rows().as_ptr(), self.count as usize) }
    }

    #[inline]
    pub(super) fn runtime(&self) -> &RuntimeRef<P> {
        &self.runtime
    }

    /// Its block, up to the end of its last function.
    fn code(&self) -> Span {
        let last = &self.functions()[self.count as usize - 1];
        self.span(0, u32::from(last.offset) + last.len)
    }

    #[inline]
    pub(super) fn code_of(&self, function: &Function<P>) -> Span {
        self.span(function.offset, function.len)
    }

    #[inline]
    fn span(&self, offset: u16, len: u32) -> Span {
        let start = self.start as usize + usize::from(offset);
        self.runtime.index.range().split_at(start).1.split_at(len as usize).0
    }

    /// The function at `addr`, which is in its block. Between functions there is none.
    pub(crate) fn function_at(&self, addr: Addr) -> Option<&Function<P>> {
        let (functions, offset) = (self.functions(), addr.get() - self.span(0, 0).start().get());
        let after = functions.partition_point(|it| u64::from(it.offset) <= offset);
        functions[..after].last().filter(|it| offset - u64::from(it.offset) < it.len.into())
    }

    /// `function` is one of its own.
    pub(crate) fn details_of(&self, function: &Function<P>) -> Details<'_> {
        let next =
            self.functions().get(self.count as usize + 1 - usize::from(function.rows_to_batch));
        let start = function.details_or_bin >> 1;
        let end = next.map_or(self.details_len, |next| next.details_or_bin >> 1);
        let bytes = self.part(size_of::<Self>() as isize + start as isize).as_ptr();
        let has_only_a_name = function.details_or_bin & ONLY_A_NAME != 0;
        // SAFETY: `new` wrote them there.
        unsafe { Details::read(bytes, (end - start) as usize, has_only_a_name) }
    }

    #[inline]
    pub(super) fn record_if_made(&self) -> Option<&Record<P>> {
        // SAFETY: the record and the batch are freed together.
        unsafe { self.record.load(Acquire).as_ref() }
    }

    pub(super) fn record(&self) -> Result<&Record<P>, PlatformError> {
        match self.record_if_made() {
            Some(record) => Ok(record),
            None => {
                Ok(self.adopt(Boxed::new(self.runtime.platform(), Record::new(&self.runtime))?))
            }
        }
    }

    /// Makes `record`, which has no code, its own unless another thread was first.
    fn adopt(&self, mut record: Boxed<Record<P>, P>) -> &Record<P> {
        let unused = self.runtime.locked(|state| {
            if self.record_if_made().is_some() {
                return Some(record);
            }
            (record.code, record.batch) = (self.code(), Some(self.part(0)));
            // The hold for not being retired.
            record.lifecycle.holds.store(1, Relaxed);
            let mut group = Group::new();
            group.add(record);
            let leader = group.leader().expect("it has a member");
            // SAFETY: the group is new, and is forgotten.
            unsafe { state.queues.add_group(leader) };
            self.record.store(leader.leader_ptr().as_ptr(), Release);
            self.runtime.unrecorded_batches.fetch_sub(1, Relaxed);
            mem::forget(group);
            None
        });
        drop(unused);
        self.record_if_made().expect("it has just been set")
    }

    /// # Safety
    ///
    /// A function of a batch starts at `addr`, and has not been released.
    pub(crate) unsafe fn release(
        runtime: &RuntimeInner<P>,
        addr: Addr,
    ) -> Result<(), PlatformError> {
        // SAFETY: the batch stays until the function is released.
        let function = unsafe { runtime.index.find(addr) }.expect("the function is published");
        let Form::Batch(batch) = function.form() else { panic!("the function is in no batch") };
        function.is_retired.store(true, Relaxed);
        // The last to release retires the record. What the others did before must be visible to it.
        if batch.unreleased.fetch_sub(1, AcqRel) == 1 {
            let record = NonNull::from(batch.record()?);
            // SAFETY: nothing else retires it while the `Runtime` lives.
            runtime.locked(|state| state.queues.retire(unsafe { record.as_ref() }));
        }
        Ok(())
    }

    /// Gives each batch a record, as far as memory allows, which puts it among the live groups.
    pub(crate) fn record_all(runtime: &RuntimeInner<P>) {
        if runtime.unrecorded_batches.load(Relaxed) > 0 {
            let _lookup = Lookup::new(runtime);
            // SAFETY: the look-up keeps what the index has from being freed.
            unsafe { Self::for_each_unrecorded(runtime, |batch| _ = batch.as_ref().record()) };
        }
    }

    /// Frees the batches that have no record, and so no hold, with their code.
    ///
    /// # Safety
    ///
    /// The `Runtime` is being dropped, and no other thread collects.
    pub(crate) unsafe fn free_unrecorded(runtime: &RuntimeInner<P>) {
        if runtime.unrecorded_batches.load(Relaxed) > 0 {
            // SAFETY: nothing but a look-up or a guard could reach them, and those borrow the
            // `Runtime`.
            unsafe {
                Self::for_each_unrecorded(runtime, |batch| {
                    let code = batch.as_ref().code();
                    runtime.index.remove(code);
                    runtime.free_block(code.start());
                    Self::free(batch);
                });
            }
        }
    }

    /// # Safety
    ///
    /// No other thread frees a function that the index has meanwhile.
    unsafe fn for_each_unrecorded(runtime: &RuntimeInner<P>, mut visit: impl FnMut(NonNull<Self>)) {
        // SAFETY: the caller's promise.
        unsafe {
            runtime.index.for_each_block(|first| match first.as_ref().form() {
                Form::Batch(batch) if batch.record_if_made().is_none() => visit(batch.part(0)),
                _ => {}
            });
        }
    }

    /// Frees the table, but not the code.
    ///
    /// # Safety
    ///
    /// Nothing can reach `batch`, and its runtime's state still exists.
    pub(super) unsafe fn free(batch: NonNull<Self>) {
        // SAFETY: the caller's promise. No part of it needs dropping.
        unsafe {
            let batch = batch.as_ref();
            let len = Self::bytes(batch.count as usize, batch.details_len as usize);
            records::free(&batch.runtime.platform().clone(), batch.rows().cast(), len);
        }
    }
}

/// Checks `members` against a block of `len` bytes, and gives the length of their details.
fn check(members: &[Member<'_>], len: usize) -> Result<usize, RuntimeError> {
    if members.len() > Member::MAX_COUNT {
        return Err(RuntimeError::TooLarge("a batch has over 255 functions"));
    }
    let (what, mut previous, mut details_len) = ("function", 0, 0);
    for member @ &Member { offset, .. } in members {
        let end = offset.saturating_add(member.len);
        if offset < previous {
            return Err(RuntimeError::OutOfOrder { what, offset, previous });
        } else if end as usize > len {
            return Err(RuntimeError::OutsideCode { what, offset, len });
        } else if offset > Member::MAX_OFFSET {
            return Err(RuntimeError::TooLarge("a function starts 64 KiB or more into its batch"));
        } else if member.len == 0 {
            return Err(RuntimeError::NotCode);
        }
        (previous, details_len) = (end, member.end_of_details(details_len)?);
        if details_len > MAX_DETAILS {
            return Err(TOO_LARGE);
        }
    }
    Ok(details_len)
}

/// If there is an observer: tells it of `members`, and gives a record that keeps the registrations.
fn observed_record<P: RuntimePlatform>(
    runtime: &RuntimeRef<P>,
    code: Span,
    members: &[Member<'_>],
) -> Result<Option<Boxed<Record<P>, P>>, PlatformError> {
    let Some(observer) = &runtime.observer else { return Ok(None) };
    let platform = runtime.platform();
    let mut registrations = members.iter().map(|member| {
        let code = code.split_at(member.offset as usize).1.split_at(member.len as usize).0;
        let lines = if member.source_file.is_empty() { &[] } else { member.locations };
        let listing = Listing::new(member.name, code, member.unwind_table);
        let listing = listing.with_lines(member.source_file, lines);
        // SAFETY: the record drops this before the code, and `unwind_table` is an unsafe method.
        unsafe { observer.register_boxed(platform, &listing) }
    });
    let mut record = Boxed::new(platform, Record::new(runtime))?;
    record.registration = if members.len() == 1 {
        registrations.next().transpose()?
    } else {
        let all = Boxed::new(platform, List::try_collect(platform, registrations)?)?;
        // SAFETY: the closure only coerces.
        Some(unsafe { all.unsize::<dyn Send>(|all| all) })
    };
    Ok(Some(record))
}
