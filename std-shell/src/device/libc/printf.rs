//! The exchange behind `printf`, `fprintf` and their `v` forms.
//!
//! The device sends its format, is told how long the argument block is, and sends that. Then the
//! host fetches the `%s` strings, one from each lane in each round. The first reply that asks no
//! lane for a string carries the result, and ends the exchange.

use jitport_core::internal::mailbox::printf::{DeviceString, Format, Packing};

use super::Libc;
use super::call::{FAILED, LibcCall, bytes_of};
use super::error::CallError;
use super::output::{Target, write_lanes};
use crate::device::Claim;

/// The strings of one lane's call.
#[derive(Clone, Default)]
struct Strings {
    wanted: Vec<DeviceString>,
    /// The address to ask the lane for next.
    next: Option<u64>,
    /// The strings that have been received, concatenated.
    bytes: Vec<u8>,
    ends: Vec<usize>,
    /// The length of `bytes` before the current reply.
    len_before_reply: usize,
    error: Option<CallError>,
}

impl Strings {
    fn new(format: Format, block: &[u8], claim: &mut Claim) -> Self {
        let mut wanted = Vec::new();
        for string in format.strings(block) {
            if let Err(error) = claim.grow(size_of::<(DeviceString, usize)>()) {
                return Self::failed(error.into());
            }
            wanted.push(string);
        }
        Self { next: wanted.first().map(|string| string.address()), wanted, ..Self::default() }
    }

    fn failed(error: CallError) -> Self {
        Self { error: Some(error), ..Self::default() }
    }

    /// Takes more of the reply. Together the strings stay within `limit`.
    ///
    /// A lane that was asked for nothing sends an empty filler, which is no argument.
    fn extend(&mut self, piece: &[u8], limit: usize, claim: &mut Claim) {
        if self.next.is_none() {
            return;
        }
        let claimed = if piece.len() <= limit - self.bytes.len() {
            claim.grow(piece.len()).map_err(CallError::from)
        } else {
            Err(CallError::TooLong(limit))
        };
        match claimed {
            Ok(()) => self.bytes.extend_from_slice(piece),
            Err(error) => {
                claim.shrink(self.bytes.len());
                *self = Self::failed(error);
            }
        }
    }

    fn end_reply(&mut self) {
        let Some(string) = self.wanted.get(self.ends.len()) else { return };
        let fetched = &self.bytes[self.ends.last().copied().unwrap_or(0)..];
        // An empty reply ends the string. Asking for the same address again would loop for ever.
        self.next = string.rest(fetched).filter(|_| self.bytes.len() > self.len_before_reply);
        self.len_before_reply = self.bytes.len();
        if self.next.is_none() {
            self.ends.push(self.len_before_reply);
            self.next = self.wanted.get(self.ends.len()).map(|string| string.address());
        }
    }

    fn iter(&self) -> impl Iterator<Item = &[u8]> {
        let starts = [&0].into_iter().chain(&self.ends);
        starts.zip(&self.ends).map(|(&start, &end)| &self.bytes[start..end])
    }
}

impl Libc {
    pub(super) async fn printf(
        &self,
        mut call: LibcCall<'_, '_>,
        target: Target,
        packing: Packing,
    ) {
        let limit = call.exchange.max_stream();
        let handles = target.handles(&mut call).await;
        let texts = call.strings().await;
        let format = |lane: usize| Format::new(texts[lane].as_deref().unwrap_or_default(), packing);
        call.answer(0, |lane| Ok(format(lane).block_len() as u64)).await;
        let blocks = call.bytes().await;

        let mut strings = call.per_lane(Strings::default());
        for lane in call.exchange.lanes() {
            let block = blocks[lane].as_deref().unwrap_or_default();
            strings[lane] = Strings::new(format(lane), block, &mut call.claim);
        }
        fetch(&mut call, &mut strings, limit).await;

        let written = write_lanes(&mut call, &self.streams, &handles, |lane, text| {
            let (source, block) = (bytes_of(&texts[lane])?, bytes_of(&blocks[lane])?);
            strings[lane].error.take().map_or(Ok(()), Err)?;
            let emit = |part: &[u8]| text.extend_from_slice(part);
            let printed = format(lane).print(block, strings[lane].iter(), limit, emit);
            printed.map(drop).map_err(|error| CallError::Format(error, source.into()))
        })
        .await;
        call.answer(FAILED, |lane| {
            Ok(if written[lane].is_whole { written[lane].len as u64 } else { FAILED })
        })
        .await;
    }
}

async fn fetch(call: &mut LibcCall<'_, '_>, strings: &mut [Strings], limit: usize) {
    let LibcCall { exchange, claim, .. } = call;
    while strings.iter().any(|strings| strings.next.is_some()) {
        exchange.send(|lane| [0, strings[lane].next.unwrap_or(0), 0, 0, 0, 0, 0, 0]).await;
        let keep = |lane: usize, piece: &[u8]| strings[lane].extend(piece, limit, claim);
        for lane in exchange.recv_stream(keep).await {
            if strings[lane].next.is_some() {
                strings[lane] = Strings::failed(CallError::TooLong(limit));
            }
        }
        strings.iter_mut().for_each(Strings::end_reply);
    }
}
