//! The steps that the C library's exchanges are made of.

use std::ffi::CStr;

use super::fault::Fault;
use crate::device::{Claim, Exchange, Packet};

/// The `-1` or `EOF` with which most C functions fail.
pub(super) const FAILED: u64 = u64::MAX;

/// What one lane sent as a byte stream.
pub(super) type Sent = Result<Vec<u8>, Fault>;

/// One wave's call of one C function. The lists that it gives and takes are indexed by lane.
pub(super) struct Wave<'a, 'port> {
    pub(super) exchange: &'a mut Exchange<'port>,
    /// For the bytes that the call keeps until it ends.
    pub(super) claim: Claim<'port>,
    function: &'static str,
    has_complained: bool,
}

impl<'a, 'port> Wave<'a, 'port> {
    /// Makes the wave, once it is told the function's name for the log.
    pub(super) fn calling(exchange: &'a mut Exchange<'port>) -> impl FnOnce(&'static str) -> Self {
        |function| Self { claim: exchange.claim(), exchange, function, has_complained: false }
    }

    pub(super) fn for_each_lane<T: Clone>(&self, value: T) -> Vec<T> {
        vec![value; self.exchange.width()]
    }

    pub(super) async fn packets(&mut self) -> Vec<Packet> {
        let mut packets = self.for_each_lane(Packet::default());
        self.exchange.recv(|lane, packet| packets[lane] = packet).await;
        packets
    }

    /// The first word of each lane's packet.
    pub(super) async fn words(&mut self) -> Vec<u64> {
        let mut words = self.for_each_lane(0);
        self.exchange.recv(|lane, [word, ..]| words[lane] = word).await;
        words
    }

    pub(super) async fn bytes(&mut self) -> Vec<Sent> {
        let sent = self.exchange.recv_bytes().await;
        let keep = |sent: Result<Vec<u8>, _>| {
            let bytes = sent?;
            self.claim.grow(bytes.len())?;
            Ok(bytes)
        };
        sent.into_iter().map(keep).collect()
    }

    /// Each lane's C string, without its NUL.
    pub(super) async fn strings(&mut self) -> Vec<Sent> {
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

    /// Sends each lane the result of its `call`, or `failure`.
    pub(super) async fn answer(
        &mut self,
        failure: u64,
        mut call: impl FnMut(usize) -> Result<u64, Fault>,
    ) {
        let mut results = self.for_each_lane(failure);
        for lane in self.exchange.lanes() {
            results[lane] = self.note(call(lane)).unwrap_or(failure);
        }
        self.send(&results).await;
    }

    /// The value of `result`, or `None` after logging its fault. Lanes tend to fail alike, so a
    /// wave logs only its first.
    pub(super) fn note<T>(&mut self, result: Result<T, Fault>) -> Option<T> {
        if let Err(fault) = &result
            && !matches!(fault, Fault::Ordinary)
            && !self.has_complained
        {
            self.has_complained = true;
            self.exchange.complain(format_args!("{}: {fault}", self.function));
        }
        result.ok()
    }
}

/// The bytes that a lane sent, for use with `?`.
pub(super) fn bytes_of(sent: &Sent) -> Result<&[u8], Fault> {
    sent.as_deref().map_err(Fault::clone)
}

pub(super) fn before_nul(bytes: &[u8]) -> &[u8] {
    CStr::from_bytes_until_nul(bytes).map_or(bytes, CStr::to_bytes)
}
