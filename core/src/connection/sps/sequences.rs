//! Sequences and strings.

use core::fmt;
use core::marker::PhantomData;

use super::{Decode, DecodeError, Encode};
use crate::collections::Escaped;

/// Reads a count. Every item takes a byte at least, so no count can cause more work than the
/// input is long.
fn count(input: &mut &[u8]) -> Result<usize, DecodeError> {
    let count = usize::try_from(u64::decode(input)?).ok();
    count.filter(|&count| count <= input.len()).ok_or(DecodeError::Truncated)
}

impl<T: Encode> Encode for [T] {
    fn encode(&self, put: &mut impl FnMut(&[u8])) {
        (self.len() as u64).encode(put);
        T::encode_items(self, put);
    }
}

impl<T: Encode, const N: usize> Encode for [T; N] {
    fn encode(&self, put: &mut impl FnMut(&[u8])) {
        self[..].encode(put);
    }
}

impl<'a> Decode<'a> for &'a [u8] {
    fn decode(input: &mut &'a [u8]) -> Result<Self, DecodeError> {
        let len = count(input)?;
        input.split_off(..len).ok_or(DecodeError::Truncated)
    }
}

impl Encode for str {
    fn encode(&self, put: &mut impl FnMut(&[u8])) {
        self.as_bytes().encode(put);
    }
}

impl<'a> Decode<'a> for &'a str {
    fn decode(input: &mut &'a [u8]) -> Result<Self, DecodeError> {
        str::from_utf8(Decode::decode(input)?)
            .map_err(|_| DecodeError::Invalid("text that is not UTF-8"))
    }
}

impl<'a> Decode<'a> for Escaped<'a> {
    fn decode(input: &mut &'a [u8]) -> Result<Self, DecodeError> {
        Decode::decode(input).map(Self)
    }
}

/// Bytes with no length in front. Decoding takes all that are left.
#[derive(Debug)]
pub struct Raw<'a>(pub &'a [u8]);

impl Encode for Raw<'_> {
    fn encode(&self, put: &mut impl FnMut(&[u8])) {
        put(self.0);
    }
}

impl<'a> Decode<'a> for Raw<'a> {
    fn decode(input: &mut &'a [u8]) -> Result<Self, DecodeError> {
        Ok(Self(core::mem::take(input)))
    }
}

/// A decoded sequence: an iterator over items that have all been checked.
pub struct Seq<'a, T> {
    left: usize,
    items: &'a [u8],
    item: PhantomData<fn() -> T>,
}

impl<'a, T: Decode<'a>> Decode<'a> for Seq<'a, T> {
    fn decode(input: &mut &'a [u8]) -> Result<Self, DecodeError> {
        let seq = Self { left: count(input)?, items: input, item: PhantomData };
        (0..seq.left).try_for_each(|_| T::decode(input).map(drop))?;
        Ok(seq)
    }
}

impl<'a, T: Decode<'a>> Iterator for Seq<'a, T> {
    type Item = T;

    fn next(&mut self) -> Option<T> {
        self.left = self.left.checked_sub(1)?;
        T::decode(&mut self.items).ok()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.left, Some(self.left))
    }
}

impl<'a, T: Decode<'a>> ExactSizeIterator for Seq<'a, T> {}

impl<T> Clone for Seq<'_, T> {
    fn clone(&self) -> Self {
        Self { ..*self }
    }
}

impl<'a, T: Decode<'a> + fmt::Debug> fmt::Debug for Seq<'a, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.clone()).finish()
    }
}

/// Encodes the items of an iterator as a sequence. It may go through them more than once.
#[derive(Clone, Debug)]
pub struct SeqOf<I>(pub I);

impl<I: Iterator<Item: Encode> + Clone> Encode for SeqOf<I> {
    fn encode(&self, put: &mut impl FnMut(&[u8])) {
        (self.0.clone().count() as u64).encode(put);
        self.0.clone().for_each(|item| item.encode(put));
    }
}
