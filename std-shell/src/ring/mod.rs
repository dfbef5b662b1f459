//! Calls between threads and processes over shared memory. Each side spins briefly for the other,
//! and then sleeps.
//!
//! ```
//! use jitport::ring::{Handled, Options, Request, Server, Wait};
//!
//! const SHOUT: u32 = 1;
//!
//! let mut server = Server::new(Options::new())?;
//! server.register(|request: &mut Request| match request.opcode() {
//!     SHOUT => {
//!         request.reply(&request.bytes().to_ascii_uppercase());
//!         Handled::Yes
//!     }
//!     _ => Handled::No,
//! })?;
//! let (mut client, handle) = (server.client()?, server.handle());
//! let thread = std::thread::spawn(move || server.run());
//!
//! assert_eq!(client.call(SHOUT, b"hello", Wait::Forever)?, b"HELLO");
//!
//! handle.stop();
//! thread.join().unwrap();
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | The client is in | The server calls | The client calls |
//! |---|---|---|
//! | another thread | [`Server::client`] or [`Handle::client`] | |
//! | a child process | [`Server::attach`] with one end of a socket pair | [`Client::over`] with the other |
//! | any process | [`Server::listen`] | [`Client::connect`] |
//!
//! Neither side trusts the other. A peer that dies or writes garbage ends its own port and no other.
//!
//! # Resources
//!
//! The shared memory has no name, so nothing is left in `/dev/shm`. A port takes memory as it is
//! first written. Each side also keeps a buffer of up to twice the longest message that it has
//! received, and frees a buffer of over 4 MiB when a short message comes. Only memory limits the
//! number of requests that are in flight or deferred.
//!
//! Idle clients do not slow the server's sleeping and waking. It looks at them all only every 250
//! ms, and when a [`Deferred`] is dropped. Each port adds one system call to a `fork`.
//!
//! Each descriptor is checked before it is used or closed, so a file that has taken its number is
//! left alone. None of them has the number 0, 1 or 2.

// The protocol is in `jitport_core::ports::ring`, whose mod.rs follows a call from `Client::call` to
// the handler and back. This module gives it memory and doorbells (wire/), and wraps its types:
//
// - `Client::call` (client.rs) checks for a fork, and calls the core's client.
// - `Server::run` (server/mod.rs) calls the core's `Server::serve` in a loop.
// - The server sleeps in `epoll_wait` (`Poller::wait`, server/poller.rs). A client wakes it by
//   writing a byte to the port's socket (`FutexDoorbell::ring`, wire/doorbell.rs).
// - A client sleeps on a futex in the port's memory (`FutexDoorbell::wait`). The server wakes it
//   through that futex (`PortDoorbell::ring`, server/poller.rs).

mod awaiting;
mod client;
mod server;
mod stream;
mod threads;
mod wire;

pub use awaiting::AsyncClient;
pub use client::Client;
pub use jitport_core::ports::ring::{
    ClientId, Deferred, Handler, InPlace, Refusal, Reply, Request, RingError, Room, Ticket,
    Violation,
};
pub use jitport_core::ports::{ChainFullError, Handled, Wait};
pub use server::{Handle, Options, Server};
pub use stream::RingStream;
pub use wire::credentials::Credentials;
