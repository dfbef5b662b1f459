//! How to take a stopped function's frame off the stack.

use core::fmt;

use gimli::{CfaRule, EndianSlice, LittleEndian, RegisterRule, UnwindSection};

use super::machine::{Machine, read_memory, read_register};
use super::{Architecture, ExitError, ReadError, Register, Registers};
use crate::platform::Addr;

/// What a function would do to return from an exit. LLVM emits nothing after a deoptimize call,
/// and its stack maps do not say where the caller's registers were saved; its unwind table does.
///
/// Offsets are from the stack pointer as the caller had it before its call, DWARF's CFA.
///
/// It restores 64 bits of each saved register and pops no arguments, which is right for the C
/// convention. It does not work with a shadow stack, and signed return addresses are refused.
#[derive(Clone, PartialEq, Eq)]
pub struct Epilogue {
    stack_pointer: Register,
    /// The caller's stack pointer is this far from where this register points.
    caller_stack: (Register, i32),
    return_address: i16,
    /// By [`Register::ordinal`]. Zero, which is outside the frame, means that it was not saved.
    saved: [i16; Register::COUNT],
}

/// The offset of a word that lies wholly in the frame.
fn in_frame(offset: i64) -> Result<i16, ExitError> {
    let near = i16::try_from(offset).ok().filter(|&offset| offset <= -8);
    near.ok_or(ExitError::SavedOutsideFrame(offset))
}

impl Epilogue {
    /// The epilogue of a function that saves no register. The caller's stack pointer is `offset`
    /// bytes from where `base` points, and the return address is at `return_address` from that.
    ///
    /// # Errors
    ///
    /// [`ExitError::VectorAsBase`], or [`ExitError::SavedOutsideFrame`].
    pub fn new(
        architecture: Architecture,
        (base, offset): (Register, i32),
        return_address: i32,
    ) -> Result<Self, ExitError> {
        if base.is_vector() {
            return Err(ExitError::VectorAsBase(base));
        }
        Ok(Self {
            stack_pointer: architecture.stack_pointer(),
            caller_stack: (base, offset),
            return_address: in_frame(return_address.into())?,
            saved: [0; _],
        })
    }

    /// Also restores the low 64 bits of `register` from `offset`, within 32 KiB.
    ///
    /// # Errors
    ///
    /// [`ExitError::SavedOutsideFrame`].
    pub fn restoring(mut self, register: Register, offset: i32) -> Result<Self, ExitError> {
        self.saved[register.ordinal()] = in_frame(offset.into())?;
        Ok(self)
    }

    /// The epilogue at the call that returns to `return_address`, from a relocated `.eh_frame`
    /// section whose own address is `section_address`.
    ///
    /// # Errors
    ///
    /// [`ExitError::NoUnwindInfo`], or [`ExitError::UnwindTable`], [`ExitError::NotCaptured`] or
    /// [`ExitError::SavedOutsideFrame`] for a rule that an epilogue cannot follow.
    pub fn from_eh_frame(
        architecture: Architecture,
        section: &[u8],
        section_address: Addr,
        return_address: Addr,
    ) -> Result<Self, ExitError> {
        let refusal = |error: gimli::Error| match error {
            gimli::Error::NoUnwindInfoForAddress => ExitError::NoUnwindInfo(return_address),
            gimli::Error::UnexpectedEof(_) => ExitError::UnwindTable("it is cut short"),
            gimli::Error::TooManyRegisterRules => {
                ExitError::UnwindTable("it saves over 32 registers")
            }
            gimli::Error::StackFull => {
                ExitError::UnwindTable("its remembered states nest too deep")
            }
            _ => ExitError::UnwindTable("it is malformed"),
        };
        let mut section = gimli::EhFrame::from(EndianSlice::new(section, LittleEndian));
        section.set_address_size(8);
        if architecture == Architecture::Aarch64 {
            section.set_vendor(gimli::Vendor::AArch64);
        }
        let bases = gimli::BaseAddresses::default().set_eh_frame(section_address.get());
        // The return address itself lies past the end of a function that ends with its call.
        let call = return_address.get().wrapping_sub(1);
        let entry = section.fde_for_address(&bases, call, UnwindSection::cie_from_offset);
        let entry = entry.map_err(refusal)?;
        let mut context = gimli::UnwindContext::<usize, OnStack>::new_in();
        let row = entry.unwind_info_for_address(&section, &bases, &mut context, call);
        Self::from_row(architecture, row.map_err(refusal)?, entry.cie().return_address_register())
    }

    fn from_row(
        architecture: Architecture,
        row: &gimli::UnwindTableRow<usize, OnStack>,
        return_column: gimli::Register,
    ) -> Result<Self, ExitError> {
        let unusable = ExitError::UnwindTable;
        let captured = |dwarf| architecture.register(dwarf).ok_or(ExitError::NotCaptured(dwarf));
        let &CfaRule::RegisterAndOffset { register: base, offset } = row.cfa() else {
            return Err(unusable("it finds the caller's frame with an expression"));
        };
        let offset = i32::try_from(offset).map_err(|_| unusable("the frame is over 2 GiB"))?;
        let Some(RegisterRule::Offset(return_address)) = row.register(return_column) else {
            return Err(unusable("the return address is not on the stack"));
        };
        let caller_stack = (captured(base.0)?, offset);
        let mut epilogue = Self::new(architecture, caller_stack, in_frame(return_address)?.into())?;
        for (register, rule) in row.registers().filter(|(register, _)| *register != return_column) {
            match *rule {
                RegisterRule::Undefined | RegisterRule::SameValue | RegisterRule::Constant(0) => {}
                RegisterRule::Offset(at) => {
                    epilogue.saved[captured(register.0)?.ordinal()] = in_frame(at)?;
                }
                RegisterRule::Constant(_) => return Err(unusable("the return address is signed")),
                _ => return Err(unusable("a register is saved elsewhere than on the stack")),
            }
        }
        Ok(epilogue)
    }

    /// Changes in `caller` what the return would.
    pub(super) fn run(
        &self,
        machine: &impl Machine,
        caller: &mut Registers,
    ) -> Result<(), ReadError> {
        let (base, offset) = self.caller_stack;
        let stack = (read_register(machine, base)? as u64).wrapping_add(offset as u64);
        let word_at = |offset: i16| read_memory(machine, stack.wrapping_add(offset as u64), 8);
        for (register, offset) in self.saved() {
            caller.set(register, word_at(offset)?);
        }
        caller.return_address = word_at(self.return_address)? as u64;
        caller.set(self.stack_pointer, stack.into());
        Ok(())
    }

    fn saved(&self) -> impl Iterator<Item = (Register, i16)> {
        Register::all().zip(self.saved).filter(|&(_, offset)| offset != 0)
    }
}

impl fmt::Debug for Epilogue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Epilogue")
            .field("caller_stack", &self.caller_stack)
            .field("return_address", &self.return_address)
            .field("saved", &fmt::from_fn(|f| f.debug_map().entries(self.saved()).finish()))
            .finish()
    }
}

/// Room for gimli to work in, without a heap: 4 KiB or so.
struct OnStack;

impl gimli::UnwindContextStorage<usize> for OnStack {
    type Rules = [(gimli::Register, RegisterRule<usize>); 32];
    type Stack = [gimli::UnwindTableRow<usize, Self>; 4];
}
