//! A block, before and after it is published.

use core::fmt;
use core::mem::ManuallyDrop;
use core::slice;

use super::lifecycle::{RawBlock, RawDraft};
use super::shards::section_of;
use super::{Heap, HeapError, Section};
use crate::platform::{Addr, HeapPlatform, Span};

/// A block that has its final address and is being written. Dropping it frees it.
///
/// Data starts as zeros. Code starts as zeros or traps.
///
/// If the process forks, each side has a draft of its own, with what was written so far.
#[must_use]
pub struct Draft<'heap, P: HeapPlatform> {
    heap: &'heap Heap<P>,
    raw: RawDraft,
    /// The platform's, for a write that is open.
    ticket: Option<usize>,
}

impl<'heap, P: HeapPlatform> Draft<'heap, P> {
    pub(super) fn new(heap: &'heap Heap<P>, raw: RawDraft) -> Self {
        Self { heap, raw, ticket: None }
    }

    /// Where the block will be used, for relocating against.
    pub fn addr(&self) -> Addr {
        self.span().start()
    }

    /// The addresses of its bytes.
    pub fn span(&self) -> Span {
        self.heap.common.backing.span(&self.raw.extent())
    }

    /// Copies `bytes` to `offset`: all of them, or none.
    ///
    /// # Errors
    ///
    /// [`HeapError::PastTheEnd`], or the platform's refusal to copy the block after a fork.
    pub fn write_at(&mut self, offset: usize, bytes: &[u8]) -> Result<(), HeapError> {
        self.check_end(offset.saturating_add(bytes.len()))?;
        Ok(self.heap.enter(|_| self.heap.write(&mut self.raw, offset, bytes))?)
    }

    /// Lends `write` all the bytes, to be changed in place by this thread. It may use the heap.
    ///
    /// # Errors
    ///
    /// As for [`begin_write`](Self::begin_write).
    pub fn write_with<R>(&mut self, write: impl FnOnce(&mut [u8]) -> R) -> Result<R, HeapError> {
        struct Open<'a, 'heap, P: HeapPlatform>(&'a mut Draft<'heap, P>);

        impl<P: HeapPlatform> Drop for Open<'_, '_, P> {
            fn drop(&mut self) {
                self.0.end_write();
            }
        }

        let open = Open(self);
        // SAFETY: `open` ends the write. Until then the bytes are writable, and it borrows the one
        // value that has the right to use them.
        Ok(write(unsafe { slice::from_raw_parts_mut(open.0.begin_write()?, open.0.span().len()) }))
    }

    /// Lets this thread write all the bytes through the result, which is the same each time, until
    /// [`end_write`](Self::end_write). Shrinking, publishing or dropping the draft also ends that.
    ///
    /// # Errors
    ///
    /// If the platform refuses to copy the block after a fork, or has no memory to note the write.
    ///
    /// # Safety
    ///
    /// The draft is not leaked while the write is open.
    pub unsafe fn begin_write(&mut self) -> Result<*mut u8, HeapError> {
        let (heap, section, bytes) = (self.heap, self.raw.section(), self.raw.extent());
        heap.enter(|_| {
            // SAFETY: the block is ours, and every way of giving it up ends the ticket.
            let ticket = unsafe { heap.take_ticket(section, &heap.in_units(section, &bytes)) }?;
            self.end_ticket();
            self.ticket = ticket;
            self.raw.note_all_written();
            Ok(heap.common.backing.writable(section, &bytes).start().as_ptr())
        })
    }

    /// Ends the open write, if there is one.
    pub fn end_write(&mut self) {
        if self.ticket.is_some() {
            self.heap.enter(|_| self.end_ticket());
        }
    }

    /// Keeps the first `len` bytes, and gives the rest back to the heap.
    ///
    /// # Errors
    ///
    /// [`HeapError::PastTheEnd`], or the platform's refusal to copy the block after a fork.
    pub fn shrink(&mut self, len: usize) -> Result<(), HeapError> {
        self.check_end(len)?;
        Ok(self.heap.enter(|_| {
            self.end_ticket();
            self.heap.shrink(&mut self.raw, len)
        })?)
    }

    /// Makes the block fit to be used, by any thread that learns its address from this one.
    ///
    /// # Errors
    ///
    /// If the platform refuses to protect the block or to synchronise the cores. That frees it.
    pub fn publish(self) -> Result<Block<'heap, P>, HeapError> {
        let mut this = ManuallyDrop::new(self);
        let heap = this.heap;
        heap.enter(|_| {
            this.end_ticket();
            Ok(Block::new(heap, heap.seal(this.raw.clone())?))
        })
    }

    fn end_ticket(&mut self) {
        if let Some(ticket) = self.ticket.take() {
            // SAFETY: `begin_write` got it, and this runs inside `enter`.
            unsafe { self.heap.platform().end_write(ticket) };
        }
    }

    fn check_end(&self, end: usize) -> Result<(), HeapError> {
        let len = self.span().len();
        if end <= len { Ok(()) } else { Err(HeapError::PastTheEnd { end, len }) }
    }
}

impl<P: HeapPlatform> Drop for Draft<'_, P> {
    fn drop(&mut self) {
        self.heap.enter(|_| {
            self.end_ticket();
            self.heap.abandon(self.raw.clone());
        });
    }
}

impl<P: HeapPlatform> fmt::Debug for Draft<'_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Draft({})", self.span())
    }
}

/// Published code or data. Dropping it frees it, on any thread.
#[must_use]
pub struct Block<'heap, P: HeapPlatform> {
    heap: &'heap Heap<P>,
    raw: RawBlock,
}

impl<'heap, P: HeapPlatform> Block<'heap, P> {
    pub(super) fn new(heap: &'heap Heap<P>, raw: RawBlock) -> Self {
        Self { heap, raw }
    }

    /// The address of the first byte.
    pub fn addr(&self) -> Addr {
        self.span().start()
    }

    /// The addresses of its bytes.
    pub fn span(&self) -> Span {
        self.heap.common.backing.span(&self.raw.extent())
    }

    /// The start of the block as a function pointer of type `F`.
    ///
    /// # Safety
    ///
    /// The block is code that starts with a function of type `F`, which only runs while the block
    /// lives.
    pub unsafe fn entry<F: Copy>(&self) -> F {
        // SAFETY: the caller's promise.
        unsafe { self.addr().as_entry() }
    }

    /// Gives up the handle. The block lives until [`Heap::release`], or until the heap is dropped.
    pub fn into_addr(self) -> Addr {
        ManuallyDrop::new(self).addr()
    }

    pub(crate) fn is_of(&self, heap: &Heap<P>) -> bool {
        core::ptr::eq(self.heap, heap)
    }

    pub(crate) fn is_code(&self) -> bool {
        let owner = self.heap.common.table.owner_at(self.raw.extent().start);
        owner.map(section_of) == Some(Section::Code)
    }
}

impl<P: HeapPlatform> Drop for Block<'_, P> {
    fn drop(&mut self) {
        // SAFETY: this was the block's one handle, and its code only runs while that lives.
        self.heap.enter(|_| unsafe { self.heap.free(self.raw) });
    }
}

impl<P: HeapPlatform> fmt::Debug for Block<'_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Block({})", self.span())
    }
}
