//! The exchange behind `printf`, `fprintf` and their `v` forms.
//!
//! The device sends its format, is told how long the argument block is, and sends that. Then the
//! host asks for one string a lane at a time, until a reply that asks no lane for any: the result.

use jitport_core::ports::mailbox::printf::{DeviceString, Format, Packing};

use super::Libc;
use super::fault::Fault;
use super::output::{Target, write_lanes};
use super::wave::{FAILED, Wave, bytes_of};
use crate::device::Claim;

/// The strings of one lane's call.
#[derive(Clone, Default)]
struct Strings {
    wanted: Vec<DeviceString>,
    /// What to ask the lane for.
    next: Option<u64>,
    /// What has come, end to end.
    bytes: Vec<u8>,
    ends: Vec<usize>,
    /// How much had come before the reply that is coming.
    settled: usize,
    fault: Option<Fault>,
}

impl Strings {
    fn new(format: Format, block: &[u8], claim: &mut Claim) -> Self {
        let mut wanted = Vec::new();
        for string in format.strings(block) {
            if let Err(refusal) = claim.grow(size_of::<(DeviceString, usize)>()) {
                return Self::failed(refusal.into());
            }
            wanted.push(string);
        }
        Self { next: wanted.first().map(|string| string.address()), wanted, ..Self::default() }
    }

    fn failed(fault: Fault) -> Self {
        Self { fault: Some(fault), ..Self::default() }
    }

    /// Takes more of the reply. Together the strings stay within `limit`.
    ///
    /// A lane that was asked for nothing sends an empty filler, which is no argument.
    fn extend(&mut self, piece: &[u8], limit: usize, claim: &mut Claim) {
        if self.next.is_none() {
            return;
        }
        let claimed = if piece.len() <= limit - self.bytes.len() {
            claim.grow(piece.len()).map_err(Fault::from)
        } else {
            Err(Fault::TooLong(limit))
        };
        match claimed {
            Ok(()) => self.bytes.extend_from_slice(piece),
            Err(fault) => {
                claim.shrink(self.bytes.len());
                *self = Self::failed(fault);
            }
        }
    }

    fn end_reply(&mut self) {
        let Some(string) = self.wanted.get(self.ends.len()) else { return };
        let fetched = &self.bytes[self.ends.last().copied().unwrap_or(0)..];
        // After an empty reply, to ask again would be to ask for ever.
        self.next = string.rest(fetched).filter(|_| self.bytes.len() > self.settled);
        self.settled = self.bytes.len();
        if self.next.is_none() {
            self.ends.push(self.settled);
            self.next = self.wanted.get(self.ends.len()).map(|string| string.address());
        }
    }

    fn iter(&self) -> impl Iterator<Item = &[u8]> {
        let starts = [&0].into_iter().chain(&self.ends);
        starts.zip(&self.ends).map(|(&start, &end)| &self.bytes[start..end])
    }
}

impl Libc {
    pub(super) async fn printf(&self, mut wave: Wave<'_, '_>, target: Target, packing: Packing) {
        let limit = wave.exchange.max_stream();
        let handles = target.handles(&mut wave).await;
        let texts = wave.strings().await;
        let format = |lane: usize| Format::new(texts[lane].as_deref().unwrap_or_default(), packing);
        wave.answer(0, |lane| Ok(format(lane).block_len() as u64)).await;
        let blocks = wave.bytes().await;

        let mut strings = wave.for_each_lane(Strings::default());
        for lane in wave.exchange.lanes() {
            let block = blocks[lane].as_deref().unwrap_or_default();
            strings[lane] = Strings::new(format(lane), block, &mut wave.claim);
        }
        fetch(&mut wave, &mut strings, limit).await;

        let written = write_lanes(&mut wave, &self.streams, &handles, |lane, text| {
            let (source, block) = (bytes_of(&texts[lane])?, bytes_of(&blocks[lane])?);
            strings[lane].fault.take().map_or(Ok(()), Err)?;
            let emit = |part: &[u8]| text.extend_from_slice(part);
            let printed = format(lane).print(block, strings[lane].iter(), limit, emit);
            printed.map(drop).map_err(|error| Fault::Format(error, source.into()))
        });
        wave.answer(FAILED, |lane| {
            Ok(if written[lane].is_whole { written[lane].len as u64 } else { FAILED })
        })
        .await;
    }
}

async fn fetch(wave: &mut Wave<'_, '_>, strings: &mut [Strings], limit: usize) {
    let Wave { exchange, claim, .. } = wave;
    while strings.iter().any(|strings| strings.next.is_some()) {
        exchange.send(|lane| [0, strings[lane].next.unwrap_or(0), 0, 0, 0, 0, 0, 0]).await;
        let keep = |lane: usize, piece: &[u8]| strings[lane].extend(piece, limit, claim);
        for lane in exchange.recv_stream(keep).await {
            if strings[lane].next.is_some() {
                strings[lane] = Strings::failed(Fault::TooLong(limit));
            }
        }
        strings.iter_mut().for_each(Strings::end_reply);
    }
}
