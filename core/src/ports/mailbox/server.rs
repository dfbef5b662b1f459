//! One server for any number of images and handlers.

#![allow(unsafe_code, reason = "keeps rule T3 of `served`")]

use core::fmt;
use core::sync::atomic::AtomicUsize;
use core::time::Duration;

use super::rest::{Rest, SHORTEST_NAP, forget_rings, settle};
use super::served::{Crew, Ports, Served};
use super::task::{AnyHandler, room_for};
use super::{DeviceError, Event, Handler, ImageId, Limits, Log, Mailbox, StallError};
use crate::collections::{Boxed, List};
use crate::platform::{Doorbell, Image, Platform};
use crate::ports::Chain;

/// Serves the ports of many images from one thread, which calls [`poll`](Self::poll) until that
/// finds nothing, and then [`rest`](Self::rest).
pub struct Server<P: Platform, I: Image> {
    /// First, so that it is dropped first.
    images: List<Served<P, I>, P>,
    crew: Crew<P>,
    rest: Rest,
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
        let crew = Crew {
            platform: platform.clone(),
            handlers: Chain::new(),
            room: 0,
            spare: None,
            is_starved: false,
            has_doubts: false,
        };
        // SAFETY: the closure only coerces.
        let log = unsafe { Boxed::new(platform, log)?.unsize::<Log>(|log| log) };
        let (images, buffered) = (List::new(platform), Boxed::new(platform, AtomicUsize::new(0))?);
        Ok(Self { images, crew, rest: Rest::default(), limits, buffered, log })
    }

    /// Adds a handler, which is asked after those before it.
    ///
    /// # Errors
    ///
    /// If there are 32 handlers already, or the platform has no memory.
    pub fn register<H: Handler + 'static>(&mut self, handler: H) -> Result<(), DeviceError> {
        let handler = Boxed::new(&self.crew.platform, handler)?;
        self.crew.room = self.crew.room.max(room_for::<H>());
        // SAFETY: the closure only coerces.
        Ok(self.crew.handlers.push(unsafe { handler.unsize::<dyn AnyHandler>(|any| any) })?)
    }

    /// Serves `mailbox` from now on.
    ///
    /// # Errors
    ///
    /// If the platform has no memory. The mailbox comes back, to be dropped elsewhere.
    pub fn attach(&mut self, mailbox: Mailbox<P, I>) -> Result<(), (DeviceError, Mailbox<P, I>)> {
        let ports = self.images.reserve(1).map_err(DeviceError::from).and_then(|()| {
            // SAFETY: the fields of `Served` and of the server are dropped in that order, and
            // `detach` keeps to it.
            unsafe {
                Ports::new(&self.crew.platform, &mailbox, self.limits, &self.buffered, &*self.log)
            }
        });
        match ports {
            Ok(ports) => self.images.push(Served { ports, mailbox }).expect("there is room"),
            Err(error) => return Err((error, mailbox)),
        }
        self.rest.has_worked = true;
        Ok(())
    }

    /// Stops serving an image, and drops the exchanges that it has open. [`drain`](Self::drain) it
    /// first.
    ///
    /// # Errors
    ///
    /// If this server does not have the image.
    pub fn detach(&mut self, image: ImageId) -> Result<Mailbox<P, I>, DeviceError> {
        let position = self.images.iter().position(|served| served.mailbox.id() == image);
        self.images[position.ok_or(DeviceError::NotAttached)?..].rotate_left(1);
        let Served { mailbox, ports } = self.images.pop().ok_or(DeviceError::NotAttached)?;
        forget_rings(&self.images, &mailbox, ports.abandon());
        let device = mailbox.image().device();
        self.crew.handlers.iter_mut().for_each(|handler| (**handler).detached(image, device));
        Ok(mailbox)
    }

    /// Gives every port of every image a turn, and never waits. Returns whether any exchange moved.
    #[inline]
    pub fn poll(&mut self) -> bool {
        let mut has_moved = false;
        for served in self.images.iter_mut() {
            has_moved |= served.ports.lap(&mut self.crew);
        }
        self.rest.has_worked |= has_moved;
        has_moved
    }

    /// Waits until there may be work.
    ///
    /// If one signal tells of every image's work, this calls `sleep` to wait on the signal of the
    /// given image for the given time. `sleep` returns whether the host rang it meanwhile, to end the
    /// wait. Otherwise this naps on `doorbell`, and with no images, waits on it without end.
    pub fn rest(&mut self, doorbell: &impl Doorbell, sleep: impl FnOnce(&I, Duration) -> bool) {
        self.rest.take(&mut self.images, &mut self.crew, doorbell, sleep);
    }

    /// Serves until every request that `image`, or else any image, had begun to send is finished.
    ///
    /// Meanwhile it serves all the others too, and naps on `doorbell`.
    ///
    /// # Errors
    ///
    /// If that takes longer than the [patience](Limits::patience).
    pub fn drain(
        &mut self,
        image: Option<ImageId>,
        doorbell: &impl Doorbell,
    ) -> Result<(), StallError> {
        let deadline = doorbell.now().saturating_add(self.limits.patience);
        let mut outcome = Ok(());
        // A port can hold one more request, behind an exchange that the wave has finished.
        for _ in 0..2 {
            while !self.poll_all_requests() && outcome.is_ok() {
                outcome = nap_until(deadline, doorbell);
            }
            self.chosen(image).for_each(Ports::await_open);
            while self.chosen(image).any(Ports::is_awaited) && outcome.is_ok() {
                if doorbell.spin(|| self.poll()) || self.poll() {
                    outcome = if doorbell.now() < deadline { Ok(()) } else { Err(StallError) };
                } else {
                    outcome = nap_until(deadline, doorbell);
                }
            }
        }
        settle(&mut self.images, &mut self.crew);
        outcome
    }

    /// Polls, and returns whether there was memory for every request that it found.
    fn poll_all_requests(&mut self) -> bool {
        self.crew.is_starved = false;
        self.poll();
        !self.crew.is_starved
    }

    fn chosen(&self, image: Option<ImageId>) -> impl Iterator<Item = &Ports<P>> {
        let is_chosen =
            move |served: &&Served<P, I>| image.is_none_or(|id| id == served.mailbox.id());
        self.images.iter().filter(is_chosen).map(|served| &served.ports)
    }
}

fn nap_until(deadline: Duration, doorbell: &impl Doorbell) -> Result<(), StallError> {
    (doorbell.now() < deadline).then(|| doorbell.wait(SHORTEST_NAP)).ok_or(StallError)
}

impl<P: Platform, I: Image> fmt::Debug for Server<P, I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("limits", &self.limits).finish_non_exhaustive()
    }
}
