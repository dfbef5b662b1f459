//! Writes that stay open between the heap's calls.

use jitport_core::internal::fake::Event;
use jitport_core::memory::heap::Section;
use jitport_core::platform::{Access, Span};

use crate::{Scene, model};

impl Scene {
    /// Opens all of `block`, and fills it with `byte`.
    fn begin_filling(&self, block: Span, byte: u8) {
        // SAFETY: the block stays, and nothing runs it.
        unsafe {
            self.heap
                .begin_write(block.start(), block.len())
                .unwrap()
                .write_bytes(byte, block.len());
        }
    }

    fn end_write(&self, block: Span) {
        // SAFETY: the block stays.
        unsafe { self.heap.end_write(block.start()) }.unwrap();
    }
}

#[test]
fn after_a_fork_no_thread_copies_a_chunk_from_under_an_open_write() {
    model(|scene| {
        let [open, left, right] = [1, 2, 3].map(|byte| scene.publish(byte, 64));
        scene.begin_filling(open, 4);
        scene.fake.fork();
        let patch = |block: Span| {
            // SAFETY: the block stays, and nothing runs it.
            move |it: &Scene| unsafe { it.heap.patch(block.start(), &[5; 64]) }.unwrap()
        };
        scene.race(patch(left), patch(right));
        scene.end_write(open);
        assert!(!scene.fake.take_events().iter().any(|it| matches!(it, Event::MoveViews(_))));
        for (block, byte) in [(open, 4), (left, 5), (right, 5)] {
            scene.assert_intact_and_release(block, byte);
        }
    });
}

#[test]
fn freeing_a_block_ends_its_write_while_another_thread_begins_and_ends_one() {
    model(|scene| {
        let [freed, other] = [1, 2].map(|byte| scene.publish(byte, 64));
        let open_and_free = |it: &Scene| {
            it.begin_filling(freed, 3);
            assert!(it.release(freed));
        };
        scene.race(open_and_free, move |it| {
            it.begin_filling(other, 4);
            it.end_write(other);
        });
        // The fake panics if memory with an open write goes back.
        scene.assert_intact_and_release(other, 4);
    });
}

#[test]
fn a_page_that_two_threads_open_closes_with_the_last() {
    model(|scene| {
        let block = scene.heap.reserve(Section::CodeInPlace, 64, 1).unwrap();
        let span = block.span();
        let write = move |it: &Scene| {
            // SAFETY: the block stays, and nothing runs it.
            unsafe { it.heap.begin_write(span.start(), 1) }.unwrap();
            loom::thread::yield_now();
            assert_eq!(it.fake.access_at(span.start()), Some(Access::READ_WRITE));
            it.end_write(span);
        };
        scene.race(write, write);
        assert_eq!(scene.fake.access_at(span.start()), Some(Access::READ_EXECUTE));
    });
}
