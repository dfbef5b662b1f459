//! The exchanges that open, read and position streams.

use std::future::poll_fn;
use std::task::Poll;

use jitport_core::internal::mailbox::over_budget;
use jitport_core::internal::mailbox::printf::before_nul;

use super::Libc;
use super::call::{FAILED, LibcCall, bytes_of};
use super::error::CallError;
use super::paths::{self, Paths};
use super::read_ahead::Until;
use super::stream::Stream;
use crate::device::Packet;

impl Libc {
    pub(super) async fn open(&self, mut call: LibcCall<'_, '_>) {
        let paths = call.strings().await;
        let modes = call.packets().await;
        let image = call.exchange.image();
        call.answer(0, |lane| {
            let path = bytes_of(&paths[lane])?;
            let allowed = self.allowed(path)?;
            let mode = modes[lane].map(u64::to_le_bytes);
            let flags = paths::flags_of(before_nul(mode.as_flattened()))?;
            self.streams.add(image, || Ok(Stream::file(allowed.open(path, flags)?, flags)))
        })
        .await;
    }

    pub(super) async fn close(&self, mut call: LibcCall<'_, '_>) {
        let handles = call.words().await;
        call.answer(FAILED, |lane| self.streams.close(handles[lane]).map(|()| 0)).await;
    }

    pub(super) async fn remove(&self, mut call: LibcCall<'_, '_>) {
        let paths = call.strings().await;
        call.answer(FAILED, |lane| {
            let path = bytes_of(&paths[lane])?;
            self.allowed(path)?.remove(path).map(|()| 0)
        })
        .await;
    }

    pub(super) async fn rename(&self, mut call: LibcCall<'_, '_>) {
        let (old, new) = (call.strings().await, call.strings().await);
        call.answer(FAILED, |lane| {
            let (old, new) = (bytes_of(&old[lane])?, bytes_of(&new[lane])?);
            self.allowed(old)?.rename(old, new).map(|()| 0)
        })
        .await;
    }

    fn allowed(&self, path: &[u8]) -> Result<&Paths, CallError> {
        self.paths.as_ref().ok_or_else(|| CallError::PathsAreOff(path.into()))
    }

    pub(super) async fn read(&self, mut call: LibcCall<'_, '_>) {
        let requests = call.packets().await;
        let mut data = call.per_lane(Vec::new());
        for lane in call.exchange.lanes() {
            let [len, handle, ..] = requests[lane];
            data[lane] =
                self.read_lane(&mut call, handle, len, Until::Full).await.unwrap_or_default();
        }
        call.exchange.send_stream(|lane| &data[lane]).await;
        call.answer(0, |lane| Ok(data[lane].len() as u64)).await;
    }

    pub(super) async fn read_line(&self, mut call: LibcCall<'_, '_>) {
        let requests = call.packets().await;
        let mut lines = call.per_lane(Vec::new());
        for lane in call.exchange.lanes() {
            let [capacity, handle, ..] = requests[lane];
            // The capacity is an `int`, and the NUL takes a byte of it.
            let Ok(len) = u64::try_from(i64::from(capacity as i32) - 1) else { continue };
            if let Some(mut line) = self.read_lane(&mut call, handle, len, Until::Newline).await
                && (len == 0 || !line.is_empty())
            {
                line.push(0);
                lines[lane] = line;
            }
        }
        call.exchange.send_stream(|lane| &lines[lane]).await;
    }

    /// Reads from a stream. It must never return more than `len` bytes, because the device copies
    /// them into its buffer without a check.
    async fn read_lane(
        &self,
        call: &mut LibcCall<'_, '_>,
        handle: u64,
        len: u64,
        until: Until,
    ) -> Option<Vec<u8>> {
        let limit = call.exchange.max_stream();
        // `fgets` adds a NUL.
        let room = limit.saturating_sub(usize::from(until == Until::Newline));
        let wanted = len.min(room as u64) as usize;
        let mut allowed = wanted;
        let read = poll_fn(|_| {
            allowed = wanted.min(call.claim.room());
            match self.streams.with(handle, |stream| stream.poll_read(allowed, until)) {
                Ok(read) => read.map(Ok),
                Err(error) => Poll::Ready(Err(error)),
            }
        });
        let read = read.await;
        let bytes = call.ok_or_log(read)?;
        let is_whole_line = until == Until::Newline && bytes.ends_with(b"\n");
        let claimed = call.claim.grow(bytes.len());
        if bytes.len() == allowed && len > allowed as u64 && !is_whole_line {
            let error = if allowed < wanted {
                over_budget(&call.claim).into()
            } else {
                CallError::TooLong(limit)
            };
            // Without the error, the short count would pass for the end of the file.
            let flagged = self.streams.with(handle, |stream| stream.has_failed = true);
            call.ok_or_log::<()>(flagged.and(Err(error)));
        }
        claimed.ok().map(|()| bytes)
    }

    pub(super) async fn unread(&self, mut call: LibcCall<'_, '_>) {
        let requests = call.packets().await;
        call.answer(FAILED, |lane| match requests[lane] {
            [character, ..] if character as i32 == -1 => Ok(FAILED),
            [character, handle, ..] => {
                let byte = character as u8;
                self.streams.with(handle, |stream| stream.unread(byte))?.map(|()| byte.into())
            }
        })
        .await;
    }

    pub(super) async fn flush(&self, mut call: LibcCall<'_, '_>) {
        let handles = call.words().await;
        call.answer(FAILED, |lane| match handles[lane] {
            // A null stream means all output streams, and those are never buffered.
            0 => Ok(0),
            handle => self.streams.with(handle, Stream::discard_read_ahead).map(|()| 0),
        })
        .await;
    }

    /// An exchange of one packet each way, which applies `operation` to the stream in the first
    /// word.
    pub(super) async fn on_stream(&self, mut call: LibcCall<'_, '_>, operation: StreamOperation) {
        let requests = call.packets().await;
        call.answer(FAILED, |lane| {
            self.streams.with(requests[lane][0], |stream| operation(stream, requests[lane]))?
        })
        .await;
    }
}

type StreamOperation = fn(&mut Stream, Packet) -> Result<u64, CallError>;

pub(super) const IS_AT_END: StreamOperation = |stream, _| Ok(stream.is_at_end.into());
pub(super) const HAS_FAILED: StreamOperation = |stream, _| Ok(stream.has_failed.into());
pub(super) const POSITION: StreamOperation = |stream, _| stream.position();
pub(super) const SEEK: StreamOperation =
    |stream, [_, offset, whence, ..]| stream.seek(offset as i64, whence as i32).map(|()| 0);
pub(super) const CLEAR: StreamOperation = |stream, _| {
    (stream.is_at_end, stream.has_failed) = (false, false);
    Ok(0)
};
