//! The exchanges that write. A wave's lanes come out in order, each in one piece.

use std::ops::Range;

use super::Libc;
use super::fault::Fault;
use super::table::{STDOUT, Table};
use super::wave::{Wave, bytes_of};

/// Where a wave writes.
#[derive(Clone, Copy)]
pub(super) enum Target {
    Standard(u64),
    /// Each lane begins by sending a handle.
    Sent,
}

impl Target {
    pub(super) async fn handles(self, wave: &mut Wave<'_, '_>) -> Vec<u64> {
        match self {
            Self::Standard(handle) => wave.for_each_lane(handle),
            Self::Sent => wave.words().await,
        }
    }
}

impl Libc {
    pub(super) async fn write(&self, wave: Wave<'_, '_>, target: Target) {
        self.write_with(wave, target, b"").await;
    }

    pub(super) async fn write_line(&self, wave: Wave<'_, '_>) {
        self.write_with(wave, Target::Standard(STDOUT), b"\n").await;
    }

    async fn write_with(&self, mut wave: Wave<'_, '_>, target: Target, ending: &[u8]) {
        let handles = target.handles(&mut wave).await;
        let data = wave.bytes().await;
        let written = write_lanes(&mut wave, &self.streams, &handles, |lane, text| {
            text.extend_from_slice(bytes_of(&data[lane])?);
            text.extend_from_slice(ending);
            Ok(())
        });
        wave.answer(0, |lane| Ok(written[lane].len as u64)).await;
    }
}

/// How much of one lane's text was written.
#[derive(Clone, Copy, Default)]
pub(super) struct Written {
    pub(super) len: usize,
    pub(super) is_whole: bool,
}

/// Writes the text that `append` gives for each lane, or none of it if that fails. Neighbours with
/// one stream share a write, so that a wave usually costs one system call.
pub(super) fn write_lanes(
    wave: &mut Wave,
    streams: &Table,
    handles: &[u64],
    mut append: impl FnMut(usize, &mut Vec<u8>) -> Result<(), Fault>,
) -> Vec<Written> {
    const BATCH: usize = 64 * 1024;
    let mut written = wave.for_each_lane(Written::default());
    let mut text = Vec::new();
    let mut batch: Vec<(usize, Range<usize>)> = Vec::new();
    let mut lanes = wave.exchange.lanes().into_iter().peekable();
    while let Some(lane) = lanes.next() {
        let (handle, start) = (handles[lane], text.len());
        match wave.note(append(lane, &mut text)) {
            Some(()) => batch.push((lane, start..text.len())),
            None => {
                text.truncate(start);
                wave.note(streams.with(handle, |stream| stream.has_failed = true));
            }
        }
        if text.len() < BATCH && lanes.peek().is_some_and(|&next| handles[next] == handle) {
            continue;
        }
        if let Some(total) = wave.note(streams.with(handle, |stream| stream.write(&text))) {
            for (lane, range) in &batch {
                let len = total.clamp(range.start, range.end) - range.start;
                written[*lane] = Written { len, is_whole: len == range.len() };
            }
        }
        text.clear();
        batch.clear();
    }
    written
}
