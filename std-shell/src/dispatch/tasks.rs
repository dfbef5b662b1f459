//! Waking the async tasks that await results.
//!
//! A connection wakes under its lock, and on whichever thread is reading. A task's waker is the
//! user's code, and may poll or drop the future. So it runs on a worker, with no lock held.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use super::threads::run_on_worker;
use crate::os::lock;

/// The wakers that wait for one worker. It is `None` while no worker has been asked.
#[derive(Default)]
pub(crate) struct WakeQueue(Mutex<Option<Vec<Waker>>>);

/// What the connection holds in the place of a task's waker.
pub(crate) struct Task {
    waker: Mutex<Option<Waker>>,
    queue: Arc<WakeQueue>,
}

impl Task {
    pub(crate) fn new(queue: &Arc<WakeQueue>) -> Arc<Self> {
        Arc::new(Self { waker: Mutex::new(None), queue: Arc::clone(queue) })
    }

    pub(crate) fn set_waker(&self, waker: Option<Waker>) {
        let old = mem::replace(&mut *lock(&self.waker), waker);
        drop(old);
    }
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        let Some(waker) = lock(&self.waker).take() else { return };
        let mut wakers = lock(&self.queue.0);
        let needs_worker = wakers.is_none();
        wakers.get_or_insert_default().push(waker);
        drop(wakers);
        let queue = Arc::clone(&self.queue);
        // With no thread to be had, the wakers run here or never.
        if needs_worker && run_on_worker(move || queue.drain()).is_err() {
            self.queue.drain();
        }
    }
}

impl WakeQueue {
    fn drain(&self) {
        loop {
            let mut queue = lock(&self.0);
            let Some(wakers) = queue.take().filter(|wakers| !wakers.is_empty()) else { return };
            *queue = Some(Vec::new());
            drop(queue);
            for waker in wakers {
                let _ = catch_unwind(AssertUnwindSafe(|| waker.wake()));
            }
        }
    }
}
