//! Copies to and from words that a peer may be writing.
//!
//! `memcpy` would be a data race, and the compiler could read the source again in place of the copy
//! that was validated. These are relaxed atomic accesses, 16 bytes at a time where the CPU allows.

#![allow(unsafe_code, reason = "Rust has no wide atomic access but in assembly")]

use core::ptr;
use core::sync::atomic::Ordering::Relaxed;

use crate::prefetch::{will_load, will_store};
use crate::sync::AtomicU32;

pub(super) const WORD: usize = size_of::<u32>();
pub(super) const LINE: usize = 64;

const BLOCK_WORDS: usize = 4;
pub(super) const BLOCK: usize = BLOCK_WORDS * WORD;

/// How many lines ahead a long copy prefetches. The CPU's own prefetcher stops at each page's end.
const PREFETCH_LINES: usize = 16;
const LINE_BLOCKS: usize = LINE / BLOCK;

/// Copies the first `len` bytes of `words` to `bytes`, along with the rest of their last block.
#[cfg_attr(not(target_os = "none"), inline(always))]
pub(super) fn load_padded(words: &[AtomicU32], len: usize, bytes: &mut [u8]) {
    let blocks = len.div_ceil(BLOCK);
    let (from, to) = (&words.as_chunks().0[..blocks], &mut bytes.as_chunks_mut().0[..blocks]);
    load_blocks(from, to);
}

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
    load_blocks(wide.as_chunks().0, blocks);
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
#[cfg_attr(not(target_os = "none"), inline(always))]
pub(super) fn store(words: &[AtomicU32], bytes: &[u8]) {
    let (blocks, rest) = bytes.as_chunks::<BLOCK>();
    let (wide, narrow) = words.split_at(blocks.len() * BLOCK_WORDS);
    store_blocks(wide.as_chunks().0, blocks);
    let (whole, tail) = rest.as_chunks::<WORD>();
    for (bytes, word) in whole.iter().zip(narrow) {
        word.store(u32::from_ne_bytes(*bytes), Relaxed);
    }
    if !tail.is_empty() {
        let padded = core::array::from_fn(|index| tail.get(index).copied().unwrap_or(0));
        narrow[whole.len()].store(u32::from_ne_bytes(padded), Relaxed);
    }
}

/// Copies `bytes` to `words`, starting `offset` bytes in, and keeps the bytes around them.
#[cfg(feature = "ring")]
#[inline]
pub(super) fn store_at(words: &[AtomicU32], offset: usize, bytes: &[u8]) {
    let merge = |offset: usize, part: &[u8]| {
        if !part.is_empty() {
            let word = &words[offset / WORD];
            let mut merged = load_word(word).to_ne_bytes();
            merged[offset % WORD..][..part.len()].copy_from_slice(part);
            word.store(u32::from_ne_bytes(merged), Relaxed);
        }
    };
    let (ragged, rest) = bytes.split_at((offset.wrapping_neg() % WORD).min(bytes.len()));
    let (whole, tail) = rest.split_at(rest.len() / WORD * WORD);
    merge(offset, ragged);
    store(&words[offset.div_ceil(WORD)..], whole);
    merge(offset + bytes.len() - tail.len(), tail);
}

#[cfg_attr(not(target_os = "none"), inline(always))]
fn load_blocks(from: &[[AtomicU32; BLOCK_WORDS]], to: &mut [[u8; BLOCK]]) {
    if to.len() > PREFETCH_LINES * LINE_BLOCKS {
        return load_lines(from, to);
    }
    from.iter().zip(to).for_each(|(from, to)| load_block(from, to));
}

#[cfg_attr(not(target_os = "none"), inline(always))]
fn store_blocks(to: &[[AtomicU32; BLOCK_WORDS]], from: &[[u8; BLOCK]]) {
    if to.len() > PREFETCH_LINES * LINE_BLOCKS {
        return store_lines(to, from);
    }
    to.iter().zip(from).for_each(|(to, from)| store_block(to, from));
}

#[inline(never)]
fn load_lines(from: &[[AtomicU32; BLOCK_WORDS]], to: &mut [[u8; BLOCK]]) {
    let ((from, from_rest), (to, to_rest)) = (from.as_chunks(), to.as_chunks_mut());
    for (from, to) in from.iter().zip(to) {
        look_ahead(from, to);
        from.iter().zip(to).for_each(|(from, to)| load_block(from, to));
    }
    from_rest.iter().zip(to_rest).for_each(|(from, to)| load_block(from, to));
}

#[inline(never)]
fn store_lines(to: &[[AtomicU32; BLOCK_WORDS]], from: &[[u8; BLOCK]]) {
    let ((to, to_rest), (from, from_rest)) = (to.as_chunks(), from.as_chunks());
    for (to, from) in to.iter().zip(from) {
        look_ahead(from, to);
        to.iter().zip(from).for_each(|(to, from)| store_block(to, from));
    }
    to_rest.iter().zip(from_rest).for_each(|(to, from)| store_block(to, from));
}

#[cfg_attr(not(target_os = "none"), inline(always))]
fn look_ahead<F, T>(from: &[F; LINE_BLOCKS], to: &[T; LINE_BLOCKS]) {
    will_load(ptr::from_ref(from).wrapping_add(PREFETCH_LINES));
    will_store(ptr::from_ref(to).wrapping_add(PREFETCH_LINES));
}

/// Loads a word that, by the port's protocol, an honest peer is not writing now.
#[inline]
pub(super) fn load_word(word: &AtomicU32) -> u32 {
    cfg_select! {
        // SAFETY: loom fails the model unless the protocol orders this load with every store.
        // That is the point of it: loom would accept an atomic load that races with a store.
        loom => unsafe { word.unsync_load() },
        _ => word.load(Relaxed),
    }
}

cfg_select! {
    all(target_arch = "x86_64", target_feature = "sse2", not(loom), not(miri)) => {
        use core::arch::asm;
        use core::arch::x86_64::__m128i;
        use core::mem::transmute;

        // Only the shared side is in assembly, so the compiler may keep the other in a register.

        #[cfg_attr(not(target_os = "none"), inline(always))]
        fn load_block(from: &[AtomicU32; BLOCK_WORDS], to: &mut [u8; BLOCK]) {
            // SAFETY: `from` is a block long. To the compiler, this is relaxed atomic loads.
            unsafe {
                let block;
                asm!(
                    "movups {block}, [{from}]",
                    from = in(reg) from.as_ptr(), block = out(xmm_reg) block,
                    options(nostack, preserves_flags, readonly),
                );
                *to = transmute::<__m128i, [u8; BLOCK]>(block);
            }
        }

        #[cfg_attr(not(target_os = "none"), inline(always))]
        fn store_block(to: &[AtomicU32; BLOCK_WORDS], from: &[u8; BLOCK]) {
            // SAFETY: `to` is a block long. To the compiler, this is relaxed atomic stores.
            unsafe {
                asm!(
                    "movups [{to}], {block}",
                    to = in(reg) to.as_ptr(), block = in(xmm_reg) transmute::<[u8; BLOCK], __m128i>(*from),
                    options(nostack, preserves_flags),
                );
            }
        }
    }
    _ => {
        #[inline]
        fn load_block(from: &[AtomicU32; BLOCK_WORDS], to: &mut [u8; BLOCK]) {
            for (bytes, word) in to.as_chunks_mut().0.iter_mut().zip(from) {
                *bytes = load_word(word).to_ne_bytes();
            }
        }

        #[inline]
        fn store_block(to: &[AtomicU32; BLOCK_WORDS], from: &[u8; BLOCK]) {
            for (bytes, word) in from.as_chunks().0.iter().zip(to) {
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
    fn long_copies_are_whole_wherever_they_end_in_a_line() {
        let bytes: Vec<u8> =
            (0..(PREFETCH_LINES + 3) * LINE).map(|index| (index % 251) as u8).collect();
        for len in PREFETCH_LINES * LINE..=bytes.len() {
            let words: Vec<_> = (0..bytes.len() / WORD).map(|_| AtomicU32::new(!0)).collect();
            store(&words, &bytes[..len]);
            let (mut exact, mut padded) = (vec![0; len - 1], vec![0; bytes.len()]);
            load(&words, 1, &mut exact);
            load_padded(&words, len, &mut padded);
            assert_eq!((&exact[..], &padded[..len]), (&bytes[1..len], &bytes[..len]));
        }
    }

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
