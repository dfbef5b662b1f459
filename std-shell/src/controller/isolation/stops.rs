//! The thread that stops one executor's calls, at their deadlines or when they are cancelled.
//!
//! A stop may overtake its call on the way to a worker, so it is sent again, ever less often, until
//! the call has ended. The answers also wake a caller that is reading the connection, which can then
//! notice that it should give up.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::task::Waker;
use std::time::{Duration, Instant};

use super::calls::{Calls, InFlight};
use crate::Cause;
use crate::controller::Pending;
use crate::os::lock;

const SHORTEST_INTERVAL: Duration = Duration::from_millis(1);
const LONGEST_INTERVAL: Duration = Duration::from_millis(250);

/// After this long a call is taken to be in native code, and its caller waits no longer.
const TIME_TO_STOP: Duration = Duration::from_secs(1);

/// An executor that leaves a stop unanswered for this long is ended, if the caller is still there.
const TIME_TO_ANSWER: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Stops {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    calls: BTreeMap<u64, Entry>,
    /// When each call's stop is to be sent next.
    queue: BTreeSet<(Instant, u64)>,
    /// When the thread will wake by itself. A later deadline then costs no system call.
    wakes_at: Option<Instant>,
    is_closed: bool,
}

#[derive(Default)]
struct Entry {
    /// Its time in the queue, and why it is to stop.
    due: Option<(Instant, Cause)>,
    /// The sum of the intervals so far. Unlike a clock, it stands still while this process does.
    waited: Duration,
    overdue: Arc<Overdue>,
    messages: Messages,
}

/// What the thread takes out of an entry, to use it without the lock.
#[derive(Default)]
struct Messages {
    /// The call, once nobody waits for it.
    orphan: Option<InFlight>,
    /// The last stop, and how long had been waited when it was sent.
    stop: Option<(Pending<()>, Duration)>,
}

/// Tells a caller that it should wait no longer.
#[derive(Default)]
pub(super) struct Overdue {
    cause: OnceLock<Cause>,
    is_waited_for: AtomicBool,
    waker: Mutex<Option<Waker>>,
}

impl Overdue {
    pub(super) fn cause(&self) -> Option<Cause> {
        self.cause.get().copied()
    }

    /// A thread, or the task with this waker, waits. It asks for the [`cause`](Self::cause) next.
    pub(super) fn begin_waiting(&self, waker: Option<&Waker>) {
        self.is_waited_for.store(true, Relaxed);
        self.replace_waker(waker.cloned());
    }

    pub(super) fn end_waiting(&self) {
        self.is_waited_for.store(false, Relaxed);
        self.replace_waker(None);
    }

    fn replace_waker(&self, waker: Option<Waker>) -> Option<Waker> {
        mem::replace(&mut lock(&self.waker), waker)
    }

    fn set(&self, cause: Cause) {
        let _ = self.cause.set(cause);
        if let Some(waker) = self.replace_waker(None) {
            // The other calls still need this thread.
            let _ = catch_unwind(AssertUnwindSafe(|| waker.wake()));
        }
    }
}

impl Stops {
    /// Lets the call `id` be scheduled.
    pub(super) fn add(&self, id: u64) -> Arc<Overdue> {
        Arc::clone(&lock(&self.state).calls.entry(id).or_default().overdue)
    }

    pub(super) fn remove(&self, id: u64) {
        let mut state = lock(&self.state);
        let entry = state.calls.remove(&id);
        if let Some(Entry { due: Some((due, _)), .. }) = entry {
            state.queue.remove(&(due, id));
        }
        drop(state);
    }

    /// Does nothing if the call has ended, is being stopped, or has an earlier deadline.
    pub(super) fn schedule(&self, id: u64, deadline: Instant, cause: Cause) {
        let State { calls, queue, wakes_at, .. } = &mut *lock(&self.state);
        let Some(entry) = calls.get_mut(&id) else { return };
        if !entry.waited.is_zero() || entry.due.is_some_and(|(due, _)| due <= deadline) {
            return;
        }
        if let Some((later, _)) = entry.due.replace((deadline, cause)) {
            queue.remove(&(later, id));
        }
        queue.insert((deadline, id));
        if wakes_at.is_none_or(|wakes_at| deadline < wakes_at) {
            *wakes_at = Some(deadline);
            self.changed.notify_one();
        }
    }

    /// Cancels a call that nobody waits for, and keeps it until it has ended.
    pub(super) fn adopt(&self, call: InFlight) {
        let (id, mut state) = (call.id, lock(&self.state));
        if !state.is_closed {
            state.calls.entry(id).or_default().messages.orphan = Some(call);
            drop(state);
            self.schedule(id, Instant::now(), Cause::Cancelled);
        }
    }

    /// Makes the thread end.
    pub(super) fn close(&self) {
        lock(&self.state).is_closed = true;
        self.changed.notify_one();
    }

    pub(super) fn run(&self, calls: &Calls) {
        while let Some(mut due) = self.next_due() {
            let Messages { orphan, .. } = &mut due.messages;
            if orphan.as_mut().is_some_and(InFlight::discard_answer) {
                self.remove(due.id);
                continue;
            }
            due.act(calls);
            if let Some(entry) = lock(&self.state).calls.get_mut(&due.id) {
                // The call may have become an orphan meanwhile.
                entry.messages.orphan = entry.messages.orphan.take().or(due.messages.orphan.take());
                entry.messages.stop = due.messages.stop.take();
            }
        }
        // The orphans refer to `calls`, and dropping one may free code, so no lock is held then.
        let entries = mem::take(&mut lock(&self.state).calls);
        drop(entries);
    }

    /// Waits until a stop is due, and schedules its repetition. Returns `None` once it is closed.
    fn next_due(&self) -> Option<Due> {
        let mut state = lock(&self.state);
        let (now, id) = loop {
            let (now, first) = (Instant::now(), state.queue.first().copied());
            match first {
                _ if state.is_closed => return None,
                Some((due, id)) if due <= now => break (now, id),
                _ => state.wakes_at = first.map(|(due, _)| due),
            }
            let sleep = state.wakes_at.map_or(Duration::MAX, |due| due - now);
            state =
                self.changed.wait_timeout(state, sleep).unwrap_or_else(PoisonError::into_inner).0;
        };
        let State { calls, queue, .. } = &mut *state;
        queue.pop_first();
        let entry = calls.get_mut(&id).expect("a call leaves the queue with its entry");
        let (due, cause) = entry.due.as_mut().expect("it was queued");
        let waited = entry.waited;
        let interval = waited.clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL);
        (entry.waited, *due) = (waited + interval, now + interval);
        queue.insert((*due, id));
        let (overdue, messages) = (Arc::clone(&entry.overdue), mem::take(&mut entry.messages));
        Some(Due { id, cause: *cause, waited, overdue, messages })
    }
}

/// A call whose stop is due, with copies of what its [`Entry`] held then.
struct Due {
    id: u64,
    cause: Cause,
    waited: Duration,
    overdue: Arc<Overdue>,
    messages: Messages,
}

impl Due {
    /// Sends the stop again if the last one was answered. Ends the executor if it cannot stop the
    /// call, and otherwise tells the caller once it has waited long enough.
    fn act(&mut self, calls: &Calls) {
        let Self { id, cause, waited, ref overdue, messages: Messages { ref mut stop, .. } } =
            *self;
        stop.take_if(|(answer, _)| answer.wait_unless(&|| true).is_ready());
        let cannot_stop = match (calls.service, &stop) {
            (None, _) => true,
            (_, Some((_, sent))) => waited - *sent >= TIME_TO_ANSWER,
            (Some(service), None) => {
                // It fails only once the executor has gone, which ends the call too.
                *stop = calls.remote.start(service.stop, (id, cause)).ok().map(|it| (it, waited));
                false
            }
        };
        // If nobody is waiting, the call may have ended long ago.
        if cannot_stop && overdue.is_waited_for.load(Relaxed) {
            let _ = calls.interrupted_for.set((id, cause));
            calls.remote.interrupt();
        } else if calls.service.is_some() && waited >= TIME_TO_STOP {
            overdue.set(cause);
        }
    }
}
