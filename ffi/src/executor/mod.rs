//! Serving LLVM's controllers.

#[cfg(not(feature = "std"))]
mod single;
#[cfg(feature = "std")]
pub mod threaded;

use core::ffi::{c_char, c_int, c_void};
use core::fmt::Display;

use jitport_core::connection::{Ending, Limits, Outcome, PublishError};
use jitport_core::platform::{Addr, PlatformError};

#[cfg(not(feature = "std"))]
use self::single as dispatcher;
#[cfg(feature = "std")]
use self::threaded as dispatcher;
use crate::arguments::{Context, Growing, not_null, output, required, unless_zero, utf8};
use crate::host::{Host, checked};
use crate::owned::{free_handle, into_handle};
use crate::status::*;

/// Holds and runs the code that one controller links, with every service that LLVM's expect. It is
/// not a sandbox: the controller can do whatever this process can.
///
/// It has no crash reports, time limit or memory limit. A write to a controller that has gone
/// raises no `SIGPIPE`.
pub struct jitport_executor(Option<dispatcher::Executor>);

/// How to make an executor.
#[repr(C)]
pub struct jitport_executor_options {
    /// `sizeof(jitport_executor_options)`.
    pub size: usize,
    /// The first argument of every callback.
    pub context: *mut c_void,
    /// Hears of failed calls, whose text released LLVMs cannot receive. On Linux the default writes
    /// to standard error.
    pub log: Option<unsafe extern "C" fn(context: *mut c_void, message: *const c_char)>,
    /// The most bytes in a frame. The default is 1 GiB.
    pub max_frame: usize,
    /// The most calls that may be running or nested at once. The default is 10,000.
    pub max_calls: usize,
    /// How long running calls are awaited after the connection ends. The default is 2 s.
    pub grace_ns: u64,
    /// Freestanding only, and required there: the target triple to announce.
    pub triple: *const c_char,
    /// Freestanding only: the address of a symbol that JIT'd code names, or null. `name` has no
    /// NUL.
    pub resolve: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            name: *const c_char,
            len: usize,
        ) -> *const c_void,
    >,
}

// SAFETY: it is `repr(C)`, and starts with its size.
unsafe impl Growing for jitport_executor_options {}

impl jitport_executor_options {
    fn limits(&self) -> Limits {
        let limits = unless_zero(Limits::new(), self.max_frame, Limits::max_frame_size);
        unless_zero(limits, self.max_calls, Limits::max_calls)
    }
}

/// A byte stream to the controller.
#[repr(C)]
pub struct jitport_channel {
    /// `sizeof(jitport_channel)`.
    pub size: usize,
    /// The first argument of every callback.
    pub context: *mut c_void,
    /// Waits for at least one byte, and stores how many it read. Zero is the end of the stream.
    pub read: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            buffer: *mut c_void,
            capacity: usize,
            len: *mut usize,
        ) -> c_int,
    >,
    /// Writes all of the bytes. On Linux one thread may write while another reads.
    pub write: Option<
        unsafe extern "C" fn(context: *mut c_void, bytes: *const c_void, len: usize) -> c_int,
    >,
    /// Makes a `read` that waits, now or later, return. From then on a `write` that no one reads
    /// must fail too, or serving never ends. It is required on Linux only.
    pub interrupt: Option<unsafe extern "C" fn(context: *mut c_void)>,
}

// SAFETY: it is `repr(C)`, and starts with its size.
unsafe impl Growing for jitport_channel {}

// SAFETY: C3.
unsafe impl Send for jitport_channel {}
// SAFETY: C3.
unsafe impl Sync for jitport_channel {}

impl jitport_channel {
    fn read(&self, buffer: &mut [u8]) -> core::result::Result<usize, PlatformError> {
        let (start, capacity, mut len) = (buffer.as_mut_ptr().cast(), buffer.len(), 0);
        // SAFETY: C3.
        let code = self.read.map(|read| unsafe { read(self.context, start, capacity, &mut len) });
        checked("read", code).map(|()| len.min(capacity))
    }

    fn write(&self, bytes: &[u8]) -> core::result::Result<(), PlatformError> {
        // SAFETY: C3.
        let write = |write: unsafe extern "C" fn(_, _, _) -> _| unsafe {
            write(self.context, bytes.as_ptr().cast(), bytes.len())
        };
        checked("write", self.write.map(write))
    }
}

impl From<PublishError<Host>> for Failure {
    fn from(error: PublishError<Host>) -> Self {
        match error {
            PublishError::Platform(cause) => cause.into(),
            _ => Self::invalid(error),
        }
    }
}

fn has_served() -> Failure {
    Failure::new(JITPORT_ERROR_CLOSED, "the executor has served its controller")
}

fn take(executor: &mut jitport_executor) -> Result<dispatcher::Executor> {
    executor.0.take().ok_or_else(has_served)
}

/// `error_code` is the code of the channel's first failure, or zero.
fn result_of(outcome: &Outcome<Host>, error_code: i32) -> Result {
    let status = match outcome.ending {
        _ if outcome.is_clean() => return Ok(()),
        _ if outcome.calls_left_running > 0 => JITPORT_ERROR_BUSY,
        Ending::Hangup | Ending::Closed => JITPORT_ERROR_FAILED,
        Ending::PeerError(_) | Ending::Violation(_) => JITPORT_ERROR_PEER,
        Ending::Platform(cause) => return Err(Failure::refused(cause.code(), outcome)),
        _ => return Err(Failure::refused(error_code, outcome)),
    };
    Err(Failure::new(status, outcome))
}

/// Makes an executor that has yet to serve.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_executor_new(
    options: *const jitport_executor_options,
    executor: Option<&mut *mut jitport_executor>,
) -> jitport_status {
    guard(|| {
        let handle = output(executor, "executor")?;
        // SAFETY: C1.
        let options = unsafe { jitport_executor_options::read(options, "options") }?;
        // SAFETY: C1.
        let mut executor = unsafe { dispatcher::new(&options) }?;
        if let Some(log) = options.log {
            let context = Context::new(options.context);
            executor.services().set_reporter(move |error: &dyn Display| {
                // SAFETY: C3.
                with_c_string(error, |message| unsafe { log(context.get(), message) });
            })?;
        }
        *handle = into_handle(jitport_executor(Some(executor)))?;
        Ok(())
    })
}

/// Publishes `address` to the controller as a bootstrap symbol, unless the name is taken. If it is
/// a `jitport_wrapper`, the controller can call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_executor_add_symbol(
    executor: Option<&mut jitport_executor>,
    name: *const c_char,
    address: *const c_void,
) -> jitport_status {
    guard(|| {
        let executor = required(executor, "executor")?.0.as_mut().ok_or_else(has_served)?;
        not_null(address, "address")?;
        // SAFETY: C1.
        let name = unsafe { utf8(name, "name") }?;
        Ok(executor.services().add_symbol(name, Addr::from_ptr(address))?)
    })
}

/// Serves one controller until the connection ends, and then frees what it has loaded. An executor
/// serves once: unless an argument was refused, another try is `JITPORT_ERROR_CLOSED`.
///
/// On Linux its calls run on other threads. If some outlast the grace, the result is
/// `JITPORT_ERROR_BUSY`: their memory stays until they return, and they may still `log`. The
/// channel is never used after this returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_executor_serve(
    executor: Option<&mut jitport_executor>,
    channel: *const jitport_channel,
) -> jitport_status {
    guard(|| {
        let executor = required(executor, "executor")?;
        // SAFETY: C1.
        let channel = unsafe { jitport_channel::read_required(channel, "channel") }?;
        required(channel.read, "channel->read")?;
        required(channel.write, "channel->write")?;
        if cfg!(feature = "std") {
            required(channel.interrupt, "channel->interrupt")?;
        }
        // SAFETY: C4.
        unsafe { dispatcher::serve(take(executor)?, channel) }
    })
}

/// Frees the executor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_executor_free(executor: *mut jitport_executor) -> jitport_status {
    // SAFETY: C2.
    guard(|| unsafe { free_handle(executor) })
}
