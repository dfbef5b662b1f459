//! The doorbell: a signal that waves count up, and that interrupts the host when it leaves zero.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use jitport_core::platform::{Addr, Doorbell, PlatformError, Signal, Wiring};

use super::abi::*;
use super::call;
use super::session::{Session, checked, info, unusable};
use crate::clock;

pub(super) struct HsaSignal {
    session: Arc<Session>,
    signal: hsa_signal_t,
    ticks_per_second: u64,
}

impl HsaSignal {
    pub(super) fn new(session: Arc<Session>) -> Result<Self, PlatformError> {
        let api = &session.api;
        // SAFETY: the frequency has 64 bits.
        let ticks_per_second =
            unsafe { info!(api, hsa_system_get_info(HSA_SYSTEM_INFO_TIMESTAMP_FREQUENCY) as u64) }?;
        let mut signal = hsa_signal_t::default();
        // SAFETY: with no list of consumers, any agent may be one.
        unsafe { call!(api, hsa_amd_signal_create(0, 0, ptr::null(), 0, &raw mut signal)) }?;
        let this = Self { session, signal, ticks_per_second };
        if this.record().kind != AMD_SIGNAL_KIND_USER {
            return Err(unusable("hsa_amd_signal_create", "the signal is not of the known kind"));
        }
        Ok(this)
    }

    /// The signal's record. It is read directly, because no HSA function returns the event mailbox,
    /// or the address of an interrupt signal's value.
    fn record(&self) -> &amd_signal_t {
        // SAFETY: a handle is the address of this record, as GPUs rely on. It lives until `drop`,
        // and of the fields that we declare only the atomic one changes.
        unsafe { &*Addr::new(self.signal.handle).as_ptr() }
    }
}

impl Doorbell for HsaSignal {
    fn ring(&self) {
        // SAFETY: the signal is live. Only the runtime's own calls wake its sleepers.
        unsafe { (self.session.api.hsa_signal_add_screlease)(self.signal, 1) }
    }

    fn wait(&self, timeout: Duration) {
        let ticks = timeout.as_nanos().saturating_mul(self.ticks_per_second.into()) / 1_000_000_000;
        let ticks = u64::try_from(ticks).unwrap_or(u64::MAX);
        let wait = self.session.api.hsa_signal_wait_scacquire;
        // SAFETY: the signal is live.
        unsafe { wait(self.signal, HSA_SIGNAL_CONDITION_NE, 0, ticks, HSA_WAIT_STATE_BLOCKED) };
    }

    fn now(&self) -> Duration {
        clock::now()
    }
}

impl Signal for HsaSignal {
    fn count(&self) -> i64 {
        self.record().value.load(SeqCst)
    }

    fn subtract(&self, amount: i64) {
        self.record().value.fetch_sub(amount, SeqCst);
    }

    fn wiring(&self) -> Wiring {
        let record = self.record();
        // This is null with `HSA_ENABLE_INTERRUPT=0`, or when the driver's events are used up.
        let mailbox = Addr::new(record.event_mailbox_ptr);
        Wiring::new(Addr::from_ptr(record.value.as_ptr())).interrupt(mailbox, record.event_id)
    }
}

impl Drop for HsaSignal {
    fn drop(&mut self) {
        // SAFETY: the signal is ours, and every image that was wired to it held `self`.
        _ = unsafe { call!(self.session.api, hsa_signal_destroy(self.signal)) };
    }
}
