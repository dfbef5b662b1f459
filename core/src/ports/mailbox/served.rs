//! One image's ports, and the exchanges that are open on them.
//!
//! A task's future borrows from places that no lifetime can name. These rules keep them valid:
//!
//! - T1. The link, the image and the handlers are boxed, and are only ever borrowed shared.
//! - T2. A task is dropped before its link, and a link before its mailbox.
//! - T3. The server drops every [`Served`] before its [`Crew`], its count of buffered bytes and
//!   its log.

#![allow(unsafe_code, reason = "a parked exchange outlives the call that began it")]

use core::mem;
use core::sync::atomic::AtomicUsize;
use core::task::Poll;

use super::exchange::{Link, State};
use super::layout::Side;
use super::scan::{Bitmap, Scan};
use super::task::{AnyHandler, Task};
use super::{DeviceError, EventKind, Exchange, Limits, Log, Mailbox};
use crate::collections::{Boxed, List};
use crate::platform::{Image, Platform};
use crate::ports::{Chain, Handled};

/// The handlers, and what they need in order to run.
pub(super) struct Crew<P: Platform> {
    pub(super) platform: P,
    pub(super) handlers: Chain<Boxed<dyn AnyHandler, P>>,
    /// The bytes in the largest handler's future.
    pub(super) room: usize,
    /// A task without a future.
    pub(super) spare: Option<Boxed<Task<P>, P>>,
    /// A request had to be left where it was, for want of memory.
    pub(super) is_starved: bool,
    /// Something has happened after which a signal's count cannot be trusted.
    pub(super) has_doubts: bool,
}

impl<P: Platform> Crew<P> {
    #[inline]
    fn take_task(&mut self) -> Option<Boxed<Task<P>, P>> {
        let spare = self.spare.take().filter(|task| task.room() >= self.room);
        let task = spare.or_else(|| Task::new(&self.platform, self.room).ok());
        self.is_starved |= task.is_none();
        task
    }
}

/// A mailbox in a server's care. The order of the fields is that of T2.
pub(super) struct Served<P: Platform, I: Image> {
    pub(super) ports: Ports<P>,
    pub(super) mailbox: Mailbox<P, I>,
}

pub(super) struct Ports<P: Platform> {
    /// For each port, the exchange that is pending on it.
    parked: List<Option<Boxed<Task<P>, P>>, P>,
    pub(super) open: usize,
    /// The parked exchanges that wait for something other than their wave.
    restless: Bitmap<P>,
    has_restless: bool,
    scan: Scan<P>,
    /// Rings of the signal that have been dealt with, and are still in its count.
    pub(super) owed: i64,
    link: Boxed<Link<'static>, P>,
}

impl<P: Platform> Ports<P> {
    /// # Safety
    ///
    /// T2 and T3: the mailbox, the count, the log and every crew's handlers outlive the result.
    pub(super) unsafe fn new(
        platform: &P,
        mailbox: &Mailbox<P, impl Image>,
        limits: Limits,
        buffered: &AtomicUsize,
        log: &Log<'_>,
    ) -> Result<Self, DeviceError> {
        let (buffer, image) = (mailbox.buffer()?, Some((mailbox.id(), mailbox.image().device())));
        let link = Link { buffer, side: Side::Server, limits, buffered, log, image };
        // SAFETY: the caller's promise, and T1.
        let link = unsafe { mem::transmute::<Link<'_>, Link<'static>>(link) };
        let ports = buffer.geometry.ports;
        Ok(Self {
            parked: List::from_fn(platform, ports, |_| None)?,
            open: 0,
            restless: Bitmap::new(platform, ports)?,
            has_restless: false,
            scan: Scan::new(platform, ports)?,
            owed: 0,
            link: Boxed::new(platform, link)?,
        })
    }

    /// Gives every port a turn. Returns whether any exchange moved.
    #[inline]
    pub(super) fn lap(&mut self, crew: &mut Crew<P>) -> bool {
        let mut has_moved = false;
        let theirs = self.link.buffer.flags(Side::Client);
        while let Some(ports) = self.scan.next(theirs) {
            ports.for_each(|port| has_moved |= self.visit(port, crew));
        }
        if self.has_restless {
            has_moved |= self.resume_restless(crew);
        }
        has_moved
    }

    #[inline]
    fn visit(&mut self, port: usize, crew: &mut Crew<P>) -> bool {
        // The header and the packet are two cache misses, which can overlap.
        self.link.buffer.prefetch(port);
        let flag = self.scan.flags.get(port);
        if !self.link.owns(port, flag) {
            return false;
        }
        let has_moved = if self.open > 0 && self.parked[port].is_some() {
            !self.restless.get(port) && self.resume(port, crew)
        } else {
            self.begin(port, flag, crew)
        };
        if has_moved {
            self.scan.recent = port;
        }
        has_moved
    }

    #[inline]
    fn begin(&mut self, port: usize, flag: bool, crew: &mut Crew<P>) -> bool {
        let Some(task) = crew.take_task() else { return false };
        let (link, turn) = (&*self.link, &task.turn);
        let (opcode, lanes) = link.buffer.header(port);
        turn.set(State::opened(flag));
        task.opcode.set(opcode);

        let mut outcome = Poll::Ready(Handled::No);
        let _ = crew.handlers.offer(|handler| {
            // SAFETY: the last handler's future has ended, the task has room for any, and T1 to T3.
            outcome =
                unsafe { task.start(&**handler, Exchange { link, turn, port, opcode, lanes }) };
            // One that declines after it has used the port has spoilt the request for the others.
            let declined = outcome == Poll::Ready(Handled::No) && turn.get() == State::opened(flag);
            if declined { Handled::No } else { Handled::Yes }
        });
        self.park_or_close(port, task, outcome, crew);
        true
    }

    fn resume(&mut self, port: usize, crew: &mut Crew<P>) -> bool {
        let Some(task) = self.parked[port].take() else { return false };
        self.open -= 1;
        self.restless.set(port, false);
        let (before, outcome) = (task.turn.get(), task.resume());
        let has_moved = outcome.is_ready() || task.turn.get() != before;
        self.park_or_close(port, task, outcome, crew);
        has_moved
    }

    #[cold]
    fn resume_restless(&mut self, crew: &mut Crew<P>) -> bool {
        let (mut has_moved, mut start) = (false, 0);
        self.has_restless = false;
        while let Some(port) = self.restless.next(start) {
            has_moved |= self.resume(port, crew);
            start = port + 1;
        }
        has_moved
    }

    #[inline]
    fn park_or_close(
        &mut self,
        port: usize,
        task: Boxed<Task<P>, P>,
        outcome: Poll<Handled>,
        crew: &mut Crew<P>,
    ) {
        let Poll::Ready(handled) = outcome else {
            let state = task.turn.get();
            self.scan.flags.set(port, state.flag);
            self.restless.set(port, !state.waits);
            self.has_restless |= !state.waits;
            self.parked[port] = Some(task);
            self.open += 1;
            return;
        };
        if handled == Handled::No {
            // The rest of the request, if there is more, will look like new ones that never rang.
            crew.has_doubts = true;
            self.link.report(task.opcode.get(), EventKind::Unhandled);
        }
        if task.turn.get().owns {
            self.link.hand_over(port, &task.turn);
        }
        self.scan.flags.set(port, task.turn.get().flag);
        self.owed += 1;
        task.is_awaited.set(false);
        crew.spare = Some(task);
    }

    fn tasks(&self) -> impl Iterator<Item = &Task<P>> {
        self.parked.iter().flatten().take(self.open).map(|task| &**task)
    }

    /// Marks the exchanges that are open now.
    pub(super) fn await_open(&self) {
        self.tasks().for_each(|task| task.is_awaited.set(true));
    }

    /// Whether one of those is open still.
    pub(super) fn is_awaited(&self) -> bool {
        self.tasks().any(|task| task.is_awaited.get())
    }

    /// Drops the exchanges that are open, and returns how many rings that leaves owed in all.
    pub(super) fn abandon(self) -> i64 {
        self.tasks().for_each(|task| self.link.report(task.opcode.get(), EventKind::Abandoned));
        self.owed + self.open as i64
    }
}
