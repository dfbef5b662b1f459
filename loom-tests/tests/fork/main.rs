//! The fork handlers. The shipped file is compiled here with loom's locks, and with this crate in
//! the place of `libc`. The fork itself is a write to a cell that every thread inside a heap reads,
//! so loom reports any fork that is not ordered before or after each of them.

#![allow(unsafe_code, reason = "stands in for libc")]

extern crate self as libc;

/// loom's, with the syntax that the shipped file uses.
macro_rules! thread_local {
    (static $name:ident: $type:ty = const { $value:expr };) => {
        loom::thread_local!(
            static $name: $type = $value;
        );
    };
}

#[allow(unreachable_pub, reason = "as it ships")]
#[path = "../../../std-shell/src/os/unix/fork.rs"]
mod fork;
mod statics;

use jitport_core::platform::Records;
use loom::cell::UnsafeCell;
use loom::thread;

use statics::{AtomicBool, Mutex, MutexGuard, lock, model, per_run};

type Handler = Option<unsafe extern "C" fn()>;

/// For each registration: the handlers for before a fork, for the parent and for the child.
static HANDLERS: Mutex<Vec<[Handler; 3]>> = Mutex::with(Vec::new);
static RECORDS: Mutex<Records> = Mutex::with(Records::new);
const PARENT: usize = 1;
const CHILD: usize = 2;

unsafe fn pthread_atfork(before: Handler, parent: Handler, child: Handler) -> i32 {
    lock(&HANDLERS).push([before, parent, child]);
    0
}

fn lock_records() -> MutexGuard<'static, Records> {
    lock(&RECORDS)
}

fn generation() -> u32 {
    0
}

fn note_child(_parent_generation: u32) {}

struct Snapshot;

/// The real one allocates, and frees when it is dropped.
impl Snapshot {
    fn take() -> Self {
        drop(lock_records());
        Self
    }

    fn restore(&self) {}
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        drop(lock_records());
    }
}

mod shards {
    pub(crate) const SHARDS: usize = 2;

    loom::thread_local!(
        pub(crate) static SHARD: std::cell::Cell<usize> = 0.into();
    );

    pub(crate) fn current(prepare: fn()) -> usize {
        prepare();
        SHARD.with(std::cell::Cell::get)
    }
}

/// How many forks have run the handlers.
fn forks() -> &'static UnsafeCell<usize> {
    static KEY: u8 = 0;
    per_run(&KEY, UnsafeCell::default)
}

/// Forks, and goes on as `side`. Like glibc from 2.36, it lets go of its list while handlers run.
fn fork_as(side: usize) {
    let list = lock(&HANDLERS);
    let handlers = list.clone();
    if handlers.is_empty() {
        return forks().with_mut(|_| ());
    }
    drop(list);
    // SAFETY: the handlers are called as `fork` calls them, and loom checks the cell.
    unsafe {
        handlers.iter().rev().for_each(|registered| registered[0].unwrap()());
        forks().with_mut(|forks| *forks += 1);
        handlers.iter().for_each(|registered| registered[side].unwrap()());
    }
}

fn use_a_heap(shard: usize) {
    shards::SHARD.with(|mine| mine.set(shard));
    fork::hold_off(|caller| {
        drop(lock_records());
        // SAFETY: loom checks the cell.
        assert_eq!((caller.shard, caller.forks), (shard, forks().with(|forks| unsafe { *forks })));
    });
}

/// Runs each on a thread of its own. Afterwards no lock may be held, in either shard.
fn race(threads: [fn(); 3]) {
    forks();
    threads.map(thread::spawn).into_iter().for_each(|thread| thread.join().unwrap());
    (0..shards::SHARDS).for_each(use_a_heap);
}

#[test]
fn a_fork_excludes_threads_that_race_to_install_the_handlers() {
    model(|| race([|| use_a_heap(0), || use_a_heap(1), || fork_as(PARENT)]));
    model(|| race([|| fork_as(CHILD), || use_a_heap(0), || use_a_heap(0)]));
}

#[test]
fn two_forks_exclude_each_other_and_are_both_counted() {
    model(|| {
        fork::install_handlers();
        race([|| fork_as(PARENT), || fork_as(CHILD), || use_a_heap(1)]);
    });
}
