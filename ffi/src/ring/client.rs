//! A ring client.

use core::ffi::c_void;
use core::mem;
use core::ops::Range;

use jitport_core::Bytes;
use jitport_core::ports::ring::{Refusal, RingError};

use super::tsan::{TO_CLIENT, TO_SERVER};
use super::{ports, wait};
use crate::arguments::{array, output, required};
use crate::host::{HOST, Host};
use crate::owned::free_handle;
use crate::status::*;

/// One port of a ring server. Give each thread that calls its own.
///
/// The server handles messages in the order in which they were sent. A send that fails is never
/// handled, and one that succeeds is handled once.
pub struct jitport_ring_client {
    end: ports::ClientEnd,
    /// The addresses of the reply that the caller was last shown.
    lent: Range<usize>,
}

impl jitport_ring_client {
    pub(super) fn new(end: ports::ClientEnd) -> Self {
        Self { end, lent: 0..0 }
    }

    /// The bytes to send. If they lie in the last reply, they are first copied to `copy`, because a
    /// send that waits for room overwrites that reply with later ones.
    ///
    /// # Safety
    ///
    /// C1, for as long as the result is used.
    #[inline]
    unsafe fn message<'a>(
        &mut self,
        bytes: *const c_void,
        len: usize,
        copy: &'a mut Option<Bytes<Host>>,
    ) -> Result<&'a [u8]> {
        TO_SERVER.release();
        // SAFETY: the caller's promise.
        let message = unsafe { array(bytes.cast(), len, "bytes") }?;
        if mem::take(&mut self.lent).contains(&bytes.addr()) {
            return Ok(copy.insert(Bytes::copy_of(&HOST, message)?));
        }
        Ok(message)
    }
}

/// A server's answer.
#[repr(C)]
#[derive(Default)]
pub struct jitport_ring_reply {
    /// The handler's bytes, which stay valid until the client is next used. That use may send them.
    pub bytes: *const c_void,
    /// How many there are.
    pub len: usize,
    /// From `jitport_ring_client_receive`: the request that this answers, or refuses.
    pub ticket: u32,
    /// With `JITPORT_ERROR_FAILED`: the handler's code.
    pub code: u32,
}

impl jitport_ring_reply {
    /// Returns the addresses that it lends.
    #[inline]
    fn fill(&mut self, outcome: core::result::Result<&[u8], RingError>) -> Result<Range<usize>> {
        TO_CLIENT.acquire();
        if let Err(RingError::Refused(Refusal::Failed(code))) = outcome {
            self.code = code;
        }
        let bytes = outcome?;
        (self.bytes, self.len) = (bytes.as_ptr().cast(), bytes.len());
        Ok(self.bytes.addr()..self.bytes.addr() + self.len)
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
        let mut copy = None;
        // SAFETY: C1.
        let bytes = unsafe { client.message(bytes, len, &mut copy) }?;
        client.lent = reply.fill(client.end.call(opcode, bytes, wait(timeout_ns)))?;
        Ok(())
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
        let (client, mut copy) = (required(client, "client")?, None);
        // SAFETY: C1.
        let bytes = unsafe { client.message(bytes, len, &mut copy) }?;
        Ok(client.end.post(opcode, bytes, wait(timeout_ns))?)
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
        let mut copy = None;
        // SAFETY: C1.
        let bytes = unsafe { client.message(bytes, len, &mut copy) }?;
        *ticket = client.end.request(opcode, bytes, wait(timeout_ns))?.to_bits();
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
        let (reply, client) = (output(reply, "reply")?, required(client, "client")?);
        let received = client.end.receive(wait(timeout_ns))?;
        reply.ticket = received.ticket.to_bits();
        client.lent = reply.fill(received.outcome.map_err(RingError::from))?;
        Ok(())
    })
}

/// Closes the port, and frees the client. What it has sent is still handled.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_ring_client_free(
    client: *mut jitport_ring_client,
) -> jitport_status {
    TO_SERVER.release();
    // SAFETY: C2.
    guard(|| unsafe { free_handle(client) })
}
