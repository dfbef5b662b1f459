//! LLVM's two kinds of result. Their first bytes mean opposite things.

use core::fmt::{self, Display, Write};

use super::{Decode, DecodeError, Encode};

/// LLVM's `Error`: success, or a message. Any `E` that displays can be encoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status<E>(pub Result<(), E>);

/// LLVM's `Expected<T>`: a value, or a message. Any `E` that displays can be encoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Expected<T, E>(pub Result<T, E>);

impl<E: Display> Encode for Status<E> {
    fn encode(&self, put: &mut impl FnMut(&[u8])) {
        self.0.as_ref().err().map(Displayed).encode(put);
    }
}

impl<'a, E: Decode<'a>> Decode<'a> for Status<E> {
    fn decode(input: &mut &'a [u8]) -> Result<Self, DecodeError> {
        Ok(Self(Option::decode(input)?.map_or(Ok(()), Err)))
    }
}

impl<T: Encode, E: Display> Encode for Expected<T, E> {
    fn encode(&self, put: &mut impl FnMut(&[u8])) {
        match &self.0 {
            Ok(value) => (true, value).encode(put),
            Err(error) => (false, Displayed(error)).encode(put),
        }
    }
}

impl<'a, T: Decode<'a>, E: Decode<'a>> Decode<'a> for Expected<T, E> {
    fn decode(input: &mut &'a [u8]) -> Result<Self, DecodeError> {
        Ok(Self(if bool::decode(input)? { Ok(T::decode(input)?) } else { Err(E::decode(input)?) }))
    }
}

/// What a value displays, as a string.
pub(crate) struct Displayed<T>(pub(crate) T);

impl<T: Display> Encode for Displayed<T> {
    fn encode(&self, put: &mut impl FnMut(&[u8])) {
        struct Parts<F>(F);
        impl<F: FnMut(&[u8])> Write for Parts<F> {
            fn write_str(&mut self, part: &str) -> fmt::Result {
                (self.0)(part.as_bytes());
                Ok(())
            }
        }
        // `Parts` never fails, and a `Display` that does just ends early, both times.
        let mut len = 0;
        let _ = write!(Parts(|part: &[u8]| len += part.len() as u64), "{}", self.0);
        len.encode(put);
        let _ = write!(Parts(put), "{}", self.0);
    }
}
