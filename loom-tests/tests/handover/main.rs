//! Which of an executor's threads takes the program's signals. The shipped files are compiled here
//! with loom's atomics. A lost wake-up is a deadlock.

#[path = "../../../std-shell/src/executor/event_count.rs"]
mod event_count;
mod futex;
#[path = "../../../std-shell/src/executor/handover.rs"]
mod handover;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use loom::thread;

use event_count::EventCount;
use futex::AtomicBool;
use handover::Handover;

/// Time never runs out in a model.
mod deadline {
    use std::time::Duration;

    #[derive(Clone, Copy)]
    pub(crate) struct Deadline(Duration);

    impl Deadline {
        pub(crate) fn after(timeout: Duration) -> Self {
            Self(timeout)
        }

        pub(crate) fn remaining(self) -> Option<Duration> {
            Some(self.0)
        }
    }
}

/// `story` gets a handover, and the mask of the other thread: whether its signals are unblocked.
/// A mask is the kernel's, so it is outside loom's memory model.
fn model(story: fn(Arc<Handover>, Arc<std::sync::atomic::AtomicBool>)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(3));
    builder.check(move || {
        let _ = &*futex::QUEUE;
        let handover = Handover {
            unblocked_workers: 0.into(),
            idle_thread_is_unblocked: AtomicBool::new(false),
            worker_is_undecided: AtomicBool::new(false),
            idle_changed: EventCount(0.into()),
            handed_over: EventCount(0.into()),
        };
        story(handover.into(), Arc::default());
    });
}

#[test]
fn the_idle_thread_takes_no_signal_during_a_call_and_takes_them_again_after_it() {
    model(|handover, is_unblocked| {
        let has_called = Arc::new(std::sync::atomic::AtomicBool::new(false));
        let theirs = (handover.clone(), is_unblocked.clone(), has_called.clone());
        let idle_thread = thread::spawn(move || {
            let (handover, is_unblocked, has_called) = theirs;
            let mut is_done = false;
            while !is_done {
                handover.idle(|unblock| {
                    is_unblocked.store(unblock, SeqCst);
                    is_done = unblock && has_called.load(SeqCst);
                    if is_done {
                        handover.idle_changed.notify();
                    }
                });
            }
        });
        handover.join();
        assert!(!is_unblocked.load(SeqCst));
        // The other thread may run here.
        assert!(handover.is_alone());
        assert!(!is_unblocked.load(SeqCst));
        has_called.store(true, SeqCst);
        assert!(handover.leave());
        idle_thread.join().unwrap();
    });
}

#[test]
fn a_call_waits_for_the_worker_that_is_about_to_block_its_signals() {
    model(|handover, is_unblocked| {
        handover.join();
        is_unblocked.store(true, SeqCst);
        handover.set_undecided(true);
        let theirs = (handover.clone(), is_unblocked.clone());
        let second_worker = thread::spawn(move || {
            theirs.0.join();
            assert!(!theirs.1.load(SeqCst));
        });
        // The other thread may run here.
        handover.is_alone();
        is_unblocked.store(false, SeqCst);
        handover.leave();
        second_worker.join().unwrap();
    });
}
