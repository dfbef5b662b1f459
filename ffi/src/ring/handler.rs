//! A ring server's options, which hold its handler.

use core::ffi::c_void;

use jitport_core::ports::Handled;
use jitport_core::ports::ring::{ClientId, Handler, Request, RingError};

use super::status_for;
use super::tsan::{TO_CLIENT, TO_SERVER};
use crate::arguments::{Growing, narrow};
use crate::status::*;

/// A message that is being handled. It lives until the handler returns.
pub struct jitport_ring_request<'a, 'b>(pub(super) &'a mut Request<'b>);

/// How to make a ring server.
#[repr(C)]
pub struct jitport_ring_server_options {
    /// `sizeof(jitport_ring_server_options)`.
    pub size: usize,
    /// The first argument of every callback.
    pub context: *mut c_void,
    /// Required. Deals with a message, whose bytes are by default out of the client's reach, and returns
    /// whether it knew the opcode. A request that it does not answer gets an empty reply.
    pub handler: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            request: *mut jitport_ring_request<'_, '_>,
            client: u64,
            opcode: u32,
            bytes: *const c_void,
            len: usize,
        ) -> bool,
    >,
    /// Hears that a client has gone, after its last message. `why` is `JITPORT_ERROR_CLOSED` if all
    /// went well.
    pub detached:
        Option<unsafe extern "C" fn(context: *mut c_void, client: u64, why: jitport_status)>,
    /// The bytes in each of a client's two rings: a power of two from 128 to 1 GiB. The default is
    /// 512 KiB, or when freestanding, the most that fits.
    pub ring_len: usize,
    /// The most bytes in a message or a reply, below 4 GiB. The default is 64 MiB.
    pub max_message: usize,
    /// The most clients at one time. On Linux the default is 4,096.
    pub max_clients: usize,
    /// A client's room, in each direction, for messages that are written in place: a multiple of 64
    /// bytes up to 512 MiB. The default is 4 MiB. When freestanding there is none, and they are copied.
    pub loan_len: usize,
    /// Says whether the handler reads messages with this opcode in place. Their bytes are then not
    /// copied, so a client that breaks the protocol can change them while they are being read.
    pub reads_in_place: Option<unsafe extern "C" fn(context: *mut c_void, opcode: u32) -> bool>,
}

// SAFETY: it is `repr(C)`, and starts with its size.
unsafe impl Growing for jitport_ring_server_options {}

// SAFETY: C3.
unsafe impl Send for jitport_ring_server_options {}

impl jitport_ring_server_options {
    pub(super) fn max_message(&self) -> Result<u32> {
        narrow(self.max_message, "options->max_message")
    }
}

impl Handler for jitport_ring_server_options {
    #[inline]
    fn handle(&mut self, request: &mut Request<'_>) -> Handled {
        let (client, opcode) = (request.client().to_bits(), request.opcode());
        TO_SERVER.acquire();
        // SAFETY: C3.
        let is_in_place =
            self.reads_in_place.is_some_and(|ask| unsafe { ask(self.context, opcode) });
        let start =
            if is_in_place { request.in_place().as_ptr() } else { request.bytes().as_ptr() };
        let len = request.in_place().len();
        let request = &mut jitport_ring_request(request);
        // SAFETY: C3.
        let is_known = self.handler.is_some_and(|handler| unsafe {
            handler(self.context, request, client, opcode, start.cast(), len)
        });
        TO_CLIENT.release();
        if is_known { Handled::Yes } else { Handled::No }
    }

    fn detached(&mut self, client: ClientId, why: RingError) {
        if let Some(detached) = self.detached {
            TO_SERVER.acquire();
            // SAFETY: C3.
            unsafe { detached(self.context, client.to_bits(), status_for(why)) }
        }
    }
}
