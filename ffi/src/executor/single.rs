//! An executor on the calling thread.

use jitport_core::Bytes;
use jitport_core::connection::llvm::bare_services;
use jitport_core::connection::{Channel, Limits, Services};
use jitport_core::platform::{Addr, PlatformError};

use super::{jitport_channel, jitport_executor_options, result_of};
use crate::arguments::{Context, utf8};
use crate::host::{HOST, Host};
use crate::status::Result;

pub(super) struct Executor {
    services: Services<Host>,
    triple: Bytes<Host>,
    limits: Limits,
}

impl Executor {
    pub(super) fn services(&mut self) -> &mut Services<Host> {
        &mut self.services
    }
}

/// # Safety
///
/// C1, for the options.
pub(super) unsafe fn new(options: &jitport_executor_options) -> Result<Executor> {
    // SAFETY: the caller's promise.
    let triple = unsafe { utf8(options.triple, "options->triple") }?;
    let (context, resolve) = (Context::new(options.context), options.resolve);
    let exports = move |name: &[u8]| {
        // SAFETY: C3.
        let address = unsafe { resolve?(context.get(), name.as_ptr().cast(), name.len()) };
        (!address.is_null()).then(|| Addr::from_ptr(address))
    };
    let triple = Bytes::copy_of(&HOST, triple.as_bytes())?;
    Ok(Executor { services: bare_services(&HOST, exports)?, triple, limits: options.limits() })
}

/// # Safety
///
/// C4.
pub(super) unsafe fn serve(executor: Executor, channel: jitport_channel) -> Result {
    let Executor { services, triple, limits } = executor;
    let (triple, mut error_code) = (str::from_utf8(&triple).expect("it was a string"), 0);
    let channel = RecordingChannel { channel, error_code: &mut error_code };
    // SAFETY: the caller's promise.
    let outcome = unsafe { services.serve(triple, channel, limits) }?;
    result_of(&outcome, error_code)
}

/// A channel that remembers the code with which it failed.
struct RecordingChannel<'a> {
    channel: jitport_channel,
    error_code: &'a mut i32,
}

impl Channel for RecordingChannel<'_> {
    type Error = PlatformError;

    fn read(&mut self, buffer: &mut [u8]) -> core::result::Result<usize, PlatformError> {
        self.channel.read(buffer).inspect_err(|error| *self.error_code = error.code())
    }

    fn write_all(&mut self, bytes: &[u8]) -> core::result::Result<(), PlatformError> {
        self.channel.write(bytes).inspect_err(|error| *self.error_code = error.code())
    }
}
