//! The core's allocator: simple segregated storage, with one free list for each power of two.
//!
//! The core has no `alloc`, so its own bookkeeping, which it calls *records*, comes from here.
//! Blocks are never split or coalesced, which wastes some memory and keeps the code small enough
//! for a board. Blocks of a class are reused and their pages kept, so the classes hold as much as
//! their peak use. Anything larger has pages of its own, which go back when it is freed.

use core::fmt;
use core::mem::MaybeUninit;
use core::ptr::NonNull;

use super::{Addr, Lock, Platform, PlatformError, Span, map_pages, poison};

const SMALLEST: usize = 16;
const LARGEST: usize = 64 * 1024;
const CLASSES: usize = (LARGEST / SMALLEST).ilog2() as usize + 1;

/// A block is aligned to its class or to a page, and no page is smaller than this.
pub(crate) const MAX_ALIGN: usize = 256;

/// The state of the core's allocator. A [`Platform`] keeps one and never looks inside.
#[derive(Default)]
pub struct Records {
    free: [NextFree; CLASSES],
    /// Memory that is used before any pages are asked for.
    initial_buffer: &'static mut [MaybeUninit<u8>],
    /// Blocks of the classes that are in use.
    pub(super) live_blocks: usize,
    /// Bytes of pages that the classes hold.
    pub(super) class_bytes: usize,
}

/// A free block holds the link to the next one.
type NextFree = Option<NonNull<u8>>;

// SAFETY: the links lead to free blocks, which only this value can reach.
unsafe impl Send for Records {}

impl Records {
    /// An allocator that holds nothing yet.
    pub const fn new() -> Self {
        Self::with_initial_buffer(&mut [])
    }

    /// An allocator that uses up `memory` first, so that a short-lived process makes no system
    /// call for its records.
    pub const fn with_initial_buffer(memory: &'static mut [MaybeUninit<u8>]) -> Self {
        Self { free: [None; CLASSES], initial_buffer: memory, live_blocks: 0, class_bytes: 0 }
    }

    fn take(&mut self, class: Class) -> Option<NonNull<u8>> {
        let block = self.pop(class).or_else(|| {
            let padding =
                self.initial_buffer.as_ptr().align_offset(class.block_len().min(MAX_ALIGN));
            let padded =
                self.initial_buffer.split_off_mut(..padding.checked_add(class.block_len())?)?;
            Some(NonNull::from(&mut padded[padding..]).cast())
        })?;
        self.live_blocks += 1;
        Some(block)
    }

    /// How much to map for an empty class. It grows with what the allocator holds, so that a large
    /// process makes few calls and a small one wastes little.
    fn chunk_len(&self, class: Class) -> usize {
        (self.class_bytes / 64).next_power_of_two().clamp(class.block_len(), LARGEST)
    }

    fn pop(&mut self, class: Class) -> Option<NonNull<u8>> {
        let block = self.free[class.0]?;
        poison::allow(block, size_of::<NextFree>());
        // SAFETY: `push` stored a link at the start of the block.
        self.free[class.0] = unsafe { block.cast::<NextFree>().read() };
        Some(block)
    }

    /// # Safety
    ///
    /// `block` is of this class, and nothing else uses it.
    unsafe fn push(&mut self, class: Class, block: NonNull<u8>) {
        poison::allow(block, size_of::<NextFree>());
        // SAFETY: the smallest class has the size and alignment of a link.
        unsafe { block.cast::<NextFree>().write(self.free[class.0]) };
        poison::forbid(block, class.block_len());
        self.free[class.0] = Some(block);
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
pub(crate) fn allocate(platform: &impl Platform, len: usize) -> Result<NonNull<u8>, PlatformError> {
    if isize::try_from(len).is_err() {
        return Err(PlatformError::TOO_LARGE);
    }
    let Some(class) = Class::of(len) else {
        return map_pages(platform, len).map(first_byte);
    };
    let chunk_len = match with_records(platform, |it| it.take(class).ok_or(it.chunk_len(class))) {
        Ok(block) => return Ok(class.hand_out(block, len)),
        Err(chunk_len) => chunk_len,
    };
    let chunk = map_pages(platform, chunk_len)?;
    let first = first_byte(chunk);
    with_records(platform, |records| {
        for offset in (0..chunk.len()).step_by(class.block_len()).skip(1) {
            // SAFETY: the chunk is new, and a whole number of blocks long.
            unsafe { records.push(class, first.add(offset)) };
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
pub(crate) unsafe fn free(platform: &impl Platform, block: NonNull<u8>, len: usize) {
    if let Some(class) = Class::of(len) {
        with_records(platform, |records| {
            // SAFETY: the same `len` gives the same class.
            unsafe { records.push(class, block) };
            records.live_blocks -= 1;
        });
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

#[cfg(test)]
mod tests {
    use std::vec::Vec;

    use proptest::prelude::*;

    use super::*;
    use crate::platform::fake::Fake;
    use crate::testing::seeded;

    #[test]
    fn an_initial_buffer_gives_aligned_blocks_until_it_is_used_up() {
        let memory = &mut std::boxed::Box::leak(std::boxed::Box::new_uninit_slice(1024))[1..];
        let whole = Span::new(Addr::from_ptr(memory.as_ptr()), memory.len()).unwrap();
        let mut records = Records::with_initial_buffer(memory);
        let mut end = whole.start();
        for len in [16, 512, 32] {
            let block = records.take(Class::of(len).unwrap()).unwrap();
            let block = Span::new(Addr::from_ptr(block.as_ptr()), len).unwrap();
            assert!(whole.covers(block) && block.start() >= end);
            assert_eq!(block.start().get() % len.min(MAX_ALIGN) as u64, 0);
            end = block.end();
        }
        assert_eq!(records.take(Class::of(512).unwrap()), None);
    }

    #[test]
    fn many_blocks_take_few_calls_and_little_more_than_their_size() {
        let platform = Fake::with_page_size(4096);
        let blocks: Vec<_> = (0..40_000).map(|_| allocate(&platform, 256).unwrap()).collect();
        assert!(with_records(&platform, |records| records.class_bytes) < 40_000 * 258);
        // A page at a time would be 5,000.
        assert!(platform.take_events().len() < 800);
        // SAFETY: allocated above with this length.
        blocks.into_iter().for_each(|block| unsafe { free(&platform, block, 256) });
        platform.assert_nothing_held();
    }

    #[test]
    #[cfg(sanitizer = "address")]
    fn address_sanitizer_allows_only_the_bytes_that_are_in_use() {
        let platform = Fake::with_page_size(4096);
        for len in [100, 65, 128] {
            let block = allocate(&platform, len).unwrap();
            let allowed = || (0..128).filter(|&at| poison::allows(block, at)).collect::<Vec<_>>();
            assert!(allowed().into_iter().eq(0..len));
            // SAFETY: allocated above with this length.
            unsafe { free(&platform, block, len) };
            assert_eq!(allowed(), []);
        }
    }

    proptest! {
        #![proptest_config(seeded(64))]

        #[test]
        fn blocks_are_aligned_disjoint_and_all_come_back(
            steps in prop::collection::vec((0..18u32, 0..3usize, any::<bool>()), 1..60),
        ) {
            let platform = Fake::with_page_size(4096);
            let mut live: Vec<(NonNull<u8>, Span)> = Vec::new();
            for (shift, nudge, free_oldest) in steps {
                let len = (1usize << shift) + nudge - 1;
                let block = allocate_zeroed(&platform, len).unwrap();
                // SAFETY: the block is new and `len` bytes long.
                let bytes = unsafe { core::slice::from_raw_parts_mut(block.as_ptr(), len) };
                prop_assert!(bytes.iter().all(|&byte| byte == 0));
                prop_assert_eq!(block.addr().get() % len.next_power_of_two().min(MAX_ALIGN), 0);
                bytes.fill(0xaa);
                prop_assert!(live.iter().all(|(_, other)| !other.overlaps(Span::of(bytes))));
                live.push((block, Span::of(bytes)));
                if free_oldest {
                    let (block, span) = live.remove(0);
                    // SAFETY: allocated above with this length.
                    unsafe { free(&platform, block, span.len()) };
                }
            }
            for (block, span) in live {
                // SAFETY: allocated above with this length.
                unsafe { free(&platform, block, span.len()) };
            }
            platform.assert_nothing_held();
        }
    }
}
