//! Running an exchange on a thread that has nothing else to do.

use core::future;
use core::pin::pin;
use core::task::{Context, Poll, Waker};

use super::rest::SHORTEST_NAP;
use super::task::{Task, room_for};
use super::{DeviceError, Exchange, Handler, StallError};
use crate::platform::{Doorbell, Platform};
use crate::ports::Handled;

impl Exchange<'_> {
    /// Offers the exchange to `handler`, and [blocks on](Self::block_on) that.
    ///
    /// It goes through a task, as a server does. If the handler's future were polled in a second
    /// place, the compiler would inline it in neither, which delays every request.
    #[doc(hidden)] // For the shell, under liboffload.
    #[allow(unsafe_code, reason = "starts a task")]
    pub fn block_on_handler<H: Handler>(
        &mut self,
        platform: &impl Platform,
        doorbell: &impl Doorbell,
        handler: &H,
    ) -> Result<Handled, DeviceError> {
        let (task, mut new) = (Task::new(platform, room_for::<H>())?, Some(Exchange { ..*self }));
        let work = future::poll_fn(|_| match new.take() {
            // SAFETY: the task is new and has room, and is dropped before this function returns.
            Some(exchange) => unsafe { task.start(handler, exchange) },
            None => task.resume(),
        });
        Ok(self.block_on(doorbell, async |_| work.await)?)
    }

    /// Runs `work` to its end, spinning and then napping on `doorbell` whenever it is pending.
    ///
    /// It gives up if the peer is gone, or on a server, if the wave does not take its turn within
    /// the [patience](super::Limits::patience). The two sides are then out of step.
    #[doc(hidden)] // For the shell's `Blocking`.
    pub fn block_on<T>(
        &mut self,
        doorbell: &impl Doorbell,
        work: impl AsyncFnOnce(&mut Self) -> T,
    ) -> Result<T, StallError> {
        let (link, turn, port) = (self.link, self.turn, self.port);
        let mut work = pin!(work(self));
        loop {
            if let Poll::Ready(value) = work.as_mut().poll(&mut Context::from_waker(Waker::noop()))
            {
                return Ok(value);
            }
            let state = turn.get();
            if !state.waits {
                doorbell.wait(SHORTEST_NAP);
            } else if !doorbell.spin(|| link.owns(port, state.flag)) {
                let deadline = doorbell.now().saturating_add(link.limits.patience);
                loop {
                    // In this order, since the peer may have answered just before it went.
                    let is_last_look = doorbell.peer_is_gone() || doorbell.now() >= deadline;
                    if link.owns(port, state.flag) {
                        break;
                    } else if is_last_look {
                        return Err(StallError);
                    }
                    doorbell.wait(SHORTEST_NAP);
                }
            }
        }
    }
}
