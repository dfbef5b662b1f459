//! Remote procedure calls over shared memory, between one server and many clients.
//!
//! A [`Port`] is a pair of single-producer, single-consumer ring buffers in a shared [`Region`], one
//! for each direction. A [`Client`] holds one end of a port, and a [`Server`] the other end of any
//! number of them. A port can also be a plain byte stream in each direction, with a [`Sender`] and
//! a [`Receiver`] at both ends.
//!
//! A side that has nothing to do sleeps on a [`Doorbell`](crate::platform::Doorbell). *A ring* is
//! one of the buffers, and *to ring* a doorbell is to wake the side that sleeps on it.
//!
//! The peer is not trusted. Every byte is copied out of shared memory before it is checked, unless
//! the caller asks to read it [in place](InPlace). A peer that breaks the protocol ends its own port and no other.
//!
//! A build for a target without an operating system saves space by leaving out two optimizations:
//! loans, and the cache line that a short call shares with its reply.

// How a call travels:
//
// 1. `Client::call` (client/call.rs) takes a ticket, the id that the reply will repeat
//    (client/pending.rs). `Writer::publish` (wire/writer.rs) copies the request into the ring, or
//    `publish_in_line` into the call line, and
//    rings the server's doorbell only if the server has said that it is asleep (wait.rs).
// 2. `Server::serve` (server/mod.rs) is spinning or sleeping in `Deadline::wait_for` (wait.rs),
//    until its `PortTable` (server/port_table.rs) finds a port that has work.
// 3. `ServerPort::serve` (server/port.rs) takes the record from its `Reader` (wire/reader.rs),
//    copies it to its `Inbox` (wire/message.rs), and offers a `Request` to each handler in turn.
// 4. `Request::reply` (server/handler.rs) calls the port's `Outbox` (server/outbox.rs), which
//    publishes the reply in the call line or the other ring, or queues it if that ring is full.
//    Publishing wakes the client in the same way as in step 1.
// 5. `Client::finish_call` has been in `Deadline::wait_for` too. It copies the reply to the
//    client's `Inbox` and recognizes the ticket, and `call` returns a reference to that copy.
//
// While a client makes one short call after another, `ServerPort::answer_or_check` does steps 3 and 4
// within the spin of step 2, and `Request::reply` stores straight into the call line.
//
// wire/mod.rs describes the ring buffer itself.

pub(crate) mod client;
mod error;
mod in_place;
pub(crate) mod server;
mod stream;
#[cfg(all(test, not(loom)))]
mod tests;
pub(super) mod wait;
mod wire;

pub use client::{Client, Reply, Ticket};
pub use error::{Refusal, RingError, Violation};
pub use in_place::{InPlace, Room};
pub use server::{ClientId, Deferred, Handler, Request, Server};
pub use stream::{Receiver, Sender};
pub use wire::{LayoutError, Limits, Port, Region, Word};
