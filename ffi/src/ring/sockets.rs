//! Ports that are handed over on Unix sockets.

use core::ffi::c_int;
use std::os::fd::OwnedFd;

use jitport::Os;

use super::client::jitport_ring_client;
use super::ordering::TO_SERVER;
use super::server::jitport_ring_server;
use super::socket_ends::ClientEnd;
use crate::arguments::{output, required};
use crate::descriptor::unix_socket;
use crate::owned::into_handle;
use crate::status::*;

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
        Os::unchecked_for_races(|| {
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
