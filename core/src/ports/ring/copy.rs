//! Copies to and from words that a peer may be writing.
//!
//! `memcpy` would be a data race, and the compiler could read the source again in place of the copy
//! that was validated. These are relaxed atomic accesses, 16 bytes at a time where the CPU allows.

#![allow(unsafe_code, reason = "Rust has no wide atomic access but in assembly")]

use core::sync::atomic::Ordering::Relaxed;

use super::layout::WORD;
use crate::ports::sync::AtomicU32;

const BLOCK_WORDS: usize = 4;
const BLOCK: usize = BLOCK_WORDS * WORD;

/// Fills `bytes` from `words`, starting `offset` bytes in.
#[inline]
pub(super) fn load(words: &[AtomicU32], offset: usize, bytes: &mut [u8]) {
    let (ragged, bytes) = bytes.split_at_mut((offset.wrapping_neg() % WORD).min(bytes.len()));
    if !ragged.is_empty() {
        let word = load_word(&words[offset / WORD]).to_ne_bytes();
        ragged.copy_from_slice(&word[offset % WORD..][..ragged.len()]);
    }
    let (blocks, rest) = bytes.as_chunks_mut::<BLOCK>();
    let (wide, narrow) = words[offset.div_ceil(WORD)..].split_at(blocks.len() * BLOCK_WORDS);
    for (block, words) in blocks.iter_mut().zip(wide.as_chunks().0) {
        *block = load_block(words);
    }
    let (whole, tail) = rest.as_chunks_mut::<WORD>();
    for (bytes, word) in whole.iter_mut().zip(narrow) {
        *bytes = load_word(word).to_ne_bytes();
    }
    if !tail.is_empty() {
        let word = load_word(&narrow[whole.len()]).to_ne_bytes();
        tail.iter_mut().zip(word).for_each(|(to, from)| *to = from);
    }
}

/// Copies `bytes` to the start of `words`, and pads the last word with zeros.
#[inline]
pub(super) fn store(words: &[AtomicU32], bytes: &[u8]) {
    let (blocks, rest) = bytes.as_chunks::<BLOCK>();
    let (wide, narrow) = words.split_at(blocks.len() * BLOCK_WORDS);
    for (block, words) in blocks.iter().zip(wide.as_chunks().0) {
        store_block(words, *block);
    }
    let (whole, tail) = rest.as_chunks::<WORD>();
    for (bytes, word) in whole.iter().zip(narrow) {
        word.store(u32::from_ne_bytes(*bytes), Relaxed);
    }
    if !tail.is_empty() {
        let padded = core::array::from_fn(|index| tail.get(index).copied().unwrap_or(0));
        narrow[whole.len()].store(u32::from_ne_bytes(padded), Relaxed);
    }
}

/// Loads a word of a record that the ring's rules have handed to the reader.
#[inline]
pub(super) fn load_word(word: &AtomicU32) -> u32 {
    cfg_select! {
        // SAFETY: loom checks this load against every store, and fails the model unless the rules
        // order them. It would not report an atomic load that a later store overtakes.
        loom => unsafe { word.unsync_load() },
        _ => word.load(Relaxed),
    }
}

cfg_select! {
    all(target_arch = "x86_64", target_feature = "sse2", not(loom), not(miri)) => {
        use core::arch::{asm, x86_64::__m128i};
        use core::mem::transmute;

        #[inline]
        fn load_block(words: &[AtomicU32; BLOCK_WORDS]) -> [u8; BLOCK] {
            let block: __m128i;
            // SAFETY: the words are 16 readable bytes, and any 16 bytes are a vector. To the
            // compiler this is relaxed loads whose values it cannot know.
            unsafe {
                asm!(
                    "movups {}, [{}]", out(xmm_reg) block, in(reg) words,
                    options(nostack, preserves_flags, readonly),
                );
                transmute::<__m128i, [u8; BLOCK]>(block)
            }
        }

        #[inline]
        fn store_block(words: &[AtomicU32; BLOCK_WORDS], block: [u8; BLOCK]) {
            // SAFETY: the words are 16 bytes that may be stored to through a shared reference.
            unsafe {
                let block = transmute::<[u8; BLOCK], __m128i>(block);
                asm!(
                    "movups [{}], {}", in(reg) words, in(xmm_reg) block,
                    options(nostack, preserves_flags),
                );
            }
        }
    }
    _ => {
        #[inline]
        fn load_block(words: &[AtomicU32; BLOCK_WORDS]) -> [u8; BLOCK] {
            let words = words.each_ref().map(|word| load_word(word).to_ne_bytes());
            core::array::from_fn(|index| words[index / WORD][index % WORD])
        }

        #[inline]
        fn store_block(words: &[AtomicU32; BLOCK_WORDS], block: [u8; BLOCK]) {
            for (bytes, word) in block.as_chunks().0.iter().zip(words) {
                word.store(u32::from_ne_bytes(*bytes), Relaxed);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::vec;
    use std::vec::Vec;

    use super::*;

    #[test]
    fn every_length_reads_back_from_every_offset() {
        let bytes: Vec<u8> = (1..=150).collect();
        for len in 0..=bytes.len() {
            let words: Vec<_> = (0..len.div_ceil(WORD)).map(|_| AtomicU32::new(!0)).collect();
            store(&words, &bytes[..len]);
            for start in 0..=len {
                for end in start..=len {
                    let mut copy = vec![0; end - start];
                    load(&words, start, &mut copy);
                    assert_eq!(copy, bytes[start..end]);
                }
            }
        }
    }
}
