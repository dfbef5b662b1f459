//! The registers of x86-64 and AArch64, by their DWARF numbers.

use core::fmt;
use core::mem::offset_of;

/// How many registers of each kind, general and vector, a [`Registers`] has room for.
const PER_KIND: u8 = 32;

/// An instruction set whose registers can be captured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Architecture {
    /// x86-64, with the System V calling convention.
    X86_64,
    /// AArch64, with its standard calling convention.
    Aarch64,
}

impl Architecture {
    /// The one that this program runs on, if it is one of these.
    pub const HOST: Option<Self> = if cfg!(target_arch = "x86_64") {
        Some(Self::X86_64)
    } else if cfg!(target_arch = "aarch64") {
        Some(Self::Aarch64)
    } else {
        None
    };

    /// The register with this DWARF number, if it is one that is captured.
    ///
    /// | | General | Vector |
    /// |---|---|---|
    /// | x86-64 | 0 to 15: `rax rdx rcx rbx rsi rdi rbp rsp r8`… | 17 to 32: `xmm0` to `xmm15` |
    /// | AArch64 | 0 to 30: `x0` to `x30`; 31: `sp` | 64 to 95: `v0` to `v31` |
    pub const fn register(self, dwarf: u16) -> Option<Register> {
        match (self, dwarf) {
            (Self::X86_64, 0..=15) | (Self::Aarch64, 0..=31) => Some(Register(dwarf as u8)),
            (Self::X86_64, 17..=32) => Some(Register(PER_KIND + (dwarf - 17) as u8)),
            (Self::Aarch64, 64..=95) => Some(Register(PER_KIND + (dwarf - 64) as u8)),
            _ => None,
        }
    }

    /// `rsp` or `sp`.
    pub const fn stack_pointer(self) -> Register {
        match self {
            Self::X86_64 => Register(7),
            Self::Aarch64 => Register(31),
        }
    }

    /// `rbp` or `x29`.
    pub const fn frame_pointer(self) -> Register {
        match self {
            Self::X86_64 => Register(6),
            Self::Aarch64 => Register(29),
        }
    }
}

/// A register that is captured. [`Architecture::register`] makes one.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Register(u8);

impl Register {
    pub(super) const COUNT: usize = 2 * PER_KIND as usize;

    /// Where both architectures return an integer, and a floating-point number.
    pub(super) const RESULTS: [Self; 2] = [Self(0), Self(PER_KIND)];

    /// Whether it is a vector register.
    pub const fn is_vector(self) -> bool {
        self.0 >= PER_KIND
    }

    /// Its index in [`Registers::general`] or [`Registers::vector`].
    pub const fn index(self) -> usize {
        (self.0 % PER_KIND) as usize
    }

    /// Its position in [`all`](Self::all).
    pub(super) const fn ordinal(self) -> usize {
        self.0 as usize
    }

    pub(super) fn all() -> impl Iterator<Item = Self> {
        (0..2 * PER_KIND).map(Self)
    }
}

impl fmt::Debug for Register {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.is_vector() { "vector" } else { "general" };
        write!(f, "{kind} register {}", self.index())
    }
}

/// The registers of code that has stopped at a call. One layout serves both architectures:
/// x86-64 uses the first half of each array, and the trampoline zeroes the rest.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[repr(C, align(16))]
pub struct Registers {
    /// The low 128 bits of each vector register, the lower half first.
    pub vector: [[u64; 2]; PER_KIND as usize],
    /// By DWARF number. The stack pointer is as it was before the call.
    pub general: [u64; PER_KIND as usize],
    /// Where the code goes on: at first, the instruction after the call.
    pub return_address: u64,
}

const _: () = assert!(size_of::<Registers>() == 784 && Registers::RETURN_ADDRESS_OFFSET == 768);

impl Registers {
    /// The offset of [`vector`](Self::vector).
    pub const VECTOR_OFFSET: usize = offset_of!(Self, vector);
    /// The offset of [`general`](Self::general).
    pub const GENERAL_OFFSET: usize = offset_of!(Self, general);
    /// The offset of [`return_address`](Self::return_address).
    pub const RETURN_ADDRESS_OFFSET: usize = offset_of!(Self, return_address);

    /// The bits of `register`.
    pub fn get(&self, register: Register) -> u128 {
        if register.is_vector() {
            let [low, high] = self.vector[register.index()];
            u128::from(high) << 64 | u128::from(low)
        } else {
            self.general[register.index()].into()
        }
    }

    /// Puts as many of the low `bits` in `register` as it holds.
    pub fn set(&mut self, register: Register, bits: u128) {
        if register.is_vector() {
            self.vector[register.index()] = [bits as u64, (bits >> 64) as u64];
        } else {
            self.general[register.index()] = bits as u64;
        }
    }
}
