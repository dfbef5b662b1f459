//! Exchanges for code that is not `async`.

use std::ops::Deref;
use std::time::Duration;
use std::{fmt, thread};

use jitport_core::internal::mailbox::block_on;

use crate::clock::now;
use crate::device::{Doorbell, Exchange, Handled, Handler, Mask, Packet, StallError, TooLongError};
use crate::spin::Spinner;

/// Makes a [`Handler`] of a function that blocks.
///
/// While it waits for its wave no other port is served, so a wave that stalls holds up all the
/// others, for as long as the [timeout](super::Options::patience). A handler that only receives one
/// packet and answers it never waits.
pub fn blocking(
    handle: impl Fn(&mut Blocking<'_, '_>) -> Result<Handled, StallError> + Send + Sync + 'static,
) -> impl Handler + Send + Sync + 'static {
    async move |exchange: &mut Exchange<'_>| {
        handle(&mut Blocking::new(exchange, PollingDoorbell::default())).unwrap_or_else(|stalled| {
            exchange.complain(stalled);
            Handled::Yes
        })
    }
}

/// An [`Exchange`] whose operations block, and fail if the other side stalls or is gone. The
/// exchange cannot be continued after a failure, so return the error.
pub struct Blocking<'e, 'a> {
    exchange: &'e mut Exchange<'a>,
    doorbell: PollingDoorbell<'e>,
}

impl<'e, 'a> Blocking<'e, 'a> {
    pub(crate) fn new(exchange: &'e mut Exchange<'a>, doorbell: PollingDoorbell<'e>) -> Self {
        Self { exchange, doorbell }
    }

    /// [`Exchange::recv`].
    pub fn recv(&mut self, each: impl FnMut(usize, Packet)) -> Result<(), StallError> {
        self.run(async |exchange| exchange.recv(each).await)
    }

    /// [`Exchange::send`].
    pub fn send(&mut self, each: impl FnMut(usize) -> Packet) -> Result<(), StallError> {
        self.run(async |exchange| exchange.send(each).await)
    }

    /// [`Exchange::recv_and_send`].
    pub fn recv_and_send(
        &mut self,
        edit: impl FnMut(usize, &mut Packet),
    ) -> Result<(), StallError> {
        self.run(async |exchange| exchange.recv_and_send(edit).await)
    }

    /// [`Exchange::recv_stream`].
    pub fn recv_stream(&mut self, each: impl FnMut(usize, &[u8])) -> Result<Mask, StallError> {
        self.run(async |exchange| exchange.recv_stream(each).await)
    }

    /// [`Exchange::recv_bytes`].
    pub fn recv_bytes(&mut self) -> Result<Vec<Result<Vec<u8>, TooLongError>>, StallError> {
        self.run(async |exchange| exchange.recv_bytes().await)
    }

    /// [`Exchange::send_stream`].
    pub fn send_stream<'b>(&mut self, bytes: impl Fn(usize) -> &'b [u8]) -> Result<(), StallError> {
        self.run(async |exchange| exchange.send_stream(bytes).await)
    }

    fn run<T>(&mut self, work: impl AsyncFnOnce(&mut Exchange<'a>) -> T) -> Result<T, StallError> {
        block_on(self.exchange, &self.doorbell, work)
    }
}

impl<'a> Deref for Blocking<'_, 'a> {
    type Target = Exchange<'a>;

    fn deref(&self) -> &Exchange<'a> {
        self.exchange
    }
}

impl fmt::Debug for Blocking<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.exchange.fmt(f)
    }
}

/// A [`Doorbell`] that only spins and sleeps. The protocol has no wake-ups between the turns of one
/// exchange, so the side that waits has to poll.
#[derive(Default)]
pub(crate) struct PollingDoorbell<'a> {
    spinner: Spinner,
    peer_is_gone: Option<&'a (dyn Fn() -> bool + Sync)>,
}

impl<'a> PollingDoorbell<'a> {
    pub(crate) fn until(peer_is_gone: &'a (dyn Fn() -> bool + Sync)) -> Self {
        Self { spinner: Spinner::default(), peer_is_gone: Some(peer_is_gone) }
    }
}

impl Doorbell for PollingDoorbell<'_> {
    fn ring(&self) {}

    fn wait(&self, timeout: Duration) {
        thread::sleep(timeout);
    }

    fn now(&self) -> Duration {
        now()
    }

    fn spin(&self, ready: impl FnMut() -> bool) -> bool {
        self.spinner.spin(ready)
    }

    fn peer_is_gone(&self) -> bool {
        self.peer_is_gone.is_some_and(|is_gone| is_gone())
    }
}
