//! The calls that act on the host's process: `exit`, `abort`, `system` and host calls.

use std::time::{Duration, Instant};
use std::{process, thread};

use super::Libc;
use super::call::{FAILED, LibcCall, bytes_of};
use super::error::CallError;
use super::table::{STDERR, STDOUT};
use crate::c_stdout::flush_stdout;
use crate::device::ImageId;
use crate::device::server::IS_EXITING;
use crate::device::server::threads::{spawn_named, with_program_signals};
use crate::diagnostics;

/// How device code asked for the program to end. See [`Libc::on_exit`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Exit {
    /// It called `exit` with this status.
    Status(i32),
    /// It called `abort`, or an `assert` failed.
    Abort,
}

/// How long the host's exit handlers may take. A GPU runtime's handler may wait for the kernel to
/// end, while the kernel's other waves wait for the server, whose thread is in `exit`.
const EXIT_GRACE: Duration = Duration::from_secs(5);

/// Ends the process as the same call in host code would.
#[allow(unsafe_code, reason = "only libc can flush C's streams")]
pub(super) fn end_process(_: Option<ImageId>, exit: Exit) {
    unsafe extern "C" {
        fn fcloseall() -> i32;
    }
    let Exit::Status(status) = exit else {
        flush_stdout();
        process::abort();
    };
    // `fflush(NULL)` would wait for a thread that is reading `stdin`.
    // SAFETY: glibc closes nothing here. It flushes each stream, and leaves it open and unbuffered.
    let flush_streams = || unsafe { fcloseall() };
    // This thread only keeps the time. The flush can block too, on a full pipe or a stream's lock.
    let run_handlers = move || {
        IS_EXITING.set(true);
        // First, in case a handler never returns.
        flush_streams();
        with_program_signals(|| process::exit(status))
    };
    if spawn_named("jitport-exit", run_handlers).is_ok() {
        thread::sleep(EXIT_GRACE);
        diagnostics::print(
            "the device called exit, and the host's exit handlers did not finish in time",
        );
    } else {
        flush_streams();
    }
    // SAFETY: it only ends the process.
    unsafe { libc::_exit(status) }
}

impl Libc {
    pub(super) async fn exit(&self, mut call: LibcCall<'_, '_>, exit: fn(i32) -> Exit) {
        // The device waits for this empty reply to know that someone is listening.
        call.exchange.recv_and_send(|_, _| {}).await;
        let statuses = call.words().await;
        if let Some(first) = call.exchange.lanes().into_iter().next() {
            let (image, exit) = (call.exchange.image(), exit(statuses[first] as i32));
            self.wait_for_output();
            with_program_signals(|| (self.on_exit)(image, exit));
        }
    }

    /// Lets other waves' text be written. This blocks the server, so that no more is queued.
    fn wait_for_output(&self) {
        let start = Instant::now();
        let is_writing = |handle| self.streams.with(handle, |it| it.is_writing()).unwrap_or(false);
        while [STDOUT, STDERR].into_iter().any(is_writing) && start.elapsed() < EXIT_GRACE {
            thread::sleep(Duration::from_millis(1));
        }
    }

    pub(super) async fn system(&self, mut call: LibcCall<'_, '_>) {
        let commands = call.strings().await;
        call.answer(FAILED, |lane| {
            let command = bytes_of(&commands[lane])?;
            let run = self.on_system.as_ref().ok_or_else(|| CallError::NoShell(command.into()))?;
            Ok(i64::from(with_program_signals(|| run(command))) as u64)
        })
        .await;
    }

    pub(super) async fn host_call(&self, mut call: LibcCall<'_, '_>) {
        let arguments = call.bytes().await;
        let functions = call.words().await;
        call.answer(FAILED, |lane| {
            let handler =
                self.on_host_call.as_ref().ok_or(CallError::NoHostCalls(functions[lane]))?;
            Ok(handler(functions[lane], bytes_of(&arguments[lane])?))
        })
        .await;
    }
}
