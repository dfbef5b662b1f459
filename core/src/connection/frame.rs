//! One message on the wire.
//!
//! ```text
//! 0            8        16         24    32
//! | total size | opcode | sequence | tag | payload ...
//! ```

use super::Violation;
use super::sps::{self, AnyEncode, Encode};
use crate::Bytes;
use crate::platform::{Platform, PlatformError};

pub(super) const HEADER_LEN: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u64)]
pub(super) enum Opcode {
    Setup = 0,
    Hangup = 1,
    Result = 2,
    Call = 3,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header {
    pub(super) opcode: Opcode,
    pub(super) sequence: u64,
    /// For a call, the function. For a result, its kind.
    pub(super) tag: u64,
}

impl Header {
    /// The header at the front of `bytes` and its payload's length, if all of the header is there.
    pub(super) fn parse(bytes: &[u8], limit: usize) -> Result<Option<(Self, usize)>, Violation> {
        let Ok((size, opcode, sequence, tag)) = sps::decode::<(u64, u64, u64, u64)>(bytes) else {
            return Ok(None);
        };
        let len = usize::try_from(size).ok().filter(|&len| len <= limit);
        let len = len.ok_or(Violation::FrameTooLong { size, limit })?;
        let payload_len = len.checked_sub(HEADER_LEN).ok_or(Violation::FrameTooShort { size })?;
        let opcode = match opcode {
            0 => Opcode::Setup,
            1 => Opcode::Hangup,
            2 => Opcode::Result,
            3 => Opcode::Call,
            _ => return Err(Violation::UnknownOpcode(opcode)),
        };
        Ok(Some((Self { opcode, sequence, tag }, payload_len)))
    }

    /// Appends a whole frame to `output`, or nothing.
    pub(super) fn emit<P: Platform>(
        self,
        payload: &dyn AnyEncode,
        output: &mut Bytes<P>,
    ) -> Result<(), PlatformError> {
        let size = (sps::encoded_len(payload) as u64).saturating_add(HEADER_LEN as u64);
        let words = [size, self.opcode as u64, self.sequence, self.tag].map(u64::to_le_bytes);
        sps::append(output, &Framed(words.as_flattened(), payload))
    }
}

/// The bytes of a header, and its payload.
struct Framed<'a>(&'a [u8], &'a dyn AnyEncode);

impl Encode for Framed<'_> {
    fn encode(&self, put: &mut impl FnMut(&[u8])) {
        put(self.0);
        self.1.encode_to(put);
    }
}

/// A whole message, on its way from a [`Deframer`](super::Deframer) to a
/// [`Connection`](super::Connection).
#[derive(Debug)]
pub struct Frame<P: Platform> {
    pub(super) header: Header,
    pub(super) payload: Bytes<P>,
}

impl<P: Platform> Frame<P> {
    /// The four words of the header: total size, opcode, sequence number and tag.
    pub fn header(&self) -> [u64; 4] {
        let Header { opcode, sequence, tag } = self.header;
        [(HEADER_LEN + self.payload.len()) as u64, opcode as u64, sequence, tag]
    }

    /// The bytes after the header.
    pub fn payload(&self) -> &[u8] {
        &self.payload
    }
}
