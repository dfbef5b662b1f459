use std::vec::Vec;

use proptest::prelude::*;

use super::*;
use crate::platform::fake::{Event, Fake};
use crate::platform::{Access, Pages, SpinLock};
use crate::testing::seeded;

/// The fake, as a host that returns records.
#[derive(Clone)]
struct Returning(Fake);

// SAFETY: each call goes to the fake.
#[allow(unsafe_op_in_unsafe_fn, reason = "the callers' promises are passed on")]
unsafe impl Pages for Returning {
    fn page_size(&self) -> usize {
        self.0.page_size()
    }

    fn reserve(&self, len: usize) -> Result<Span, PlatformError> {
        self.0.reserve(len)
    }

    unsafe fn commit(&self, span: Span) -> Result<(), PlatformError> {
        self.0.commit(span)
    }

    unsafe fn protect(&self, span: Span, access: Access) -> Result<(), PlatformError> {
        self.0.protect(span, access)
    }

    unsafe fn discard(&self, span: Span) -> Result<(), PlatformError> {
        self.0.discard(span)
    }

    unsafe fn release(&self, span: Span) -> Result<(), PlatformError> {
        self.0.release(span)
    }

    unsafe fn sync_instruction_cache(&self, _: Span) {}

    fn sync_cores(&self) -> Result<(), PlatformError> {
        Ok(())
    }
}

// SAFETY: a test allocates through this alone, and not through its fake.
unsafe impl Platform for Returning {
    type Lock<T: Send> = SpinLock<T>;

    const RETURNS_RECORDS: bool = true;

    unsafe fn records(&self) -> &SpinLock<Records> {
        // SAFETY: the caller's promise.
        unsafe { self.0.records() }
    }
}

impl Returning {
    /// Allocates `count` blocks, calls `at_peak`, and frees them.
    fn rise_and_fall(&self, count: usize, len: usize, at_peak: impl FnOnce()) {
        let blocks: Vec<_> = (0..count).map(|_| allocate(self, len).unwrap()).collect();
        at_peak();
        // SAFETY: allocated above with this length.
        blocks.into_iter().for_each(|block| unsafe { free(self, block, len) });
    }

    fn count(&self, is_wanted: fn(&Event) -> bool) -> usize {
        self.0.take_events().into_iter().filter(is_wanted).count()
    }
}

#[test]
fn all_but_a_few_empty_superblocks_go_back_and_those_serve_another_class() {
    let platform = Returning(Fake::with_page_size(4096));
    platform.rise_and_fall(100 * 255, 256, || ());
    assert_eq!(platform.count(|it| matches!(it, Event::Release(_))), 100 - 32 - 1);
    platform.rise_and_fall(32 * 63, 1024, || ());
    assert_eq!(platform.0.take_events(), []);
    platform.0.assert_nothing_held();
}

#[test]
fn going_back_and_forth_makes_no_calls_at_any_level() {
    for len in [1024, 8192, 16_384, LARGEST] {
        let platform = Returning(Fake::with_page_size(4096));
        for level in 0..70 {
            platform.rise_and_fall(level, len, || {
                platform.rise_and_fall(9, len, || ());
                platform.0.take_events();
                (1..=9).for_each(|count| platform.rise_and_fall(count, len, || ()));
                assert_eq!(platform.0.take_events(), [], "{level} blocks of {len}");
            });
        }
    }
}

#[test]
fn a_superblock_that_cannot_be_made_or_released_is_not_lost() {
    let platform = Returning(Fake::with_page_size(4096));
    for successes in 0..2 {
        platform.0.fail_after(successes, 7);
        assert_eq!(allocate(&platform, 16).unwrap_err().code(), 7);
        platform.0.assert_nothing_held();
    }
    platform.0.take_events();
    platform.rise_and_fall(40 * 7, 8192, || platform.0.refuse_everything(7));
    platform.rise_and_fall(40 * 7, 8192, || _ = platform.0.recover());
    assert_eq!(platform.count(|it| matches!(it, Event::Release(_))), 40 - 32 - 1);
    platform.0.assert_nothing_held();
}

#[test]
fn an_initial_buffer_gives_aligned_blocks_until_it_is_used_up() {
    let memory = &mut std::boxed::Box::leak(std::boxed::Box::new_uninit_slice(1024))[1..];
    let whole = Span::new(Addr::from_ptr(memory.as_ptr()), memory.len()).unwrap();
    let mut records = Records::with_initial_buffer(memory);
    let mut end = whole.start();
    for len in [16, 512, 32] {
        let block = records.take::<Fake>(Class::of(len).unwrap()).unwrap();
        let block = Span::new(Addr::from_ptr(block.as_ptr()), len).unwrap();
        assert!(whole.covers(block) && block.start() >= end);
        assert_eq!(block.start().get() % len.min(MAX_ALIGN) as u64, 0);
        end = block.end();
    }
    assert_eq!(records.take::<Fake>(Class::of(512).unwrap()), None);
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

    #[test]
    fn superblocks_and_an_initial_buffer_give_no_block_twice(
        page_shift in 8..18u32,
        steps in prop::collection::vec((8..17u32, 0..40usize, 0..40usize, any::<usize>()), 1..30),
    ) {
        let platform = Returning(Fake::with_page_size(1 << page_shift));
        platform.0.limit_address_space(usize::MAX);
        let initial = std::boxed::Box::leak(std::boxed::Box::new_uninit_slice(5000));
        let initial_ptr = core::ptr::from_mut(initial);
        with_records(&platform, |records| *records = Records::with_initial_buffer(initial));
        let mut live = std::collections::BTreeMap::<NonNull<u8>, usize>::new();
        for (shift, gained, lost, pick) in steps.into_iter().chain([(0, 0, usize::MAX, 0)]) {
            for len in core::iter::repeat_n(1usize << shift, gained) {
                let block = allocate_zeroed(&platform, len).unwrap();
                prop_assert_eq!(block.addr().get() % MAX_ALIGN, 0);
                prop_assert!(live.insert(block, len).is_none());
            }
            let bounds = live.iter().flat_map(|(it, len)| [it.addr().get(), it.addr().get() + len]);
            prop_assert!(bounds.is_sorted());
            for _ in 0..lost.min(live.len()) {
                let block = *live.keys().nth(pick % live.len()).unwrap();
                // SAFETY: allocated above with this length.
                unsafe { free(&platform, block, live.remove(&block).unwrap()) };
            }
        }
        platform.0.assert_nothing_held();
        // SAFETY: it was leaked above, and its allocator is not used again.
        drop(unsafe { std::boxed::Box::from_raw(initial_ptr) });
    }
}
