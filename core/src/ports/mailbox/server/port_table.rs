//! The server's record of one image's ports, and the exchanges that are open on them.
//!
//! An exchange that has to wait is *parked*: its future is stored under its port, and is resumed
//! when the scan finds that the server owns that port again. So the scan takes the place of wakers.
//!
//! A parked future borrows from the server itself, which no lifetime can express. Those borrows
//! stay valid because:
//!
//! - What is borrowed does not move. The port context, the image and the handlers are boxed, and
//!   are only ever borrowed shared.
//! - Borrowers are dropped first. A task is dropped before its port context, and that before its
//!   mailbox. The server drops every [`AttachedImage`] before its [`HandlerSet`], its count of
//!   buffered bytes and its log.

#![allow(unsafe_code, reason = "a parked exchange outlives the call that began it")]

use core::mem;
use core::task::Poll;

use super::Mailbox;
use super::scan::{Bitmap, Scan};
use super::task::{AnyHandler, Task};
use crate::collections::{Boxed, List};
use crate::platform::{Image, Platform};
use crate::ports::mailbox::event::Log;
use crate::ports::mailbox::wire::{PortContext, PortState, Side};
use crate::ports::mailbox::{DeviceError, EventKind, Exchange, Limits};
use crate::ports::{Chain, Handled};
use crate::sync::AtomicUsize;

/// The handlers, and what they need in order to run.
pub(super) struct HandlerSet<P: Platform> {
    pub(super) platform: P,
    pub(super) chain: Chain<Boxed<dyn AnyHandler, P>>,
    /// The bytes in the largest handler's future.
    pub(super) future_size: usize,
    /// A finished task, kept so that the next request need not allocate one.
    pub(super) spare_task: Option<Boxed<Task<P>, P>>,
    /// A request was left in its port, because no task could be allocated for it.
    pub(super) is_out_of_memory: bool,
    /// Something has happened after which a signal's count cannot be trusted.
    pub(super) count_is_suspect: bool,
}

impl<P: Platform> HandlerSet<P> {
    #[inline]
    fn take_task(&mut self) -> Option<Boxed<Task<P>, P>> {
        let spare_task = self.spare_task.take().filter(|task| task.capacity() >= self.future_size);
        let task = spare_task.or_else(|| Task::new(&self.platform, self.future_size).ok());
        self.is_out_of_memory |= task.is_none();
        task
    }
}

/// A mailbox that a server is serving. `ports` borrows from `mailbox`, so it is declared, and
/// dropped, first.
pub(super) struct AttachedImage<P: Platform, I: Image> {
    pub(super) ports: PortTable<P>,
    pub(super) mailbox: Mailbox<P, I>,
}

pub(super) struct PortTable<P: Platform> {
    /// For each port, the exchange that is pending on it.
    parked: List<Option<Boxed<Task<P>, P>>, P>,
    /// How many exchanges are parked.
    pub(super) open: usize,
    /// The ports whose parked exchanges wait for something other than their wave. The scan cannot
    /// tell when those are ready, so they are resumed on every poll.
    always_polled: Bitmap<P>,
    has_always_polled: bool,
    scan: Scan<P>,
    /// How many exchanges have been closed whose rings are still in the signal's count.
    pub(super) served_rings: i64,
    context: Boxed<PortContext<'static>, P>,
}

impl<P: Platform> PortTable<P> {
    /// # Safety
    ///
    /// The mailbox, the count, the log and the handlers that it is polled with outlive the result.
    pub(super) unsafe fn new(
        platform: &P,
        mailbox: &Mailbox<P, impl Image>,
        limits: Limits,
        buffered: &AtomicUsize,
        log: &Log<'_>,
    ) -> Result<Self, DeviceError> {
        let (buffer, image) = (mailbox.buffer()?, Some((mailbox.id(), mailbox.image().device())));
        let context = PortContext {
            buffer,
            side: Side::Server,
            limits,
            buffered: Some(buffered),
            log,
            image,
        };
        // SAFETY: the caller promises that all of it outlives the table, and it is boxed, so it
        // does not move.
        let context = unsafe { mem::transmute::<PortContext<'_>, PortContext<'static>>(context) };
        let ports = buffer.geometry.ports;
        Ok(Self {
            parked: List::from_fn(platform, ports, |_| None)?,
            open: 0,
            always_polled: Bitmap::new(platform, ports)?,
            has_always_polled: false,
            scan: Scan::new(platform, ports)?,
            served_rings: 0,
            context: Boxed::new(platform, context)?,
        })
    }

    /// Visits every port that the server owns. Returns whether any exchange made progress.
    #[inline]
    pub(super) fn poll(&mut self, handlers: &mut HandlerSet<P>) -> bool {
        let mut has_moved = false;
        let theirs = self.context.buffer.flags(Side::Client);
        while let Some(ports) = self.scan.next(theirs) {
            ports.for_each(|port| has_moved |= self.visit(port, handlers));
        }
        if self.has_always_polled {
            has_moved |= self.resume_always_polled(handlers);
        }
        has_moved
    }

    #[inline]
    fn visit(&mut self, port: usize, handlers: &mut HandlerSet<P>) -> bool {
        // Reading the header and the packet takes two cache misses. Prefetching overlaps them.
        self.context.buffer.prefetch(port);
        let flag = self.scan.flags.get(port);
        if !self.context.owns(port, flag) {
            return false;
        }
        let has_moved = if self.open > 0 && self.parked[port].is_some() {
            !self.always_polled.get(port) && self.resume(port, handlers)
        } else {
            self.begin(port, flag, handlers)
        };
        if has_moved {
            self.scan.last_busy = port;
        }
        has_moved
    }

    #[inline]
    fn begin(&mut self, port: usize, flag: bool, handlers: &mut HandlerSet<P>) -> bool {
        let Some(task) = handlers.take_task() else { return false };
        let (context, port_state) = (&*self.context, &task.port_state);
        let (opcode, lanes) = context.buffer.header(port);
        port_state.set(PortState::opened(flag));
        task.opcode.set(opcode);

        let mut outcome = Poll::Ready(Handled::No);
        let _ = handlers.chain.offer(|handler| {
            // SAFETY: the previous handler's future has ended, and the task is large enough for any
            // handler's. What the future borrows outlives it, as the top of this file explains.
            outcome = unsafe {
                task.start(&**handler, Exchange { context, port_state, port, opcode, lanes })
            };
            // If a handler declines after it has used the port, no other can take the request.
            let declined =
                outcome == Poll::Ready(Handled::No) && port_state.get() == PortState::opened(flag);
            if declined { Handled::No } else { Handled::Yes }
        });
        self.park_or_close(port, task, outcome, handlers);
        true
    }

    fn resume(&mut self, port: usize, handlers: &mut HandlerSet<P>) -> bool {
        let Some(task) = self.parked[port].take() else { return false };
        self.open -= 1;
        self.always_polled.set(port, false);
        let (before, outcome) = (task.port_state.get(), task.resume());
        let has_moved = outcome.is_ready() || task.port_state.get() != before;
        self.park_or_close(port, task, outcome, handlers);
        has_moved
    }

    #[cold]
    fn resume_always_polled(&mut self, handlers: &mut HandlerSet<P>) -> bool {
        let (mut has_moved, mut start) = (false, 0);
        self.has_always_polled = false;
        while let Some(port) = self.always_polled.next(start) {
            has_moved |= self.resume(port, handlers);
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
        handlers: &mut HandlerSet<P>,
    ) {
        let Poll::Ready(handled) = outcome else {
            let state = task.port_state.get();
            self.scan.flags.set(port, state.flag);
            self.always_polled.set(port, !state.waits_for_peer);
            self.has_always_polled |= !state.waits_for_peer;
            self.parked[port] = Some(task);
            self.open += 1;
            return;
        };
        if handled == Handled::No {
            // Any further packets of this request will look like new requests that did not ring.
            handlers.count_is_suspect = true;
            self.context.report(task.opcode.get(), EventKind::Unhandled);
        }
        if task.port_state.get().owns {
            self.context.hand_over(port, &task.port_state);
        }
        self.scan.flags.set(port, task.port_state.get().flag);
        self.served_rings += 1;
        task.blocks_drain.set(false);
        handlers.spare_task = Some(task);
    }

    fn tasks(&self) -> impl Iterator<Item = &Task<P>> {
        self.parked.iter().flatten().take(self.open).map(|task| &**task)
    }

    /// Marks the exchanges that are open now as those that a drain must wait for.
    pub(super) fn mark_for_drain(&self) {
        self.tasks().for_each(|task| task.blocks_drain.set(true));
    }

    /// Whether any marked exchange is still open.
    pub(super) fn blocks_drain(&self) -> bool {
        self.tasks().any(|task| task.blocks_drain.get())
    }

    /// Drops the open exchanges. Returns how many of this image's rings are still in the count.
    pub(super) fn abandon(self) -> i64 {
        self.tasks().for_each(|task| self.context.report(task.opcode.get(), EventKind::Abandoned));
        self.served_rings + self.open as i64
    }
}
