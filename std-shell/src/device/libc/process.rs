//! The exchanges that reach for the host's process: ending it, its shell, and its functions.

use super::Libc;
use super::fault::Fault;
use super::wave::{FAILED, Wave, bytes_of};
use crate::device::ImageId;
use crate::device::console::flush_stdout;

/// How device code asked for the program to end. See [`Libc::on_exit`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Exit {
    /// It called `exit` with this status.
    Status(i32),
    /// It called `abort`, or an `assert` failed.
    Abort,
}

/// Exit handlers are left out: a GPU runtime's would wait for the kernel, or for this very thread.
pub(super) fn end_process(_: Option<ImageId>, exit: Exit) {
    #[allow(unsafe_code, reason = "only libc has quick_exit")]
    unsafe extern "C" {
        safe fn quick_exit(status: i32) -> !;
    }
    flush_stdout();
    match exit {
        Exit::Status(status) => quick_exit(status),
        Exit::Abort => std::process::abort(),
    }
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
