//! Calling an executor.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use jitport_core::Bytes;
use jitport_core::connection::sps::{self, Decode, Encode, Expected, SeqOf, Status, decode_exact};
use jitport_core::connection::{CallError, Peer};
use jitport_core::internal::Escaped;
use jitport_core::internal::executor::names;
use jitport_core::platform::Addr;

use super::session::{HangupReason, MAX_DESCRIPTION_LEN, Session, explain_ending};
use super::{ControllerError, MAX_FRAME_SIZE, Pending};
use crate::Os;
use crate::dispatch::Endpoint;

/// A handle on an executor. Any thread may use it, and its clones, at the same time.
///
/// It does not keep the executor alive; the [`Controller`](super::Controller) does.
///
/// # Errors
///
/// Every operation, here and on the handles that it returns, fails once the executor is gone, and
/// also if the executor refuses the request, lacks the service, or answers with the wrong type.
/// [`ControllerError`] tells which.
#[derive(Clone)]
pub struct Remote {
    pub(super) endpoint: Arc<Endpoint<Session>>,
}

impl Remote {
    /// The executor's target triple.
    pub fn triple(&self) -> &str {
        &self.session().setup().triple
    }

    /// The executor's page size. Segments start on multiples of it.
    pub fn page_size(&self) -> u64 {
        self.session().setup().page_size
    }

    /// The executor's process id, if this process spawned it.
    pub fn process_id(&self) -> Option<u32> {
        self.session().child.as_ref().map(|child| child.id())
    }

    /// An address that the executor published in its Setup, such as a service's function.
    pub fn symbol(&self, name: &str) -> Option<Addr> {
        self.session().setup().symbols.get(name.as_bytes()).copied()
    }

    /// An entry of the executor's bootstrap map.
    pub fn value(&self, name: &str) -> Option<&[u8]> {
        self.session().setup().values.get(name.as_bytes()).map(Vec::as_slice)
    }

    /// Calls a wrapper function or a service's function, and waits for its result.
    ///
    /// Several arguments go as a tuple. Nothing on the wire names the types, but a result that is
    /// longer or shorter than an `R` is an error.
    pub fn call<R: for<'a> Decode<'a>>(
        &self,
        function: Addr,
        args: impl Encode,
    ) -> Result<R, ControllerError> {
        self.check_not_released(function, 1)?;
        Ok(decode_exact(&self.call_for_bytes(function, args)?)?)
    }

    /// Starts a [`call`](Self::call). Any number may be in flight, and they may run in any order.
    pub fn start<R: for<'a> Decode<'a>>(
        &self,
        function: Addr,
        args: impl Encode,
    ) -> Result<Pending<R>, ControllerError> {
        self.check_not_released(function, 1)?;
        let args = encode_args(args)?;
        let begin = |()| self.endpoint.send(|connection| connection.begin_call(function, &args));
        let ticket = self.endpoint.check_process().and_then(begin);
        Ok(Pending::new(self.clone(), ticket.map_err(|error| self.explain(error))?))
    }

    /// Calls an `int (void)`.
    pub fn run(&self, function: Addr) -> Result<i32, ControllerError> {
        self.check_not_released(function, 1)?;
        self.call(self.require_symbol(names::RUN_AS_VOID_FUNCTION.released)?, function)
    }

    /// Calls an `int (int)`.
    pub fn run_int(&self, function: Addr, argument: i32) -> Result<i32, ControllerError> {
        self.check_not_released(function, 1)?;
        self.call(self.require_symbol(names::RUN_AS_INT_FUNCTION.released)?, (function, argument))
    }

    /// Calls an `int (int argc, char **argv)`. `args` is all of `argv`, the program's name included.
    pub fn run_main(
        &self,
        function: Addr,
        args: &[impl AsRef<[u8]>],
    ) -> Result<i32, ControllerError> {
        self.check_not_released(function, 1)?;
        let args = SeqOf(args.iter().map(AsRef::as_ref));
        // The executor sends `main`'s `int` as 64 bits.
        self.call(self.require_symbol(names::RUN_AS_MAIN.released)?, (function, args))
            .map(|status: i64| status as i32)
    }

    /// Fails as any operation would, if the executor is known to be gone. It sends nothing.
    pub fn check(&self) -> Result<(), ControllerError> {
        self.check_process()?;
        let ending = self.endpoint.update(|connection| connection.ending().cloned());
        ending.map_or(Ok(()), |ending| Err(explain_ending(&self.endpoint, &ending)))
    }

    /// Stops whatever the executor is doing, by ending it: arbitrary code cannot be stopped
    /// alone. Every pending and later operation fails with [`ControllerError::Interrupted`].
    ///
    /// A spawned executor is killed. One that was connected to is hung up on, and exits by itself.
    pub fn interrupt(&self) {
        if self.endpoint.check_process().is_ok() {
            self.end(HangupReason::Interrupted, Duration::ZERO);
        }
    }

    /// Hangs up, and kills a spawned executor that has not exited within `timeout`.
    pub(super) fn end(&self, reason: HangupReason, timeout: Duration) {
        self.endpoint.update(|connection| self.session().hang_up(connection, reason));
        if let Some(child) = &self.session().child {
            child.end_within(timeout);
        }
    }

    pub(super) fn session(&self) -> &Session {
        &self.endpoint.handler
    }

    /// Fails in the child of a `fork`, which must not take the session's locks.
    pub(super) fn check_process(&self) -> Result<(), ControllerError> {
        self.endpoint.check_process().map_err(|error| self.explain(error))
    }

    pub(super) fn explain(&self, error: CallError<Os>) -> ControllerError {
        match error {
            // A forked child must not reap the executor, or take locks that it may have inherited held.
            CallError::Ended(ending) if self.endpoint.check_process().is_err() => {
                ControllerError::Disconnected(ending.to_string())
            }
            CallError::Ended(ending) => explain_ending(&self.endpoint, &ending),
            CallError::Platform(error) => error.into(),
            other => ControllerError::Failed(other.to_string()),
        }
    }

    pub(super) fn require_symbol(&self, name: &'static str) -> Result<Addr, ControllerError> {
        self.symbol(name).ok_or(ControllerError::Unsupported(name))
    }

    pub(super) fn call_for_bytes(
        &self,
        function: Addr,
        args: impl Encode,
    ) -> Result<Bytes<Os>, ControllerError> {
        self.endpoint.call(function, &encode_args(args)?).map_err(|error| self.explain(error))
    }

    /// Calls a function that returns an `Expected`.
    pub(super) fn call_for_expected<T: for<'a> Decode<'a>>(
        &self,
        name: &'static str,
        args: impl Encode,
    ) -> Result<T, ControllerError> {
        decode_exact::<Expected<T, Escaped>>(
            &self.call_for_bytes(self.require_symbol(name)?, args)?,
        )?
        .0
        .map_err(refusal)
    }

    /// Calls a function that returns LLVM's `Error`.
    pub(super) fn call_for_status(
        &self,
        name: &'static str,
        args: impl Encode,
    ) -> Result<(), ControllerError> {
        decode_exact::<Status<Escaped>>(&self.call_for_bytes(self.require_symbol(name)?, args)?)?
            .0
            .map_err(refusal)
    }
}

/// Checks the length first. The connection would refuse arguments that are too long as well, but
/// only after they had been copied.
fn encode_args(args: impl Encode) -> Result<Bytes<Os>, ControllerError> {
    let mut len = 0usize;
    args.encode(&mut |part| len = len.saturating_add(part.len()));
    check_payload(len)?;
    Ok(sps::encode(&Os, &args)?)
}

/// Refuses a payload of `len` bytes if no frame can hold it.
pub(super) fn check_payload(len: usize) -> Result<(), ControllerError> {
    const HEADER_LEN: usize = 32;
    match len.saturating_add(HEADER_LEN) {
        ..=MAX_FRAME_SIZE => Ok(()),
        size => Err(ControllerError::Failed(format!(
            "a message of {size} bytes is over the frame size limit of {MAX_FRAME_SIZE}"
        ))),
    }
}

fn refusal(Escaped(text): Escaped<'_>) -> ControllerError {
    ControllerError::Failed(Escaped(&text[..text.len().min(MAX_DESCRIPTION_LEN)]).to_string())
}

impl fmt::Debug for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Remote").field("process_id", &self.process_id()).finish_non_exhaustive()
    }
}
