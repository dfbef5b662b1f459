//! The exchanges that open, read and position streams.

use std::future::poll_fn;
use std::task::Poll;

use super::Libc;
use super::fault::Fault;
use super::paths::{self, Paths};
use super::read_ahead::Until;
use super::stream::Stream;
use super::wave::{FAILED, Wave, before_nul, bytes_of};
use crate::device::Packet;

impl Libc {
    pub(super) async fn open(&self, mut wave: Wave<'_, '_>) {
        let paths = wave.strings().await;
        let modes = wave.packets().await;
        let image = wave.exchange.image();
        wave.answer(0, |lane| {
            let path = bytes_of(&paths[lane])?;
            let allowed = self.allowed(path)?;
            let mode = modes[lane].map(u64::to_le_bytes);
            let flags = paths::flags_of(before_nul(mode.as_flattened()))?;
            self.streams.add(image, || Ok(Stream::file(allowed.open(path, flags)?, flags)))
        })
        .await;
    }

    pub(super) async fn close(&self, mut wave: Wave<'_, '_>) {
        let handles = wave.words().await;
        wave.answer(FAILED, |lane| self.streams.close(handles[lane]).map(|()| 0)).await;
    }

    pub(super) async fn remove(&self, mut wave: Wave<'_, '_>) {
        let paths = wave.strings().await;
        wave.answer(FAILED, |lane| {
            let path = bytes_of(&paths[lane])?;
            self.allowed(path)?.remove(path).map(|()| 0)
        })
        .await;
    }

    pub(super) async fn rename(&self, mut wave: Wave<'_, '_>) {
        let (old, new) = (wave.strings().await, wave.strings().await);
        wave.answer(FAILED, |lane| {
            let (old, new) = (bytes_of(&old[lane])?, bytes_of(&new[lane])?);
            self.allowed(old)?.rename(old, new).map(|()| 0)
        })
        .await;
    }

    fn allowed(&self, path: &[u8]) -> Result<&Paths, Fault> {
        self.paths.as_ref().ok_or_else(|| Fault::PathsAreOff(path.into()))
    }

    pub(super) async fn read(&self, mut wave: Wave<'_, '_>) {
        let requests = wave.packets().await;
        let mut data = wave.for_each_lane(Vec::new());
        for lane in wave.exchange.lanes() {
            let [len, handle, ..] = requests[lane];
            data[lane] = self.take(&mut wave, handle, len, Until::Full).await.unwrap_or_default();
        }
        wave.exchange.send_stream(|lane| &data[lane]).await;
        wave.answer(0, |lane| Ok(data[lane].len() as u64)).await;
    }

    pub(super) async fn read_line(&self, mut wave: Wave<'_, '_>) {
        let requests = wave.packets().await;
        let mut lines = wave.for_each_lane(Vec::new());
        for lane in wave.exchange.lanes() {
            let [capacity, handle, ..] = requests[lane];
            // The capacity is an `int`, and the NUL takes a byte of it.
            let Ok(len) = u64::try_from(i64::from(capacity as i32) - 1) else { continue };
            if let Some(mut line) = self.take(&mut wave, handle, len, Until::Newline).await
                && (len == 0 || !line.is_empty())
            {
                line.push(0);
                lines[lane] = line;
            }
        }
        wave.exchange.send_stream(|lane| &lines[lane]).await;
    }

    /// At most `len` bytes from a stream: the device copies them to its buffer unchecked.
    async fn take(
        &self,
        wave: &mut Wave<'_, '_>,
        handle: u64,
        len: u64,
        until: Until,
    ) -> Option<Vec<u8>> {
        let limit = wave.exchange.max_stream();
        // `fgets` adds a NUL.
        let room = limit.saturating_sub(usize::from(until == Until::Newline));
        let wanted = len.min(room as u64) as usize;
        let mut allowed = wanted;
        let read = poll_fn(|_| {
            allowed = wanted.min(wave.claim.room());
            match self.streams.with(handle, |stream| stream.poll_read(allowed, until)) {
                Ok(read) => read.map(Ok),
                Err(fault) => Poll::Ready(Err(fault)),
            }
        });
        let read = read.await;
        let bytes = wave.note(read)?;
        let is_whole_line = until == Until::Newline && bytes.ends_with(b"\n");
        let claimed = wave.claim.grow(bytes.len());
        if bytes.len() == allowed && len > allowed as u64 && !is_whole_line {
            let fault =
                if allowed < wanted { wave.claim.refusal().into() } else { Fault::TooLong(limit) };
            // Without the error, the short count would pass for the end of the file.
            let flagged = self.streams.with(handle, |stream| stream.has_failed = true);
            wave.note::<()>(flagged.and(Err(fault)));
        }
        claimed.ok().map(|()| bytes)
    }

    pub(super) async fn unread(&self, mut wave: Wave<'_, '_>) {
        let requests = wave.packets().await;
        wave.answer(FAILED, |lane| match requests[lane] {
            [character, ..] if character as i32 == -1 => Ok(FAILED),
            [character, handle, ..] => {
                let byte = character as u8;
                self.streams.with(handle, |stream| stream.unread(byte))?.map(|()| byte.into())
            }
        })
        .await;
    }

    pub(super) async fn flush(&self, mut wave: Wave<'_, '_>) {
        let handles = wave.words().await;
        wave.answer(FAILED, |lane| match handles[lane] {
            // Null asks for all output, of which none is held back.
            0 => Ok(0),
            handle => self.streams.with(handle, Stream::give_back).map(|()| 0),
        })
        .await;
    }

    /// An exchange of one packet each way, about the stream in the first word.
    pub(super) async fn ask(&self, mut wave: Wave<'_, '_>, question: Question) {
        let requests = wave.packets().await;
        wave.answer(FAILED, |lane| {
            self.streams.with(requests[lane][0], |stream| question(stream, requests[lane]))?
        })
        .await;
    }
}

type Question = fn(&mut Stream, Packet) -> Result<u64, Fault>;

pub(super) const IS_AT_END: Question = |stream, _| Ok(stream.is_at_end.into());
pub(super) const HAS_FAILED: Question = |stream, _| Ok(stream.has_failed.into());
pub(super) const POSITION: Question = |stream, _| stream.position();
pub(super) const SEEK: Question =
    |stream, [_, offset, whence, ..]| stream.seek(offset as i64, whence as i32).map(|()| 0);
pub(super) const CLEAR: Question = |stream, _| {
    (stream.is_at_end, stream.has_failed) = (false, false);
    Ok(0)
};
