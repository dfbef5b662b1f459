//! With `std`: servers and clients whose ports are handed over on Unix sockets.

use core::ffi::c_int;
use core::time::Duration;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use jitport::internal;
pub(super) use jitport::ring::Client as ClientEnd;
use jitport::ring::{self, Handle, Options, RingError};

use super::client::jitport_ring_client;
use super::handler::jitport_ring_server_options;
use super::server::jitport_ring_server;
use super::tsan::TO_SERVER;
use crate::arguments::{output, required, unless_zero};
use crate::descriptor::unix_socket;
use crate::owned::into_handle;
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
        builder = unless_zero(builder, options.loan_len, Options::loan_len);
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
        internal::unchecked_for_races(|| self.handle.clone().stop());
    }
}

/// Offers a port to whoever holds the other end of a Unix socket, without waiting. A full server
/// gives both sides `JITPORT_ERROR_OVER_LIMIT`, and one that has stopped `JITPORT_ERROR_CLOSED`.
/// While it is being run, only the client learns of a refusal.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_ring_server_attach(
    server: Option<&jitport_ring_server>,
    socket: c_int,
) -> jitport_status {
    guard(|| {
        let ports = &required(server, "server")?.ports;
        TO_SERVER.release();
        // The sanitizer sees neither the lock nor the queue.
        internal::unchecked_for_races(|| {
            let socket = unix_socket(socket, "socket")?;
            match ports.server.try_lock() {
                Ok(mut server) => drop(server.attach(socket)?),
                Err(_) => ports.handle.attach(socket),
            }
            ports.check()
        })
    })
}

/// Attaches those of this user who connect to a listening Unix socket, which becomes non-blocking.
/// Call it while the server is not being run.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_ring_server_listen(
    server: Option<&jitport_ring_server>,
    listener: c_int,
) -> jitport_status {
    guard(|| {
        let (server, listener) = (required(server, "server")?, unix_socket(listener, "listener")?);
        server.hold(|ports| Ok(ports.lock().listen(OwnedFd::from(listener).into())?))
    })
}

/// The server's own descriptor, which is readable when it should be polled. After a failure it is
/// -1.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_ring_server_descriptor(
    server: Option<&jitport_ring_server>,
    descriptor: Option<&mut c_int>,
) -> jitport_status {
    guard(|| {
        let descriptor = required(descriptor, "descriptor")?;
        *descriptor = -1;
        let ports = &required(server, "server")?.ports;
        ports.check()?;
        *descriptor = ports.descriptor;
        Ok(())
    })
}

/// Takes the port that a server offers on a Unix socket. This waits for the offer, or for the
/// socket's read timeout.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_ring_client_new(
    socket: c_int,
    client: Option<&mut *mut jitport_ring_client>,
) -> jitport_status {
    guard(|| {
        let handle = output(client, "client")?;
        let client = ClientEnd::over(unix_socket(socket, "socket")?)?;
        *handle = into_handle(jitport_ring_client::new(client))?;
        Ok(())
    })
}
