//! The exchange behind `printf`, `fprintf` and their `v` forms.
//!
//! The device sends its format, is told how long the argument block is, and sends that. Then the
//! host asks for one string a lane at a time, until a reply that asks no lane for any: the result.

use jitport_core::ports::mailbox::printf::{Format, Packing};

use super::Libc;
use super::fault::Fault;
use super::output::{Target, write_lanes};
use super::wave::{FAILED, Wave, bytes_of};

/// The strings of one lane's call.
#[derive(Clone, Default)]
struct Strings {
    addresses: Vec<u64>,
    /// Those that have come, end to end.
    bytes: Vec<u8>,
    ends: Vec<usize>,
    are_too_long: bool,
}

impl Strings {
    fn next_address(&self) -> Option<u64> {
        self.addresses.get(self.ends.len()).copied().filter(|_| !self.are_too_long)
    }

    /// Takes more of the string that was asked for. Together the strings stay within `limit`.
    fn extend(&mut self, piece: &[u8], limit: usize) {
        if self.next_address().is_some() {
            self.are_too_long = piece.len() > limit - self.bytes.len();
            if !self.are_too_long {
                self.bytes.extend_from_slice(piece);
            }
        }
    }

    /// A lane that was asked for nothing sends an empty filler, which is no argument.
    fn end_string(&mut self, was_too_long: bool) {
        if self.next_address().is_some() {
            self.are_too_long = was_too_long;
            self.ends.push(self.bytes.len());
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
            strings[lane].addresses.extend(format(lane).strings(block));
        }
        fetch(&mut wave, &mut strings, limit).await;

        let written = write_lanes(&mut wave, &self.streams, &handles, |lane, text| {
            let (source, block) = (bytes_of(&texts[lane])?, bytes_of(&blocks[lane])?);
            if strings[lane].are_too_long {
                return Err(Fault::TooLong(limit));
            }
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
    let exchange = &mut *wave.exchange;
    while strings.iter().any(|strings| strings.next_address().is_some()) {
        let ask = |lane: usize| [0, strings[lane].next_address().unwrap_or(0), 0, 0, 0, 0, 0, 0];
        exchange.send(ask).await;
        let too_long = exchange.recv_stream(|lane, piece| strings[lane].extend(piece, limit)).await;
        for lane in exchange.lanes() {
            strings[lane].end_string(too_long.contains(lane));
        }
    }
}
