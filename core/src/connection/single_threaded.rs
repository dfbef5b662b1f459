//! The dispatcher for hosts without threads.

#![allow(unsafe_code, reason = "serving a controller trusts it")]

use core::cell::RefCell;
use core::fmt::Display;
use core::task::Poll;

use super::{CallError, Connection, Deframer, Ending, Event, Limits, Outcome, Peer, Services};
use crate::platform::{Addr, Platform, PlatformError};
use crate::{Bytes, Text};

/// Larger frames do not pass through the buffer, so it need only suit the small ones.
const BUFFER_LEN: usize = 1024;

/// A byte stream to the controller, such as a serial line.
pub trait Channel {
    /// Why the stream failed.
    type Error: Display;

    /// Waits for at least one byte, and returns how many it read. Zero is the end of the stream.
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, Self::Error>;

    /// Writes all of `bytes`.
    fn write_all(&mut self, bytes: &[u8]) -> Result<(), Self::Error>;
}

/// Serves one controller on the calling thread.
///
/// While a call waits for the controller, the controller's further calls run on top of it, on the
/// same stack. So calls nest, as deep as [`Limits::concurrent_calls`] allows, but one that waits
/// for anything else holds up all the others.
pub struct SingleThreaded<'a, P: Platform, C> {
    services: &'a Services<P>,
    /// Never borrowed while a call runs.
    link: RefCell<Link<P, C>>,
}

struct Link<P: Platform, C> {
    channel: C,
    deframer: Deframer<P>,
    connection: Connection<P>,
}

impl<'a, P: Platform, C: Channel> SingleThreaded<'a, P, C> {
    /// Serves the controller at the other end of `channel` until the connection ends, and then
    /// shuts the services down.
    ///
    /// # Safety
    ///
    /// The controller is trusted with this machine, and its code calls back on this thread only.
    pub unsafe fn serve(
        services: &'a Services<P>,
        triple: &str,
        channel: C,
        limits: Limits,
    ) -> Result<Outcome<P>, PlatformError> {
        let platform = services.platform();
        let deframer = Deframer::new(platform, BUFFER_LEN, limits)?;
        let link = Link { channel, deframer, connection: Connection::executor(platform, limits) };
        let this = Self { services, link: RefCell::new(link) };
        this.link.borrow_mut().connection.send_setup(&services.setup(triple, &this));
        let ending = loop {
            this.step();
            if let Some(ending) = this.link.borrow().connection.ending() {
                break ending.clone();
            }
        };
        this.link.borrow_mut().flush(platform);
        Ok(services.shutdown(ending, 0, &this))
    }

    /// Sends what is queued, and deals with one frame.
    fn step(&self) {
        let event = self.link.borrow_mut().next_event(self.platform());
        if let Event::Call(call) = event {
            // SAFETY: `self` exists only inside `serve`, whose caller trusts the controller.
            let reply = unsafe { self.services.call(call.function(), call.args(), self) };
            self.link.borrow_mut().connection.finish_call(call, &reply);
        }
    }
}

impl<P: Platform, C: Channel> Peer<P> for SingleThreaded<'_, P, C> {
    fn platform(&self) -> &P {
        self.services.platform()
    }

    fn call(&self, function: Addr, args: &[u8]) -> Result<Bytes<P>, CallError<P>> {
        let mut ticket = self.link.borrow_mut().connection.begin_call(function, args)?;
        loop {
            self.step();
            let mut link = self.link.borrow_mut();
            if let Poll::Ready(answer) = link.connection.poll_result(&mut ticket, None) {
                // The controller may be waiting for a nested call that has just finished.
                link.flush(self.platform());
                return answer;
            }
        }
    }

    fn expect_explicit(&self) {
        self.link.borrow_mut().connection.expect_explicit_peer();
    }
}

impl<P: Platform, C: Channel> Link<P, C> {
    fn flush(&mut self, platform: &P) {
        if self.connection.output_len() > 0
            && let Err(error) = self.channel.write_all(&self.connection.take_output())
        {
            self.connection.end(Ending::Failed(Text::new(platform, error)));
        }
    }

    fn next_event(&mut self, platform: &P) -> Event<P> {
        self.flush(platform);
        while self.connection.ending().is_none() {
            let read = match self.deframer.next_frame() {
                Ok(Some(frame)) => return self.connection.handle_frame(frame),
                Ok(None) => match self.channel.read(self.deframer.space()) {
                    Ok(len) => self.deframer.advance(len),
                    Err(error) => Err(Ending::Failed(Text::new(platform, error))),
                },
                Err(ending) => Err(ending),
            };
            read.unwrap_or_else(|ending| self.connection.end(ending));
        }
        Event::Ended
    }
}
