//! Code that has called the trampoline.

use super::{Exit, Machine, ReadError, Register, Registers};
use crate::platform::{Addr, Platform};

/// Captured registers, with the stack that they point into.
#[derive(Debug)]
pub struct Stopped<'a> {
    registers: &'a mut Registers,
    /// A copy of the stack and where it was, or none to read this process's memory.
    copy: Option<(Addr, &'a [u8])>,
}

impl<'a> Stopped<'a> {
    /// Code of which there is only a copy: `stack` is the bytes that were at `address`.
    pub fn with_stack(registers: &'a mut Registers, address: Addr, stack: &'a [u8]) -> Self {
        Self { registers, copy: Some((address, stack)) }
    }

    /// Code that is stopped in this process, as it is during the trampoline's handler.
    ///
    /// # Safety
    ///
    /// Every address that is read through the result is readable. That holds if it is used only
    /// with an exit that truly describes the code where it stopped.
    #[allow(unsafe_code, reason = "reads wherever the exit says")]
    pub unsafe fn in_this_process(registers: &'a mut Registers) -> Self {
        Self { registers, copy: None }
    }

    /// The registers.
    pub fn registers(&mut self) -> &mut Registers {
        self.registers
    }

    /// Makes the registers what they would be had the stopped function returned `result`, which
    /// goes in both the integer and the floating-point result register. On failure nothing changes.
    pub fn return_to_caller<P: Platform>(
        &mut self,
        exit: Exit<'_, P>,
        result: u64,
    ) -> Result<(), ReadError> {
        let mut caller = self.registers.clone();
        exit.epilogue().ok_or(ReadError::NoEpilogue)?.run(self, &mut caller)?;
        Register::RESULTS.into_iter().for_each(|register| caller.set(register, result.into()));
        *self.registers = caller;
        Ok(())
    }
}

impl Machine for Stopped<'_> {
    fn register(&self, register: Register) -> Option<u128> {
        Some(self.registers.get(register))
    }

    #[allow(unsafe_code, reason = "reads the stack of stopped code")]
    fn read(&self, address: Addr, into: &mut [u8]) -> bool {
        let Some((start, stack)) = self.copy else {
            // SAFETY: whoever called `in_this_process` promised that this is readable.
            unsafe { address.as_ptr::<u8>().copy_to(into.as_mut_ptr(), into.len()) };
            return true;
        };
        let offset = address.get().checked_sub(start.get()).and_then(|by| usize::try_from(by).ok());
        let bytes = offset.and_then(|offset| stack.get(offset..)?.get(..into.len()));
        bytes.map(|bytes| into.copy_from_slice(bytes)).is_some()
    }
}
