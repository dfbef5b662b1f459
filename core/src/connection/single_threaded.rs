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
    ///
    /// # Errors
    ///
    /// Any error ends the connection.
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, Self::Error>;

    /// Writes all of `bytes`.
    ///
    /// # Errors
    ///
    /// Any error ends the connection.
    fn write_all(&mut self, bytes: &[u8]) -> Result<(), Self::Error>;
}

struct SingleThreaded<'a, P: Platform, C> {
    services: &'a Services<P>,
    /// Never borrowed while a call runs.
    state: RefCell<State<P, C>>,
}

struct State<P: Platform, C> {
    channel: C,
    deframer: Deframer<P>,
    connection: Connection<P>,
}

impl<P: Platform> Services<P> {
    /// Serves the controller at the other end of `channel` on this thread until the connection
    /// ends, and then shuts the services down and drops them.
    ///
    /// While a call waits for the controller, the controller's further calls run on top of it, on
    /// the same stack. So calls nest, as deep as [`Limits::max_calls`] allows, but one that waits
    /// for anything else holds up all the others.
    ///
    /// # Errors
    ///
    /// If there is no memory to start. Whatever happens later is in the outcome.
    ///
    /// # Panics
    ///
    /// If the channel counts more bytes than its buffer holds.
    ///
    /// # Safety
    ///
    /// The controller is trusted with this machine, and each address that was published or exported
    /// to it is what the name leads it to expect. Its code calls back on this thread only, and does
    /// not run once the connection has ended.
    pub unsafe fn serve(
        self,
        triple: &str,
        channel: impl Channel,
        limits: Limits,
    ) -> Result<Outcome<P>, PlatformError> {
        let platform = self.platform();
        let deframer = Deframer::new(platform, BUFFER_LEN, limits)?;
        let state = State { channel, deframer, connection: Connection::executor(platform, limits) };
        let this = SingleThreaded { services: &self, state: RefCell::new(state) };
        this.state.borrow_mut().connection.send_setup(&self.setup(triple, &this));
        let ending = loop {
            this.step();
            if let Some(ending) = this.state.borrow().connection.ending() {
                break ending.clone();
            }
        };
        this.state.borrow_mut().flush(platform);
        Ok(self.shutdown(ending, 0, &this))
    }
}

impl<P: Platform, C: Channel> SingleThreaded<'_, P, C> {
    /// Sends what is queued, and deals with one frame.
    fn step(&self) {
        let event = self.state.borrow_mut().next_event(self.platform());
        if let Event::Call(call) = event {
            // SAFETY: `self` exists only inside `serve`, whose caller trusts the controller.
            let reply = unsafe { self.services.call(call.function(), call.args(), self) };
            self.state.borrow_mut().connection.finish_call(call, &reply);
        }
    }
}

impl<P: Platform, C: Channel> Peer<P> for SingleThreaded<'_, P, C> {
    fn platform(&self) -> &P {
        self.services.platform()
    }

    fn call(&self, function: Addr, args: &[u8]) -> Result<Bytes<P>, CallError<P>> {
        let mut ticket = self.state.borrow_mut().connection.begin_call(function, args)?;
        loop {
            self.step();
            let mut state = self.state.borrow_mut();
            if let Poll::Ready(answer) = state.connection.poll_result(&mut ticket, None) {
                // The controller may be waiting for a nested call that has just finished.
                state.flush(self.platform());
                return answer;
            }
        }
    }

    fn expect_explicit(&self) {
        self.state.borrow_mut().connection.expect_explicit_peer();
    }
}

impl<P: Platform, C: Channel> State<P, C> {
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
