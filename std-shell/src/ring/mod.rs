//! Calls between threads and processes over shared memory: as fast as a cache line can travel, and
//! asleep when idle.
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

mod client;
mod clock;
mod descriptor;
mod doorbell;
mod fork;
mod handle;
mod handler;
mod handshake;
mod memory;
mod options;
mod peer;
mod poller;
mod server;
mod status;
mod stream;

pub use client::Client;
pub use handle::Handle;
pub use jitport_core::ports::ring::{
    ClientId, Deferred, Handler, Refusal, Reply, Request, RingError, Ticket, Violation,
};
pub use jitport_core::ports::{ChainFullError, Handled, Wait};
pub use options::{Credentials, Options};
pub use server::Server;
pub use stream::RingStream;
