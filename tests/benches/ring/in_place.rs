//! Long messages that are written and read where they lie. The iceoryx2 program shares this file.

use std::time::Instant;

pub(crate) const TIMED: u64 = 500;

/// Writes every byte of message `number`.
#[inline(never)]
pub(crate) fn fill(bytes: &mut [u8], number: u64) {
    bytes.as_chunks_mut().0.fill(number.to_ne_bytes());
}

/// Reads every byte.
#[inline(never)]
pub(crate) fn sum(bytes: &[u8]) -> u64 {
    bytes.as_chunks().0.iter().fold(0, |sum, word| sum.wrapping_add(u64::from_ne_bytes(*word)))
}

/// The seconds for `call` to [`fill`] a message of `len` bytes, and get the receiver's [`sum`].
pub(crate) fn time(len: usize, mut call: impl FnMut(u64) -> u64) -> f64 {
    let checked = |number| assert_eq!(call(number), number * (len / 8) as u64);
    let start = Instant::now();
    (0..TIMED).for_each(checked);
    start.elapsed().as_secs_f64() / TIMED as f64
}
