//! The core's allocator: simple segregated storage, with one free list for each power of two.
//!
//! The core has no `alloc`, so its own bookkeeping, which it calls *records*, comes from here.
//! Blocks are never split or coalesced, which wastes some memory and keeps the code small enough
//! for a board. Anything larger than a class has pages of its own, which go back when it is freed.
//!
//! On a host that [returns records](Platform::RETURNS_RECORDS), the lists here hold only blocks of
//! the initial buffer, and the rest lie in [`superblocks`]. Elsewhere the classes keep their pages,
//! and so hold as much as their peak use.

mod superblocks;
#[cfg(test)]
mod tests;

use core::fmt;
use core::mem::MaybeUninit;
use core::ptr::NonNull;

use super::{Addr, Lock, Platform, PlatformError, Span, map_pages, poison};
use superblocks::Superblocks;

const SMALLEST: usize = 16;
const LARGEST: usize = 64 * 1024;
const CLASSES: usize = (LARGEST / SMALLEST).ilog2() as usize + 1;

/// A block is aligned to its class or to this, and no page is smaller.
pub(crate) const MAX_ALIGN: usize = 256;

/// The state of the core's allocator. A [`Platform`] keeps one and never looks inside.
pub struct Records {
    free: [NextFree; CLASSES],
    /// Memory that is used before any pages are asked for.
    initial_buffer: &'static mut [MaybeUninit<u8>],
    /// Where that memory started, before blocks were cut from its front.
    initial_start: *const MaybeUninit<u8>,
    superblocks: Superblocks,
    /// Blocks of the classes that are in use.
    pub(super) live_blocks: usize,
    /// Bytes of pages that the classes hold.
    pub(super) class_bytes: usize,
}

/// A free block holds the link to the next one.
type NextFree = Option<NonNull<u8>>;

// SAFETY: the links lead to free blocks and to headers, which only this value can reach.
unsafe impl Send for Records {}

impl Records {
    /// An allocator that holds nothing yet.
    pub const fn new() -> Self {
        Self::with_initial_buffer(&mut [])
    }

    /// An allocator that uses up `memory` first, so that a short-lived process makes no system
    /// call for its records.
    pub const fn with_initial_buffer(memory: &'static mut [MaybeUninit<u8>]) -> Self {
        Self {
            free: [None; CLASSES],
            initial_start: memory.as_ptr(),
            initial_buffer: memory,
            superblocks: Superblocks::new(),
            live_blocks: 0,
            class_bytes: 0,
        }
    }

    fn take<P: Platform>(&mut self, class: Class) -> Option<NonNull<u8>> {
        let block = pop(&mut self.free[class.0])
            .or_else(|| self.cut_initial(class))
            .or_else(|| P::RETURNS_RECORDS.then(|| self.superblocks.take(class))?)?;
        self.live_blocks += 1;
        Some(block)
    }

    #[inline]
    fn cut_initial(&mut self, class: Class) -> Option<NonNull<u8>> {
        let padding = self.initial_buffer.as_ptr().align_offset(class.block_len().min(MAX_ALIGN));
        let padded =
            self.initial_buffer.split_off_mut(..padding.checked_add(class.block_len())?)?;
        Some(NonNull::from(&mut padded[padding..]).cast())
    }

    #[inline]
    fn is_initial(&self, block: NonNull<u8>) -> bool {
        (self.initial_start..self.initial_buffer.as_ptr())
            .contains(&block.as_ptr().cast_const().cast())
    }

    /// How much to map for an empty class. It grows with what the allocator holds, so that a large
    /// process makes few calls and a small one wastes little.
    fn chunk_len(&self, class: Class) -> usize {
        (self.class_bytes / 64).next_power_of_two().clamp(class.block_len(), LARGEST)
    }
}

#[inline]
fn pop(list: &mut NextFree) -> Option<NonNull<u8>> {
    let block = (*list)?;
    poison::allow(block, size_of::<NextFree>());
    // SAFETY: `push` stored a link at the start of the block.
    *list = unsafe { block.cast::<NextFree>().read() };
    Some(block)
}

/// # Safety
///
/// `block` is of this class, as the list's are, and nothing else uses it.
#[inline]
unsafe fn push(list: &mut NextFree, class: Class, block: NonNull<u8>) {
    poison::allow(block, size_of::<NextFree>());
    // SAFETY: the smallest class has the size and alignment of a link.
    unsafe { block.cast::<NextFree>().write(list.replace(block)) };
    poison::forbid(block, class.block_len());
}

impl Default for Records {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Records {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Records").field("live_blocks", &self.live_blocks).finish_non_exhaustive()
    }
}

#[derive(Clone, Copy)]
struct Class(usize);

impl Class {
    fn of(len: usize) -> Option<Self> {
        (len <= LARGEST).then(|| Self(len.div_ceil(SMALLEST).next_power_of_two().ilog2() as usize))
    }

    fn block_len(self) -> usize {
        SMALLEST << self.0
    }

    /// Lets AddressSanitizer report any access to the padding after `len` bytes.
    fn hand_out(self, block: NonNull<u8>, len: usize) -> NonNull<u8> {
        poison::forbid(block, self.block_len());
        poison::allow(block, len);
        block
    }
}

fn with_records<R>(platform: &impl Platform, f: impl FnOnce(&mut Records) -> R) -> R {
    // SAFETY: nothing in this module moves the records.
    unsafe { platform.records() }.with(f)
}

fn first_byte(span: Span) -> NonNull<u8> {
    NonNull::new(span.start().as_ptr()).expect("a reservation is never at address zero")
}

/// Allocates `len` bytes, aligned enough for any array of that size whose items need at most
/// [`MAX_ALIGN`].
pub(crate) fn allocate<P: Platform>(
    platform: &P,
    len: usize,
) -> Result<NonNull<u8>, PlatformError> {
    if isize::try_from(len).is_err() {
        return Err(PlatformError::TOO_LARGE);
    }
    let Some(class) = Class::of(len) else {
        return map_pages(platform, len).map(first_byte);
    };
    let chunk_len =
        match with_records(platform, |it| it.take::<P>(class).ok_or_else(|| it.chunk_len(class))) {
            Ok(block) => return Ok(class.hand_out(block, len)),
            Err(_) if P::RETURNS_RECORDS => {
                return superblocks::grow(platform, class).map(|block| class.hand_out(block, len));
            }
            Err(chunk_len) => chunk_len,
        };
    let chunk = map_pages(platform, chunk_len)?;
    let first = first_byte(chunk);
    with_records(platform, |records| {
        for offset in (0..chunk.len()).step_by(class.block_len()).skip(1) {
            // SAFETY: the chunk is new, and a whole number of blocks long.
            unsafe { push(&mut records.free[class.0], class, first.add(offset)) };
        }
        records.class_bytes += chunk.len();
        records.live_blocks += 1;
    });
    Ok(class.hand_out(first, len))
}

/// Like [`allocate`], but the bytes are zero. Pages of their own stay untouched.
pub(crate) fn allocate_zeroed(
    platform: &impl Platform,
    len: usize,
) -> Result<NonNull<u8>, PlatformError> {
    let block = allocate(platform, len)?;
    if Class::of(len).is_some() {
        // SAFETY: the block is new and `len` bytes long.
        unsafe { block.write_bytes(0, len) };
    }
    Ok(block)
}

/// # Safety
///
/// `block` came from [`allocate`] with this platform and `len`, and is not used again.
pub(crate) unsafe fn free<P: Platform>(platform: &P, block: NonNull<u8>, len: usize) {
    if let Some(class) = Class::of(len) {
        // SAFETY: the same `len` gives the same class, and the address says whose block it is.
        let surplus = with_records(platform, |records| unsafe {
            records.live_blocks -= 1;
            if P::RETURNS_RECORDS && !records.is_initial(block) {
                return records.superblocks.give(class, block);
            }
            push(&mut records.free[class.0], class, block);
            None
        });
        if P::RETURNS_RECORDS
            && let Some(surplus) = surplus
        {
            superblocks::release(platform, class, surplus);
        }
    } else if let Some(pages) = Span::new(Addr::from_ptr(block.as_ptr()), len)
        .and_then(|span| span.round_out(platform.page_size()))
    {
        // SAFETY: this is the reservation that `allocate` made. If the platform will not take it
        // back there is no one to tell, and it stays mapped.
        let _ = unsafe { platform.release(pages) };
    }
}

/// Room before a block for its length, which keeps the block aligned as `malloc`'s are.
const PREFIX: usize = 16;

/// Allocates a block that can be freed without knowing its length.
pub(super) fn allocate_sized(
    platform: &impl Platform,
    len: usize,
) -> Result<NonNull<u8>, PlatformError> {
    let total = len.checked_add(PREFIX).ok_or(PlatformError::TOO_LARGE)?;
    let block = allocate(platform, total)?;
    // SAFETY: the block is new, aligned, and at least `PREFIX` bytes long.
    unsafe {
        block.cast::<usize>().write(total);
        Ok(block.add(PREFIX))
    }
}

/// # Safety
///
/// `bytes` came from [`allocate_sized`] with this platform, and is not used again.
pub(super) unsafe fn free_sized(platform: &impl Platform, bytes: NonNull<u8>) {
    // SAFETY: `allocate_sized` left the block's length in its prefix.
    unsafe {
        let block = bytes.sub(PREFIX);
        free(platform, block, block.cast::<usize>().read());
    }
}
