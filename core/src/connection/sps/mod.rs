//! Simple Packed Serialization, the encoding of every argument and result.
//!
//! There is no padding and there are no type tags, so both sides must agree on the types.
//!
//! | Rust | SPS | Bytes |
//! |---|---|---|
//! | integers, [`Addr`](crate::platform::Addr) | the same | little-endian |
//! | `bool` | bool | one byte |
//! | tuples, `()` | tuple, void | the members, in order |
//! | [`Span`](crate::platform::Span) | range | start, end |
//! | `[T]`, [`Seq`], [`SeqOf`] | sequence | `u64` count, items |
//! | `[u8]`, `str` | string | `u64` length, bytes |
//! | `Option<T>` | optional | `00`, or `01` and a `T` |
//! | [`Status`] | Error | `00`, or `01` and a string |
//! | [`Expected`] | Expected | `01` and a `T`, or `00` and a string |
//!
//! Decoding borrows from its input and allocates nothing.
//!
//! ```
//! use jitport_core::connection::sps::{self, Encode};
//!
//! let mut bytes = Vec::new();
//! (7u16, "hi").encode(&mut |part| bytes.extend_from_slice(part));
//! assert_eq!(bytes, b"\x07\0\x02\0\0\0\0\0\0\0hi");
//! assert_eq!(sps::decode(&bytes), Ok((7u16, "hi")));
//! ```

#[cfg(feature = "alloc")]
mod owned;
mod results;
mod scalars;
pub(crate) mod sequences;
#[cfg(test)]
mod tests;

pub(crate) use results::Displayed;
pub use results::{Expected, Status};
pub(crate) use sequences::Raw;
pub use sequences::{Seq, SeqOf};

use crate::Bytes;
use crate::platform::{Platform, PlatformError};

/// A value that can be written as SPS.
pub trait Encode {
    /// Passes the value's bytes to `put`, in order. It may be asked more than once, and gives the
    /// same bytes each time.
    fn encode(&self, put: &mut impl FnMut(&[u8]));

    /// Encodes `items` one after another. `u8` overrides it, to pass a whole slice at once.
    fn encode_items(items: &[Self], put: &mut impl FnMut(&[u8]))
    where
        Self: Sized,
    {
        for item in items {
            item.encode(put);
        }
    }
}

/// A value that can be read from SPS bytes that live for `'a`.
pub trait Decode<'a>: Sized {
    /// Reads a value from the front of `input`, and leaves the rest there.
    ///
    /// # Errors
    ///
    /// If `input` does not start with one. Any part of it may then have been taken.
    fn decode(input: &mut &'a [u8]) -> Result<Self, DecodeError>;
}

/// Why bytes are not a value of the type asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DecodeError {
    /// They end before the value does.
    #[error("the bytes end too soon")]
    Truncated,
    /// They hold something that the type does not allow.
    #[error("the bytes hold {0}")]
    Invalid(&'static str),
}

/// Reads a `T` from the front of `bytes`. Like LLVM, it ignores what follows.
///
/// # Errors
///
/// If `bytes` do not start with a `T`.
pub fn decode<'a, T: Decode<'a>>(mut bytes: &'a [u8]) -> Result<T, DecodeError> {
    T::decode(&mut bytes)
}

/// Reads a `T` that is all of `bytes`.
///
/// # Errors
///
/// If `bytes` do not start with a `T`, or go on after it.
pub fn decode_exact<'a, T: Decode<'a>>(mut bytes: &'a [u8]) -> Result<T, DecodeError> {
    let value = T::decode(&mut bytes)?;
    if bytes.is_empty() { Ok(value) } else { Err(DecodeError::Invalid("more than was expected")) }
}

/// The bytes of `value`.
///
/// # Errors
///
/// If there is no memory for them.
pub fn encode<P: Platform>(
    platform: &P,
    value: &(impl Encode + ?Sized),
) -> Result<Bytes<P>, PlatformError> {
    let mut bytes = Bytes::new(platform);
    append(&mut bytes, &value)?;
    Ok(bytes)
}

/// [`Encode`] as a trait object. With it, the code that calls an encoder is compiled once and not
/// for every type, which keeps a board's image small.
pub(crate) trait AnyEncode {
    fn encode_to(&self, put: &mut dyn FnMut(&[u8]));
}

impl<T: Encode> AnyEncode for T {
    fn encode_to(&self, mut put: &mut dyn FnMut(&[u8])) {
        self.encode(&mut put);
    }
}

/// Appends all of `value`, or nothing.
pub(crate) fn append<P: Platform>(
    bytes: &mut Bytes<P>,
    value: &dyn AnyEncode,
) -> Result<(), PlatformError> {
    bytes.0.reserve_to_fill(encoded_len(value))?;
    let (start, mut outcome) = (bytes.len(), Ok(()));
    value.encode_to(&mut |part| {
        if let Err(error) = bytes.extend_from_slice(part) {
            outcome = Err(error);
        }
    });
    outcome.inspect_err(|_| bytes.0.truncate(start))
}

pub(crate) fn encoded_len(value: &dyn AnyEncode) -> usize {
    let mut len = 0usize;
    value.encode_to(&mut |part| len = len.saturating_add(part.len()));
    len
}
