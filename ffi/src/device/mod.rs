//! Serving GPU code.

pub mod exchange;
pub mod image;

use core::ffi::{c_char, c_int, c_void};
use core::time::Duration;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use jitport::device::{
    DeviceError, Exit, ImageId, Libc, Options, Paths, Sanitizers, Server, blocking,
};
use jitport_core::internal::mailbox::{image_id, image_number};

use self::exchange::jitport_exchange;
use self::image::jitport_image;
use crate::arguments::{Context, Growing, c_string, narrow, output, required, unless_zero};
use crate::owned::{free_handle, into_handle};
use crate::status::*;

/// Serves GPU code that calls the host through LLVM's libc or sanitizers, from a thread of its own.
/// In a process that has LLVM's liboffload, it gives its handlers to that instead.
///
/// It reaches a device through the callbacks of a `jitport_image`, which include no signal to sleep
/// on.
pub struct jitport_device_server(Server);

/// Leaves out the handler for the device's `printf`, files, `malloc` and `exit`.
pub const JITPORT_DEVICE_NO_LIBC: u32 = 1;
/// Leaves out the handler that prints the sanitizers' reports.
pub const JITPORT_DEVICE_NO_SANITIZERS: u32 = 2;
/// Starts a thread even in a process that has liboffload, for images that were loaded without it.
pub const JITPORT_DEVICE_NO_LIBOFFLOAD: u32 = 4;

/// How to make a device server.
#[repr(C)]
pub struct jitport_device_server_options {
    /// `sizeof(jitport_device_server_options)`.
    pub size: usize,
    /// The first argument of every callback.
    pub context: *mut c_void,
    /// Is asked first. It carries out the server's half of the exchange and returns true, or leaves
    /// it alone. `lanes` has a bit for each active lane. While it waits, no other port is served.
    pub handler: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            exchange: *mut jitport_exchange<'_, '_, '_>,
            image: usize,
            opcode: u32,
            lanes: u64,
        ) -> bool,
    >,
    /// Hears that a wave has called `exit` or `abort`. The default ends this process in that way.
    pub exited: Option<
        unsafe extern "C" fn(context: *mut c_void, image: usize, aborted: bool, status: c_int),
    >,
    /// Hears of unknown opcodes and other trouble. The default writes to standard error.
    pub log: Option<unsafe extern "C" fn(context: *mut c_void, message: *const c_char)>,
    /// `JITPORT_DEVICE_` bits.
    pub flags: u32,
    /// The most ports for one image. By default there is one for each resident wave.
    pub max_ports: u32,
    /// The most bytes that one lane may send at once, below 4 GiB. The default is 64 MiB.
    pub max_stream: usize,
    /// The most bytes that all open exchanges hold together, beyond 16 KiB each. The default is 1
    /// GiB.
    pub max_buffered: usize,
    /// The directory beneath which the device may use files. By default it may use none.
    pub directory: *const c_char,
    /// How long to wait for a wave in the middle of an exchange. The default is 10 s.
    pub patience_ns: u64,
}

// SAFETY: it is `repr(C)`, and starts with its size.
unsafe impl Growing for jitport_device_server_options {}

/// Zero stands for no image.
fn number_of(image: Option<ImageId>) -> usize {
    image.map_or(0, |image| image_number(image) + 1)
}

impl jitport_device_server_options {
    fn to_builder(&self) -> Result<Options> {
        let known =
            JITPORT_DEVICE_NO_LIBC | JITPORT_DEVICE_NO_SANITIZERS | JITPORT_DEVICE_NO_LIBOFFLOAD;
        if self.flags & !known != 0 {
            return Err(Failure::invalid("options->flags has unknown bits"));
        }
        let mut options =
            Options::new().join_liboffload(self.flags & JITPORT_DEVICE_NO_LIBOFFLOAD == 0);
        options = unless_zero(options, self.max_ports, Options::max_ports);
        options = unless_zero(
            options,
            narrow(self.max_stream, "options->max_stream")?,
            Options::max_stream,
        );
        options = unless_zero(options, self.max_buffered, Options::max_buffered);
        options = unless_zero(options, Duration::from_nanos(self.patience_ns), Options::patience);
        let (context, Some(log)) = (Context::new(self.context), self.log) else {
            return Ok(options);
        };
        // SAFETY: C3.
        Ok(options.log(move |event| with_c_string(&event, |it| unsafe { log(context.get(), it) })))
    }

    /// # Safety
    ///
    /// C1, for the directory.
    unsafe fn libc(&self) -> Result<Libc> {
        let (mut libc, context) = (Libc::new().c_stdin(), Context::new(self.context));
        // SAFETY: the caller's promise.
        if let Some(directory) = unsafe { c_string(self.directory) } {
            let paths = Paths::beneath(OsStr::from_bytes(directory.to_bytes())).map_err(|error| {
                let message = format_args!("cannot open the directory {directory:?}: {error}");
                Failure::refused(error.raw_os_error().unwrap_or(0), message)
            });
            libc = libc.allow(paths?);
        }
        let Some(exited) = self.exited else { return Ok(libc) };
        Ok(libc.on_exit(move |image, exit| {
            let status = if let Exit::Status(status) = exit { status } else { 0 };
            // SAFETY: C3.
            unsafe { exited(context.get(), number_of(image), exit == Exit::Abort, status) }
        }))
    }

    /// # Safety
    ///
    /// C1, for the directory.
    unsafe fn server(&self) -> Result<Server> {
        let (server, context) = (Server::new(self.to_builder()?), Context::new(self.context));
        if let Some(handler) = self.handler {
            server.register(Arc::new(blocking(move |exchange| {
                let (image, opcode) = (number_of(exchange.image()), exchange.opcode());
                let lanes = exchange.lanes().bits();
                // SAFETY: C3.
                let handle =
                    |it: *mut _| unsafe { handler(context.get(), it, image, opcode, lanes) };
                jitport_exchange::lend(exchange, handle)
            })))?;
        }
        if self.flags & JITPORT_DEVICE_NO_LIBC == 0 {
            // SAFETY: the caller's promise.
            server.register(Arc::new(unsafe { self.libc() }?))?;
        }
        if self.flags & JITPORT_DEVICE_NO_SANITIZERS == 0 {
            server.register(Arc::new(Sanitizers::new()))?;
        }
        server.start()?;
        Ok(server)
    }
}

impl From<DeviceError> for Failure {
    fn from(error: DeviceError) -> Self {
        let status = match error {
            DeviceError::Platform(cause) => return cause.into(),
            DeviceError::NotAttached => JITPORT_ERROR_NOT_LIVE,
            DeviceError::AlreadyAttached | DeviceError::InsideHandler => JITPORT_ERROR_BUSY,
            DeviceError::Stalled(_) => JITPORT_ERROR_TIMED_OUT,
            _ => JITPORT_ERROR_INVALID,
        };
        Self::new(status, error)
    }
}

/// Makes a server, and starts it. Its functions return `JITPORT_ERROR_BUSY` to the callbacks in
/// `options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_device_server_new(
    options: *const jitport_device_server_options,
    server: Option<&mut *mut jitport_device_server>,
) -> jitport_status {
    guard(|| {
        let handle = output(server, "server")?;
        // SAFETY: C1.
        let server = unsafe { jitport_device_server_options::read(options, "options")?.server() }?;
        *handle = into_handle(jitport_device_server(server))?;
        Ok(())
    })
}

/// Gives an image ports of its own, before any of its kernels runs. `*id` names it, or is zero if
/// it makes no calls or is left to liboffload.
/// An image that a server already has gives `JITPORT_ERROR_BUSY`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_device_server_attach(
    server: Option<&jitport_device_server>,
    image: *const jitport_image,
    id: Option<&mut usize>,
) -> jitport_status {
    guard(|| {
        let (id, server) = (output(id, "id")?, required(server, "server")?);
        // SAFETY: C1.
        let image = unsafe { jitport_image::read_required(image, "image") }?;
        *id = number_of(server.0.attach(image.checked()?)?.id());
        Ok(())
    })
}

/// Serves what an image has sent, and frees its ports, once its kernels have ended. After
/// `JITPORT_ERROR_TIMED_OUT` or a failed `write`, it is detached all the same. An `id` of zero needs
/// nothing.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_device_server_detach(
    server: Option<&jitport_device_server>,
    id: usize,
) -> jitport_status {
    guard(|| match (required(server, "server")?, id) {
        (_, 0) => Ok(()),
        (server, _) => Ok(server.0.detach(image_id(id - 1))?),
    })
}

/// Returns once everything that any wave had begun to send has been handled. Call it after a kernel
/// has ended: a wave does not wait for its last one-way message.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_device_server_flush(
    server: Option<&jitport_device_server>,
) -> jitport_status {
    guard(|| Ok(required(server, "server")?.0.flush()?))
}

/// Detaches every image, and frees the server, even if a detach fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_device_server_free(
    server: *mut jitport_device_server,
) -> jitport_status {
    // SAFETY: C2.
    guard(|| unsafe {
        let outcome = server.as_ref().map_or(Ok(()), |server| server.0.stop());
        if outcome != Err(DeviceError::InsideHandler) {
            free_handle(server)?;
        }
        Ok(outcome?)
    })
}
