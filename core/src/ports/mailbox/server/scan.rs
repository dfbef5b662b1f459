//! Finding the ports that the server owns, by a round-robin scan.
//!
//! A pass compares the client's flags with a private bitmap of the server's, 64 ports at a time,
//! and yields each port where they differ. Every pass covers every port, so none starves, whereas
//! LLVM's server starts again from port 0 after each request. A lone wave keeps taking the same
//! port, so to cut its latency, the port that was busy last is also checked after each block.
//!
//! All loads here are relaxed, and only hints. The caller confirms each with an acquire load.

#![allow(unsafe_code, reason = "Rust has no wide atomic load but in assembly")]

use core::sync::atomic::Ordering::Relaxed;

use crate::collections::List;
use crate::platform::{Platform, PlatformError};
use crate::ports::mailbox::Mask;
use crate::sync::AtomicU32;

const BLOCK: usize = 64;
/// How often the last busy port is checked at the end of a pass. With few ports these checks are
/// most of the pass, so most requests are noticed by them, which is quickest.
const FINAL_CHECKS: usize = 48;

type Block = [AtomicU32; BLOCK];
/// The first port of a block, and the ports in that block that the server seems to own.
type Found = (usize, Mask);

/// A bit for each port.
pub(crate) struct Bitmap<P: Platform>(List<u64, P>);

impl<P: Platform> Bitmap<P> {
    pub(crate) fn new(platform: &P, ports: usize) -> Result<Self, PlatformError> {
        List::from_fn(platform, ports.div_ceil(BLOCK), |_| 0).map(Self)
    }

    #[inline]
    pub(crate) fn get(&self, port: usize) -> bool {
        Mask::from_bits(self.0[port / BLOCK]).contains(port % BLOCK)
    }

    #[inline]
    pub(crate) fn set(&mut self, port: usize, value: bool) {
        let word = &mut self.0[port / BLOCK];
        *word = *word & !(1 << (port % BLOCK)) | u64::from(value) << (port % BLOCK);
    }

    /// The first port from `start` on whose bit is set.
    pub(crate) fn next(&self, start: usize) -> Option<usize> {
        self.0.iter().enumerate().skip(start / BLOCK).find_map(|(block, &bits)| {
            let passed = Mask::first(start.saturating_sub(block * BLOCK)).bits();
            Some(block * BLOCK + Mask::from_bits(bits & !passed).into_iter().next()?)
        })
    }
}

/// The position in a pass over the ports.
pub(crate) struct Scan<P: Platform> {
    /// The server's flags.
    pub(crate) flags: Bitmap<P>,
    /// The port that was busy last.
    pub(crate) last_busy: usize,
    /// The next block to compare.
    cursor: usize,
    pub(crate) vectors: Option<vector::Avx2>,
}

impl<P: Platform> Scan<P> {
    pub(crate) fn new(platform: &P, ports: usize) -> Result<Self, PlatformError> {
        let vectors = vector::Avx2::detect();
        Ok(Self { flags: Bitmap::new(platform, ports)?, last_busy: 0, cursor: 0, vectors })
    }

    /// The next ports of this pass that the server seems to own. `None` ends the pass.
    #[inline]
    pub(crate) fn next(
        &mut self,
        theirs: &[AtomicU32],
    ) -> Option<impl Iterator<Item = usize> + use<P>> {
        let (blocks, rest) = theirs.as_chunks();
        let last_busy = LastBusy {
            port: self.last_busy,
            theirs: &theirs[self.last_busy],
            ours: self.flags.get(self.last_busy),
        };
        let mut found = None;
        if self.cursor < blocks.len() {
            found = match self.vectors {
                Some(vectors) => vectors.search(self, blocks, &last_busy),
                None => self.search(blocks, &last_busy, |block| nonzero_bits(block)),
            };
        }
        if found.is_none() && self.cursor == blocks.len() {
            self.cursor += 1;
            found = match self.flags.0.get(blocks.len()).map_or(0, |ours| ours ^ nonzero_bits(rest))
            {
                0 => (0..if cfg!(loom) { 0 } else { FINAL_CHECKS }).find_map(|_| last_busy.check()),
                differing => Some((blocks.len() * BLOCK, Mask::from_bits(differing))),
            };
        }
        if found.is_none() {
            self.cursor = 0;
        }
        found.map(|(first, ports)| ports.into_iter().map(move |port| first + port))
    }

    /// Searches the full blocks of 64 ports, from the cursor on.
    #[inline(always)]
    fn search(
        &mut self,
        blocks: &[Block],
        last_busy: &LastBusy<'_>,
        nonzero_bits_in: impl Fn(&Block) -> u64,
    ) -> Option<Found> {
        let ours = &self.flags.0[..blocks.len()];
        for index in self.cursor..blocks.len() {
            let found = match ours[index] ^ nonzero_bits_in(&blocks[index]) {
                0 => last_busy.check(),
                differing => Some((index * BLOCK, Mask::from_bits(differing))),
            };
            if found.is_some() {
                self.cursor = index + 1;
                return found;
            }
        }
        self.cursor = blocks.len();
        None
    }
}

/// The port that was busy last, and its flags.
struct LastBusy<'a> {
    port: usize,
    theirs: &'a AtomicU32,
    ours: bool,
}

impl LastBusy<'_> {
    #[inline(always)]
    fn check(&self) -> Option<Found> {
        ((self.theirs.load(Relaxed) != 0) != self.ours).then_some((self.port, Mask::first(1)))
    }
}

/// A bit for each of up to 64 flags that is not zero.
#[inline]
fn nonzero_bits(flags: &[AtomicU32]) -> u64 {
    flags.iter().rev().fold(0, |bits, flag| bits << 1 | u64::from(flag.load(Relaxed) != 0))
}

#[cfg(all(target_arch = "x86_64", target_feature = "sse2", not(loom), not(miri)))]
mod vector {
    use core::arch::asm;
    use core::arch::x86_64::*;

    use super::*;

    cpufeatures::new!(avx2, "avx2");

    /// Proof that the CPU has AVX2.
    #[derive(Clone, Copy)]
    pub(crate) struct Avx2(());

    impl Avx2 {
        pub(super) fn detect() -> Option<Self> {
            avx2::get().then_some(Self(()))
        }

        #[inline]
        pub(super) fn search<P: Platform>(
            self,
            scan: &mut Scan<P>,
            blocks: &[Block],
            last_busy: &LastBusy<'_>,
        ) -> Option<Found> {
            #[target_feature(enable = "avx2")]
            fn search<P: Platform>(
                scan: &mut Scan<P>,
                blocks: &[Block],
                last_busy: &LastBusy<'_>,
            ) -> Option<Found> {
                scan.search(blocks, last_busy, |block| {
                    let (low, high) = block.split_at(32);
                    u64::from(nonzero_bits_of_32(low)) | u64::from(nonzero_bits_of_32(high)) << 32
                })
            }
            // SAFETY: `self` exists, so the CPU has AVX2.
            unsafe { search(scan, blocks, last_busy) }
        }
    }

    /// Narrows each flag to a byte, saturating, so that only zero becomes zero.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn nonzero_bits_of_32(flags: &[AtomicU32]) -> u32 {
        let flags = &flags[..32];
        let (low, high);
        // SAFETY: this reads the 32 flags. To the compiler, it is relaxed atomic loads.
        unsafe {
            asm!(
                "vmovdqu {low}, [{flags}]",
                "vpackssdw {low}, {low}, [{flags} + 32]",
                "vmovdqu {high}, [{flags} + 64]",
                "vpackssdw {high}, {high}, [{flags} + 96]",
                flags = in(reg) flags.as_ptr(), low = out(ymm_reg) low, high = out(ymm_reg) high,
                options(nostack, preserves_flags, readonly),
            );
        }
        // Packing works within each half of a vector, which interleaves the groups of four.
        let order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
        let bytes = _mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), order);
        !(_mm256_movemask_epi8(_mm256_cmpeq_epi8(bytes, _mm256_setzero_si256())) as u32)
    }
}

#[cfg(not(all(target_arch = "x86_64", target_feature = "sse2", not(loom), not(miri))))]
mod vector {
    use super::*;

    #[derive(Clone, Copy)]
    pub(crate) enum Avx2 {}

    impl Avx2 {
        pub(super) fn detect() -> Option<Self> {
            None
        }

        pub(super) fn search<P: Platform>(
            self,
            _: &mut Scan<P>,
            _: &[Block],
            _: &LastBusy<'_>,
        ) -> Option<Found> {
            match self {}
        }
    }
}
