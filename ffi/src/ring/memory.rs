//! Ports in memory that the caller provides.

use core::ffi::c_void;

use jitport_core::ports::ring::{Port, Word};

use super::client::jitport_ring_client;
use super::memory_ends::{ClientEnd, Region};
use super::server::jitport_ring_server;
use crate::arguments::{array, output, required};
use crate::host::HOST;
use crate::host::table::table;
use crate::owned::into_handle;
use crate::status::*;

/// # Safety
///
/// C1, for as long as the port lives.
unsafe fn region(memory: *mut c_void, len: usize) -> Result<Region> {
    if !memory.cast::<Word>().is_aligned() {
        return Err(Failure::invalid("memory is not aligned to 4"));
    }
    // SAFETY: the caller's promise.
    unsafe { array(memory.cast(), len / size_of::<Word>(), "memory") }
}

/// Lays out a port for one client in `memory`, which is best aligned to 64 and must outlive the
/// server. It takes two rings and 256 bytes. Call it while the server is not being run. A full
/// server gives `JITPORT_ERROR_OVER_LIMIT`, and one that has stopped `JITPORT_ERROR_CLOSED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_ring_server_attach_memory(
    server: Option<&jitport_ring_server>,
    memory: *mut c_void,
    len: usize,
) -> jitport_status {
    guard(|| {
        // SAFETY: C1.
        let (server, region) = (required(server, "server")?, unsafe { region(memory, len) }?);
        server.hold(|ports| ports.attach(region))
    })
}

/// Takes the port that a server has laid out in `memory`, which must outlive the client.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_ring_client_new_in_memory(
    memory: *mut c_void,
    len: usize,
    client: Option<&mut *mut jitport_ring_client>,
) -> jitport_status {
    guard(|| {
        let handle = output(client, "client")?;
        required(table().now, "platform->now")?;
        // SAFETY: C1.
        let port = Port::open(unsafe { region(memory, len) }?).map_err(Failure::invalid)?;
        *handle = into_handle(jitport_ring_client::new(ClientEnd::new(&HOST, port, HOST)))?;
        Ok(())
    })
}
