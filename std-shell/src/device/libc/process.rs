//! The exchanges that reach for the host's process: ending it, its shell, and its functions.

use std::time::Duration;
use std::{process, thread};

use super::Libc;
use super::fault::Fault;
use super::wave::{FAILED, Wave, bytes_of};
use crate::device::console::flush_stdout;
use crate::device::handlers::IS_EXITING;
use crate::device::{ImageId, log, threads};

/// How device code asked for the program to end. See [`Libc::on_exit`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Exit {
    /// It called `exit` with this status.
    Status(i32),
    /// It called `abort`, or an `assert` failed.
    Abort,
}

/// How long the host's exit handlers may take. A GPU runtime's may wait for the kernel, which waits
/// for the thread that is ending the process.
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
    // The streams are flushed first, in case a handler never returns. `fflush(NULL)` would wait
    // for a thread that is reading `stdin`.
    // SAFETY: glibc closes nothing here. It flushes each stream, and leaves it open and unbuffered.
    unsafe { fcloseall() };
    let run_handlers = move || {
        IS_EXITING.set(true);
        process::exit(status)
    };
    if threads::spawn(run_handlers).is_ok() {
        thread::sleep(EXIT_GRACE);
        log::print("the device called exit, and the host's exit handlers did not finish in time");
    }
    // SAFETY: it only ends the process.
    unsafe { libc::_exit(status) }
}

impl Libc {
    pub(super) async fn exit(&self, mut wave: Wave<'_, '_>, exit: fn(i32) -> Exit) {
        // The device waits for this empty reply to know that someone is listening.
        wave.exchange.recv_and_send(|_, _| {}).await;
        let statuses = wave.words().await;
        if let Some(first) = wave.exchange.lanes().into_iter().next() {
            (self.on_exit)(wave.exchange.image(), exit(statuses[first] as i32));
        }
    }

    pub(super) async fn system(&self, mut wave: Wave<'_, '_>) {
        let commands = wave.strings().await;
        wave.answer(FAILED, |lane| {
            let command = bytes_of(&commands[lane])?;
            let run = self.on_system.as_ref().ok_or_else(|| Fault::NoShell(command.into()))?;
            Ok(i64::from(run(command)) as u64)
        })
        .await;
    }

    pub(super) async fn host_call(&self, mut wave: Wave<'_, '_>) {
        let arguments = wave.bytes().await;
        let functions = wave.words().await;
        wave.answer(FAILED, |lane| {
            let call = self.on_host_call.as_ref().ok_or(Fault::NoHostCalls(functions[lane]))?;
            Ok(call(functions[lane], bytes_of(&arguments[lane])?))
        })
        .await;
    }
}
