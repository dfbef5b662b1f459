//! Splitting a byte stream into length-prefixed frames.

use core::ops::Range;
use core::{fmt, iter};

use super::frame::{HEADER_LEN, Header, Opcode};
use super::{Ending, Frame, Limits, Violation};
use crate::Bytes;
use crate::collections::List;
use crate::platform::{Platform, PlatformError};

/// Cuts a byte stream into frames.
///
/// Call [`next_frame`](Self::next_frame) until it has none. Then read into [`space`](Self::space),
/// and say how much came with [`advance`](Self::advance). One read may bring many frames, and one
/// too large for the buffer is read straight into its own payload.
pub struct Deframer<P: Platform> {
    buffer: List<u8, P>,
    unread: Range<usize>,
    /// A frame too large for the buffer, and how much of its payload has come.
    large: Option<(Frame<P>, usize)>,
    max_frame_size: usize,
}

impl<P: Platform> Deframer<P> {
    /// A deframer that reads up to `buffer_len` bytes at a time.
    ///
    /// # Errors
    ///
    /// If there is no memory for the buffer.
    pub fn new(platform: &P, buffer_len: usize, limits: Limits) -> Result<Self, PlatformError> {
        let buffer = List::to_fill(platform, buffer_len.max(HEADER_LEN))?;
        Ok(Self { buffer, unread: 0..0, large: None, max_frame_size: limits.max_frame_size })
    }

    /// The next frame, if all of it has come.
    ///
    /// # Errors
    ///
    /// If its header is broken or there is no memory for it. The stream is then of no more use.
    pub fn next_frame(&mut self) -> Result<Option<Frame<P>>, Ending<P>> {
        if self.large.is_some() {
            let whole = self.large.take_if(|(frame, filled)| *filled == frame.payload.len());
            return Ok(whole.map(|(frame, _)| frame));
        }
        let Some((header, payload_len)) = self.peek()? else { return Ok(None) };
        let (platform, arrived) = (self.buffer.platform(), &self.unread()[HEADER_LEN..]);
        if let Some(payload) = arrived.get(..payload_len) {
            let payload = Bytes::copy_of(platform, payload)?;
            self.unread.start += HEADER_LEN + payload_len;
            return Ok(Some(Frame { header, payload }));
        }
        if HEADER_LEN + payload_len > self.buffer.len() {
            let mut payload = Bytes(List::to_fill(platform, payload_len)?);
            payload[..arrived.len()].copy_from_slice(arrived);
            self.large = Some((Frame { header, payload }, arrived.len()));
            self.unread = 0..0;
        }
        Ok(None)
    }

    /// Where to read to. It is not empty once [`next_frame`](Self::next_frame) has returned `None`.
    pub fn space(&mut self) -> &mut [u8] {
        if let Some((frame, filled)) = &mut self.large {
            return &mut frame.payload[*filled..];
        }
        if self.unread.start > 0 {
            self.buffer.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
        }
        &mut self.buffer[self.unread.end..]
    }

    /// Takes the first `len` bytes of [`space`](Self::space) as read.
    ///
    /// # Errors
    ///
    /// Zero is the end of the stream, and gives the ending that goes with it.
    ///
    /// # Panics
    ///
    /// If the space is shorter than `len`.
    pub fn advance(&mut self, len: usize) -> Result<(), Ending<P>> {
        if len == 0 {
            return Err(if self.is_empty() {
                Ending::Closed
            } else {
                Violation::EndInsideFrame.into()
            });
        }
        assert!(len <= self.space().len(), "more bytes were read than there was space for");
        match &mut self.large {
            Some((_, filled)) => *filled += len,
            None => self.unread.end += len,
        }
        Ok(())
    }

    /// Whether nothing is buffered, not even part of a frame.
    pub fn is_empty(&self) -> bool {
        self.unread.is_empty() && self.large.is_none()
    }

    /// Whether the next frame is a call, and all of it has come.
    pub(super) fn has_call(&self) -> bool {
        self.whole_frames().next() == Some(Opcode::Call)
    }

    /// The opcodes of the frames that have come whole, up to any that is broken.
    pub(super) fn whole_frames(&self) -> impl Iterator<Item = Opcode> {
        let mut rest = self.unread();
        iter::from_fn(move || {
            let (header, payload_len) = Header::parse(rest, self.max_frame_size).ok()??;
            rest = rest[HEADER_LEN..].get(payload_len..)?;
            Some(header.opcode)
        })
    }

    fn unread(&self) -> &[u8] {
        &self.buffer[self.unread.clone()]
    }

    fn peek(&self) -> Result<Option<(Header, usize)>, Violation> {
        Header::parse(self.unread(), self.max_frame_size)
    }
}

impl<P: Platform> fmt::Debug for Deframer<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Deframer").field("is_empty", &self.is_empty()).finish_non_exhaustive()
    }
}
