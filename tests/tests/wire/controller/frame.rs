//! A message: four little-endian words, then the payload.

use std::io::{self, Read};

use super::sps::{decode, encode};

pub(crate) const HEADER_SIZE: u64 = 32;

pub(crate) const SETUP: u64 = 0;
pub(crate) const HANGUP: u64 = 1;
pub(crate) const RESULT: u64 = 2;
pub(crate) const CALL: u64 = 3;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Frame {
    pub(crate) opcode: u64,
    pub(crate) sequence: u64,
    pub(crate) tag: u64,
    pub(crate) payload: Vec<u8>,
}

impl Frame {
    /// A frame with sequence number 0 and tag 0.
    pub(crate) fn bare(opcode: u64, payload: &[u8]) -> Self {
        Self { opcode, sequence: 0, tag: 0, payload: payload.into() }
    }

    /// The frame that answers this call with `payload`.
    pub(crate) fn result(&self, payload: &[u8]) -> Self {
        Self { sequence: self.sequence, ..Self::bare(RESULT, payload) }
    }

    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let size = HEADER_SIZE + self.payload.len() as u64;
        [&encode((size, self.opcode, self.sequence, self.tag))[..], &self.payload].concat()
    }

    pub(crate) fn read(mut from: impl Read) -> io::Result<Self> {
        let mut header = [0; HEADER_SIZE as usize];
        from.read_exact(&mut header)?;
        let (size, opcode, sequence, tag): (u64, _, _, _) = decode(&header);
        let mut payload = vec![0; (size - HEADER_SIZE) as usize];
        from.read_exact(&mut payload)?;
        Ok(Self { opcode, sequence, tag, payload })
    }
}
