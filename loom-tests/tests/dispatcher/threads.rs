//! The dispatcher's threads and locks, on loom's. Time passes only when a model says so.

use std::cell::RefCell;
use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

use loom::thread::{self, JoinHandle};

std::thread_local! {
    // loom runs all the threads of a model on the test's own.
    static WORKERS: RefCell<Vec<JoinHandle<()>>> = const { RefCell::new(Vec::new()) };
    /// The first condition variable of a model, which is the supervisor's.
    static TIMED: RefCell<Option<Condvar>> = const { RefCell::new(None) };
}

pub(super) use loom::sync::Mutex;

/// loom's guard, which also knows its lock.
pub(super) struct MutexGuard<'a, T>(loom::sync::MutexGuard<'a, T>, &'a Mutex<T>);

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    MutexGuard(mutex.lock().unwrap(), mutex)
}

/// A condition variable for one waiter. loom's own has no timeouts.
#[derive(Clone)]
pub(super) struct Condvar(Arc<(Mutex<Reasons>, loom::sync::Condvar)>);

#[derive(Default)]
struct Reasons {
    notified: bool,
    timeouts: usize,
}

impl Condvar {
    pub(super) fn new() -> Self {
        let new = Self(Arc::default());
        TIMED.with_borrow_mut(|first| _ = first.get_or_insert_with(|| new.clone()));
        new
    }

    pub(super) fn notify_one(&self) {
        self.give(|reasons| reasons.notified = true);
    }

    fn give(&self, reason: impl FnOnce(&mut Reasons)) {
        reason(&mut self.0.0.lock().unwrap());
        self.0.1.notify_one();
    }
}

pub(super) fn wait<'a, T>(
    condvar: &Condvar,
    guard: MutexGuard<'a, T>,
    timeout: Option<Duration>,
) -> MutexGuard<'a, T> {
    let (mutex, mut reasons) = (guard.1, condvar.0.0.lock().unwrap());
    reasons.notified = false;
    drop(guard);
    while !reasons.notified {
        if timeout.is_some() && reasons.timeouts > 0 {
            reasons.timeouts -= 1;
            break;
        }
        reasons = condvar.0.1.wait(reasons).unwrap();
    }
    drop(reasons);
    lock(mutex)
}

pub(super) fn run_on_worker(job: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let worker = thread::spawn(job);
    WORKERS.with_borrow_mut(|workers| workers.push(worker));
    Ok(())
}

/// Lets the supervisor's next `timeouts` timed waits run out. A wait without a timeout goes on.
pub(super) fn pass_time(timeouts: usize) {
    TIMED.with_borrow(Clone::clone).unwrap().give(|reasons| reasons.timeouts = timeouts);
}

/// Checks `story` in every interleaving with a few preemptions. Each worker must come to an end.
pub(super) fn model(story: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(2));
    builder.check(move || {
        story();
        while let Some(worker) = WORKERS.with_borrow_mut(Vec::pop) {
            worker.join().unwrap();
        }
        TIMED.set(None);
    });
}

pub(super) fn generation() -> u32 {
    0
}

/// Signals play no part in the models.
pub(super) struct Mask;

impl Mask {
    pub(super) fn current() -> Self {
        Self
    }
}

pub(super) fn prepare_for_code(_: &Mask) {}

pub(super) fn prepare_to_idle() {}
