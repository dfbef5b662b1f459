//! A stream's input buffer: bytes that have been read from its source and not yet sent to a lane.

use std::collections::VecDeque;
use std::io::{self, Read};

pub(super) const CHUNK: usize = 16 * 1024;
/// `ungetc` fails once this much is waiting. C promises room for one byte.
const MOST_PUSHED_BACK: usize = 1 << 20;

/// Where a read stops, short of its length and of the end of the input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Until {
    Full,
    Newline,
}

/// A read takes nothing from here until all of it has come, so that lanes waiting for one stream
/// get whole lines, and an abandoned read loses no input.
#[derive(Debug, Default)]
pub(super) struct ReadAhead {
    bytes: VecDeque<u8>,
    /// This many of the first bytes are known to hold no newline.
    searched: usize,
}

impl ReadAhead {
    pub(super) fn len(&self) -> usize {
        self.bytes.len()
    }

    /// How long a read of at most `len` bytes is, if all of it is here.
    pub(super) fn complete(&mut self, len: usize, until: Until) -> Option<usize> {
        if until == Until::Newline {
            let unsearched = self.bytes.range(self.searched..);
            self.searched += unsearched.take_while(|&&byte| byte != b'\n').count();
            if self.searched < self.len() {
                return Some(len.min(self.searched + 1));
            }
        }
        (len <= self.len()).then_some(len)
    }

    pub(super) fn take(&mut self, len: usize) -> Vec<u8> {
        let taken = self.bytes.drain(..len).collect();
        self.searched = self.searched.saturating_sub(len);
        if self.len() <= CHUNK {
            self.bytes.shrink_to(4 * CHUNK);
        }
        taken
    }

    pub(super) fn extend(&mut self, chunk: &[u8]) {
        self.bytes.extend(chunk);
    }

    /// Whether there was room to put `byte` first.
    pub(super) fn push_back(&mut self, byte: u8) -> bool {
        let has_room = self.len() < MOST_PUSHED_BACK;
        if has_room {
            self.bytes.push_front(byte);
            self.searched = 0;
        }
        has_room
    }
}

/// What one `read` gives: no bytes at the end.
pub(super) fn read_chunk(mut source: impl Read) -> io::Result<Vec<u8>> {
    let mut chunk = vec![0; CHUNK];
    loop {
        match source.read(&mut chunk) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            outcome => {
                chunk.truncate(outcome?);
                return Ok(chunk);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_cannot_push_back_without_end() {
        let mut ahead = ReadAhead::default();
        ahead.extend(&vec![b'x'; MOST_PUSHED_BACK - 1]);
        assert_eq!(ahead.complete(usize::MAX, Until::Newline), None);
        assert_eq!([ahead.push_back(b'\n'), ahead.push_back(b'y')], [true, false]);
        assert_eq!(ahead.complete(usize::MAX, Until::Newline), Some(1));
    }
}
