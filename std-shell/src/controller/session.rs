//! A controller's state for one executor: its Setup, the callbacks, and why the connection ended.

use std::any::Any;
use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitStatus;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;
use std::{io, thread};

use jitport_core::connection::sps::{self, Decode, DecodeError};
use jitport_core::connection::{
    Connection, Ending, IncomingCall, Reply, ReplyError, Setup, Violation,
};
use jitport_core::internal::extension;
use jitport_core::platform::Addr;
use jitport_core::{Bytes, Text};

use super::child::Child;
use super::isolation::{Footprint, Orphans};
use super::quarantine::Quarantine;
use super::{ControllerError, Death, EXIT_TIMEOUT};
use crate::dispatch::{Endpoint, Handler, WakeQueue};
use crate::os::{Descriptor, lock};
use crate::signals::{Mask, with_signals_blocked};
use crate::{Os, Report};

/// The most bytes that are accepted of a Setup, a report or an error's text. Real ones have a few
/// thousand, and each takes several times its length in memory once it is decoded.
pub(super) const MAX_DESCRIPTION_LEN: usize = 1 << 20;

type Callback = dyn Fn(&Endpoint<Session>, &[u8]) -> Reply<Os> + Send + Sync;

#[derive(Default)]
pub(super) struct Session {
    pub(super) child: Option<Arc<Child>>,
    pub(super) callbacks: Mutex<HashMap<Addr, Arc<Callback>>>,
    /// Tags are never reused, so that stale code cannot reach a newer callback.
    pub(super) tag_count: AtomicU64,
    pub(super) quarantine: Quarantine,
    /// The socket that carries buffers to the executor, if it has taken the other end.
    pub(super) file_socket: Mutex<Option<Descriptor>>,
    pub(super) wake_queue: Arc<WakeQueue>,
    pub(super) footprint: Mutex<Footprint>,
    /// The addresses of earlier executors that this one keeps out of use.
    pub(super) vacant: OnceLock<Footprint>,
    pub(super) orphans: Orphans,
    /// The isolated call that the report blames.
    pub(super) culprit: OnceLock<u64>,
    setup: OnceLock<OwnedSetup>,
    report: OnceLock<Report>,
    hangup_reason: OnceLock<HangupReason>,
    /// This and the next are found out once, so that every operation fails with the same error.
    status: OnceLock<Option<ExitStatus>>,
    /// What was wrong with our own end of the transport.
    own_fault: OnceLock<Option<String>>,
}

/// Why this side hung up.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum HangupReason {
    Interrupted,
    Dropped,
}

/// The executor's Setup, owned.
pub(super) struct OwnedSetup {
    pub(super) triple: String,
    pub(super) page_size: u64,
    pub(super) values: HashMap<Vec<u8>, Vec<u8>>,
    pub(super) symbols: HashMap<Vec<u8>, Addr>,
}

impl Session {
    pub(super) fn new(child: Option<Arc<Child>>) -> Self {
        Self { child, ..Self::default() }
    }

    pub(super) fn store_setup(&self, setup: &[u8]) -> Result<(), DecodeError> {
        if setup.len() > MAX_DESCRIPTION_LEN {
            return Err(DecodeError::Invalid("a Setup of more than 1 MiB"));
        }
        let setup: Setup = sps::decode(setup)?;
        let count = setup.values.len() + setup.symbols.len();
        let owned = self.setup.get_or_init(|| OwnedSetup {
            triple: setup.triple.into(),
            page_size: setup.page_size,
            values: setup.values.map(|(name, value)| (name.into(), value.into())).collect(),
            symbols: setup.symbols.map(|(name, addr)| (name.into(), addr)).collect(),
        });
        let names_are_unique = owned.values.len() + owned.symbols.len() == count;
        names_are_unique.then_some(()).ok_or(DecodeError::Invalid("a Setup that repeats a name"))
    }

    pub(super) fn setup(&self) -> &OwnedSetup {
        self.setup.get().expect("users get a `Remote` only after the Setup")
    }

    /// Ends the connection for this reason, unless it has ended for another.
    pub(super) fn hang_up(&self, connection: &mut Connection<Os>, why: HangupReason) {
        if connection.ending().is_none() {
            let _ = self.hangup_reason.set(why);
        }
        connection.hang_up();
    }
}

/// The error for a connection that has ended. If the executor is our child, it has exited or been
/// killed by the time this returns.
pub(super) fn explain_ending(endpoint: &Endpoint<Session>, ending: &Ending<Os>) -> ControllerError {
    let Session { child, setup, report, hangup_reason, status, own_fault, .. } = &endpoint.handler;
    // If `hang_up` ended the connection, the endpoint's lock orders this after it.
    let hangup_reason = hangup_reason.get().copied();
    if hangup_reason == Some(HangupReason::Interrupted) {
        return ControllerError::Interrupted;
    }
    let closed = matches!(ending, Ending::Closed | Ending::Violation(Violation::EndInsideFrame));
    // A process closes its descriptors a moment before its exit status is available.
    let timeout = if closed || ending.is_clean() { EXIT_TIMEOUT } else { Duration::ZERO };
    let status = *status.get_or_init(|| child.as_ref()?.end_within(timeout));
    // If the program closes our descriptors, the executor may notice first, and hang up or exit.
    let own_fault = own_fault.get_or_init(|| Some(endpoint.transport.check().err()?.to_string()));
    match (report.get().cloned(), hangup_reason, own_fault) {
        (None, None, Some(fault)) => ControllerError::Disconnected(fault.clone()),
        (report, ..) if closed || report.is_some() => {
            let name = || child.as_ref().map_or("the peer", |child| &child.program).into();
            let name_without_setup = setup.get().is_none().then(name);
            ControllerError::Died(Box::new(Death { status, report, name_without_setup }))
        }
        (_, Some(_), _) => ControllerError::Disconnected("its Controller was dropped".into()),
        _ => ControllerError::Disconnected(ending.to_string()),
    }
}

impl Handler for Session {
    const RUNS_CODE: bool = false;

    fn serve(endpoint: &Endpoint<Self>, call: &IncomingCall<Os>) -> Reply<Os> {
        let this = &endpoint.handler;
        if call.function() != extension::REPORT {
            return call_back(endpoint, call.function(), call.args());
        }
        if call.args().len() > MAX_DESCRIPTION_LEN {
            return Err(ReplyError::Other(Text::new(&Os, "the report is too long")));
        }
        let mut args = call.args();
        let report = Report::decode(&mut args)?;
        if let Ok(id) = u64::decode(&mut args) {
            let _ = this.culprit.set(id);
        }
        let _ = this.report.set(report);
        Ok(Bytes::new(&Os))
    }

    fn reset_worker() {
        Mask::end_keeping();
    }
}

fn call_back(endpoint: &Endpoint<Session>, tag: Addr, args: &[u8]) -> Reply<Os> {
    let failure = |message: std::fmt::Arguments<'_>| ReplyError::Other(Text::new(&Os, message));
    let function = lock(&endpoint.handler.callbacks).get(&tag).cloned();
    let function =
        function.ok_or_else(|| failure(format_args!("no callback has the tag {tag}")))?;
    let reply = catch_unwind(AssertUnwindSafe(move || function(endpoint, args)));
    if endpoint.check_process().is_err() {
        // The callback forked, and this is the child's only thread. Only the parent may answer.
        std::process::exit(i32::from(reply.is_err()));
    }
    reply.unwrap_or_else(|payload| {
        Err(failure(format_args!("the callback {tag} {}", describe_panic(&*payload))))
    })
}

/// The word "panicked", and the panic's message if it has one.
pub fn describe_panic(payload: &(dyn Any + Send)) -> String {
    let formatted = payload.downcast_ref::<String>().map(String::as_str);
    match formatted.or_else(|| payload.downcast_ref::<&str>().copied()) {
        Some(message) => format!("panicked: {message}"),
        None => "panicked".into(),
    }
}

/// Ends the connection when the process exits, even if a child of its own keeps the channel open.
pub(super) fn end_with_child(endpoint: &Arc<Endpoint<Session>>) -> io::Result<()> {
    /// Time for the reader to take the results that the process sent before it died.
    const DRAIN_TIME: Duration = Duration::from_millis(100);

    let Some(child) = endpoint.handler.child.clone() else { return Ok(()) };
    let endpoint = Arc::downgrade(endpoint);
    let watch = move || {
        child.watch();
        thread::sleep(DRAIN_TIME);
        endpoint.upgrade().inspect(|endpoint| endpoint.update(|it| it.end(Ending::Closed)));
    };
    with_signals_blocked(|| thread::Builder::new().name("jitport-reaper".into()).spawn(watch))
        .map(drop)
}
