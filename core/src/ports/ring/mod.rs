//! Sequence-numbered rings: requests, replies and one-way messages between a server and its clients.
//!
//! A [`Port`] is a pair of rings in a shared [`Region`], with one client at one end. A [`Server`]
//! holds the other end of any number of ports. A port can also be a plain byte stream in each
//! direction, with a [`Sender`] and a [`Receiver`] at both ends.
//!
//! Nothing that a peer writes is believed. Every byte is copied out before it is looked at, and
//! what breaks the protocol ends that port and no other.

mod client;
mod client_id;
mod deferred;
mod error;
mod flights;
mod handler;
mod layout;
mod message;
mod outbox;
mod reader;
mod record;
mod seat;
mod seating;
pub(crate) mod server;
mod stream;
#[cfg(all(test, not(loom)))]
mod tests;
mod writer;

use super::copy;

pub use client::{Client, Reply};
pub use client_id::ClientId;
pub use deferred::Deferred;
pub use error::{Refusal, RingError, Violation};
pub use flights::Ticket;
pub use handler::{Handler, Request};
pub use layout::{LayoutError, Limits, Port, Region, Word};
pub use server::Server;
pub use stream::{Receiver, Sender};
