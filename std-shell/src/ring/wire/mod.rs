//! What a port is made of on Linux. Clients, servers and streams all use this.
//!
//! A port is a sealed memory file ([`memory`]), which one side sends to the other over a Unix
//! socket ([`handshake`]). The socket stays open, to tell of the peer's death ([`peer`]). A side
//! that sleeps is woken through that socket, or through a futex in the file ([`doorbell`]).
//! [`fork`] stops a forked child from using any of it.

pub(super) mod credentials;
pub(super) mod doorbell;
pub(super) mod fork;
pub(super) mod handshake;
mod in_use;
pub(super) mod interrupt;
pub(super) mod memory;
pub(super) mod peer;
