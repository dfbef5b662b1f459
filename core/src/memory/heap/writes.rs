//! Writes to published blocks that the heap's user makes through a pointer, between two calls.
//!
//! JITs call these hooks as they would `mprotect`: with an address somewhere in a block, twice in a
//! row, with another range at the end than at the beginning, or with no end before they free the
//! block. So nothing is counted. The heap lists what each thread has opened in each block, and an
//! end closes all of that.

use core::iter;
use core::ops::RangeInclusive;
use core::sync::atomic::Ordering::Relaxed;

use super::find::Place;
use super::geometry::Extent;
use super::{Heap, HeapError, Section};
use crate::collections::{Node, Tree};
use crate::platform::{Access, Addr, HeapPlatform, Lock, PlatformError};
use crate::sync::AtomicUsize;

/// One open range, in whole units of its section.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Write {
    block: usize,
    thread: usize,
    start: usize,
    end: usize,
}

/// The open writes, each with the platform's ticket if it has one.
type Writes<P> = Tree<Write, Option<usize>, P>;

type Threads = RangeInclusive<usize>;

const ALL_THREADS: Threads = 0..=usize::MAX;

pub(super) struct OpenWrites<P: HeapPlatform> {
    /// It is taken before the pool's lock. Pages of published blocks flip only under it.
    list: P::Lock<Writes<P>>,
    /// It changes under the lock, and lets a heap with no open write free a block without that. It
    /// is relaxed, because the user orders each write to a block before the block's freeing.
    count: AtomicUsize,
    platform: P,
}

impl<P: HeapPlatform> OpenWrites<P> {
    pub(super) fn new(platform: &P) -> Self {
        Self {
            list: Lock::new(Tree::new()),
            count: AtomicUsize::new(0),
            platform: platform.clone(),
        }
    }

    /// Removes `write` if it is listed, and ends its ticket. This runs inside `enter`.
    fn remove(&self, list: &mut Writes<P>, write: Write) -> Option<Node<Write, Option<usize>, P>> {
        let mut node = list.remove(write)?;
        self.count.store(self.count.load(Relaxed) - 1, Relaxed);
        if let Some(ticket) = node.value_mut().take() {
            // SAFETY: the list held the only copy of the ticket.
            unsafe { self.platform.end_write(ticket) };
        }
        Some(node)
    }

    fn insert(&self, list: &mut Writes<P>, node: Node<Write, Option<usize>, P>) {
        list.insert(node);
        self.count.store(self.count.load(Relaxed) + 1, Relaxed);
    }
}

impl<P: HeapPlatform> Drop for OpenWrites<P> {
    fn drop(&mut self) {
        let lowest = Write { block: 0, thread: 0, start: 0, end: 0 };
        while let Some(write) = self.list.with(|list| list.at_or_above(lowest).map(|it| it.0)) {
            self.platform.enter(|_| self.list.with(|list| self.remove(list, write)));
        }
    }
}

/// What `threads` have open in `block`.
fn writes_of<P: HeapPlatform>(
    list: &Writes<P>,
    block: usize,
    threads: Threads,
) -> impl Iterator<Item = Write> {
    let from = |lowest| list.at_or_above(lowest).map(|(write, _)| write);
    let first = from(Write { block, thread: *threads.start(), start: 0, end: 0 });
    iter::successors(first, move |last| from(Write { end: last.end + 1, ..*last }))
        .take_while(move |write| write.block == block && threads.contains(&write.thread))
}

impl<P: HeapPlatform> Heap<P> {
    /// Lets this thread write `len` bytes of a published block from `addr` on, through the result,
    /// until [`end_write`](Self::end_write) or until the block is freed. `len` is cut at the block's
    /// end. `addr` may also be an address that an earlier call gave.
    ///
    /// The result is `addr` plus the [`write_offset`](Self::write_offset), or `addr` itself in a
    /// section that is writable or in place.
    ///
    /// Several threads may write to one block at once, and a page closes with the last of them.
    /// With two views, a block that is not in place can be run meanwhile.
    ///
    /// # Errors
    ///
    /// [`HeapError::NotInBlock`], [`HeapError::OverBudget`] in a [reserved](Self::reserve) block,
    /// or the platform's refusal to commit, protect or copy the memory.
    ///
    /// # Safety
    ///
    /// The block stays during the call. Where pages flip, nothing runs those that hold the bytes
    /// until the write ends.
    pub unsafe fn begin_write(&self, addr: Addr, len: usize) -> Result<*mut u8, HeapError> {
        let Place { offset, block, section } = self.place_to_write(addr)?;
        let bytes = offset..block.end.min(offset.saturating_add(len));
        let (units, thread) = (self.in_units(section, &bytes), self.platform().thread_token());
        self.enter(|_| {
            self.commit_if_reserved(section, &block, &units)?;
            if section != Section::Writable {
                let write =
                    Write { block: block.start, thread, start: units.start, end: units.end };
                // SAFETY: the caller's promise, and the units are committed.
                self.writes.list.with(|list| unsafe { self.open(list, section, write) })?;
            }
            Ok(self.common.backing.writable(section, &bytes).start().as_ptr())
        })
    }

    /// Ends all of this thread's writes to the block that holds `addr`, which may be an address that
    /// it runs at or one that it is written at. If this thread has none, it ends those of the others.
    ///
    /// This thread sees the changes at once. So does any that learns of them from this one, unless
    /// it has run those bytes before. All do after [`sync_cores`](Self::sync_cores).
    ///
    /// Do not pass the address just past a block. If another block starts there, the result is
    /// [`HeapError::BetweenBlocks`] and nothing changes. But if this thread has that block open
    /// too, or it is writable data, the call applies to it.
    ///
    /// # Errors
    ///
    /// [`HeapError::NotInBlock`], [`HeapError::BetweenBlocks`], or the platform's refusal to protect
    /// the pages or to synchronise the cores. Another call tries that again.
    ///
    /// # Safety
    ///
    /// The block stays during the call, and the writes that this ends are complete.
    pub unsafe fn end_write(&self, addr: Addr) -> Result<(), HeapError> {
        let Place { offset, block, section } = self.place_to_write(addr)?;
        let thread = self.platform().thread_token();
        let end = |list: &mut Writes<P>| {
            let first = |list: &Writes<P>, threads| writes_of(list, block.start, threads).next();
            let threads = match first(list, thread..=thread) {
                Some(_) => thread..=thread,
                // An emitter's cursor may have filled the block below, or this may be a second end.
                // Either guess could make a later store or call fault. `Writable` is never listed.
                None if section != Section::Writable
                    && offset == block.start
                    && self.is_open_up_to(list, thread, offset) =>
                {
                    return Err(HeapError::BetweenBlocks(addr));
                }
                None => ALL_THREADS,
            };
            while let Some(write) = first(list, threads.clone()) {
                let node = self.writes.remove(list, write).expect("it was just found");
                let units = write.start..write.end;
                // SAFETY: the caller's promise.
                unsafe { self.close(list, section, block.start, units, Some(&threads)) }
                    .inspect_err(|_| self.writes.insert(list, node))?;
            }
            Ok(())
        };
        self.enter(|_| self.writes.list.with(end))
    }

    /// What to add to an address in [`Section::Code`] or [`Section::ReadOnly`] to get the one that
    /// it is written at. It never changes, and is zero unless the strategy has two views.
    pub fn write_offset(&self) -> isize {
        self.common.backing.write_offset()
    }

    /// Whether `thread` has the last byte open of a block that ends at `end`.
    fn is_open_up_to(&self, list: &Writes<P>, thread: usize, end: usize) -> bool {
        end.checked_sub(1).and_then(|last| self.place_at(last)).is_some_and(|below| {
            writes_of(list, below.block.start, thread..=thread).any(|write| write.end >= end)
        })
    }

    /// Drops the open writes of the block at `start`, which is being freed.
    #[inline]
    pub(super) fn forget_writes(&self, start: usize) {
        if self.writes.count.load(Relaxed) > 0 {
            self.forget_listed_writes(start);
        }
    }

    #[cold]
    fn forget_listed_writes(&self, start: usize) {
        self.writes.list.with(|list| {
            let first = |list: &Writes<P>| writes_of(list, start, ALL_THREADS).next();
            while let Some(write) = first(list) {
                self.writes.remove(list, write);
            }
        });
    }

    /// Runs `store` while the pages of `bytes` are writable. Those of open writes stay so.
    ///
    /// # Safety
    ///
    /// `bytes` are committed, in the block at `block`, whose pages flip. Nothing runs them.
    pub(super) unsafe fn with_pages_open(
        &self,
        section: Section,
        block: usize,
        bytes: &Extent,
        store: impl FnOnce(),
    ) -> Result<(), PlatformError> {
        let pages = self.in_units(section, bytes);
        // SAFETY: the caller's promise.
        self.writes.list.with(|list| unsafe {
            let stored = self.common.backing.protect(&pages, Access::READ_WRITE).map(|()| store());
            stored.and(self.close(list, section, block, pages, None))
        })
    }

    /// Makes `bytes` writable outside the heap's calls, unless their pages flip.
    ///
    /// # Safety
    ///
    /// `bytes` are committed, in a block of the caller's. The ticket is ended before that is freed.
    pub(super) unsafe fn take_ticket(
        &self,
        section: Section,
        bytes: &Extent,
    ) -> Result<Option<usize>, PlatformError> {
        let geometry = self.common.geometry;
        let chunks = geometry.extent_of(&geometry.touched_by(bytes));
        self.prepare_store(section, bytes)?;
        // SAFETY: the caller's promise, and no other process shares the chunks now.
        unsafe { self.common.backing.begin_write(section, bytes, &chunks) }
    }

    /// The units that hold `bytes`, and at least one.
    pub(super) fn in_units(&self, section: Section, bytes: &Extent) -> Extent {
        let mask = self.common.backing.unit(section) - 1;
        bytes.start & !mask..((bytes.start + bytes.len().saturating_sub(1)) | mask) + 1
    }

    /// # Safety
    ///
    /// As for [`begin_write`](Self::begin_write), and the write's units are committed.
    unsafe fn open(
        &self,
        list: &mut Writes<P>,
        section: Section,
        write: Write,
    ) -> Result<(), PlatformError> {
        let (backing, units) = (&self.common.backing, write.start..write.end);
        let mut node = Node::new(self.platform(), write, None)?;
        // SAFETY: the caller's promise. Freeing the block or the heap ends a listed ticket.
        unsafe {
            if backing.flips(section) {
                // A refusal may leave some of the pages changed.
                backing
                    .protect(&units, Access::READ_WRITE)
                    .inspect_err(|_| _ = self.close(list, section, write.block, units, None))?;
            } else {
                *node.value_mut() = self.take_ticket(section, &units)?;
            }
        }
        self.writes.remove(list, write);
        self.writes.insert(list, node);
        Ok(())
    }

    /// Seals `units` of the block at `block`, but not pages that flip and that another write has
    /// open. The writes of the `ending` threads do not count.
    ///
    /// # Safety
    ///
    /// The units are committed, and the block stays meanwhile.
    unsafe fn close(
        &self,
        list: &Writes<P>,
        section: Section,
        block: usize,
        mut units: Extent,
        ending: Option<&Threads>,
    ) -> Result<(), PlatformError> {
        let staying = match ending {
            _ if !self.common.backing.flips(section) => [None, None],
            Some(ending) => [
                ending.start().checked_sub(1).map(|below| 0..=below),
                ending.end().checked_add(1).map(|above| above..=usize::MAX),
            ],
            None => [Some(ALL_THREADS), None],
        };
        while !units.is_empty() {
            let open = (staying.iter().flatten())
                .flat_map(|threads| writes_of(list, block, threads.clone()))
                .filter(|write| write.end > units.start && write.start < units.end)
                .min_by_key(|write| write.start)
                .map_or(units.end..units.end, |write| write.start..write.end);
            if units.start < open.start {
                // SAFETY: the caller's promise, and no one is writing to pages that this protects.
                unsafe { self.common.backing.seal(section, &(units.start..open.start)) }?;
                self.common.did_write_alias(&(units.start..open.start));
            }
            units.start = open.end;
        }
        Ok(())
    }
}
