//! The streams and long messages that every contender carries, and the checks on them.

use std::time::Instant;

/// Messages in a one-way stream.
pub(crate) const STREAMED: u64 = 1_000_000;

pub(crate) const BULK_LEN: usize = 1 << 20;
const BULK_TIMED: u64 = 100;

/// Message `number` of a stream.
#[inline]
pub(crate) fn streamed(number: u64) -> [u8; 64] {
    let mut message = [0; 64];
    message.as_chunks_mut().0.fill(number.to_ne_bytes());
    message
}

/// The sum of [`checksum`] over a whole stream.
pub(crate) const STREAM_SUM: u64 = 8 * (STREAMED * (STREAMED - 1) / 2);

/// Reads every byte.
#[inline]
pub(crate) fn checksum(bytes: &[u8]) -> u64 {
    bytes.as_chunks().0.iter().fold(0, |sum, word| sum.wrapping_add(u64::from_ne_bytes(*word)))
}

/// The seconds per message of `stream`, which returns the receiver's sum.
pub(crate) fn time_stream(stream: impl FnOnce() -> u64) -> f64 {
    let start = Instant::now();
    assert_eq!(stream(), STREAM_SUM);
    start.elapsed().as_secs_f64() / STREAMED as f64
}

/// The seconds for `call` to deliver a long message and return the receiver's [`checksum`] of it.
pub(crate) fn time_bulk(mut call: impl FnMut(&[u8]) -> u64) -> f64 {
    let mut message: Vec<u8> = (0..BULK_LEN).map(|index| (index % 251) as u8).collect();
    let rest = checksum(&message[8..]);
    let checked = |number: u64| {
        message[..8].copy_from_slice(&number.to_ne_bytes());
        assert_eq!(call(&message), rest.wrapping_add(number));
    };
    let start = Instant::now();
    (0..BULK_TIMED).for_each(checked);
    start.elapsed().as_secs_f64() / BULK_TIMED as f64
}
