//! What a controller knows of its executor: its Setup, and in the end its fate.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitStatus;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;
use std::{io, thread};

use jitport_core::connection::sps::{self, DecodeError};
use jitport_core::connection::{
    Connection, Ending, IncomingCall, Reply, ReplyError, Setup, Violation,
};
use jitport_core::platform::Addr;
use jitport_core::{Bytes, Text};

use super::child::Child;
use super::quarantine::Quarantine;
use super::{ControllerError, Death, PARTING_TIME};
use crate::dispatch::{Endpoint, Handler, Transport};
use crate::os::lock;
use crate::signals::{Mask, with_signals_blocked};
use crate::{Os, Report, extension};

/// The most bytes of a Setup, a report or an error's text that are taken in. Each is several times
/// as large once it is decoded, and real ones have a few thousand.
pub(super) const MAX_DESCRIPTION_LEN: usize = 1 << 20;

type Callback = dyn Fn(&Endpoint<Link>, &[u8]) -> Reply<Os> + Send + Sync;

pub(super) struct Link {
    pub(super) child: Option<Arc<Child>>,
    pub(super) callbacks: Mutex<HashMap<Addr, Arc<Callback>>>,
    /// Tags are never reused, so that stale code cannot reach a newer callback.
    pub(super) tags_given: AtomicU64,
    pub(super) quarantine: Quarantine,
    setup: OnceLock<Introduction>,
    report: OnceLock<Report>,
    dismissal: OnceLock<Dismissal>,
    status: OnceLock<Option<ExitStatus>>,
    own_fault: OnceLock<Option<String>>,
}

/// Why this side hung up.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Dismissal {
    Interrupted,
    Dropped,
}

/// The executor's Setup, owned.
pub(super) struct Introduction {
    pub(super) triple: String,
    pub(super) page_size: u64,
    pub(super) values: HashMap<Vec<u8>, Vec<u8>>,
    pub(super) symbols: HashMap<Vec<u8>, Addr>,
}

impl Link {
    pub(super) fn new(child: Option<Arc<Child>>) -> Self {
        Self {
            child,
            callbacks: Mutex::default(),
            tags_given: AtomicU64::new(0),
            quarantine: Quarantine::default(),
            setup: OnceLock::new(),
            report: OnceLock::new(),
            dismissal: OnceLock::new(),
            status: OnceLock::new(),
            own_fault: OnceLock::new(),
        }
    }

    pub(super) fn learn(&self, setup: &[u8]) -> Result<(), DecodeError> {
        if setup.len() > MAX_DESCRIPTION_LEN {
            return Err(DecodeError::Invalid("a Setup of more than 1 MiB"));
        }
        let setup: Setup = sps::decode(setup)?;
        let count = setup.values.len() + setup.symbols.len();
        let introduction = self.setup.get_or_init(|| Introduction {
            triple: setup.triple.into(),
            page_size: setup.page_size,
            values: setup.values.map(|(name, value)| (name.into(), value.into())).collect(),
            symbols: setup.symbols.map(|(name, addr)| (name.into(), addr)).collect(),
        });
        let is_whole = introduction.values.len() + introduction.symbols.len() == count;
        is_whole.then_some(()).ok_or(DecodeError::Invalid("a Setup that repeats a name"))
    }

    pub(super) fn setup(&self) -> &Introduction {
        self.setup.get().expect("users get a `Remote` only after the Setup")
    }

    /// Ends the connection for this reason, unless it has ended for another.
    pub(super) fn hang_up(&self, connection: &mut Connection<Os>, why: Dismissal) {
        if connection.ending().is_none() {
            let _ = self.dismissal.set(why);
        }
        connection.hang_up();
    }

    /// What became of the executor. After this it no longer runs, if it is our child.
    pub(super) fn fate(&self, ending: &Ending<Os>, transport: &dyn Transport) -> ControllerError {
        // The endpoint's lock orders this after `hang_up`, if that is why the call ended.
        let dismissal = self.dismissal.get().copied();
        if dismissal == Some(Dismissal::Interrupted) {
            return ControllerError::Interrupted;
        }
        let went = matches!(ending, Ending::Closed | Ending::Violation(Violation::EndInsideFrame));
        // A process closes its descriptors a moment before its status can be had.
        let patience = if went || ending.is_clean() { PARTING_TIME } else { Duration::ZERO };
        let status = *self.status.get_or_init(|| self.child.as_ref()?.end_within(patience));
        // If the program closes our descriptors, the executor may notice first, and hang up or exit.
        let own_fault = self.own_fault.get_or_init(|| Some(transport.check().err()?.to_string()));
        if let (Some(fault), None, None) = (own_fault, self.report.get(), dismissal) {
            return ControllerError::Disconnected(fault.clone());
        }
        if went || self.report.get().is_some() {
            let name = || self.child.as_ref().map_or("the peer", |child| &child.program).into();
            let (report, stranger) =
                (self.report.get().cloned(), self.setup.get().is_none().then(name));
            return ControllerError::Died(Box::new(Death { status, report, stranger }));
        }
        ControllerError::Disconnected(match dismissal {
            Some(_) => "its Controller was dropped".into(),
            None => ending.to_string(),
        })
    }
}

impl Handler for Link {
    const RUNS_CODE: bool = false;

    fn serve(endpoint: &Endpoint<Self>, call: &IncomingCall<Os>) -> Reply<Os> {
        let this = &endpoint.handler;
        if call.function() != extension::REPORT {
            return call_back(endpoint, call.function(), call.args());
        }
        if call.args().len() > MAX_DESCRIPTION_LEN {
            return Err(ReplyError::Other(Text::new(&Os, "the report is too long")));
        }
        let _ = this.report.set(sps::decode(call.args())?);
        Ok(Bytes::new(&Os))
    }

    fn rest() {
        Mask::end_keeping();
    }
}

fn call_back(endpoint: &Endpoint<Link>, tag: Addr, args: &[u8]) -> Reply<Os> {
    let failure = |message: std::fmt::Arguments<'_>| ReplyError::Other(Text::new(&Os, message));
    let function = lock(&endpoint.handler.callbacks).get(&tag).cloned();
    let function =
        function.ok_or_else(|| failure(format_args!("no callback has the tag {tag}")))?;
    let reply = catch_unwind(AssertUnwindSafe(move || function(endpoint, args)));
    if endpoint.check_process().is_err() {
        // The callback forked, and this is the child's only thread. Only the parent may answer.
        std::process::exit(i32::from(reply.is_err()));
    }
    reply.unwrap_or_else(|_| Err(failure(format_args!("the callback {tag} panicked"))))
}

/// Ends the connection when the process exits, even if a child of its own keeps the channel open.
pub(super) fn end_with_child(endpoint: &Arc<Endpoint<Link>>) -> io::Result<()> {
    /// Time for the reader to take the results that the process sent before it died.
    const LAST_RESULTS: Duration = Duration::from_millis(100);

    let Some(child) = endpoint.handler.child.clone() else { return Ok(()) };
    let endpoint = Arc::downgrade(endpoint);
    let watch = move || {
        child.watch();
        thread::sleep(LAST_RESULTS);
        endpoint.upgrade().inspect(|endpoint| endpoint.update(|it| it.end(Ending::Closed)));
    };
    with_signals_blocked(|| thread::Builder::new().name("jitport-reaper".into()).spawn(watch))
        .map(drop)
}
