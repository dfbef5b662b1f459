//! The executor's first message.

use super::sps::{Decode, DecodeError, Seq};
use crate::platform::Addr;

/// What an executor says about itself.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Setup<'a> {
    /// Its target triple, such as `x86_64-pc-linux-gnu`.
    pub triple: &'a str,
    /// Its page size.
    pub page_size: u64,
    /// The bootstrap map: names and values.
    pub values: Seq<'a, (&'a [u8], &'a [u8])>,
    /// The bootstrap symbols: names and addresses.
    pub symbols: Seq<'a, (&'a [u8], Addr)>,
}

impl<'a> Decode<'a> for Setup<'a> {
    fn decode(input: &mut &'a [u8]) -> Result<Self, DecodeError> {
        let (triple, page_size, values, symbols) = Decode::decode(input)?;
        if !u64::is_power_of_two(page_size) {
            return Err(DecodeError::Invalid("a page size that is not a power of two"));
        }
        Ok(Self { triple, page_size, values, symbols })
    }
}
