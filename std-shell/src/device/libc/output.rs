//! The exchanges that write. A wave's lanes come out in order, each in one piece.

use std::future::poll_fn;
use std::mem;
use std::ops::Range;
use std::task::Poll;

use super::Libc;
use super::call::{LibcCall, bytes_of};
use super::error::CallError;
use super::table::StreamTable;

/// Where a wave writes.
#[derive(Clone, Copy)]
pub(super) enum Target {
    Standard(u64),
    /// Each lane begins by sending a handle.
    Sent,
}

impl Target {
    pub(super) async fn handles(self, call: &mut LibcCall<'_, '_>) -> Vec<u64> {
        match self {
            Self::Standard(handle) => call.per_lane(handle),
            Self::Sent => call.words().await,
        }
    }
}

impl Libc {
    /// Writes each lane's bytes, and `ending` after them.
    pub(super) async fn write(&self, mut call: LibcCall<'_, '_>, target: Target, ending: &[u8]) {
        let handles = target.handles(&mut call).await;
        let data = call.bytes().await;
        let written = write_lanes(&mut call, &self.streams, &handles, |lane, text| {
            text.extend_from_slice(bytes_of(&data[lane])?);
            text.extend_from_slice(ending);
            Ok(())
        })
        .await;
        call.answer(0, |lane| Ok(written[lane].len as u64)).await;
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
pub(super) async fn write_lanes(
    call: &mut LibcCall<'_, '_>,
    streams: &StreamTable,
    handles: &[u64],
    mut append: impl FnMut(usize, &mut Vec<u8>) -> Result<(), CallError>,
) -> Vec<Written> {
    const BATCH: usize = 64 * 1024;
    let mut written = call.per_lane(Written::default());
    let mut text = Vec::new();
    let mut batch: Vec<(usize, Range<usize>)> = Vec::new();
    let mut lanes = call.exchange.lanes().into_iter().peekable();
    while let Some(lane) = lanes.next() {
        let (handle, start) = (handles[lane], text.len());
        if start == 0 {
            let is_full = || streams.with(handle, |stream| stream.has_room()).is_ok_and(|it| !it);
            poll_fn(|_| if is_full() { Poll::Pending } else { Poll::Ready(()) }).await;
        }
        match call.ok_or_log(append(lane, &mut text)) {
            Some(()) => batch.push((lane, start..text.len())),
            None => {
                text.truncate(start);
                call.ok_or_log(streams.with(handle, |stream| stream.has_failed = true));
            }
        }
        if text.len() < BATCH && lanes.peek().is_some_and(|&next| handles[next] == handle) {
            continue;
        }
        // liboffload's server waits for each exchange anyway.
        let may_block = call.exchange.device().is_none();
        let total = write(streams, handle, mem::take(&mut text), may_block).await;
        if let Some(total) = call.ok_or_log(total) {
            for (lane, range) in &batch {
                let len = total.clamp(range.start, range.end) - range.start;
                written[*lane] = Written { len, is_whole: len == range.len() };
            }
        }
        batch.clear();
    }
    written
}

/// Returns how much of `text` was written.
async fn write(
    streams: &StreamTable,
    handle: u64,
    text: Vec<u8>,
    may_block: bool,
) -> Result<usize, CallError> {
    let len = text.len();
    let receipt = streams.with(handle, |stream| stream.write(text, may_block))?;
    let written = poll_fn(|_| receipt.get().cloned().map_or(Poll::Pending, Poll::Ready)).await;
    if !written.as_ref().is_ok_and(|&written| written == len) {
        streams.with(handle, |stream| stream.has_failed = true)?;
    }
    written
}
