//! One side of a connection, shared among threads.
//!
//! Handing a call to another thread costs more than most calls do. So the thread that reads a call
//! runs it, and the thread that waits for a result reads it. The right to read is a *baton*:
//!
//! D1. A thread holds the baton only to read. It puts it down before anything else that may block:
//!     running a call, writing, or sleeping.
//! D2. Whoever finishes a call or waits for a result picks the baton up, if it is down.
//! D3. The *supervisor* looks at the baton now and then. If it is down and has hardly moved, the
//!     supervisor sends a worker for it. So no call holds up another for more than two looks.
//! D4. The supervisor stops looking only while the baton is held, and putting it down wakes it.
//! D5. One thread at a time writes. The others leave their output for it, and go on.
//! D6. Output is left unwritten only by a thread about to run a call that has already arrived. If
//!     that call blocks, the worker of D3 writes it.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::sync::{Arc, Weak};
use std::task::{Poll, Wake, Waker};
use std::time::{Duration, Instant};

use jitport_core::connection::{
    CallError, Connection, Deframer, Ending, Event, IncomingCall, Limits, Peer, Reply, ReplyError,
    Ticket,
};
use jitport_core::platform::{Addr, PlatformError};
use jitport_core::{Bytes, Text};

use super::Transport;
use super::threads::{
    Condvar, Mask, Mutex, MutexGuard, forks, lock, prepare_for_code, run_on_worker, wait,
};
use crate::Os;

const READ_BUFFER_LEN: usize = 128 * 1024;

/// Results are gathered up to this length while more calls are at hand.
const BATCH_LEN: usize = 4096;

/// How long the supervisor waits, and how few turns of the baton in that time count as a stall.
#[derive(Clone, Copy)]
struct Look {
    after: Duration,
    stalled_below: u64,
}

/// Calls that take over about 100 µs gain from running side by side.
const USUAL_LOOK: Look = Look { after: Duration::from_millis(1), stalled_below: 8 };

/// Calls that block tend to come in crowds.
const LOOK_AFTER_STALL: Look = Look { after: Duration::from_micros(100), stalled_below: 2 };

/// What runs the peer's calls.
pub(crate) trait Handler: Send + Sync + Sized + 'static {
    /// Whether the calls are JIT'd code. It gets the signal mask of the thread that made the
    /// endpoint, as if that thread had called it.
    const RUNS_CODE: bool = true;

    /// Runs one call, on a worker and with no lock held. It must not unwind.
    fn serve(endpoint: &Endpoint<Self>, call: &IncomingCall<Os>) -> Reply<Os>;

    /// Undoes what `serve` has left on this worker for the sake of the next call. A worker skips
    /// it between calls only while some thread still waits for a result.
    fn rest() {}
}

pub(crate) struct Endpoint<H> {
    pub(crate) handler: H,
    pub(crate) transport: Box<dyn Transport>,
    state: Mutex<State>,
    supervisor: Condvar,
    this: Weak<Self>,
    forks: u32,
    mask: Mask,
}

struct State {
    connection: Connection<Os>,
    /// The baton, while it is down.
    baton: Option<Deframer<Os>>,
    /// How often the baton has been put down.
    turns: u64,
    /// The executor's Setup, until the controller takes it.
    setup: Option<Bytes<Os>>,
    /// Threads asleep until a result comes.
    sleepers: usize,
    writing: bool,
    /// One entry for each worker that is on its way, with the call that it is to run.
    handed_over: VecDeque<Option<IncomingCall<Os>>>,
    supervisor_asleep: bool,
}

type Locked<'a> = MutexGuard<'a, State>;

impl<H: Handler> Endpoint<H> {
    /// Nothing is served until a thread calls [`supervise`](Self::supervise).
    pub(crate) fn new(
        side: fn(&Os, Limits) -> Connection<Os>,
        limits: Limits,
        transport: Box<dyn Transport>,
        handler: H,
    ) -> Result<Arc<Self>, PlatformError> {
        let state = Mutex::new(State {
            connection: side(&Os, limits),
            baton: Some(Deframer::new(&Os, READ_BUFFER_LEN, limits)?),
            turns: 0,
            setup: None,
            sleepers: 0,
            writing: false,
            handed_over: VecDeque::new(),
            supervisor_asleep: false,
        });
        let supervisor = Condvar::new();
        Ok(Arc::new_cyclic(|this| Self {
            handler,
            transport,
            state,
            supervisor,
            this: this.clone(),
            forks: forks(),
            mask: Mask::current(),
        }))
    }

    pub(crate) fn shared(&self) -> Arc<Self> {
        self.this.upgrade().expect("an endpoint is only ever in an `Arc`")
    }

    /// Fails in the child of a `fork`, which shares the transport with its parent and must leave
    /// the endpoint alone.
    pub(crate) fn check_process(&self) -> Result<(), CallError<Os>> {
        if forks() == self.forks {
            return Ok(());
        }
        let text = Text::new(&Os, "the connection belongs to the parent of this forked process");
        Err(CallError::Ended(Ending::Failed(text)))
    }

    /// Changes the connection, and writes what that queued.
    pub(crate) fn send<R>(&self, change: impl FnOnce(&mut Connection<Os>) -> R) -> R {
        let mut state = lock(&self.state);
        let outcome = change(&mut state.connection);
        drop(self.flush(state));
        outcome
    }

    /// Changes the connection without blocking. If that ends it, a worker writes the last output.
    pub(crate) fn update<R>(&self, change: impl FnOnce(&mut Connection<Os>) -> R) -> R {
        let mut state = lock(&self.state);
        let outcome = change(&mut state.connection);
        self.notice_end(&state);
        outcome
    }

    /// Reads the executor's first message, before any other thread uses the endpoint.
    pub(crate) fn read_setup(&self) -> Result<Bytes<Os>, Ending<Os>> {
        let (mut state, _) = self.read(lock(&self.state), |_, _| true);
        state
            .setup
            .take()
            .ok_or_else(|| state.connection.ending().cloned().unwrap_or(Ending::Closed))
    }

    /// Reads the controller's first message, before any other thread uses the endpoint. So a
    /// connection that is never used starts no thread.
    pub(crate) fn read_first_call(&self) {
        drop(self.read_and_hand_over(lock(&self.state)));
    }

    /// Waits for the result of a call.
    pub(crate) fn wait(&self, ticket: Ticket) -> Result<Bytes<Os>, CallError<Os>> {
        self.check_process()?;
        self.wait_locked(lock(&self.state), ticket)
    }

    fn wait_locked<'a>(
        &'a self,
        mut state: Locked<'a>,
        mut ticket: Ticket,
    ) -> Result<Bytes<Os>, CallError<Os>> {
        loop {
            state = self.flush(state);
            let mut answer = state.connection.poll_result(&mut ticket, None);
            let mut call = None;
            if answer.is_pending() {
                (state, call) = self.read(state, |state, _| {
                    answer = state.connection.poll_result(&mut ticket, None);
                    answer.is_ready()
                });
            }
            // A call must not run on top of this one, whose caller may hold what it needs.
            if call.is_some() || (answer.is_ready() && state.sleepers > 0 && state.baton.is_some())
            {
                state = self.send_worker(state, call).0;
            }
            if answer.is_pending() {
                let sleeper = Arc::new(Sleeper(Condvar::new()));
                let waker = Waker::from(Arc::clone(&sleeper));
                answer = state.connection.poll_result(&mut ticket, Some(&waker));
                if answer.is_pending() {
                    state.sleepers += 1;
                    state = wait(&sleeper.0, state, None);
                    state.sleepers -= 1;
                }
            }
            if let Poll::Ready(answer) = answer {
                return answer;
            }
        }
    }

    /// Keeps the baton moving until the connection ends.
    pub(crate) fn supervise(&self) -> Ending<Os> {
        let mut state = lock(&self.state);
        let mut look = USUAL_LOOK;
        loop {
            if let Some(ending) = state.connection.ending() {
                return ending.clone();
            }
            let before = state.turns;
            state = wait(&self.supervisor, state, Some(look.after));
            let turns = state.turns - before;
            if state.connection.ending().is_some() || !state.handed_over.is_empty() {
                continue;
            }
            if state.baton.is_some() && turns < look.stalled_below {
                state = match self.send_worker(state, None) {
                    (state, Ok(())) => state,
                    (state, Err(_)) => self.read_and_hand_over(state),
                };
                look = LOOK_AFTER_STALL;
                continue;
            }
            look = USUAL_LOOK;
            state.supervisor_asleep = turns == 0;
            while state.supervisor_asleep && state.connection.ending().is_none() {
                state = wait(&self.supervisor, state, None);
            }
        }
    }

    /// After the end, waits up to `grace` for the calls that are running and for their results to
    /// be written. Returns how many still run.
    pub(crate) fn drain(&self, grace: Duration) -> usize {
        let mut state = lock(&self.state);
        if state.connection.output_len() > 0 {
            state = self.send_worker(state, None).0;
        }
        let start = Instant::now();
        while state.connection.running_calls() + state.connection.output_len() > 0 || state.writing
        {
            let Some(left) = grace.checked_sub(start.elapsed()) else { break };
            state = wait(&self.supervisor, state, Some(left));
        }
        state.connection.running_calls()
    }

    /// Has a worker run `call`, if there is one, and then look for the baton. If no worker can be
    /// had, the call fails.
    fn send_worker<'a>(
        &'a self,
        mut state: Locked<'a>,
        call: Option<IncomingCall<Os>>,
    ) -> (Locked<'a>, io::Result<()>) {
        state.handed_over.push_back(call);
        drop(state);
        let this = self.shared();
        let started = run_on_worker(move || this.work());
        let mut state = lock(&self.state);
        if let Err(error) = &started
            && let Some(call) = state.handed_over.pop_back().flatten()
        {
            // Its result type is unknown, so it may be one whose failure cannot be told.
            let failure = ReplyError::OfVoidFunction(cannot("start a thread for a call", error));
            state.connection.finish_call(call, &Err(failure));
            state = self.flush(state);
        }
        (state, started)
    }

    /// Reads on this thread up to the next call, and sends a worker for that.
    fn read_and_hand_over<'a>(&'a self, state: Locked<'a>) -> Locked<'a> {
        match self.read(self.flush(state), |_, _| false) {
            (state, None) => state,
            (state, call) => self.send_worker(state, call).0,
        }
    }

    /// Runs calls for as long as this thread keeps finding the baton.
    fn work(&self) {
        let mut state = lock(&self.state);
        let mut call = state.handed_over.pop_front().flatten();
        let mut code_mask = H::RUNS_CODE.then_some(&self.mask);
        loop {
            if let Some(call) = call {
                drop(state);
                code_mask.take().into_iter().for_each(prepare_for_code);
                let reply = H::serve(self, &call);
                state = lock(&self.state);
                state.connection.finish_call(call, &reply);
                if state.sleepers == 0 {
                    H::rest();
                }
            }
            let more_at_hand = state.baton.as_ref().is_some_and(Deframer::has_call);
            if !more_at_hand || state.connection.output_len() >= BATCH_LEN {
                state = self.flush(state);
            }
            // The one thread that was waiting will read its next result sooner by itself.
            (state, call) = self.read(state, |state, woke| {
                H::rest();
                woke && state.sleepers == 1
            });
            if call.is_none() {
                drop(self.flush(state));
                return H::rest();
            }
        }
    }

    /// If the baton is down, reads up to the next call, or until `enough` says so after a result.
    /// That is told whether the result woke a thread and was the last thing buffered.
    fn read<'a>(
        &'a self,
        mut state: Locked<'a>,
        mut enough: impl FnMut(&mut State, bool) -> bool,
    ) -> (Locked<'a>, Option<IncomingCall<Os>>) {
        let Some(mut baton) = state.baton.take() else { return (state, None) };
        let mut call = None;
        while call.is_none() && state.connection.ending().is_none() {
            match baton.next_frame().map(|frame| frame.map(|it| state.connection.handle_frame(it)))
            {
                Ok(Some(Event::Call(incoming))) => call = Some(incoming),
                Ok(Some(Event::Answered(waker))) => {
                    let woke = waker.map(Waker::wake).is_some();
                    if enough(&mut state, woke && baton.is_empty()) {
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
                    let len = self.transport.read(baton.space());
                    state = lock(&self.state);
                    let len =
                        len.map_err(|error| Ending::Failed(cannot("read from the peer", &error)));
                    len.and_then(|len| baton.advance(len))
                        .unwrap_or_else(|it| state.connection.end(it));
                }
                Err(ending) => state.connection.end(ending),
            }
        }
        state.baton = Some(baton);
        state.turns += 1;
        if std::mem::take(&mut state.supervisor_asleep) {
            self.supervisor.notify_one();
        }
        self.notice_end(&state);
        (state, call)
    }

    /// Writes the queued output, unless another thread is writing and so will.
    fn flush<'a>(&'a self, mut state: Locked<'a>) -> Locked<'a> {
        while !state.writing && state.connection.output_len() > 0 {
            state.writing = true;
            let output = state.connection.take_output();
            drop(state);
            let written = self.transport.write_all(&output);
            drop(output);
            state = lock(&self.state);
            state.writing = false;
            // A peer may go with calls unanswered. What it sent last says whether it meant to.
            if let Some(error) = written.err().filter(|error| error.kind() != ErrorKind::BrokenPipe)
            {
                state.connection.end(Ending::Failed(cannot("write to the peer", &error)));
            }
        }
        self.notice_end(&state);
        state
    }

    /// After the end no one reads, and the supervisor hears of every change, since any may be the
    /// last that it awaits.
    fn notice_end(&self, state: &State) {
        if state.connection.ending().is_some() {
            self.transport.interrupt();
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
        let ticket = state.connection.begin_call(function, args)?;
        self.wait_locked(state, ticket)
    }

    fn expect_explicit(&self) {
        self.update(Connection::expect_explicit_peer);
    }
}

/// Wakes a thread that waits on the endpoint's lock. Wakers run under that lock, so none is early.
struct Sleeper(Condvar);

impl Wake for Sleeper {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}

fn cannot(attempt: &str, error: &io::Error) -> Text<Os> {
    Text::new(&Os, format_args!("cannot {attempt}: {error}"))
}
