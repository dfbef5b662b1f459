//! The two ends of a port that is handed over on a Unix socket.

use core::ffi::c_int;
use core::time::Duration;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use jitport::Os;
pub(super) use jitport::ring::Client as ClientEnd;
use jitport::ring::{self, Handle, Options, RingError};

use super::handler::jitport_ring_server_options;
use crate::arguments::unless_zero;
use crate::status::*;

pub(super) struct ServerEnd {
    pub(super) server: Mutex<ring::Server<'static>>,
    pub(super) handle: Handle,
    pub(super) descriptor: c_int,
}

impl ServerEnd {
    pub(super) fn new(options: jitport_ring_server_options) -> Result<Self> {
        let mut builder = unless_zero(Options::new(), options.ring_len, Options::ring_len);
        builder = unless_zero(builder, options.max_message()?, Options::max_message);
        builder = unless_zero(builder, options.max_clients, Options::max_clients);
        let mut server = ring::Server::new(builder)?;
        server.register(options).expect("a new chain has room");
        let (handle, descriptor) = (server.handle(), server.as_fd().as_raw_fd());
        Ok(Self { server: Mutex::new(server), handle, descriptor })
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, ring::Server<'static>> {
        self.server.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether this is a forked child, where a thread that is gone may hold the lock.
    pub(super) fn is_inherited(&self) -> bool {
        self.handle.failure() == Some(RingError::Inherited)
    }

    /// Fails in a forked child, and once the server has lost a descriptor.
    pub(super) fn check(&self) -> Result {
        self.handle.failure().map_or(Ok(()), |why| Err(why.into()))
    }

    pub(super) fn run(&self) {
        self.lock().run();
    }

    pub(super) fn poll(&self) -> Option<Duration> {
        self.lock().poll()
    }

    /// Handles what has been sent, and frees the ports.
    pub(super) fn finish(&self) {
        self.lock().stop();
    }

    pub(super) fn stop(&self) {
        // The thread that runs the server may free it as soon as it hears this.
        Os::unchecked_for_races(|| self.handle.clone().stop());
    }
}
