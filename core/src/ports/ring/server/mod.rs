//! The server: one thread that serves many ports in round robin, and never waits for one client.
//!
//! [`Server::serve`] waits until the [`PortTable`] finds a port that has work, and gives that port
//! a *turn*, in which `ServerPort::serve` handles a bounded number of records. The table favours
//! the ports that were served last, so every [`FULL_SCAN_AFTER`] records all ports get a turn.

mod deferred;
mod handler;
mod outbox;
mod port;
mod port_table;

use core::task::Waker;
use core::time::Duration;
use core::{fmt, mem};

pub use self::deferred::Deferred;
use self::handler::{Answers, at_most_once};
pub use self::handler::{Handler, Request};
use self::outbox::Outbox;
use self::port::Handlers;
#[cfg(all(test, not(loom)))]
pub(super) use self::port::RECORDS_PER_TURN;
pub use self::port_table::ClientId;
use self::port_table::PortTable;
use super::wait::{Deadline, LONGEST_SLEEP, Wait, Waitable};
use super::wire::HAS_SHORTCUTS;
use super::{Port, Refusal, Region, RingError, Room};
use crate::platform::{Doorbell, Platform, PlatformError};
use crate::ports::{Chain, ChainFullError};

/// After this many records every port gets a turn, however busy the recent ones are.
pub(super) const FULL_SCAN_AFTER: u32 = 256;

/// Serves any number of ports on one thread, and never waits for any one client.
///
/// Either call [`serve`](Self::serve) in a loop, or drive it from an event loop with
/// [`poll`](Self::poll) and [`announce_sleep`](Self::announce_sleep).
///
/// Dropping it [stops](Self::stop) it, unless a handler has ever panicked: a second panic during
/// the unwinding would abort. Whoever catches such a panic calls `stop` itself.
pub struct Server<P: Platform, R: Region, D: Doorbell, H: Handler> {
    ports: PortTable<P, R, D>,
    handlers: Handlers<H>,
    waker: Waker,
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
            ports: PortTable::new(platform),
            handlers: Handlers {
                chain: Chain::new(),
                unhandled: 0,
                last_loan_len: 0,
                has_panicked: false,
            },
            waker,
            has_announced_sleep: false,
        }
    }

    /// Adds `handler` at the end of the chain.
    ///
    /// # Errors
    ///
    /// If there are 32 handlers already.
    pub fn register(&mut self, handler: H) -> Result<(), ChainFullError> {
        self.handlers.chain.push(handler)
    }

    /// Serves the client at the other end of `port`. The server rings `doorbell` to wake that
    /// client, and never waits on it.
    ///
    /// # Errors
    ///
    /// If the platform has no memory. The client finds the port closed.
    pub fn attach(&mut self, port: Port<R>, doorbell: D) -> Result<ClientId, PlatformError> {
        let client = self.ports.add(port, doorbell, self.waker.clone())?;
        self.handlers.chain.iter_mut().for_each(|handler| handler.attached(client));
        Ok(client)
    }

    /// Handles what `client` had sent, and frees its port. Call it on learning that it has died.
    pub fn hang_up(&mut self, client: ClientId) {
        if let Some(port) = self.ports.by_client(client) {
            let why = match port.drain(&mut self.handlers) {
                RingError::Closed if !port.client_has_closed() => RingError::PeerGone,
                why => why,
            };
            self.detach(client.slot as usize, why);
        }
    }

    /// How many clients are attached.
    pub fn clients(&self) -> usize {
        self.ports.len()
    }

    /// How many messages no handler has known. For a one-way message there is no other sign.
    pub fn unhandled(&self) -> u64 {
        self.handlers.unhandled
    }

    /// Answers a deferred request with bytes, or fails it with a code. If its client has gone,
    /// this does nothing.
    pub fn answer(&mut self, request: Deferred, outcome: Result<&[u8], u32>) {
        self.answer_with(request, |outbox, ticket| match outcome {
            Ok(bytes) => outbox.reply(ticket, bytes),
            Err(code) => outbox.refuse(ticket, Refusal::Failed(code)),
        });
    }

    /// Answers a deferred request as [`Request::reply_in_place`] does. If its client has gone, `fill`
    /// is not called.
    pub fn answer_in_place(
        &mut self,
        request: Deferred,
        len: usize,
        fill: impl FnOnce(&mut Room<'_>),
    ) {
        self.answer_with(request, |outbox, ticket| {
            outbox.reply_in_place(ticket, len, &mut at_most_once(fill));
        });
    }

    /// If `send` panics, `request` is dropped, and so fails.
    fn answer_with(&mut self, request: Deferred, send: impl FnOnce(&mut Outbox<P, R, D>, u32)) {
        let client = request.client;
        // If it is another server's, dropping it tells that one.
        let Some(port) = self.ports.by_client(client) else { return };
        send(&mut port.outbox, request.ticket);
        request.mark_answered();
        port.outbox.fail_dropped();
        if let Err(why) = port.outbox.check() {
            self.detach(client.slot as usize, why);
        }
        // The port may now be waiting for room.
        self.ports.wake(client.slot as usize);
    }

    /// Waits until a port has work, and gives it a turn.
    ///
    /// The server sleeps on `doorbell`, so ringing any client's doorbell must end a wait on this
    /// one.
    ///
    /// # Errors
    ///
    /// Only if the wait ends first. Handlers learn what becomes of clients.
    #[inline]
    pub fn serve(&mut self, doorbell: &impl Doorbell, wait: Wait) -> Result<(), RingError> {
        self.withdraw_sleep();
        if self.ports.records_since_scan >= FULL_SCAN_AFTER && self.poll() {
            return Ok(());
        }
        if wait == Wait::Never {
            return if self.poll() { Ok(()) } else { Err(RingError::WouldBlock) };
        }
        if HAS_SHORTCUTS && self.handlers.last_loan_len > 0 {
            doorbell.note_long_message(mem::take(&mut self.handlers.last_loan_len));
        }
        if HAS_SHORTCUTS {
            Deadline::new(wait)
                .wait_for(&mut Answering(&mut self.ports, &mut self.handlers), doorbell)?;
        } else {
            Deadline::new(wait).wait_for(&mut self.ports, doorbell)?;
        }
        let slot = self.ports.last_checked();
        self.give_turn(slot);
        if let Some(port) = self.ports.get(slot) {
            port.back_off_if_caught_up();
        }
        Ok(())
    }

    /// Gives a turn to every port that has work, and returns whether any had.
    pub fn poll(&mut self) -> bool {
        self.withdraw_sleep();
        let mut any = false;
        for slot in self.ports.slots() {
            if self.ports.check_slot(slot) {
                self.give_turn(slot);
                any = true;
            }
        }
        self.ports.records_since_scan = 0;
        any
    }

    /// Asks every client to ring the doorbell when it sends. Returns the longest that the caller may
    /// now sleep before it calls [`poll`](Self::poll), which is zero if there is work.
    ///
    /// Call it last before the sleep, after any [`attach`](Self::attach) or
    /// [`answer`](Self::answer).
    pub fn announce_sleep(&mut self) -> Duration {
        self.has_announced_sleep = self.ports.announce_sleep();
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
        let mut deadline = Deadline::new(wait);
        loop {
            self.begin_closing();
            if self.clients() == 0 {
                return Ok(());
            }
            deadline.wait_for(&mut self.ports, doorbell)?;
        }
    }

    /// Turns every client away, handles each message that was sent with success, and frees the
    /// ports, without waiting. New ones may be attached afterwards.
    ///
    /// Replies that do not fit a client's ring are dropped, and requests that are still deferred
    /// get none.
    pub fn stop(&mut self) {
        self.begin_closing();
        for slot in self.ports.slots() {
            if let Some(port) = self.ports.get(slot) {
                let why = port.drain(&mut self.handlers);
                self.detach(slot, why);
            }
        }
    }

    /// Makes every client's later sends fail, and serves until each port has ended or is waiting
    /// for its client to read replies.
    fn begin_closing(&mut self) {
        self.ports.iter_mut().for_each(|port| port.begin_closing());
        // A closing port yields no more than a ring's worth of records, so this ends.
        while self.poll() {}
    }

    /// Undoes `announce_sleep`, so that the clients stop ringing.
    #[inline]
    fn withdraw_sleep(&mut self) {
        if mem::take(&mut self.has_announced_sleep) {
            self.ports.set_asleep(false);
        }
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn give_turn(&mut self, slot: usize) {
        let Some(port) = self.ports.wake(slot) else { return };
        match port.serve(&mut self.handlers) {
            Ok(records) => {
                self.ports.records_since_scan += records.max(1);
                self.ports.note_served(slot);
            }
            Err(why) => self.detach(slot, why),
        }
    }

    #[cold]
    fn detach(&mut self, slot: usize, why: RingError) {
        if let Some(client) = self.ports.remove(slot).map(|port| port.client) {
            // The flag stays set only if a handler panics.
            let had_panicked = mem::replace(&mut self.handlers.has_panicked, true);
            self.handlers.chain.iter_mut().for_each(|handler| handler.detached(client, why));
            self.handlers.has_panicked = had_panicked;
        }
    }
}

impl<P: Platform, R: Region, D: Doorbell, H: Handler> Drop for Server<P, R, D, H> {
    fn drop(&mut self) {
        if !self.handlers.has_panicked {
            self.stop();
        }
    }
}

impl<P: Platform, R: Region, D: Doorbell, H: Handler> fmt::Debug for Server<P, R, D, H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("clients", &self.ports.len()).finish_non_exhaustive()
    }
}

/// Waits as the ports do, and while it spins answers a short call as soon as it finds one.
struct Answering<'a, P: Platform, R: Region, D: Doorbell, H>(
    &'a mut PortTable<P, R, D>,
    &'a mut Handlers<H>,
);

impl<P: Platform, R: Region, D: Doorbell, H: Handler> Waitable for Answering<'_, P, R, D, H> {
    #[inline(always)]
    fn quick_check(&mut self) -> bool {
        self.0.check_some(
            #[inline(always)]
            |port| port.answer_or_check(self.1),
        )
    }

    fn is_ready(&mut self) -> bool {
        self.0.is_ready()
    }

    fn set_asleep(&mut self, asleep: bool) {
        self.0.set_asleep(asleep);
    }

    fn note_asleep(&mut self) {
        self.0.note_asleep();
    }
}

/// The doorbell that `client` was attached with, unless it has gone. The shell keeps a client's
/// socket there.
pub fn doorbell<P: Platform, R: Region, D: Doorbell, H: Handler>(
    server: &mut Server<P, R, D, H>,
    client: ClientId,
) -> Option<&D> {
    server.ports.by_client(client).map(|port| &port.outbox.doorbell)
}

/// Gives a turn to `client`, which has rung a doorbell that [says so](Doorbell::says_who_rang).
pub fn rang<P: Platform, R: Region, D: Doorbell, H: Handler>(
    server: &mut Server<P, R, D, H>,
    client: ClientId,
) {
    if server.ports.by_client(client).is_some() {
        server.give_turn(client.slot as usize);
    }
}

/// Like [`Server::poll`], for the ports whose clients have not been asked to ring.
pub fn poll_awake<P: Platform, R: Region, D: Doorbell, H: Handler>(
    server: &mut Server<P, R, D, H>,
) {
    let mut cursor = server.ports.first_awake();
    while let Some(slot) = server.ports.next_awake(&mut cursor) {
        if server.ports.check_slot(slot) {
            server.give_turn(slot);
        }
    }
    server.ports.records_since_scan = 0;
}

/// Makes every client's later sends fail, and handles what it can without waiting. The ports stay
/// attached until the server next serves, so that the shell can still send the answers that those
/// handlers have queued on a `Handle`.
pub fn handle_remaining<P: Platform, R: Region, D: Doorbell, H: Handler>(
    server: &mut Server<P, R, D, H>,
) {
    server.ports.iter_mut().for_each(|port| port.begin_closing());
    for slot in server.ports.slots() {
        server.ports.wake(slot);
        while let Some(port) = server.ports.get(slot) {
            match port.serve(&mut server.handlers) {
                Ok(0) | Err(RingError::Closed) => break,
                Ok(_) => {}
                Err(why) => server.detach(slot, why),
            }
        }
    }
}
