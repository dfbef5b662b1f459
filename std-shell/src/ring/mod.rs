//! Calls between threads and processes over shared memory.

mod doorbell;
mod handshake;
mod memory;
mod spin;
mod stream;

pub(crate) use stream::RingStream;
