//! A ring server.

use core::ffi::c_void;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Release};

use super::client::{filler, jitport_ring_fill};
use super::handler::{jitport_ring_request, jitport_ring_server_options};
use super::tsan::{TO_CLIENT, TO_SERVER};
use super::{ports, stopped};
use crate::arguments::{Growing, array, output, required};
use crate::host::nanoseconds;
use crate::owned::{free_handle, into_handle};
use crate::status::*;

/// Serves calls over shared memory from many clients, on one thread. Neither side trusts the other.
pub struct jitport_ring_server {
    pub(super) ports: ports::ServerEnd,
    is_held: AtomicBool,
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
                // For the sanitizer: this follows any request to stop, and precedes the next holder.
                TO_SERVER.acquire();
                TO_SERVER.release();
                self.0.store(false, Release);
            }
        }
        #[cfg(feature = "std")]
        if self.ports.is_inherited() {
            self.ports.check()?;
        }
        if self.is_held.swap(true, Acquire) {
            return Err(Failure::new(JITPORT_ERROR_BUSY, "the server is being run"));
        }
        let _held = Held(&self.is_held);
        TO_SERVER.acquire();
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
/// polled already, the result is `JITPORT_ERROR_BUSY`. It is `JITPORT_ERROR_REFUSED` in a forked
/// child, and if the server has stopped because the program closed one of its descriptors.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_ring_server_run(server: Option<&jitport_ring_server>) -> jitport_status {
    guard(|| {
        required(server, "server")?.hold(|ports| {
            ports.run();
            ports.check()
        })
    })
}

/// Does what can be done without waiting. Call it again within `*timeout_ns`, or when the server's
/// descriptor is readable. Once the server has stopped, the result is `JITPORT_ERROR_CLOSED`, or
/// the failure that `jitport_ring_server_run` would give.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_ring_server_poll(
    server: Option<&jitport_ring_server>,
    timeout_ns: Option<&mut u64>,
) -> jitport_status {
    guard(|| {
        let timeout_ns = output(timeout_ns, "timeout_ns")?;
        let timeout = required(server, "server")?.hold(|ports| {
            ports.poll().ok_or_else(|| ports.check().err().unwrap_or_else(stopped))
        })?;
        *timeout_ns = nanoseconds(timeout);
        Ok(())
    })
}

/// Asks the server to turn its clients away, after handling every message that was sent with
/// success. Any thread may call this, and so may the handler, but not a signal's. Once the server
/// has stopped it may be freed, even if this has yet to return.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_ring_server_stop(server: Option<&jitport_ring_server>) -> jitport_status {
    guard(|| {
        let ports = &required(server, "server")?.ports;
        // Afterwards the server may have been freed.
        let outcome = ports.check();
        TO_SERVER.release();
        ports.stop();
        outcome
    })
}

/// Stops the server, which calls the handler for every message that was sent with success, and
/// frees it. While it is being run, this does nothing and returns `JITPORT_ERROR_BUSY`. In a forked
/// child it calls nothing, and leaves the parent's server alone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_ring_server_free(
    server: *mut jitport_ring_server,
) -> jitport_status {
    // SAFETY: C2.
    guard(|| unsafe {
        let Some(live) = server.as_ref() else { return Ok(()) };
        #[cfg(feature = "std")]
        if live.ports.is_inherited() {
            // A copy that was in use at the fork may be half changed, so it is left as it is.
            let is_idle = live.ports.server.try_lock().is_ok();
            return if is_idle { free_handle(server) } else { Ok(()) };
        }
        // The handler may still use the handle.
        live.hold(|ports| {
            ports.finish();
            Ok(())
        })?;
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
        TO_CLIENT.release();
        // SAFETY: C1.
        required(request, "request")?.0.reply(unsafe { array(bytes.cast(), len, "bytes") }?);
        Ok(())
    })
}

/// Like `jitport_ring_request_reply`, for `len` bytes that `fill` writes in place. If no answer is
/// owed, or `len` is over the limit, `fill` is not called.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_ring_request_reply_in_place(
    request: Option<&mut jitport_ring_request<'_, '_>>,
    len: usize,
    fill: jitport_ring_fill,
    context: *mut c_void,
) -> jitport_status {
    guard(|| {
        // SAFETY: C3.
        let (request, fill) = (required(request, "request")?, unsafe { filler(fill, context) }?);
        request.0.reply_in_place(len, fill);
        Ok(())
    })
}

/// Answers with `JITPORT_ERROR_FAILED` and a code of the handler's own.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_ring_request_fail(
    request: Option<&mut jitport_ring_request<'_, '_>>,
    code: u32,
) -> jitport_status {
    TO_CLIENT.release();
    guard(|| required(request, "request").map(|request| request.0.fail(code)))
}
