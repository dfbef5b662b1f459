//! The code heap, with two threads in shards of their own.

#![cfg(loom)]
#![allow(unsafe_code, reason = "frees blocks by address")]

mod platform;
mod writes;

use std::sync::Arc;

use jitport_core::internal::fake::{Event, Fake, Features};
use jitport_core::memory::heap::{Heap, HeapOptions};
use jitport_core::platform::Span;
use loom::thread;

use platform::{Modelled, SHARD, TOKEN};

/// Also the length of a chunk.
const PAGE: usize = 256;

struct Scene {
    fake: Fake,
    heap: Heap<Modelled>,
}

impl Scene {
    fn publish(&self, byte: u8, len: usize) -> Span {
        let block = self.heap.publish(&vec![byte; len]).unwrap();
        Span::new(block.into_addr(), len).unwrap()
    }

    fn release(&self, block: Span) -> bool {
        // SAFETY: `publish` gave up the handle, and nothing runs the block.
        unsafe { self.heap.release(block.start()) }.is_ok()
    }

    fn assert_intact_and_release(&self, block: Span, byte: u8) {
        assert_eq!(self.fake.read(block), vec![byte; block.len()]);
        assert!(self.release(block));
    }

    /// Runs `here` in this thread's shard, and `there` in the other at the same time.
    fn race<A, B: Send + 'static>(
        self: &Arc<Self>,
        here: impl FnOnce(&Self) -> A,
        there: impl FnOnce(&Self) -> B + Send + 'static,
    ) -> (A, B) {
        let scene = Arc::clone(self);
        let other = spawn(move || {
            SHARD.with(|shard| shard.set(1));
            TOKEN.with(|token| token.set(2));
            there(&scene)
        });
        (here(self), other.join().unwrap())
    }
}

/// Checks `story` with and without the wait for a barrier. It must leave the heap empty.
fn model(story: fn(&Arc<Scene>)) {
    for features in [Features::SECOND_VIEW, Features::SECOND_VIEW | Features::COHERENT_FETCH] {
        let mut builder = loom::model::Builder::new();
        builder.preemption_bound = builder.preemption_bound.or(Some(3));
        builder.check(move || spawn(move || play(story, features)).join().unwrap());
    }
}

fn play(story: fn(&Arc<Scene>), features: Features) {
    let fake = Fake::with_page_size(PAGE);
    fake.set_features(features | Features::PROTECT);
    let heap = Heap::on(&Modelled::new(fake.clone()), HeapOptions::new().size(8 * PAGE)).unwrap();
    let scene = Arc::new(Scene { fake, heap });
    story(&scene);
    scene.heap.trim().unwrap();
    assert_eq!((scene.heap.stats().blocks, scene.heap.stats().committed), (0, 0));
}

/// loom's own stacks are too small for an unoptimized build.
fn spawn<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> thread::JoinHandle<T> {
    thread::Builder::new().stack_size(1 << 16).spawn(body).unwrap()
}

#[test]
fn a_block_is_not_reused_until_another_thread_has_finished_freeing_it() {
    model(|scene| {
        let [old, neighbour] = [1, 2].map(|byte| scene.publish(byte, 64));
        let (new, freed) = scene.race(|it| it.publish(3, 64), move |it| it.release(old));
        assert!(freed);
        scene.assert_intact_and_release(new, 3);
        scene.assert_intact_and_release(neighbour, 2);
    });
}

#[test]
fn of_two_threads_that_free_one_address_one_succeeds() {
    model(|scene| {
        let block = scene.publish(1, PAGE);
        let (here, there) = scene.race(|it| it.release(block), move |it| it.release(block));
        assert!(here != there);
    });
}

#[test]
fn neighbours_that_two_threads_free_join() {
    model(|scene| {
        let [low, high] = [1, 2].map(|byte| scene.publish(byte, PAGE / 2));
        assert_eq!(scene.race(|it| it.release(low), move |it| it.release(high)), (true, true));
    });
}

#[test]
fn a_chunk_passes_to_another_shard_as_it_empties() {
    model(|scene| {
        let old = scene.publish(1, PAGE);
        let (freed, new) = scene.race(|it| it.release(old), |it| it.publish(2, 64));
        assert!(freed);
        scene.assert_intact_and_release(new, 2);
    });
}

#[test]
fn a_hole_goes_to_its_own_shard_or_to_a_thief_but_not_to_both() {
    model(|scene| {
        let blocks = [1, 2, 3, 4].map(|byte| scene.publish(byte, PAGE / 2));
        assert!(scene.release(blocks[0]) && scene.release(blocks[3]));
        let (own, stolen) = scene.race(|it| it.publish(5, PAGE / 2), |it| it.publish(6, PAGE / 2));
        for (block, byte) in [(blocks[1], 2), (blocks[2], 3), (own, 5), (stolen, 6)] {
            scene.assert_intact_and_release(block, byte);
        }
    });
}

#[test]
fn after_a_fork_two_writers_copy_their_chunk_once() {
    model(|scene| {
        let [old, neighbour] = [1, 2].map(|byte| scene.publish(byte, 64));
        scene.fake.fork();
        let (new, _) = scene.race(|it| it.publish(3, 64), move |it| it.release(old));
        let events = scene.fake.take_events();
        assert_eq!(events.iter().filter(|event| matches!(event, Event::MoveViews(_))).count(), 1);
        scene.assert_intact_and_release(new, 3);
        scene.assert_intact_and_release(neighbour, 2);
    });
}
