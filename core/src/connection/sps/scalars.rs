//! Numbers, addresses, options and tuples.

use super::{Decode, DecodeError, Encode};
use crate::platform::{Addr, Span};

fn take<const N: usize>(input: &mut &[u8]) -> Result<[u8; N], DecodeError> {
    let (bytes, rest) = input.split_first_chunk().ok_or(DecodeError::Truncated)?;
    *input = rest;
    Ok(*bytes)
}

impl Encode for u8 {
    fn encode(&self, put: &mut impl FnMut(&[u8])) {
        put(&[*self]);
    }

    fn encode_items(items: &[Self], put: &mut impl FnMut(&[u8])) {
        put(items);
    }
}

impl Decode<'_> for u8 {
    fn decode(input: &mut &[u8]) -> Result<Self, DecodeError> {
        take(input).map(|[byte]| byte)
    }
}

macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl Encode for $integer {
            fn encode(&self, put: &mut impl FnMut(&[u8])) {
                put(&self.to_le_bytes());
            }
        }

        impl Decode<'_> for $integer {
            fn decode(input: &mut &[u8]) -> Result<Self, DecodeError> {
                take(input).map(Self::from_le_bytes)
            }
        }
    )*};
}

integers!(u16, u32, u64, i8, i16, i32, i64);

impl Encode for bool {
    fn encode(&self, put: &mut impl FnMut(&[u8])) {
        u8::from(*self).encode(put);
    }
}

impl Decode<'_> for bool {
    fn decode(input: &mut &[u8]) -> Result<Self, DecodeError> {
        match u8::decode(input)? {
            0 => Ok(false),
            1 => Ok(true),
            _ => Err(DecodeError::Invalid("a bool other than 0 and 1")),
        }
    }
}

impl Encode for Addr {
    fn encode(&self, put: &mut impl FnMut(&[u8])) {
        self.get().encode(put);
    }
}

impl Decode<'_> for Addr {
    fn decode(input: &mut &[u8]) -> Result<Self, DecodeError> {
        u64::decode(input).map(Self::new)
    }
}

impl Encode for Span {
    fn encode(&self, put: &mut impl FnMut(&[u8])) {
        (self.start(), self.end()).encode(put);
    }
}

impl Decode<'_> for Span {
    fn decode(input: &mut &[u8]) -> Result<Self, DecodeError> {
        let (start, end) = Decode::decode(input)?;
        Self::between(start, end).ok_or(DecodeError::Invalid("a range that ends before it starts"))
    }
}

impl<T: Encode + ?Sized> Encode for &T {
    fn encode(&self, put: &mut impl FnMut(&[u8])) {
        T::encode(self, put);
    }
}

impl<T: Encode> Encode for Option<T> {
    fn encode(&self, put: &mut impl FnMut(&[u8])) {
        self.is_some().encode(put);
        if let Some(value) = self {
            value.encode(put);
        }
    }
}

impl<'a, T: Decode<'a>> Decode<'a> for Option<T> {
    fn decode(input: &mut &'a [u8]) -> Result<Self, DecodeError> {
        bool::decode(input)?.then(|| T::decode(input)).transpose()
    }
}

impl Encode for () {
    fn encode(&self, _: &mut impl FnMut(&[u8])) {}
}

impl Decode<'_> for () {
    fn decode(_: &mut &[u8]) -> Result<Self, DecodeError> {
        Ok(())
    }
}

macro_rules! tuples {
    ($(($($member:ident $index:tt),+))*) => {$(
        impl<$($member: Encode),+> Encode for ($($member,)+) {
            fn encode(&self, put: &mut impl FnMut(&[u8])) {
                $(self.$index.encode(put);)+
            }
        }

        impl<'a, $($member: Decode<'a>),+> Decode<'a> for ($($member,)+) {
            fn decode(input: &mut &'a [u8]) -> Result<Self, DecodeError> {
                Ok(($($member::decode(input)?,)+))
            }
        }
    )*};
}

tuples! {
    (A 0)
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7)
}
