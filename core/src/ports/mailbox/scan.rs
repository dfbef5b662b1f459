//! Finding the ports that the server owns.
//!
//! A lap compares the client's flags with a private bitmap of the server's, 64 ports at a time, and
//! visits each port that differs. So every port gets a turn on every lap. The port that was busy
//! last, which a lone wave will take again, is also looked at after each block.
//!
//! All loads here are hints. The visitor confirms one with an acquire load.

#![allow(unsafe_code, reason = "Rust has no wide atomic load but in assembly")]

use core::sync::atomic::Ordering::Relaxed;

use super::Mask;
use crate::collections::List;
use crate::platform::{Platform, PlatformError};
use crate::sync::AtomicU32;

const BLOCK: usize = 64;
/// Looks at the recent port that end a lap. With few ports, most requests arrive during them.
const LAST_LOOKS: usize = 48;

type Block = [AtomicU32; BLOCK];
/// A port, and which of the 64 from it on seem to be the server's.
type Found = (usize, Mask);

/// A bit for each port.
pub(super) struct Bitmap<P: Platform>(List<u64, P>);

impl<P: Platform> Bitmap<P> {
    pub(super) fn new(platform: &P, ports: usize) -> Result<Self, PlatformError> {
        List::from_fn(platform, ports.div_ceil(BLOCK), |_| 0).map(Self)
    }

    #[inline]
    pub(super) fn get(&self, port: usize) -> bool {
        Mask::from_bits(self.0[port / BLOCK]).contains(port % BLOCK)
    }

    #[inline]
    pub(super) fn set(&mut self, port: usize, value: bool) {
        let word = &mut self.0[port / BLOCK];
        *word = *word & !(1 << (port % BLOCK)) | u64::from(value) << (port % BLOCK);
    }

    /// The first port from `start` on whose bit is set.
    pub(super) fn next(&self, start: usize) -> Option<usize> {
        self.0.iter().enumerate().skip(start / BLOCK).find_map(|(block, &bits)| {
            let passed = Mask::first(start.saturating_sub(block * BLOCK)).bits();
            Some(block * BLOCK + Mask::from_bits(bits & !passed).into_iter().next()?)
        })
    }
}

/// Where a lap has got to.
pub(super) struct Scan<P: Platform> {
    /// The server's flags.
    pub(super) flags: Bitmap<P>,
    /// The port that was busy last.
    pub(super) recent: usize,
    /// The next block to compare.
    cursor: usize,
    pub(super) vectors: Option<vector::Vectors>,
}

impl<P: Platform> Scan<P> {
    pub(super) fn new(platform: &P, ports: usize) -> Result<Self, PlatformError> {
        let vectors = vector::Vectors::detect();
        Ok(Self { flags: Bitmap::new(platform, ports)?, recent: 0, cursor: 0, vectors })
    }

    /// The next ports of this lap that seem to be the server's. `None` ends the lap.
    #[inline]
    pub(super) fn next(
        &mut self,
        theirs: &[AtomicU32],
    ) -> Option<impl Iterator<Item = usize> + use<P>> {
        let (blocks, rest) = theirs.as_chunks();
        let recent = Recent {
            port: self.recent,
            theirs: &theirs[self.recent],
            ours: self.flags.get(self.recent),
        };
        let mut found = None;
        if self.cursor < blocks.len() {
            found = match self.vectors {
                Some(vectors) => vectors.search(self, blocks, &recent),
                None => self.search(blocks, &recent, |block| raised(block)),
            };
        }
        if found.is_none() && self.cursor == blocks.len() {
            self.cursor += 1;
            found = match self.flags.0.get(blocks.len()).map_or(0, |ours| ours ^ raised(rest)) {
                0 => (0..if cfg!(loom) { 0 } else { LAST_LOOKS }).find_map(|_| recent.look()),
                differing => Some((blocks.len() * BLOCK, Mask::from_bits(differing))),
            };
        }
        if found.is_none() {
            self.cursor = 0;
        }
        found.map(|(first, ports)| ports.into_iter().map(move |port| first + port))
    }

    /// Goes through the whole blocks.
    #[inline(always)]
    fn search(
        &mut self,
        blocks: &[Block],
        recent: &Recent<'_>,
        raised_in: impl Fn(&Block) -> u64,
    ) -> Option<Found> {
        let ours = &self.flags.0[..blocks.len()];
        for index in self.cursor..blocks.len() {
            let found = match ours[index] ^ raised_in(&blocks[index]) {
                0 => recent.look(),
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
struct Recent<'a> {
    port: usize,
    theirs: &'a AtomicU32,
    ours: bool,
}

impl Recent<'_> {
    #[inline(always)]
    fn look(&self) -> Option<Found> {
        ((self.theirs.load(Relaxed) != 0) != self.ours).then_some((self.port, Mask::first(1)))
    }
}

/// A bit for each of up to 64 flags that is not zero.
#[inline]
fn raised(flags: &[AtomicU32]) -> u64 {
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
    pub(in super::super) struct Vectors(());

    impl Vectors {
        pub(super) fn detect() -> Option<Self> {
            avx2::get().then_some(Self(()))
        }

        #[inline]
        pub(super) fn search<P: Platform>(
            self,
            scan: &mut Scan<P>,
            blocks: &[Block],
            recent: &Recent<'_>,
        ) -> Option<Found> {
            #[target_feature(enable = "avx2")]
            fn search<P: Platform>(
                scan: &mut Scan<P>,
                blocks: &[Block],
                recent: &Recent<'_>,
            ) -> Option<Found> {
                scan.search(blocks, recent, |block| {
                    let (low, high) = block.split_at(32);
                    u64::from(raised_of_32(low)) | u64::from(raised_of_32(high)) << 32
                })
            }
            // SAFETY: `self` exists, so the CPU has AVX2.
            unsafe { search(scan, blocks, recent) }
        }
    }

    /// Narrows each flag to a byte, saturating, so that only zero becomes zero.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn raised_of_32(flags: &[AtomicU32]) -> u32 {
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
    pub(in super::super) enum Vectors {}

    impl Vectors {
        pub(super) fn detect() -> Option<Self> {
            None
        }

        pub(super) fn search<P: Platform>(
            self,
            _: &mut Scan<P>,
            _: &[Block],
            _: &Recent<'_>,
        ) -> Option<Found> {
            match self {}
        }
    }
}
