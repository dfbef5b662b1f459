//! Applying relocations, with range-extension veneers for targets at any distance.
//!
//! A target that an instruction cannot reach gets a *veneer* behind the code: a jump through
//! the address that follows it. Branches go to the veneer. An instruction that computes an address
//! becomes one that loads it from there, so that a function still has only one address. The same
//! words serve position-independent code as its global offset table.

mod aarch64;
#[cfg(test)]
mod tests;
mod x86_64;

use std::borrow::Cow;
use std::collections::BTreeMap;

use cranelift_codegen::binemit::Reloc;
use jitport::Addr;

use crate::JitError;

/// Eight bytes of code, and an address. Code that may get one is aligned to this.
pub(crate) const VENEER_LEN: usize = 16;

/// What lies between functions: a trap.
pub(crate) const PADDING: u8 = if cfg!(target_arch = "x86_64") { 0xcc } else { 0 };

type Outcome<T = ()> = Result<T, &'static str>;

const OUT_OF_REACH: &str = "its target is out of reach";

/// A relocation, without its target.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fixup {
    pub(crate) offset: u32,
    pub(crate) kind: Reloc,
    pub(crate) addend: i64,
}

impl Fixup {
    /// Whether it can be applied to an object of `len` bytes.
    pub(crate) fn check(&self, len: usize) -> Outcome {
        self.reach().ok_or("that kind is not supported")?;
        (self.end() <= len).then_some(()).ok_or("it lies past the end")
    }

    pub(crate) fn end(&self) -> usize {
        self.offset as usize + if self.kind == Reloc::Abs8 { 8 } else { 4 }
    }

    pub(crate) fn error(&self, user: &str, reason: &'static str) -> JitError {
        JitError::Relocation { user: user.into(), offset: self.offset, kind: self.kind, reason }
    }

    /// Whether it may take a veneer for a target that is less than `distance` away.
    pub(crate) fn may_need_veneer(&self, distance: u64) -> bool {
        let distance = distance.saturating_add(self.addend.unsigned_abs());
        self.reach().is_some_and(|reach| reach < distance)
    }

    /// How far it gets without a veneer, if it is supported.
    fn reach(&self) -> Option<u64> {
        Some(match self.kind {
            Reloc::Abs4 | Reloc::Abs8 => u64::MAX,
            Reloc::X86PCRel4 | Reloc::X86CallPCRel4 | Reloc::X86CallPLTRel4 => x86_64::REACH,
            Reloc::Arm64Call => aarch64::BRANCH_REACH,
            Reloc::Aarch64AdrPrelPgHi21 | Reloc::Aarch64AddAbsLo12Nc => aarch64::PAGE_REACH,
            Reloc::X86GOTPCRel4 | Reloc::Aarch64AdrGotPage21 | Reloc::Aarch64Ld64GotLo12Nc => 0,
            _ => return None,
        })
    }
}

/// The most bytes that an object of `len` bytes takes with this many veneers.
pub(crate) fn len_with_veneers(len: usize, veneers: usize) -> usize {
    if veneers == 0 { len } else { len.next_multiple_of(VENEER_LEN) + veneers * VENEER_LEN }
}

/// The object `name` as it must be at `base`, with its veneers. The fixups have been checked.
pub(crate) fn link<'a>(
    name: &str,
    bytes: &'a [u8],
    base: Addr,
    fixups: &[Fixup],
    targets: impl IntoIterator<Item = Addr>,
) -> Result<Cow<'a, [u8]>, JitError> {
    if fixups.is_empty() {
        return Ok(bytes.into());
    }
    let mut bytes = bytes.to_vec();
    let mut linker = Linker::new(&mut bytes, base);
    for (fixup, target) in fixups.iter().zip(targets) {
        linker.link(name, 0, fixup, target)?;
    }
    Ok(bytes.into())
}

/// Code for this CPU that jumps to the address in a word, which is the target of all its fixups.
pub(crate) fn jump_through_word() -> Option<(&'static [u8], &'static [Fixup])> {
    match std::env::consts::ARCH {
        "x86_64" => Some(x86_64::JUMP_THROUGH),
        "aarch64" => Some(aarch64::JUMP_THROUGH),
        _ => None,
    }
}

/// Links objects that lie one after another, and appends the veneers that they share.
pub(crate) struct Linker<'a> {
    bytes: &'a mut Vec<u8>,
    base: u64,
    /// The length without the veneers.
    len: usize,
    /// The address of the veneer for each destination.
    veneers: BTreeMap<u64, u64>,
}

impl<'a> Linker<'a> {
    pub(crate) fn new(bytes: &'a mut Vec<u8>, base: Addr) -> Self {
        Self { len: bytes.len(), bytes, base: base.get(), veneers: BTreeMap::new() }
    }

    /// Applies a checked fixup of the object `name`, which lies `start` bytes in.
    pub(crate) fn link(
        &mut self,
        name: &str,
        start: u32,
        fixup: &Fixup,
        target: Addr,
    ) -> Result<(), JitError> {
        let at = start as usize + fixup.offset as usize;
        self.apply(at, fixup, target.get()).map_err(|reason| fixup.error(name, reason))
    }

    fn apply(&mut self, at: usize, fixup: &Fixup, target: u64) -> Outcome {
        let value = target.wrapping_add_signed(fixup.addend);
        match fixup.kind {
            Reloc::Abs8 => self.bytes[at..][..8].copy_from_slice(&value.to_le_bytes()),
            Reloc::Abs4 => self.set_word(at, value.try_into().map_err(|_| OUT_OF_REACH)?),
            Reloc::X86PCRel4 => x86_64::address(self, at, value)?,
            Reloc::X86CallPCRel4 | Reloc::X86CallPLTRel4 => x86_64::branch(self, at, value)?,
            Reloc::X86GOTPCRel4 => x86_64::table_entry(self, at, target, fixup.addend)?,
            Reloc::Arm64Call => aarch64::branch(self, at, value)?,
            Reloc::Aarch64AdrPrelPgHi21 => aarch64::page(self, at, value)?,
            Reloc::Aarch64AddAbsLo12Nc => aarch64::offset_in_page(self, at, value)?,
            Reloc::Aarch64AdrGotPage21 => aarch64::table_page(self, at, value)?,
            Reloc::Aarch64Ld64GotLo12Nc => aarch64::table_offset(self, at, value),
            other => unreachable!("{other} does not pass the check"),
        }
        Ok(())
    }

    /// The address of a veneer that does `jump` to `destination`.
    fn veneer(&mut self, jump: [u8; 8], destination: u64) -> u64 {
        *self.veneers.entry(destination).or_insert_with(|| {
            let start = self.bytes.len().next_multiple_of(VENEER_LEN);
            self.bytes.resize(start, 0);
            self.bytes.extend([jump, destination.to_le_bytes()].as_flattened());
            self.base + start as u64
        })
    }

    /// The address of an aligned word that holds `destination`.
    fn table_entry(&mut self, jump: [u8; 8], destination: u64) -> u64 {
        self.veneer(jump, destination) + jump.len() as u64
    }

    fn addr(&self, at: usize) -> u64 {
        self.base + at as u64
    }

    fn word(&self, at: usize) -> u32 {
        u32::from_le_bytes(*self.bytes[at..].first_chunk().expect("the fixup was checked"))
    }

    fn set_word(&mut self, at: usize, word: u32) {
        self.bytes[at..][..4].copy_from_slice(&word.to_le_bytes());
    }
}

/// `to - from`, if that is at least `-reach` and under `reach`.
fn displacement(from: u64, to: u64, reach: u64) -> Outcome<i64> {
    let reach = jitport::heap::Reach::new(reach);
    reach.displacement(Addr::new(from), Addr::new(to)).ok_or(OUT_OF_REACH)
}
