//! A single-threaded event loop that serves any number of images.
//!
//! Each call of `poll` scans every image's ports (`scan`), starts a handler's future for each new
//! request (`task`), and resumes the futures whose waves have answered (`port_table`). When there
//! is no work, `idle` chooses between sleeping on an interrupt and polling.

#![allow(unsafe_code, reason = "upholds the drop order that `port_table` relies on")]

mod idle;
mod mailbox;
mod port_table;
pub(super) mod scan;
mod task;

use core::fmt;
use core::time::Duration;

pub(super) use idle::MIN_POLL_INTERVAL;
use idle::{IdlePolicy, subtract_rings_of_detached, subtract_served_rings};
pub use mailbox::{ImageId, Mailbox, image_id, image_number};
use port_table::{AttachedImage, HandlerSet, PortTable};
use task::AnyHandler;
pub(super) use task::{Task, future_size_of};

use super::event::Log;
use super::{DeviceError, Event, Handler, Limits, StallError};
use crate::collections::{Boxed, List};
use crate::platform::{Doorbell, Image, Platform};
use crate::ports::Chain;
use crate::sync::AtomicUsize;

/// Serves the ports of many images from one thread, which calls [`poll`](Self::poll) until that
/// finds nothing, and then [`rest`](Self::rest).
pub struct Server<P: Platform, I: Image> {
    /// Declared first so that it is dropped first: its open exchanges borrow the other fields.
    images: List<AttachedImage<P, I>, P>,
    handlers: HandlerSet<P>,
    idle: IdlePolicy,
    limits: Limits,
    buffered: Boxed<AtomicUsize, P>,
    log: Boxed<Log<'static>, P>,
}

impl<P: Platform, I: Image> Server<P, I> {
    /// A server without images or handlers, which tells `log` what goes wrong.
    ///
    /// # Errors
    ///
    /// If the platform has no memory.
    pub fn new(
        platform: &P,
        limits: Limits,
        log: impl Fn(Event<'_>) + Sync + 'static,
    ) -> Result<Self, DeviceError> {
        let handlers = HandlerSet {
            platform: platform.clone(),
            chain: Chain::new(),
            future_size: 0,
            spare_task: None,
            is_out_of_memory: false,
            count_is_suspect: false,
        };
        // SAFETY: the closure only coerces.
        let log = unsafe { Boxed::new(platform, log)?.unsize::<Log>(|log| log) };
        let (images, buffered) = (List::new(platform), Boxed::new(platform, AtomicUsize::new(0))?);
        Ok(Self { images, handlers, idle: IdlePolicy::default(), limits, buffered, log })
    }

    /// Adds a handler, which is asked after those before it.
    ///
    /// # Errors
    ///
    /// If there are 32 handlers already, or the platform has no memory.
    pub fn register<H: Handler + 'static>(&mut self, handler: H) -> Result<(), DeviceError> {
        let handler = Boxed::new(&self.handlers.platform, handler)?;
        self.handlers.future_size = self.handlers.future_size.max(future_size_of::<H>());
        // SAFETY: the closure only coerces.
        Ok(self.handlers.chain.push(unsafe { handler.unsize::<dyn AnyHandler>(|any| any) })?)
    }

    /// Serves `mailbox` from now on.
    ///
    /// # Errors
    ///
    /// If the platform has no memory. The mailbox is returned, since it must not be dropped on the
    /// thread that serves.
    #[allow(clippy::result_large_err, reason = "boxing needs the memory that has run out")]
    pub fn attach(&mut self, mailbox: Mailbox<P, I>) -> Result<(), (DeviceError, Mailbox<P, I>)> {
        let ports = self.images.reserve(1).map_err(DeviceError::from).and_then(|()| {
            // SAFETY: a port table is dropped before its mailbox, both in `AttachedImage` and in
            // `detach`, and `images` is dropped before the handlers, `buffered` and `log`.
            unsafe {
                PortTable::new(
                    &self.handlers.platform,
                    &mailbox,
                    self.limits,
                    &self.buffered,
                    &*self.log,
                )
            }
        });
        match ports {
            Ok(ports) => self.images.push(AttachedImage { ports, mailbox }).expect("there is room"),
            Err(error) => return Err((error, mailbox)),
        }
        self.idle.has_worked = true;
        Ok(())
    }

    /// Stops serving an image, and drops the exchanges that it has open. [`drain`](Self::drain) it
    /// first.
    ///
    /// # Errors
    ///
    /// If this server does not have the image.
    pub fn detach(&mut self, image: ImageId) -> Result<Mailbox<P, I>, DeviceError> {
        let position = self.images.iter().position(|attached| attached.mailbox.id() == image);
        self.images[position.ok_or(DeviceError::NotAttached)?..].rotate_left(1);
        let AttachedImage { mailbox, ports } = self.images.pop().ok_or(DeviceError::NotAttached)?;
        subtract_rings_of_detached(&self.images, &mailbox, ports.abandon());
        let device = mailbox.image().device();
        self.handlers.chain.iter_mut().for_each(|handler| (**handler).detached(image, device));
        Ok(mailbox)
    }

    /// Scans every port of every image once, and never waits. Returns whether any exchange made
    /// progress.
    #[inline]
    pub fn poll(&mut self) -> bool {
        let mut has_moved = false;
        for attached in self.images.iter_mut() {
            has_moved |= attached.ports.poll(&mut self.handlers);
        }
        self.idle.has_worked |= has_moved;
        has_moved
    }

    /// Waits until there may be work.
    ///
    /// If all images ring one signal that can interrupt the host, this calls `sleep`, which must
    /// wait on the signal of the given image for the given time. `sleep` returns whether the host
    /// itself rang the signal to end that wait. Otherwise this sleeps briefly on `doorbell`, or
    /// with no images, until `doorbell` is rung.
    pub fn rest(&mut self, doorbell: &impl Doorbell, sleep: impl FnOnce(&I, Duration) -> bool) {
        self.idle.wait(&mut self.images, &mut self.handlers, doorbell, sleep);
    }

    /// Serves until every request that `image`, or else any image, had begun to send is finished.
    ///
    /// Meanwhile it serves the other images too, and sleeps briefly on `doorbell` between polls.
    ///
    /// # Errors
    ///
    /// If that takes longer than the [timeout](Limits::patience).
    pub fn drain(
        &mut self,
        image: Option<ImageId>,
        doorbell: &impl Doorbell,
    ) -> Result<(), StallError> {
        let deadline = doorbell.now().saturating_add(self.limits.stall_timeout);
        let mut outcome = Ok(());
        // Two rounds, because a wave may have finished its half of one exchange and already have
        // sent the next request on the same port.
        for _ in 0..2 {
            while !self.poll_all_requests() && outcome.is_ok() {
                outcome = sleep_unless_past(deadline, doorbell);
            }
            self.ports_of(image).for_each(PortTable::mark_for_drain);
            while self.ports_of(image).any(PortTable::blocks_drain) && outcome.is_ok() {
                if doorbell.spin(|| self.poll()) || self.poll() {
                    outcome = if doorbell.now() < deadline { Ok(()) } else { Err(StallError) };
                } else {
                    outcome = sleep_unless_past(deadline, doorbell);
                }
            }
        }
        subtract_served_rings(&mut self.images, &mut self.handlers);
        self.handlers.chain.iter_mut().for_each(|handler| (**handler).drained());
        outcome
    }

    /// Polls, and returns whether there was memory for every request that it found.
    fn poll_all_requests(&mut self) -> bool {
        self.handlers.is_out_of_memory = false;
        self.poll();
        !self.handlers.is_out_of_memory
    }

    fn ports_of(&self, image: Option<ImageId>) -> impl Iterator<Item = &PortTable<P>> {
        let is_selected = move |attached: &&AttachedImage<P, I>| {
            image.is_none_or(|id| id == attached.mailbox.id())
        };
        self.images.iter().filter(is_selected).map(|attached| &attached.ports)
    }
}

fn sleep_unless_past(deadline: Duration, doorbell: &impl Doorbell) -> Result<(), StallError> {
    (doorbell.now() < deadline).then(|| doorbell.wait(MIN_POLL_INTERVAL)).ok_or(StallError)
}

impl<P: Platform, I: Image> fmt::Debug for Server<P, I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("limits", &self.limits).finish_non_exhaustive()
    }
}
