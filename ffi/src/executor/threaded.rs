//! An executor with threads, and the channels that Linux has.

use core::ffi::c_int;
use core::sync::atomic::AtomicI32;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;
use std::io;
use std::sync::{Arc, PoisonError, RwLock};

pub(super) use jitport::executor::Executor;
use jitport::internal::without_sigpipe;
use jitport::ring::RingStream;
use jitport::{Descriptors, PlatformError, Transport};

use super::{
    has_served, jitport_channel, jitport_executor, jitport_executor_options, result_of, take,
};
use crate::arguments::{required, unless_zero};
use crate::descriptor::{duplicate, unix_socket};
use crate::status::*;

/// # Safety
///
/// It has no conditions. It is `unsafe` only to match the freestanding version.
pub(super) unsafe fn new(options: &jitport_executor_options) -> Result<Executor> {
    if !options.triple.is_null() || options.resolve.is_some() {
        return Err(Failure::invalid("triple and resolve are for the freestanding library"));
    }
    let executor = Executor::new()?.limits(options.limits());
    Ok(unless_zero(executor, Duration::from_nanos(options.grace_ns), Executor::grace))
}

/// # Safety
///
/// C4.
pub(super) unsafe fn serve(executor: Executor, transport: impl Transport) -> Result {
    let (transport, error_code) = (Arc::new(RwLock::new(Some(transport))), Arc::default());
    let ours = Revocable { transport: Arc::clone(&transport), error_code: Arc::clone(&error_code) };
    // SAFETY: the caller's promise.
    let outcome = unsafe { executor.serve(Revocable { transport, error_code }) };
    // The interrupt ends the reads and writes that hold the lock.
    ours.interrupt();
    ours.transport.write().unwrap_or_else(PoisonError::into_inner).take();
    result_of(&outcome?, ours.error_code.load(Relaxed))
}

/// A transport that is revoked when serving ends, so that calls which still run cannot use it.
struct Revocable<T> {
    transport: Arc<RwLock<Option<T>>>,
    /// The error number of its first failure.
    error_code: Arc<AtomicI32>,
}

impl<T: Transport> Revocable<T> {
    fn with<R>(&self, operation: impl FnOnce(&T) -> io::Result<R>) -> io::Result<R> {
        let transport = self.transport.read().unwrap_or_else(PoisonError::into_inner);
        operation(transport.as_ref().ok_or(io::ErrorKind::BrokenPipe)?).inspect_err(|error| {
            let code = error.raw_os_error().unwrap_or(0);
            let _ = self.error_code.compare_exchange(0, code, Relaxed, Relaxed);
        })
    }
}

impl<T: Transport> Transport for Revocable<T> {
    fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.with(|transport| transport.read(buffer))
    }

    fn write_all(&self, bytes: &[u8]) -> io::Result<()> {
        self.with(|transport| transport.write_all(bytes))
    }

    fn interrupt(&self) {
        self.transport.read().unwrap_or_else(PoisonError::into_inner).iter().for_each(T::interrupt);
    }
}

fn as_errno(error: PlatformError) -> io::Error {
    io::Error::from_raw_os_error(error.code())
}

impl Transport for jitport_channel {
    fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read(buffer).map_err(as_errno)
    }

    fn write_all(&self, bytes: &[u8]) -> io::Result<()> {
        // A controller may close while a call is unanswered, and `SIGPIPE` would kill a C program.
        without_sigpipe(|| self.write(bytes)).map_err(as_errno)
    }

    fn interrupt(&self) {
        if let Some(interrupt) = self.interrupt {
            // SAFETY: C3.
            unsafe { interrupt(self.context) }
        }
    }
}

/// Like `jitport_executor_serve`, over two pipes or twice the same socket, as in LLVM's
/// `filedescs=`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_executor_serve_descriptors(
    executor: Option<&mut jitport_executor>,
    input: c_int,
    output: c_int,
) -> jitport_status {
    guard(|| {
        let executor = required(executor, "executor")?;
        let transport = Descriptors::new(duplicate(input, "input")?, duplicate(output, "output")?)?;
        // SAFETY: C4.
        unsafe { serve(take(executor)?, transport) }
    })
}

/// Like `jitport_executor_serve`, over a stream that it offers on a Unix socket.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_executor_serve_stream(
    executor: Option<&mut jitport_executor>,
    socket: c_int,
) -> jitport_status {
    guard(|| {
        let (executor, socket) = (required(executor, "executor")?, unix_socket(socket, "socket")?);
        // A controller must not be offered a stream that no one will serve.
        executor.0.as_ref().ok_or_else(has_served)?;
        let stream = RingStream::offer(socket)?;
        // SAFETY: C4.
        unsafe { serve(take(executor)?, stream) }
    })
}
