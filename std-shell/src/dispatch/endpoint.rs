//! One side of a connection, served by a leader/follower pool of threads.
//!
//! The core's [`LeaderFollower`] explains the scheme and makes the decisions. This file adds the
//! lock, the waiting, the transport and the threads, of which there are three kinds:
//!
//! - *Workers* run the peer's calls, and lead in between. The first to run JIT'd code is the *main
//!   worker*, and gets every call that comes while it is free. So calls that follow each other run on
//!   one thread, and their thread-local variables hold.
//! - *Callers* are anyone's threads that wait for a result. They lead if no one else does, and
//!   otherwise sleep as followers until the leader has read their result.
//! - The *supervisor* starts workers when the pool has stalled.
//!
//! The loom models compile this file, so it takes its locks and threads only from `super::threads`.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::mem;
use std::sync::{Arc, Weak};
use std::task::{Poll, Wake, Waker};
use std::time::{Duration, Instant};

use jitport_core::connection::{
    CallError, Connection, Deframer, Ending, Event, IncomingCall, Limits, Peer, Reply, ReplyError,
    Ticket,
};
use jitport_core::internal::LeaderFollower;
use jitport_core::platform::{Addr, PlatformError};
use jitport_core::{Bytes, Text};

use super::Transport;
use super::threads::{
    Condvar, Mask, Mutex, MutexGuard, generation, lock, prepare_for_code, prepare_to_idle,
    run_on_worker, wait,
};
use crate::Os;

const READ_BUFFER_LEN: usize = 128 * 1024;

/// How often a follower that may give up asks whether it should.
const GIVE_UP_INTERVAL: Duration = Duration::from_millis(100);

/// What runs the peer's calls.
pub(crate) trait Handler: Send + Sync + Sized + 'static {
    /// Whether the calls are JIT'd code. It gets the signal mask of the thread that made the
    /// endpoint, as if that thread had called it.
    const RUNS_CODE: bool = true;

    /// Runs one call, on a worker and with no lock held. It must not unwind.
    fn serve(endpoint: &Endpoint<Self>, call: &IncomingCall<Os>) -> Reply<Os>;

    /// Resets what `serve` has left set on this worker to speed up the next call, such as a signal
    /// mask. Between two calls it is skipped only while a caller is waiting for a result.
    fn reset_worker() {}
}

pub(crate) struct Endpoint<H> {
    pub(crate) handler: H,
    pub(crate) transport: Box<dyn Transport>,
    state: Mutex<State>,
    supervisor: Condvar,
    main_worker: Condvar,
    this: Weak<Self>,
    /// The fork generation of the process that made it.
    generation: u32,
    /// The signal mask for JIT'd code.
    mask: Mask,
}

struct State {
    pool: LeaderFollower<Os>,
    /// The executor's Setup, until the controller takes it.
    setup: Option<Bytes<Os>>,
    /// How many callers are asleep until their results come.
    followers: usize,
    /// How many results async tasks are waiting for. They never lead, so they need a worker to.
    awaited: usize,
    /// One entry for each worker that has been asked for and has not begun, with its first call.
    /// Those with calls come first, so a failed start fails a call only if no worker is left for it.
    starting: VecDeque<Option<IncomingCall<Os>>>,
    main_worker: MainWorker,
}

enum MainWorker {
    Absent,
    /// It is running a call or leading.
    Busy,
    Free,
    /// It has yet to take this call, which another thread has read.
    Called(IncomingCall<Os>),
}

type Locked<'a> = MutexGuard<'a, State>;
type Answer = Result<Bytes<Os>, CallError<Os>>;

impl<H: Handler> Endpoint<H> {
    /// Nothing is served until a thread calls [`supervise`](Self::supervise).
    pub(crate) fn new(
        side: fn(&Os, Limits) -> Connection<Os>,
        limits: Limits,
        transport: Box<dyn Transport>,
        handler: H,
    ) -> Result<Arc<Self>, PlatformError> {
        let deframer = Deframer::new(&Os, READ_BUFFER_LEN, limits)?;
        let pool = LeaderFollower::new(side(&Os, limits), deframer);
        let (starting, main_worker) = (VecDeque::new(), MainWorker::Absent);
        let state = State { pool, setup: None, followers: 0, awaited: 0, starting, main_worker };
        let state = Mutex::new(state);
        let supervisor = Condvar::new();
        Ok(Arc::new_cyclic(|this| Self {
            handler,
            transport,
            state,
            supervisor,
            main_worker: Condvar::new(),
            this: this.clone(),
            generation: generation(),
            mask: Mask::current(),
        }))
    }

    pub(crate) fn shared(&self) -> Arc<Self> {
        self.this.upgrade().expect("an endpoint is only ever in an `Arc`")
    }

    /// Fails in the child of a `fork`, which shares the transport with its parent and must leave
    /// the endpoint alone.
    pub(crate) fn check_process(&self) -> Result<(), CallError<Os>> {
        if generation() == self.generation {
            return Ok(());
        }
        let text = Text::new(&Os, "the connection belongs to the parent of this forked process");
        Err(CallError::Ended(Ending::Failed(text)))
    }

    /// Changes the connection, and writes what that queued.
    pub(crate) fn send<R>(&self, change: impl FnOnce(&mut Connection<Os>) -> R) -> R {
        let mut state = lock(&self.state);
        let outcome = change(&mut state.pool.connection);
        drop(self.flush(state));
        outcome
    }

    /// Changes the connection without blocking. If that ends it, a worker writes the last output.
    pub(crate) fn update<R>(&self, change: impl FnOnce(&mut Connection<Os>) -> R) -> R {
        let mut state = lock(&self.state);
        let outcome = change(&mut state.pool.connection);
        self.wake_if_ended(&state);
        outcome
    }

    /// Reads the executor's first message, before any other thread uses the endpoint.
    pub(crate) fn read_setup(&self) -> Result<Bytes<Os>, Ending<Os>> {
        let State { setup, pool, .. } = &mut *self.lead(lock(&self.state), |_, _| true).0;
        setup.take().ok_or_else(|| pool.connection.ending().cloned().unwrap_or(Ending::Closed))
    }

    /// Reads the controller's first message on this thread, so that a connection that is never used
    /// starts no worker.
    pub(crate) fn read_first_call(&self) {
        drop(self.lead_and_hand_over(lock(&self.state)));
    }

    /// Waits for the result of a call.
    pub(crate) fn wait(&self, ticket: Ticket) -> Answer {
        self.check_process()?;
        self.wait_to_the_end(lock(&self.state), ticket)
    }

    /// Waits until the result has come, or `gives_up`. As the leader, this thread asks that only
    /// when some result comes, so whoever makes it true must then call the peer.
    pub(crate) fn wait_unless(
        &self,
        ticket: &mut Ticket,
        gives_up: &dyn Fn() -> bool,
    ) -> Poll<Answer> {
        self.check_process()?;
        self.wait_locked(lock(&self.state), ticket, Some(gives_up))
    }

    /// Takes the result if it has come. If not, `waker` will run under the lock. A task polls only
    /// between [`begin_awaiting`](Self::begin_awaiting) and [`end_awaiting`](Self::end_awaiting).
    pub(crate) fn poll(&self, ticket: &mut Ticket, waker: &Waker) -> Poll<Answer> {
        let mut state = lock(&self.state);
        let answer = state.pool.connection.poll_result(ticket, Some(waker));
        if answer.is_pending() && !state.pool.has_leader() && state.starting.is_empty() {
            drop(self.start_worker(state, None));
        }
        answer
    }

    pub(crate) fn begin_awaiting(&self) {
        lock(&self.state).awaited += 1;
    }

    pub(crate) fn end_awaiting(&self) {
        lock(&self.state).awaited -= 1;
    }

    fn wait_to_the_end<'a>(&'a self, state: Locked<'a>, mut ticket: Ticket) -> Answer {
        match self.wait_locked(state, &mut ticket, None) {
            Poll::Ready(answer) => answer,
            Poll::Pending => unreachable!("nothing makes it give up"),
        }
    }

    fn wait_locked<'a>(
        &'a self,
        mut state: Locked<'a>,
        ticket: &mut Ticket,
        gives_up: Option<&dyn Fn() -> bool>,
    ) -> Poll<Answer> {
        let mut poll = |state: &mut State, waker: Option<&Waker>| {
            let answer = state.pool.connection.poll_result(ticket, waker);
            let is_done = answer.is_ready() || waker.is_none() && gives_up.is_some_and(|it| it());
            is_done.then_some(answer)
        };
        loop {
            state = self.flush(state);
            let (mut outcome, mut call) = (poll(&mut state, None), None);
            if outcome.is_none() {
                (state, call) = self.lead(state, |state, _| {
                    outcome = poll(state, None);
                    outcome.is_some()
                });
            }
            // A call must not run on this thread, which may hold a lock that the call needs. And
            // when this thread returns, the followers need another leader.
            let needs_leader = state.followers + state.awaited > 0 && !state.pool.has_leader();
            if call.is_some() || (outcome.is_some() && needs_leader) {
                state = self.start_worker(state, call).0;
            }
            if outcome.is_none() {
                let follower = Arc::new(Follower(Condvar::new()));
                let waker = Waker::from(Arc::clone(&follower));
                outcome = poll(&mut state, Some(&waker));
                if outcome.is_none() {
                    state.followers += 1;
                    state = wait(&follower.0, state, gives_up.and(Some(GIVE_UP_INTERVAL)));
                    state.followers -= 1;
                }
            }
            if let Some(outcome) = outcome {
                return outcome;
            }
        }
    }

    /// Acts as the supervisor until the connection ends.
    pub(crate) fn supervise(&self) -> Ending<Os> {
        let mut state = lock(&self.state);
        loop {
            if let Some(ending) = state.pool.connection.ending() {
                return ending.clone();
            }
            let interval = state.pool.begin_interval();
            state = wait(&self.supervisor, state, Some(interval));
            let may_need_worker =
                state.pool.connection.ending().is_none() && state.starting.is_empty();
            if may_need_worker && state.pool.end_interval() {
                state = self.end_stall(state);
            }
            while state.pool.supervisor_may_sleep() {
                state = wait(&self.supervisor, state, None);
            }
        }
    }

    /// Starts the workers that a stalled pool needs.
    fn end_stall<'a>(&'a self, mut state: Locked<'a>) -> Locked<'a> {
        for started in 0..state.pool.workers_needed() {
            state = match self.start_worker(state, None) {
                (state, Ok(())) => state,
                // With no thread to be had, only this one can still answer the peer.
                (state, Err(_)) if started == 0 => return self.lead_and_hand_over(state),
                (state, Err(_)) => return state,
            };
        }
        state
    }

    /// After the end, waits up to `grace` for the calls that are running and for their results to
    /// be written. Returns how many still run.
    pub(crate) fn drain(&self, grace: Duration) -> usize {
        let mut state = lock(&self.state);
        if state.pool.connection.output_len() > 0 {
            state = self.start_worker(state, None).0;
        }
        let start = Instant::now();
        while !state.pool.is_drained() {
            let Some(left) = grace.checked_sub(start.elapsed()) else { break };
            state = wait(&self.supervisor, state, Some(left));
        }
        state.pool.connection.running_calls()
    }

    /// Has a worker run `call`, if there is one, and then try to lead. If no worker can be started,
    /// the call fails.
    fn start_worker<'a>(
        &'a self,
        mut state: Locked<'a>,
        call: Option<IncomingCall<Os>>,
    ) -> (Locked<'a>, io::Result<()>) {
        let after_calls = state.starting.partition_point(Option::is_some);
        state.starting.insert(after_calls, call);
        drop(state);
        let this = self.shared();
        let started = run_on_worker(move || this.work());
        let mut state = lock(&self.state);
        if let Err(error) = &started
            && let Some(call) = state.starting.pop_back().flatten()
        {
            // The function may return nothing, and LLVM would take an ordinary failure for success.
            let failure = ReplyError::OfVoidFunction(cannot("start a thread for a call", error));
            state.pool.connection.finish_call(call, &Err(failure));
            state = self.flush(state);
        }
        (state, started)
    }

    /// Leads on this thread up to the next call, and starts a worker to run that.
    fn lead_and_hand_over<'a>(&'a self, state: Locked<'a>) -> Locked<'a> {
        match self.lead(self.flush(state), |_, _| false) {
            (state, None) => state,
            (state, call) => self.start_worker(state, call).0,
        }
    }

    /// A worker's job: runs calls and leads in turn, until it finds that another thread is leading.
    /// The main worker then waits for its next call, until the connection ends.
    fn work(&self) {
        let mut state = lock(&self.state);
        let mut call = state.starting.pop_front().flatten();
        let (mut is_main, mut has_code_mask) = (false, false);
        loop {
            if let Some(call) = call {
                if H::RUNS_CODE && matches!(state.main_worker, MainWorker::Absent) {
                    (state.main_worker, is_main) = (MainWorker::Busy, true);
                }
                drop(state);
                if H::RUNS_CODE && !mem::replace(&mut has_code_mask, true) {
                    prepare_for_code(&self.mask);
                }
                let reply = H::serve(self, &call);
                state = lock(&self.state);
                state.pool.connection.finish_call(call, &reply);
                if state.followers == 0 {
                    H::reset_worker();
                }
            }
            // It is free before the result is written, since the next call may come at once.
            if is_main && matches!(state.main_worker, MainWorker::Busy) {
                state.main_worker = MainWorker::Free;
            }
            if !state.pool.may_delay_output() {
                state = self.flush(state);
            }
            if is_main
                && let MainWorker::Called(given) =
                    mem::replace(&mut state.main_worker, MainWorker::Busy)
            {
                call = Some(given);
                continue;
            }
            // If the only follower has just got its result, it will probably call again. Resigning
            // lets it read that result itself, without being woken.
            (state, call) = self.lead(state, |state, woke| {
                H::reset_worker();
                woke && state.followers == 1 && state.awaited == 0
            });
            if call.is_none() {
                if !is_main || state.pool.connection.ending().is_some() {
                    drop(self.flush(state));
                    return H::reset_worker();
                }
                (state, has_code_mask) = (self.wait_as_main_worker(state), false);
            }
        }
    }

    fn wait_as_main_worker<'a>(&'a self, mut state: Locked<'a>) -> Locked<'a> {
        state.main_worker = MainWorker::Free;
        drop(self.flush(state));
        prepare_to_idle();
        let mut state = lock(&self.state);
        while matches!(state.main_worker, MainWorker::Free)
            && state.pool.connection.ending().is_none()
        {
            state = wait(&self.main_worker, state, None);
        }
        state
    }

    /// If there is no leader, reads as the leader up to the next call. Returns that call, unless the
    /// main worker has got it.
    ///
    /// After each result, `should_resign` can end the reading early. Its second argument is whether
    /// the result woke a follower and no more input is buffered.
    fn lead<'a>(
        &'a self,
        mut state: Locked<'a>,
        mut should_resign: impl FnMut(&mut State, bool) -> bool,
    ) -> (Locked<'a>, Option<IncomingCall<Os>>) {
        let Some(mut deframer) = state.pool.try_lead() else { return (state, None) };
        let mut call = None;
        while call.is_none() && state.pool.connection.ending().is_none() {
            let connection = &mut state.pool.connection;
            match deframer.next_frame().map(|frame| frame.map(|it| connection.handle_frame(it))) {
                Ok(Some(Event::Call(incoming))) => call = Some(incoming),
                Ok(Some(Event::Answered(waker))) => {
                    let woke = waker.map(Waker::wake).is_some();
                    if should_resign(&mut state, woke && deframer.is_empty()) {
                        break;
                    }
                }
                Ok(Some(Event::Setup(setup))) => {
                    state.setup = Some(setup);
                    break;
                }
                Ok(Some(_)) => {}
                Ok(None) => {
                    drop(state);
                    let len = self.transport.read(deframer.space());
                    state = lock(&self.state);
                    let len =
                        len.map_err(|error| Ending::Failed(cannot("read from the peer", &error)));
                    len.and_then(|len| deframer.advance(len))
                        .unwrap_or_else(|it| state.pool.connection.end(it));
                }
                Err(ending) => connection.end(ending),
            }
        }
        if state.pool.resign(deframer) {
            self.supervisor.notify_one();
        }
        if let Some(call) = call.take_if(|_| matches!(state.main_worker, MainWorker::Free)) {
            state.main_worker = MainWorker::Called(call);
            self.main_worker.notify_one();
        }
        self.wake_if_ended(&state);
        (state, call)
    }

    /// Writes the queued output, unless another thread is writing and so will.
    fn flush<'a>(&'a self, mut state: Locked<'a>) -> Locked<'a> {
        while let Some(output) = state.pool.begin_write() {
            drop(state);
            let written = self.transport.write_all(&output);
            drop(output);
            state = lock(&self.state);
            state.pool.end_write();
            // A peer that has closed may have sent a Hangup first. So a broken pipe is left for the
            // leader, which reads on to the real ending.
            if let Some(error) = written.err().filter(|error| error.kind() != ErrorKind::BrokenPipe)
            {
                state.pool.connection.end(Ending::Failed(cannot("write to the peer", &error)));
            }
        }
        self.wake_if_ended(&state);
        state
    }

    /// Once the connection has ended, interrupts the leader and wakes the supervisor. That happens
    /// at every change, since any may be the one that [`drain`](Self::drain) is waiting for.
    fn wake_if_ended(&self, state: &State) {
        if state.pool.connection.ending().is_some() {
            self.transport.interrupt();
            self.main_worker.notify_one();
            self.supervisor.notify_one();
        }
    }
}

impl<H: Handler> Peer<Os> for Endpoint<H> {
    fn platform(&self) -> &Os {
        &Os
    }

    fn call(&self, function: Addr, args: &[u8]) -> Result<Bytes<Os>, CallError<Os>> {
        self.check_process()?;
        let mut state = lock(&self.state);
        let ticket = state.pool.connection.begin_call(function, args)?;
        self.wait_to_the_end(state, ticket)
    }

    fn expect_explicit(&self) {
        self.update(Connection::expect_explicit_peer);
    }
}

/// Wakes one follower. Wakers run under the endpoint's lock, so none can run before the wait begins.
struct Follower(Condvar);

impl Wake for Follower {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}

fn cannot(attempt: &str, error: &io::Error) -> Text<Os> {
    Text::new(&Os, format_args!("cannot {attempt}: {error}"))
}
