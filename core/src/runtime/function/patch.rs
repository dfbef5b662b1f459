//! Replacing one instruction of code that may be running.
//!
//! A core never sees half of one aligned store, so a patch must lie within one aligned word.
//! AArch64 also allows this only between certain instructions.

use super::{Builder, Function, Record};
use crate::collections::Node;
use crate::platform::{RuntimePlatform, Span};
use crate::runtime::RuntimeError;

/// One store changes at most an aligned word of this many bytes.
const WORD: usize = size_of::<usize>();

const IS_AARCH64: bool = cfg!(target_arch = "aarch64");

/// Whether AArch64 lets a core run this instruction while another replaces it: `B`, `BL`, `NOP`,
/// `ISB`, `BRK`, `SVC`, `HVC` or `SMC`.
fn aarch64_can_swap(instruction: &[u8]) -> bool {
    instruction.try_into().map(u32::from_le_bytes).is_ok_and(|word| {
        word & 0x7c00_0000 == 0x1400_0000
            || word == 0xd503_201f
            || word & 0xffff_f0ff == 0xd503_30df
            || matches!(word & 0xffe0_001f, 0xd420_0000 | 0xd400_0001..=0xd400_0003)
    })
}

fn require(condition: bool, offset: u32, fault: &'static str) -> Result<(), RuntimeError> {
    condition.then_some(()).ok_or(RuntimeError::BadPatch { offset, fault })
}

fn check_instruction(offset: u32, instruction: &[u8]) -> Result<(), RuntimeError> {
    let fault = "has an instruction that AArch64 cannot swap while it runs";
    require(!IS_AARCH64 || aarch64_can_swap(instruction), offset, fault)
}

impl<P: RuntimePlatform> Builder<'_, P> {
    /// Lets the one instruction of `len` bytes at `offset` be [patched](Function::patch).
    ///
    /// It must lie inside an aligned machine word, and overlap no other site.
    ///
    /// # Errors
    ///
    /// [`RuntimeError::BadPatch`], or [`RuntimeError::CannotPatch`] if the heap flips pages.
    pub fn patch_site(&mut self, offset: u32, len: usize) -> Result<(), RuntimeError> {
        if !self.runtime.heap.can_patch() {
            return Err(RuntimeError::CannotPatch);
        }
        require(len > 0, offset, "is empty")?;
        require(len <= WORD - offset as usize % WORD, offset, "crosses an aligned word")?;
        require(!IS_AARCH64 || (len, offset % 4) == (4, 0), offset, "is not one instruction")?;

        let site = Node::new(self.runtime.platform(), offset, len as u8)?;
        let sites = &mut self.extras()?.patch_sites;
        let nearest = sites.at_or_below(offset + (len as u32 - 1));
        let is_clear = nearest.is_none_or(|(start, &len)| start + (u32::from(len) - 1) < offset);
        require(is_clear, offset, "overlaps another")?;
        sites.insert(site);
        Ok(())
    }
}

impl<P: RuntimePlatform> Function<P> {
    /// Replaces the instruction of the patch site at `offset`, with one aligned store.
    ///
    /// Each thread runs the old instruction or the new. All run the new one after
    /// [`Runtime::sync_cores`](crate::runtime::Runtime::sync_cores).
    ///
    /// On AArch64, both must be `B`, `BL`, `NOP`, `ISB`, `BRK`, `SVC`, `HVC` or `SMC`, which are
    /// the instructions that the architecture lets a running core see change.
    ///
    /// # Errors
    ///
    /// [`RuntimeError::BadPatch`], or [`RuntimeError::Memory`] if the code cannot be copied after a
    /// fork.
    ///
    /// # Safety
    ///
    /// The site is one whole instruction, and so is `instruction`. It is safe for the function's
    /// callers to run either.
    pub unsafe fn patch(&self, offset: u32, instruction: &[u8]) -> Result<(), RuntimeError> {
        let len = self.extras().and_then(|extras| extras.patch_sites.get(offset));
        require(len.is_some(), offset, "was not registered")?;
        require(
            len.map(|&len| len.into()) == Some(instruction.len()),
            offset,
            "has another length",
        )?;
        check_instruction(offset, instruction)?;
        let site = site(self.code(), offset, instruction.len());
        // SAFETY: the builder checked the heap and the site, and the function's code outlives it.
        Ok(unsafe { self.runtime().heap.patch_word(site, instruction) }?)
    }
}

impl<P: RuntimePlatform> Record<P> {
    pub(super) fn check_patch_sites(&self) -> Result<(), RuntimeError> {
        let Some(extras) = &self.extras else { return Ok(()) };
        let mut next = extras.patch_sites.at_or_above(0);
        while let Some((offset, &len)) = next {
            let fits = u64::from(offset) + u64::from(len) <= self.code.len() as u64;
            require(fits, offset, "runs past the end of the code")?;
            let start = site(self.code, offset, len.into()).start().as_ptr();
            // SAFETY: that is published code, which is readable, and no one can patch it yet.
            check_instruction(offset, unsafe { core::slice::from_raw_parts(start, len.into()) })?;
            next = extras.patch_sites.at_or_above(offset + 1);
        }
        Ok(())
    }
}

fn site(code: Span, offset: u32, len: usize) -> Span {
    code.split_at(offset as usize).1.split_at(len).0
}

#[cfg(test)]
mod tests {
    use super::aarch64_can_swap;

    /// The encodings are `llvm-mc`'s.
    #[test]
    fn aarch64_swaps_only_what_its_manual_lists() {
        let can_swap = |word: u32| aarch64_can_swap(&word.to_le_bytes());
        let (b, bl, nop, isb) = (0x17ff_ffff, 0x9400_0010, 0xd503_201f, 0xd503_3fdf);
        let (brk, svc, hvc, smc) = (0xd420_0020, 0xd400_0001, 0xd400_0022, 0xd400_0003);
        assert!([b, bl, nop, isb, brk, svc, hvc, smc].into_iter().all(can_swap));
        let (b_eq, br, ret, mov) = (0x5400_0040, 0xd61f_0200, 0xd65f_03c0, 0xd280_0020);
        let (dmb, hlt, yield_) = (0xd503_3bbf, 0xd440_0000, 0xd503_203f);
        assert!(![b_eq, br, ret, mov, dmb, hlt, yield_].into_iter().any(can_swap));
    }
}
