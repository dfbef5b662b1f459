//! A ring client.

use core::ffi::c_void;
use core::mem;
use core::ops::Range;

use jitport_core::Bytes;
use jitport_core::ports::ring::{InPlace, Refusal, RingError, Room};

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
        self.point_to(outcome.map(|bytes| (bytes.as_ptr(), bytes.len())))
    }

    fn fill_in_place(
        &mut self,
        outcome: core::result::Result<InPlace<'_>, RingError>,
    ) -> Result<Range<usize>> {
        self.point_to(outcome.map(|bytes| (bytes.as_ptr(), bytes.len())))
    }

    #[inline]
    fn point_to(
        &mut self,
        outcome: core::result::Result<(*const u8, usize), RingError>,
    ) -> Result<Range<usize>> {
        TO_CLIENT.acquire();
        if let Err(RingError::Refused(Refusal::Failed(code))) = outcome {
            self.code = code;
        }
        let (start, len) = outcome?;
        (self.bytes, self.len) = (start.cast(), len);
        Ok(start.addr()..start.addr() + len)
    }
}

/// Writes all `len` bytes of a message to `room`, which may be shared with the peer. It must not use
/// the client or the request that it is writing for, nor that client's last reply.
pub type jitport_ring_fill =
    Option<unsafe extern "C" fn(context: *mut c_void, room: *mut c_void, len: usize)>;

/// # Safety
///
/// C3.
pub(super) unsafe fn filler(
    fill: jitport_ring_fill,
    context: *mut c_void,
) -> Result<impl FnOnce(&mut Room<'_>)> {
    let fill = required(fill, "fill")?;
    Ok(move |room: &mut Room<'_>| {
        // For the sanitizer: the room was the peer's before, and will be again.
        TO_SERVER.acquire();
        TO_CLIENT.acquire();
        // SAFETY: the caller's promise.
        unsafe { fill(context, room.as_mut_ptr().cast(), room.len()) };
        TO_SERVER.release();
        TO_CLIENT.release();
    })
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

/// Like `jitport_ring_client_call`, for a message that `fill` writes in place. The reply is left where
/// it lies, so a server that breaks the protocol can change it while it is being read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_ring_client_call_in_place(
    client: Option<&mut jitport_ring_client>,
    opcode: u32,
    len: usize,
    fill: jitport_ring_fill,
    context: *mut c_void,
    timeout_ns: u64,
    reply: Option<&mut jitport_ring_reply>,
) -> jitport_status {
    guard(|| {
        let (reply, client) = (output(reply, "reply")?, required(client, "client")?);
        TO_SERVER.release();
        // SAFETY: C3.
        let fill = unsafe { filler(fill, context) }?;
        client.lent =
            reply.fill_in_place(client.end.call_in_place(opcode, len, fill, wait(timeout_ns)))?;
        Ok(())
    })
}

/// Like `jitport_ring_client_post`, for a message that `fill` writes in place.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_ring_client_post_in_place(
    client: Option<&mut jitport_ring_client>,
    opcode: u32,
    len: usize,
    fill: jitport_ring_fill,
    context: *mut c_void,
    timeout_ns: u64,
) -> jitport_status {
    guard(|| {
        TO_SERVER.release();
        // SAFETY: C3.
        let (client, fill) = (required(client, "client")?, unsafe { filler(fill, context) }?);
        Ok(client.end.post_in_place(opcode, len, fill, wait(timeout_ns))?)
    })
}

/// Like `jitport_ring_client_request`, for a message that `fill` writes in place.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_ring_client_request_in_place(
    client: Option<&mut jitport_ring_client>,
    opcode: u32,
    len: usize,
    fill: jitport_ring_fill,
    context: *mut c_void,
    timeout_ns: u64,
    ticket: Option<&mut u32>,
) -> jitport_status {
    guard(|| {
        let (ticket, client) = (output(ticket, "ticket")?, required(client, "client")?);
        TO_SERVER.release();
        // SAFETY: C3.
        let fill = unsafe { filler(fill, context) }?;
        *ticket = client.end.request_in_place(opcode, len, fill, wait(timeout_ns))?.to_bits();
        Ok(())
    })
}

/// Like `jitport_ring_client_receive`. The reply is left where it lies, as by
/// `jitport_ring_client_call_in_place`.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_ring_client_receive_in_place(
    client: Option<&mut jitport_ring_client>,
    timeout_ns: u64,
    reply: Option<&mut jitport_ring_reply>,
) -> jitport_status {
    guard(|| {
        let (reply, client) = (output(reply, "reply")?, required(client, "client")?);
        TO_SERVER.release();
        let (ticket, outcome) = client.end.receive_in_place(wait(timeout_ns))?;
        reply.ticket = ticket.to_bits();
        client.lent = reply.fill_in_place(outcome.map_err(RingError::from))?;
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
