//! The side of many ports that answers.

use core::task::Waker;
use core::time::Duration;
use core::{fmt, mem};

use super::handler::Answers;
use super::layout::{Port, Region};
use super::seat::Dispatch;
use super::seating::Seating;
use super::{ClientId, Deferred, Handler, Refusal, RingError};
use crate::platform::{Doorbell, Platform, PlatformError};
use crate::ports::wait::{Awaited, LONGEST_SLEEP, Patience};
use crate::ports::{Chain, ChainFullError, Wait};

/// After this many records every port gets a turn, however busy the recent ones are.
pub(super) const SWEEP_AFTER: u32 = 256;

/// Serves any number of ports on one thread, and never waits for any one client.
///
/// Either call [`serve`](Self::serve) in a loop, or drive it from an event loop with
/// [`poll`](Self::poll) and [`announce_sleep`](Self::announce_sleep).
///
/// Dropping it [stops](Self::stop) it, unless a handler has ever panicked: a second panic during
/// the unwinding would abort. Whoever catches such a panic calls `stop` itself.
pub struct Server<P: Platform, R: Region, D: Doorbell, H: Handler> {
    seating: Seating<P, R, D>,
    dispatch: Dispatch<H>,
    waker: Waker,
    records_since_sweep: u32,
    has_announced_sleep: bool,
}

impl<P: Platform, R: Region, D: Doorbell, H: Handler> Server<P, R, D, H> {
    /// A server without clients or handlers. Copies of messages take their memory from `platform`.
    ///
    /// While it sleeps, it notices a dropped [`Deferred`] within 250 ms.
    pub fn new(platform: &P) -> Self {
        Self::with_waker(platform, Waker::noop().clone())
    }

    /// Like [`new`](Self::new). A [`Deferred`] that is dropped uses `waker` to end the server's
    /// sleep, and may do so after the server is gone.
    pub fn with_waker(platform: &P, waker: Waker) -> Self {
        Self {
            seating: Seating::new(platform),
            dispatch: Dispatch { chain: Chain::new(), unhandled: 0, has_panicked: false },
            waker,
            records_since_sweep: 0,
            has_announced_sleep: false,
        }
    }

    /// Adds `handler` at the end of the chain.
    ///
    /// # Errors
    ///
    /// If there are 32 handlers already.
    pub fn register(&mut self, handler: H) -> Result<(), ChainFullError> {
        self.dispatch.chain.push(handler)
    }

    /// Serves the client at the other end of `port`. The server only ever rings `doorbell`.
    ///
    /// # Errors
    ///
    /// If the platform has no memory. The client finds the port closed.
    pub fn attach(&mut self, port: Port<R>, doorbell: D) -> Result<ClientId, PlatformError> {
        let client = self.seating.add(port, doorbell, self.waker.clone())?;
        self.dispatch.chain.iter_mut().for_each(|handler| handler.attached(client));
        Ok(client)
    }

    /// The host has learned that `client` is gone. Handles what it had sent, and frees its port.
    pub fn hang_up(&mut self, client: ClientId) {
        if let Some(seat) = self.seating.of(client) {
            let why = match seat.drain(&mut self.dispatch) {
                RingError::Closed if !seat.client_has_closed() => RingError::PeerGone,
                why => why,
            };
            self.detach(client.slot as usize, why);
        }
    }

    /// How many clients are attached.
    pub fn clients(&self) -> usize {
        self.seating.taken()
    }

    /// How many messages no handler has known. For a one-way message there is no other sign.
    pub fn unhandled(&self) -> u64 {
        self.dispatch.unhandled
    }

    /// Answers a deferred request with bytes, or fails it with a code. If its client has gone,
    /// this does nothing.
    pub fn answer(&mut self, request: Deferred, outcome: Result<&[u8], u32>) {
        let client = request.client;
        // If it is another server's, dropping it tells that one.
        let Some(seat) = self.seating.of(client) else { return };
        seat.outbox.answer(request.ticket, outcome.map_err(Refusal::Failed));
        request.settle();
        seat.outbox.fail_dropped();
        if let Err(why) = seat.outbox.check() {
            self.detach(client.slot as usize, why);
        }
    }

    /// Waits until a port has work, and gives it a turn. Every client's ring must reach `doorbell`.
    ///
    /// # Errors
    ///
    /// Only if the wait ends first. Handlers learn what becomes of clients.
    #[inline]
    pub fn serve(&mut self, doorbell: &impl Doorbell, wait: Wait) -> Result<(), RingError> {
        self.wake();
        if self.records_since_sweep >= SWEEP_AFTER && self.poll() {
            return Ok(());
        }
        if wait == Wait::Never {
            return if self.poll() { Ok(()) } else { Err(RingError::WouldBlock) };
        }
        Patience::new(wait).wait_for(&mut self.seating, doorbell)?;
        let slot = self.seating.found();
        self.give_turn(slot);
        if let Some(seat) = self.seating.at(slot) {
            seat.give_head_start();
        }
        Ok(())
    }

    /// Gives a turn to every port that has work, and returns whether any had.
    pub fn poll(&mut self) -> bool {
        self.wake();
        let mut any = false;
        for slot in self.seating.slots() {
            if self.seating.look_at(slot) {
                self.give_turn(slot);
                any = true;
            }
        }
        self.records_since_sweep = 0;
        any
    }

    /// Asks every client to ring. Returns how long the caller may now sleep if none does, before it
    /// calls [`poll`](Self::poll): not at all, if there is work.
    ///
    /// Call it last before the sleep, after any [`attach`](Self::attach) or
    /// [`answer`](Self::answer).
    pub fn announce_sleep(&mut self) -> Duration {
        self.has_announced_sleep = self.seating.announce_sleep();
        if self.has_announced_sleep { LONGEST_SLEEP } else { Duration::ZERO }
    }

    /// Turns every client away, and serves until each has been sent all its replies.
    ///
    /// That takes a wait only for a client whose replies do not fit its ring.
    ///
    /// # Errors
    ///
    /// If the wait ends first. Call this again, or give up on those replies with
    /// [`stop`](Self::stop).
    pub fn wind_down(&mut self, doorbell: &impl Doorbell, wait: Wait) -> Result<(), RingError> {
        let mut patience = Patience::new(wait);
        loop {
            self.close_gates();
            if self.clients() == 0 {
                return Ok(());
            }
            patience.wait_for(&mut self.seating, doorbell)?;
        }
    }

    /// Turns every client away, handles each message that was sent with success, and frees the
    /// ports, without waiting. New ones may be attached afterwards.
    ///
    /// Replies that do not fit a client's ring are dropped, and requests that are still deferred
    /// get none.
    pub fn stop(&mut self) {
        self.close_gates();
        for slot in self.seating.slots() {
            if let Some(seat) = self.seating.at(slot) {
                let why = seat.drain(&mut self.dispatch);
                self.detach(slot, why);
            }
        }
    }

    /// Turns every client away, and serves as far as the clients have read their replies.
    fn close_gates(&mut self) {
        self.seating.iter_mut().for_each(|seat| seat.begin_closing());
        // A closing port yields no more than a ring's worth of records, so this ends.
        while self.poll() {}
    }

    #[inline]
    fn wake(&mut self) {
        if mem::take(&mut self.has_announced_sleep) {
            self.seating.set_asleep(false);
        }
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn give_turn(&mut self, slot: usize) {
        let Some(seat) = self.seating.at(slot) else { return };
        match seat.serve(&mut self.dispatch) {
            Ok(records) => {
                self.records_since_sweep += records.max(1);
                self.seating.note_served(slot);
            }
            Err(why) => self.detach(slot, why),
        }
    }

    #[cold]
    fn detach(&mut self, slot: usize, why: RingError) {
        if let Some(client) = self.seating.remove(slot).map(|seat| seat.client) {
            let had_panicked = mem::replace(&mut self.dispatch.has_panicked, true);
            self.dispatch.chain.iter_mut().for_each(|handler| handler.detached(client, why));
            self.dispatch.has_panicked = had_panicked;
        }
    }
}

impl<P: Platform, R: Region, D: Doorbell, H: Handler> Drop for Server<P, R, D, H> {
    fn drop(&mut self) {
        if !self.dispatch.has_panicked {
            self.stop();
        }
    }
}

impl<P: Platform, R: Region, D: Doorbell, H: Handler> fmt::Debug for Server<P, R, D, H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("clients", &self.seating.taken()).finish_non_exhaustive()
    }
}

/// The doorbell that `client` was attached with, unless it has gone. The shell keeps a client's
/// socket there.
pub fn doorbell<P: Platform, R: Region, D: Doorbell, H: Handler>(
    server: &mut Server<P, R, D, H>,
    client: ClientId,
) -> Option<&D> {
    server.seating.of(client).map(|seat| &seat.outbox.doorbell)
}

/// Turns every client away, and handles what it can without waiting. The ports stay open until the
/// server next serves, for the shell's handlers that answer through a queue.
pub fn handle_remaining<P: Platform, R: Region, D: Doorbell, H: Handler>(
    server: &mut Server<P, R, D, H>,
) {
    server.seating.iter_mut().for_each(|seat| seat.begin_closing());
    for slot in server.seating.slots() {
        while let Some(seat) = server.seating.at(slot) {
            match seat.serve(&mut server.dispatch) {
                Ok(0) | Err(RingError::Closed) => break,
                Ok(_) => {}
                Err(why) => server.detach(slot, why),
            }
        }
    }
}
