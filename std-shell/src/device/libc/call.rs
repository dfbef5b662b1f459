//! The steps that the C library's exchanges are made of.

use jitport_core::internal::mailbox::printf::before_nul;

use super::error::CallError;
use crate::device::{Claim, Exchange, Packet};

/// The `-1` or `EOF` with which most C functions fail.
pub(super) const FAILED: u64 = u64::MAX;

/// What one lane sent as a byte stream.
pub(super) type LaneBytes = Result<Vec<u8>, CallError>;

/// One wave's call of one C function. The lists that it gives and takes are indexed by lane.
pub(super) struct LibcCall<'a, 'port> {
    pub(super) exchange: &'a mut Exchange<'port>,
    /// Counts the bytes that the call keeps until it ends against the server's budget.
    pub(super) claim: Claim<'port>,
    function: &'static str,
    has_complained: bool,
}

impl<'a, 'port> LibcCall<'a, 'port> {
    /// Returns a function that makes the call, given the C function's name for the log.
    pub(super) fn builder(exchange: &'a mut Exchange<'port>) -> impl FnOnce(&'static str) -> Self {
        |function| Self { claim: exchange.claim(), exchange, function, has_complained: false }
    }

    pub(super) fn per_lane<T: Clone>(&self, value: T) -> Vec<T> {
        vec![value; self.exchange.width()]
    }

    pub(super) async fn packets(&mut self) -> Vec<Packet> {
        let mut packets = self.per_lane(Packet::default());
        self.exchange.recv(|lane, packet| packets[lane] = packet).await;
        packets
    }

    /// The first word of each lane's packet.
    pub(super) async fn words(&mut self) -> Vec<u64> {
        let mut words = self.per_lane(0);
        self.exchange.recv(|lane, [word, ..]| words[lane] = word).await;
        words
    }

    pub(super) async fn bytes(&mut self) -> Vec<LaneBytes> {
        let sent = self.exchange.recv_bytes().await;
        let keep = |sent: Result<Vec<u8>, _>| {
            let bytes = sent?;
            self.claim.grow(bytes.len())?;
            Ok(bytes)
        };
        sent.into_iter().map(keep).collect()
    }

    /// Each lane's C string, without its NUL.
    pub(super) async fn strings(&mut self) -> Vec<LaneBytes> {
        let mut strings = self.bytes().await;
        for string in strings.iter_mut().flatten() {
            string.truncate(before_nul(string).len());
        }
        strings
    }

    /// Sends each lane its word, and zeros after it.
    pub(super) async fn send(&mut self, words: &[u64]) {
        self.exchange.send(|lane| [words[lane], 0, 0, 0, 0, 0, 0, 0]).await;
    }

    /// Sends each lane what `result_of` returns for it, or `failure` if that is an error.
    pub(super) async fn answer(
        &mut self,
        failure: u64,
        mut result_of: impl FnMut(usize) -> Result<u64, CallError>,
    ) {
        let mut results = self.per_lane(failure);
        for lane in self.exchange.lanes() {
            results[lane] = self.ok_or_log(result_of(lane)).unwrap_or(failure);
        }
        self.send(&results).await;
    }

    /// The value of `result`, or `None` after logging its error. Lanes tend to fail alike, so only
    /// a call's first error is logged.
    pub(super) fn ok_or_log<T>(&mut self, result: Result<T, CallError>) -> Option<T> {
        if let Err(error) = &result
            && !matches!(error, CallError::Expected)
            && !self.has_complained
        {
            self.has_complained = true;
            self.exchange.complain(format_args!("{}: {error}", self.function));
        }
        result.ok()
    }
}

/// The bytes that a lane sent, for use with `?`.
pub(super) fn bytes_of(sent: &LaneBytes) -> Result<&[u8], CallError> {
    sent.as_deref().map_err(CallError::clone)
}
