//! `Vec` and `String`, for hosts that have a heap.

use alloc::string::String;
use alloc::vec::Vec;

use super::{Decode, DecodeError, Encode, Seq};

impl<T: Encode> Encode for Vec<T> {
    fn encode(&self, put: &mut impl FnMut(&[u8])) {
        self[..].encode(put);
    }
}

impl<'a, T: Decode<'a>> Decode<'a> for Vec<T> {
    fn decode(input: &mut &'a [u8]) -> Result<Self, DecodeError> {
        Seq::decode(input).map(Iterator::collect)
    }
}

impl Encode for String {
    fn encode(&self, put: &mut impl FnMut(&[u8])) {
        self[..].encode(put);
    }
}

impl Decode<'_> for String {
    fn decode(input: &mut &[u8]) -> Result<Self, DecodeError> {
        <&str>::decode(input).map(Self::from)
    }
}
