//! Blocks whose memory goes back to the host.
//!
//! As in Hoard (Berger et al., 2000), a *superblock* holds blocks of one class, with a free list and
//! a count of its own. It is aligned to its length, so a block's address leads to its header. A
//! superblock that has become empty is kept for any class of its length, up to a limit.

use core::ptr::NonNull;

use super::{CLASSES, Class, MAX_ALIGN, NextFree, first_byte, pop, push, with_records};
use crate::platform::{Platform, PlatformError, Span, poison};

/// The length of a superblock, unless that would hold fewer than eight blocks.
const SHORTEST: usize = 64 * 1024;

/// How many empty superblocks are kept, for each length from the shortest up. A program whose use
/// goes up and down by less than this makes no system calls.
const MOST_EMPTY: [usize; 4] = [32, 2, 2, 2];

/// Lies at the start of a superblock. The blocks start at [`MAX_ALIGN`].
struct Header {
    free: NextFree,
    used: usize,
    capacity: usize,
    previous: Link,
    next: Link,
    reservation: Span,
}

type Link = Option<NonNull<Header>>;

/// Every superblock that is not full. The records' lock guards the headers too.
pub(super) struct Superblocks {
    /// For each class, a doubly linked list of those with a free block.
    open: [Link; CLASSES],
    /// For each length, a stack of empty ones.
    empty: [Link; MOST_EMPTY.len()],
    empty_count: [usize; MOST_EMPTY.len()],
}

impl Class {
    fn superblock_len(self) -> usize {
        SHORTEST << self.length_index()
    }

    fn length_index(self) -> usize {
        self.0.saturating_sub((SHORTEST / 8 / super::SMALLEST).ilog2() as usize)
    }
}

impl Superblocks {
    pub(super) const fn new() -> Self {
        let empty = [None; MOST_EMPTY.len()];
        Self { open: [None; CLASSES], empty, empty_count: [0; MOST_EMPTY.len()] }
    }

    #[inline]
    pub(super) fn take(&mut self, class: Class) -> Option<NonNull<u8>> {
        let superblock = self.open[class.0].or_else(|| self.reuse_empty(class))?;
        // SAFETY: it is open, so it has a free block. With none in its list, the blocks in use are
        // the first ones, and the rest have not been touched.
        unsafe {
            let header = &mut *superblock.as_ptr();
            let untouched = MAX_ALIGN + header.used * class.block_len();
            let block = pop(&mut header.free).unwrap_or(superblock.byte_add(untouched).cast());
            header.used += 1;
            if header.used == header.capacity {
                self.unlink(class, superblock);
            }
            Some(block)
        }
    }

    /// Takes `block` back. If its superblock is now one too many, returns that for [`release`].
    ///
    /// # Safety
    ///
    /// `block` came from [`take`](Self::take) with this class, and nothing uses it.
    #[inline]
    pub(super) unsafe fn give(&mut self, class: Class, block: NonNull<u8>) -> Option<Surplus> {
        // SAFETY: the block lies in a superblock of its class, which is open unless it is full.
        unsafe {
            let offset = block.addr().get() & (class.superblock_len() - 1);
            let superblock = block.sub(offset).cast::<Header>();
            if superblock.as_ref().used == superblock.as_ref().capacity {
                self.link(class, superblock);
            }
            let header = &mut *superblock.as_ptr();
            push(&mut header.free, class, block);
            header.used -= 1;
            // A class keeps its only open superblock, since its next block would need one.
            if header.used > 0 || header.previous.or(header.next).is_none() {
                return None;
            }
            self.unlink(class, superblock);
            if self.empty_count[class.length_index()] >= MOST_EMPTY[class.length_index()] {
                return Some(Surplus(superblock));
            }
            self.keep_empty(class, superblock);
            None
        }
    }

    /// # Safety
    ///
    /// `superblock` has the length for `class`, is empty, and is in no list.
    unsafe fn keep_empty(&mut self, class: Class, superblock: NonNull<Header>) {
        let index = class.length_index();
        // SAFETY: the caller's promise.
        unsafe { (*superblock.as_ptr()).next = self.empty[index].replace(superblock) };
        self.empty_count[index] += 1;
    }

    #[cold]
    fn reuse_empty(&mut self, class: Class) -> Link {
        let (index, len) = (class.length_index(), class.superblock_len() - MAX_ALIGN);
        let superblock = self.empty[index]?;
        self.empty_count[index] -= 1;
        // SAFETY: it is empty, has the length for this class, and leaves its stack here.
        unsafe {
            let header = &mut *superblock.as_ptr();
            self.empty[index] = header.next;
            (header.free, header.capacity) = (None, len / class.block_len());
            poison::forbid(superblock.byte_add(MAX_ALIGN).cast(), len);
            self.link(class, superblock);
        }
        Some(superblock)
    }

    /// # Safety
    ///
    /// `superblock` is of this class, and in no list.
    #[inline]
    unsafe fn link(&mut self, class: Class, superblock: NonNull<Header>) {
        let next = self.open[class.0].replace(superblock);
        // SAFETY: the list links only live headers.
        unsafe {
            let header = &mut *superblock.as_ptr();
            (header.previous, header.next) = (None, next);
            if let Some(next) = next {
                (*next.as_ptr()).previous = Some(superblock);
            }
        }
    }

    /// # Safety
    ///
    /// `superblock` is in the list of this class.
    #[inline]
    unsafe fn unlink(&mut self, class: Class, superblock: NonNull<Header>) {
        // SAFETY: the list links only live headers.
        unsafe {
            let Header { previous, next, .. } = *superblock.as_ptr();
            match previous {
                Some(previous) => (*previous.as_ptr()).next = next,
                None => self.open[class.0] = next,
            }
            if let Some(next) = next {
                (*next.as_ptr()).previous = previous;
            }
        }
    }
}

/// Maps a superblock, and takes a block of `class`.
#[cold]
pub(super) fn grow(platform: &impl Platform, class: Class) -> Result<NonNull<u8>, PlatformError> {
    const { assert!(size_of::<Header>() <= MAX_ALIGN) };
    let len = class.superblock_len().max(platform.page_size());
    let reservation = platform.reserve_aligned(len)?;
    let pages = reservation.round_in(len).expect("it holds an aligned span").split_at(len).0;
    let superblock = first_byte(pages).cast::<Header>();
    let header =
        Header { free: None, used: 0, capacity: 0, previous: None, next: None, reservation };
    // SAFETY: the reservation is new, so nothing else uses it.
    unsafe {
        // The first refusal is the one to report.
        platform.commit(pages).inspect_err(|_| _ = platform.release(reservation))?;
        superblock.write(header);
    }
    Ok(with_records(platform, |records| {
        records.class_bytes += reservation.len();
        records.live_blocks += 1;
        // SAFETY: it is new, and has the length for this class.
        unsafe { records.superblocks.keep_empty(class, superblock) };
        records.superblocks.take(class).expect("there is an empty superblock")
    }))
}

/// An empty superblock that is in no list.
pub(super) struct Surplus(NonNull<Header>);

/// Gives a superblock of `class` back to the host. The caller does not hold the records' lock.
#[cold]
pub(super) fn release(platform: &impl Platform, class: Class, Surplus(superblock): Surplus) {
    // AddressSanitizer would go on forbidding the addresses to their next user.
    poison::allow(superblock.cast(), class.superblock_len());
    // SAFETY: nothing else can reach it, and a refusal leaves it as it was.
    unsafe {
        let reservation = superblock.as_ref().reservation;
        let outcome = platform.release(reservation);
        with_records(platform, |records| match outcome {
            Ok(()) => records.class_bytes -= reservation.len(),
            Err(_) => records.superblocks.keep_empty(class, superblock),
        });
    }
}
