//! Exchanges for code that is not `async`.

use std::ops::Deref;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;
use std::{fmt, thread};

use super::threads::{Spinner, now};
use super::{Doorbell, Exchange, Handled, Handler, Mask, Packet, StallError, TooLongError};

/// Makes a [`Handler`] of a function that blocks.
///
/// While it waits for its wave no other port is served, so a wave that stalls holds up all the
/// others, for as long as the [patience](super::Options::patience). A handler that only receives one
/// packet and answers it never waits.
pub fn blocking(
    handle: impl Fn(&mut Blocking<'_, '_>) -> Result<Handled, StallError> + Send + Sync + 'static,
) -> impl Handler + Send + Sync + 'static {
    async move |exchange: &mut Exchange<'_>| {
        handle(&mut Blocking::new(exchange, Napper::default())).unwrap_or_else(|stalled| {
            exchange.complain(stalled);
            Handled::Yes
        })
    }
}

/// An [`Exchange`] whose operations wait, and fail if the other side stalls or is gone. The two
/// sides are then out of step, so pass the error on.
pub struct Blocking<'e, 'a> {
    exchange: &'e mut Exchange<'a>,
    napper: Napper<'e>,
}

impl<'e, 'a> Blocking<'e, 'a> {
    pub(super) fn new(exchange: &'e mut Exchange<'a>, napper: Napper<'e>) -> Self {
        Self { exchange, napper }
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
        self.exchange.block_on(&self.napper, work)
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

/// The doorbell within an exchange, where the protocol has none.
#[derive(Default)]
pub(super) struct Napper<'a> {
    spinner: Spinner,
    peer_is_gone: Option<&'a AtomicBool>,
}

impl<'a> Napper<'a> {
    pub(super) fn until(peer_is_gone: &'a AtomicBool) -> Self {
        Self { spinner: Spinner::default(), peer_is_gone: Some(peer_is_gone) }
    }
}

impl Doorbell for Napper<'_> {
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
        self.peer_is_gone.is_some_and(|flag| flag.load(Acquire))
    }
}
