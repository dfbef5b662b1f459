//! The handler for sanitizers' reports.

use std::collections::HashSet;
use std::fmt;

use jitport_core::internal::mailbox::sanitizer::{self, Check, Finding, Peer};
use jitport_core::platform::{Addr, Device};

use super::{Exchange, Handled, Handler, ImageId};
use crate::diagnostics;
use crate::fork_locks::PerProcess;

/// The most places that are remembered. Findings at further ones are printed each time.
const MAX_SITES: usize = 1 << 16;

type OnFinding = dyn Fn(Option<ImageId>, &Finding) + Send + Sync;

/// The handler for device code that is built with UndefinedBehaviorSanitizer or
/// ConcurrencySanitizer.
///
/// It prints each [`Finding`] on standard error, once for each place in an image's code. It never
/// ends the process: after a fatal finding the device traps, and its runtime reports that.
///
/// It remembers 65,536 places, and prints a finding at any further place each time.
#[must_use]
pub struct Sanitizers {
    on_finding: Option<Box<OnFinding>>,
    printed: PerProcess<HashSet<(Option<ImageId>, Site)>>,
}

/// Findings at one site are the same bug, whatever their values and threads.
#[derive(PartialEq, Eq, Hash)]
enum Site {
    Check(Addr, Check),
    Race(Addr, Addr),
}

impl Sanitizers {
    /// The defaults.
    pub fn new() -> Self {
        Self { on_finding: None, printed: PerProcess::default() }
    }

    /// Prints nothing, and calls `handler` on the server's thread with every lane's finding,
    /// repeats included. liboffload's server names no image.
    pub fn on_finding(
        self,
        handler: impl Fn(Option<ImageId>, &Finding) + Send + Sync + 'static,
    ) -> Self {
        Self { on_finding: Some(Box::new(handler)), ..self }
    }

    fn report(&self, image: Option<ImageId>, finding: &Finding) {
        match &self.on_finding {
            Some(handler) => handler(image, finding),
            None if self.is_first_at_site(image, finding) => diagnostics::print(finding),
            None => {}
        }
    }

    fn is_first_at_site(&self, image: Option<ImageId>, finding: &Finding) -> bool {
        let site = match finding {
            Finding::UndefinedBehavior(found) => Site::Check(found.pc, found.check),
            Finding::DataRace(race) => {
                let peer = if let Peer::Access(peer) = race.peer { peer.pc } else { Addr::NULL };
                // Either side may be the one that notices.
                Site::Race(race.access.pc.min(peer), race.access.pc.max(peer))
            }
            _ => return true,
        };
        let (key, mut printed) = ((image, site), self.printed.lock());
        if printed.len() < MAX_SITES { printed.insert(key) } else { !printed.contains(&key) }
    }
}

impl Handler for Sanitizers {
    async fn handle(&self, exchange: &mut Exchange<'_>) -> Handled {
        let (opcode, image) = (exchange.opcode(), exchange.image());
        if !matches!(opcode, sanitizer::UNDEFINED_BEHAVIOR | sanitizer::DATA_RACE) {
            return Handled::No;
        }
        let report = |_, packet| {
            if let Some(finding) = sanitizer::decode(opcode, &packet) {
                self.report(image, &finding);
            }
        };
        exchange.recv(report).await;
        Handled::Yes
    }

    fn detached(&self, image: ImageId, _: &dyn Device) {
        self.printed.lock().retain(|(of, _)| *of != Some(image));
    }
}

impl Default for Sanitizers {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Sanitizers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sanitizers").finish_non_exhaustive()
    }
}
