//! A ring client.

use core::ffi::c_void;

use jitport_core::ports::ring::{Error, Refusal};

use super::{ports, wait};
use crate::arguments::{array, output, required};
use crate::owned::free_handle;
use crate::status::*;

/// One port of a ring server. Give each thread that calls its own.
///
/// The server handles messages in the order in which they were sent. A send that fails is never
/// handled, and one that succeeds is handled once.
pub struct jitport_ring_client(pub(super) ports::ClientEnd);

/// A server's answer.
#[repr(C)]
#[derive(Default)]
pub struct jitport_ring_reply {
    /// The handler's bytes, which stay valid until the client is next used.
    pub bytes: *const c_void,
    /// How many there are.
    pub len: usize,
    /// From `jitport_ring_client_receive`: the request that this answers, or refuses.
    pub ticket: u32,
    /// With `JITPORT_ERROR_FAILED`: the handler's code.
    pub code: u32,
}

impl jitport_ring_reply {
    #[inline]
    fn fill(&mut self, outcome: core::result::Result<&[u8], Error>) -> Result {
        if let Err(Error::Refused(Refusal::Failed(code))) = outcome {
            self.code = code;
        }
        let bytes = outcome?;
        (self.bytes, self.len) = (bytes.as_ptr().cast(), bytes.len());
        Ok(())
    }
}

/// Sends a request and waits for its reply. If the time runs out after the request was sent, it is
/// still handled, and the reply is dropped.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_ring_client_call(
    client: Option<&mut jitport_ring_client>,
    opcode: u32,
    bytes: *const c_void,
    len: usize,
    timeout_ns: u64,
    reply: Option<&mut jitport_ring_reply>,
) -> jitport_status {
    guard(|| {
        let (reply, client) = (output(reply, "reply")?, required(client, "client")?);
        // SAFETY: C1.
        let bytes = unsafe { array(bytes.cast(), len, "bytes") }?;
        reply.fill(client.0.call(opcode, bytes, wait(timeout_ns)))
    })
}

/// Sends a message that gets no reply.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_ring_client_post(
    client: Option<&mut jitport_ring_client>,
    opcode: u32,
    bytes: *const c_void,
    len: usize,
    timeout_ns: u64,
) -> jitport_status {
    guard(|| {
        // SAFETY: C1.
        let bytes = unsafe { array(bytes.cast(), len, "bytes") }?;
        Ok(required(client, "client")?.0.post(opcode, bytes, wait(timeout_ns))?)
    })
}

/// Sends a request, whose reply `jitport_ring_client_receive` will give. Any number may be in
/// flight.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_ring_client_request(
    client: Option<&mut jitport_ring_client>,
    opcode: u32,
    bytes: *const c_void,
    len: usize,
    timeout_ns: u64,
    ticket: Option<&mut u32>,
) -> jitport_status {
    guard(|| {
        let (ticket, client) = (output(ticket, "ticket")?, required(client, "client")?);
        // SAFETY: C1.
        let bytes = unsafe { array(bytes.cast(), len, "bytes") }?;
        *ticket = client.0.request(opcode, bytes, wait(timeout_ns))?.to_bits();
        Ok(())
    })
}

/// Takes the next reply, in the order in which the server answered.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_ring_client_receive(
    client: Option<&mut jitport_ring_client>,
    timeout_ns: u64,
    reply: Option<&mut jitport_ring_reply>,
) -> jitport_status {
    guard(|| {
        let reply = output(reply, "reply")?;
        let received = required(client, "client")?.0.receive(wait(timeout_ns))?;
        reply.ticket = received.ticket.to_bits();
        reply.fill(received.outcome.map_err(Error::from))
    })
}

/// Closes the port, and frees the client. What it has sent is still handled.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_ring_client_free(
    client: *mut jitport_ring_client,
) -> jitport_status {
    // SAFETY: C2.
    guard(|| unsafe { free_handle(client) })
}
