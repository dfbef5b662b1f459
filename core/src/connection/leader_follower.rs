//! The policy of a dispatcher with threads: a leader/follower pool.
//!
//! One thread at a time, the *leader*, reads from the peer. Handing a message to another thread
//! costs more than most calls do, so the leader resigns and runs the call itself, and a thread that
//! waits for a result leads if it can.
//!
//! The textbook pool wakes a new leader each time that one resigns. Here the thread that resigned
//! is expected back, so a run of short calls wakes no thread at all. A *supervisor* covers for calls
//! that turn out long: it checks the pool every millisecond, and starts a worker if there is no
//! leader and little has been read. So no call holds up another for more than two intervals.

use core::mem;
use core::time::Duration;

use super::frame::Opcode;
use super::{Connection, Deframer};
use crate::Bytes;
use crate::platform::Platform;

/// Results are gathered into one write up to this length, while more calls are buffered.
const BATCH_LEN: usize = 4096;

/// The time between two of the supervisor's checks.
#[derive(Clone, Copy, Debug)]
struct Interval {
    length: Duration,
    /// With fewer resignations than this in the interval, a pool without a leader has stalled.
    min_resignations: u64,
}

/// Calls that take over about 100 µs gain from running side by side.
const USUAL: Interval = Interval { length: Duration::from_millis(1), min_resignations: 8 };

/// A call that blocks is often followed by more that do.
const AFTER_STALL: Interval = Interval { length: Duration::from_micros(100), min_resignations: 2 };

/// Decides which thread of a leader/follower pool reads a connection, which writes, and when another
/// is needed. It has no threads or clock: a dispatcher keeps it under one lock, and does as it says.
///
/// A thread leads only to read. It [resigns](Self::resign) before it runs a call, writes or sleeps,
/// and [tries to lead](Self::try_lead) when it has finished a call or needs a result.
#[derive(Debug)]
pub struct LeaderFollower<P: Platform> {
    /// The connection that the threads share.
    pub connection: Connection<P>,
    /// The leader has it, so it is here only while there is none.
    deframer: Option<Deframer<P>>,
    is_writing: bool,
    interval: Interval,
    /// How many there have been in this interval.
    resignations: u64,
    supervisor_is_asleep: bool,
}

impl<P: Platform> LeaderFollower<P> {
    /// A pool that has no leader yet.
    pub fn new(connection: Connection<P>, deframer: Deframer<P>) -> Self {
        Self {
            connection,
            deframer: Some(deframer),
            is_writing: false,
            interval: USUAL,
            resignations: 0,
            supervisor_is_asleep: false,
        }
    }

    /// Whether some thread is reading.
    pub fn has_leader(&self) -> bool {
        self.deframer.is_none()
    }

    /// Makes this thread the leader and lends it the deframer, unless there is a leader.
    pub fn try_lead(&mut self) -> Option<Deframer<P>> {
        self.deframer.take()
    }

    /// Ends this thread's lead. Returns whether it must wake the supervisor.
    #[must_use]
    pub fn resign(&mut self, deframer: Deframer<P>) -> bool {
        self.deframer = Some(deframer);
        self.resignations += 1;
        mem::take(&mut self.supervisor_is_asleep)
    }

    /// Whether a thread that is about to lead may leave the output unwritten, because its next call
    /// has already arrived. If that call blocks, the worker that the supervisor starts writes it.
    pub fn may_delay_output(&self) -> bool {
        self.deframer.as_ref().is_some_and(Deframer::has_call)
            && self.connection.output_len() < BATCH_LEN
    }

    /// Takes the output for this thread to write, unless another is writing. After
    /// [`end_write`](Self::end_write), the writer must ask again for what others queued meanwhile.
    pub fn begin_write(&mut self) -> Option<Bytes<P>> {
        let can_write = !self.is_writing && self.connection.output_len() > 0;
        self.is_writing |= can_write;
        can_write.then(|| self.connection.take_output())
    }

    /// Notes that the output from [`begin_write`](Self::begin_write) has been written.
    pub fn end_write(&mut self) {
        self.is_writing = false;
    }

    /// Whether no call is running and all output has been written.
    pub fn is_drained(&self) -> bool {
        self.connection.running_calls() + self.connection.output_len() == 0 && !self.is_writing
    }

    /// Returns how long the supervisor should wait before [`end_interval`](Self::end_interval).
    pub fn begin_interval(&mut self) -> Duration {
        self.resignations = 0;
        self.interval.length
    }

    /// Returns whether the pool has stalled, so that the supervisor must start a worker to lead.
    #[must_use]
    pub fn end_interval(&mut self) -> bool {
        let is_stalled = !self.has_leader() && self.resignations < self.interval.min_resignations;
        self.interval = if is_stalled { AFTER_STALL } else { USUAL };
        self.supervisor_is_asleep = !is_stalled && self.resignations == 0;
        is_stalled
    }

    /// How many workers a pool that has stalled should get.
    ///
    /// A new worker waits for a CPU behind every call that is computing. If a burst of such calls got
    /// one worker at a time, what follows it, such as their cancellations, would wait for a time that
    /// is quadratic in its length. So the pool grows by half, as far as there are calls to run.
    pub fn workers_needed(&self) -> usize {
        let frames = self.deframer.iter().flat_map(Deframer::whole_frames);
        let calls = frames.filter(|&opcode| opcode == Opcode::Call);
        calls.take(self.connection.running_calls() / 2).count().max(1)
    }

    /// Whether the supervisor should sleep until it is woken, because the leader has been waiting
    /// for input all through the last interval. An idle connection then costs no CPU time.
    pub fn supervisor_may_sleep(&self) -> bool {
        self.supervisor_is_asleep && self.connection.ending().is_none()
    }
}
