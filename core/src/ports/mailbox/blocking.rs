//! Running an exchange to its end on the calling thread, by polling.

use core::future;
use core::pin::pin;
use core::task::{Context, Poll, Waker};

use super::server::{MIN_POLL_INTERVAL, Task, future_size_of};
use super::{DeviceError, Exchange, Handler, StallError};
use crate::platform::{Doorbell, Platform};
use crate::ports::Handled;

/// Offers `exchange` to `handler`, and waits for the outcome with [`block_on`].
///
/// The handler is run through a `Task`, as in a server, so that its future is polled from only one
/// place in the program. With two, the compiler would inline it in neither, which would slow every
/// request.
#[allow(unsafe_code, reason = "starts a task")]
pub fn block_on_handler<H: Handler>(
    exchange: &mut Exchange<'_>,
    platform: &impl Platform,
    doorbell: &impl Doorbell,
    handler: &H,
) -> Result<Handled, DeviceError> {
    let (task, mut new) =
        (Task::new(platform, future_size_of::<H>())?, Some(Exchange { ..*exchange }));
    let work = future::poll_fn(|_| match new.take() {
        // SAFETY: the task is new and has room, and is dropped before this function returns.
        Some(new) => unsafe { task.start(handler, new) },
        None => task.resume(),
    });
    Ok(block_on(exchange, doorbell, async |_| work.await)?)
}

/// Runs `work` to its end. Whenever it is pending, this spins and then polls with short sleeps on
/// `doorbell`.
///
/// It fails if the peer is gone, or on a server, if the wave does not take its turn within the
/// [timeout](super::Limits::patience). The exchange cannot be continued after that.
pub fn block_on<'a, T>(
    exchange: &mut Exchange<'a>,
    doorbell: &impl Doorbell,
    work: impl AsyncFnOnce(&mut Exchange<'a>) -> T,
) -> Result<T, StallError> {
    let (context, port_state, port) = (exchange.context, exchange.port_state, exchange.port);
    let mut work = pin!(work(exchange));
    loop {
        if let Poll::Ready(value) = work.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return Ok(value);
        }
        let state = port_state.get();
        if !state.waits_for_peer {
            doorbell.wait(MIN_POLL_INTERVAL);
        } else if !doorbell.spin(|| context.owns(port, state.flag)) {
            let deadline = doorbell.now().saturating_add(context.limits.stall_timeout);
            loop {
                // The flag is checked after this, since the peer may have answered just before it
                // went.
                let is_last_check = doorbell.peer_is_gone() || doorbell.now() >= deadline;
                if context.owns(port, state.flag) {
                    break;
                } else if is_last_check {
                    return Err(StallError);
                }
                doorbell.wait(MIN_POLL_INTERVAL);
            }
        }
    }
}
