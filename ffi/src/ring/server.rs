//! A ring server, and its handler.

use core::ffi::c_void;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Release};

use jitport_core::ports::Handled;
use jitport_core::ports::ring::{ClientId, Handler, Request, RingError};

use super::{ports, status_for};
use crate::arguments::{Growing, array, narrow, output, required};
use crate::host::nanoseconds;
use crate::owned::{free_handle, into_handle};
use crate::status::*;

/// Serves calls over shared memory from many clients, on one thread. Neither side trusts the other.
pub struct jitport_ring_server {
    pub(super) ports: ports::ServerEnd,
    is_held: AtomicBool,
}

/// A message that is being handled. It lives until the handler returns.
pub struct jitport_ring_request<'a, 'b>(&'a mut Request<'b>);

/// How to make a ring server.
#[repr(C)]
pub struct jitport_ring_server_options {
    /// `sizeof(jitport_ring_server_options)`.
    pub size: usize,
    /// The first argument of every callback.
    pub context: *mut c_void,
    /// Required. Deals with a message, whose bytes are out of the client's reach, and returns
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
        let (client, opcode, bytes) =
            (request.client().to_bits(), request.opcode(), request.bytes());
        let (request, start) = (&mut jitport_ring_request(request), bytes.as_ptr().cast());
        // SAFETY: C3.
        let is_known = self.handler.is_some_and(|handler| unsafe {
            handler(self.context, request, client, opcode, start, bytes.len())
        });
        if is_known { Handled::Yes } else { Handled::No }
    }

    fn detached(&mut self, client: ClientId, why: RingError) {
        if let Some(detached) = self.detached {
            // SAFETY: C3.
            unsafe { detached(self.context, client.to_bits(), status_for(why)) }
        }
    }
}

impl jitport_ring_server {
    /// Runs `operation`, unless another thread is in one, or this is its handler.
    pub(super) fn hold<T>(
        &self,
        operation: impl FnOnce(&ports::ServerEnd) -> Result<T>,
    ) -> Result<T> {
        struct Held<'a>(&'a AtomicBool);
        impl Drop for Held<'_> {
            fn drop(&mut self) {
                self.0.store(false, Release);
            }
        }
        if self.is_held.swap(true, Acquire) {
            return Err(Failure::new(JITPORT_ERROR_BUSY, "the server is being run"));
        }
        let _held = Held(&self.is_held);
        operation(&self.ports)
    }
}

/// Makes a server without clients.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_ring_server_new(
    options: *const jitport_ring_server_options,
    server: Option<&mut *mut jitport_ring_server>,
) -> jitport_status {
    guard(|| {
        let handle = output(server, "server")?;
        // SAFETY: C1.
        let options = unsafe { jitport_ring_server_options::read_required(options, "options") }?;
        required(options.handler, "options->handler")?;
        let ports = ports::ServerEnd::new(options)?;
        *handle = into_handle(jitport_ring_server { ports, is_held: AtomicBool::new(false) })?;
        Ok(())
    })
}

/// Serves until `jitport_ring_server_stop`, and sleeps while idle. If the server is being run or
/// polled already, the result is `JITPORT_ERROR_BUSY`.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_ring_server_run(server: Option<&jitport_ring_server>) -> jitport_status {
    guard(|| {
        required(server, "server")?.hold(|ports| {
            ports.run();
            Ok(())
        })
    })
}

/// Does what can be done without waiting. Call it again within `*timeout_ns`, or when the server's
/// descriptor is readable. Once the server has stopped, the result is `JITPORT_ERROR_CLOSED`.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_ring_server_poll(
    server: Option<&jitport_ring_server>,
    timeout_ns: Option<&mut u64>,
) -> jitport_status {
    guard(|| {
        let timeout_ns = output(timeout_ns, "timeout_ns")?;
        let timeout = required(server, "server")?.hold(|ports| ports.poll().ok_or_else(stopped))?;
        *timeout_ns = nanoseconds(timeout);
        Ok(())
    })
}

pub(super) fn stopped() -> Failure {
    Failure::new(JITPORT_ERROR_CLOSED, "the server has stopped")
}

/// Asks the server to turn its clients away, after handling every message that was sent with
/// success. Any thread may call this, and so may the handler, but not a signal's. Once the server
/// has stopped it may be freed, even if this has yet to return.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_ring_server_stop(server: Option<&jitport_ring_server>) -> jitport_status {
    guard(|| required(server, "server").map(|server| server.ports.stop()))
}

/// Closes the server's ports without handling what they hold, and frees it. While it is being run,
/// this does nothing and returns `JITPORT_ERROR_BUSY`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_ring_server_free(
    server: *mut jitport_ring_server,
) -> jitport_status {
    // SAFETY: C2.
    guard(|| unsafe {
        server.as_ref().map_or(Ok(()), |server| server.hold(|_| Ok(())))?;
        free_handle(server)
    })
}

/// Answers with bytes, without waiting. Only the first answer counts, and a post takes none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_ring_request_reply(
    request: Option<&mut jitport_ring_request<'_, '_>>,
    bytes: *const c_void,
    len: usize,
) -> jitport_status {
    guard(|| {
        // SAFETY: C1.
        required(request, "request")?.0.reply(unsafe { array(bytes.cast(), len, "bytes") }?);
        Ok(())
    })
}

/// Answers with `JITPORT_ERROR_FAILED` and a code of the handler's own.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_ring_request_fail(
    request: Option<&mut jitport_ring_request<'_, '_>>,
    code: u32,
) -> jitport_status {
    guard(|| required(request, "request").map(|request| request.0.fail(code)))
}
