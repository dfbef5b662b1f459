//! Unwinding another thread's stack by DWARF call frame information (`.eh_frame`).
//!
//! The system's unwinder can find the entry (FDE) of any function, JIT'd or not, but unwinds only
//! the calling thread. So the entries are interpreted here, for a thread that is stopped in a signal
//! handler. Every load is checked, since the stack may be corrupt. DWARF expressions are not
//! evaluated. An isolated module's code has no entries, and is unwound by its frame pointers.

use std::ffi::c_void;
use std::slice;

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameOffset, NativeEndian, Register, RegisterRule,
    UnwindContext, UnwindSection,
};
use jitport_core::platform::{Access, Addr, Pages, Span};

use super::symbols;
use crate::executor::isolation::code_block_at;
use crate::{Os, StackFrame};

/// Enough to see what led to a fault, and to recognize a recursion.
const MAX_FRAMES: usize = 48;

/// DWARF's numbers for these registers.
const STACK_POINTER: usize = if cfg!(target_arch = "aarch64") { 31 } else { 7 };
const FRAME_POINTER: usize = if cfg!(target_arch = "aarch64") { 29 } else { 6 };

/// A thread's program counter, and its general registers by their DWARF numbers.
#[derive(Clone, Copy)]
pub(in crate::executor) struct Registers {
    pc: u64,
    general: [u64; 32],
}

impl Registers {
    /// The registers in a signal handler's context, on the CPUs that are known here.
    ///
    /// # Safety
    ///
    /// `context` is null or a `ucontext_t`.
    pub(in crate::executor) unsafe fn of(context: *const c_void) -> Option<Self> {
        // SAFETY: the caller's promise.
        let machine = &unsafe { context.cast::<libc::ucontext_t>().as_ref() }?.uc_mcontext;
        let mut general = [0; 32];
        let pc = cfg_select! {
            target_arch = "x86_64" => {{
                use libc::{REG_R8, REG_RAX, REG_RBP, REG_RBX, REG_RCX, REG_RDI, REG_RDX, REG_RSI, REG_RSP};
                let first = [REG_RAX, REG_RDX, REG_RCX, REG_RBX, REG_RSI, REG_RDI, REG_RBP, REG_RSP];
                for (value, index) in general.iter_mut().zip(first.into_iter().chain(REG_R8..REG_R8 + 8)) {
                    *value = machine.gregs[index as usize] as u64;
                }
                Some(machine.gregs[libc::REG_RIP as usize] as u64)
            }}
            target_arch = "aarch64" => {{
                general[..31].copy_from_slice(&machine.regs);
                general[STACK_POINTER] = machine.sp;
                Some(machine.pc)
            }}
            _ => None,
        };
        Some(Self { pc: pc?, general })
    }

    pub(in crate::executor) fn pc(self) -> Addr {
        Addr::new(self.pc)
    }

    pub(super) fn stack_pointer(self) -> u64 {
        self.general[STACK_POINTER]
    }

    /// The backtrace, without the frames of interposers and the like between the program's own.
    pub(in crate::executor) fn programs_frames(self) -> Vec<StackFrame> {
        let mut frames = self.backtrace();
        let first = frames.iter().position(|frame| frame.allocation.is_some());
        if let Some(first) = first {
            frames.extract_if(first.., |frame| symbols::is_executors(frame)).for_each(drop);
        }
        frames
    }

    pub(in crate::executor) fn backtrace(self) -> Vec<StackFrame> {
        let mut frames = vec![symbols::describe(Addr::new(self.pc), Addr::new(self.pc))];
        let mut next = self.caller(self.pc).or_else(|| self.caller_of_frameless());
        while let Some(frame) = next.filter(|frame| frame.pc != 0 && frames.len() < MAX_FRAMES) {
            // A return address may be the first byte of the next line, or of the next function.
            let inside_call = frame.pc - 1;
            frames.push(symbols::describe(Addr::new(frame.pc), Addr::new(inside_call)));
            next = frame.caller(inside_call);
        }
        frames
    }

    /// After a call through a wild pointer there is no frame yet, so the return address is still on
    /// top of the stack, or in the link register.
    fn caller_of_frameless(mut self) -> Option<Self> {
        if cfg!(target_arch = "aarch64") {
            self.pc = self.general[30];
        } else {
            self.pc = load(self.stack_pointer())?;
            self.general[STACK_POINTER] += 8;
        }
        Os.permits(Span::new(Addr::new(self.pc), 1)?, Access::EXECUTE).then_some(self)
    }

    /// On both CPUs the frame pointer leads to the caller's, which the return address follows.
    fn caller_by_frame_pointer(mut self) -> Option<Self> {
        let frame = self.general[FRAME_POINTER];
        (self.general[FRAME_POINTER], self.pc) = (load(frame)?, load(frame.checked_add(8)?)?);
        self.general[STACK_POINTER] = frame.checked_add(16)?;
        Some(self)
    }

    /// The caller's registers, by the unwind entry that covers `pc`.
    fn caller(&self, pc: u64) -> Option<Self> {
        if code_block_at(Addr::new(pc)).is_some() {
            return self.caller_by_frame_pointer();
        }
        let (table, entry_offset) = unwind_entry(pc)?;
        let bases = BaseAddresses::default().set_eh_frame(Span::of(table).start().get());
        let table = EhFrame::new(table, NativeEndian);
        let entry = table.fde_from_offset(&bases, entry_offset, EhFrame::cie_from_offset).ok()?;
        let mut context = UnwindContext::new();
        let row = entry.unwind_info_for_address(&table, &bases, &mut context, pc).ok()?;

        let &CfaRule::RegisterAndOffset { register, offset } = row.cfa() else { return None };
        let frame = self.general.get(usize::from(register.0))?.wrapping_add_signed(offset);
        let return_address = entry.cie().return_address_register();
        let mut caller = *self;
        caller.general[STACK_POINTER] = frame;
        for (Register(number), rule) in row.registers() {
            let Some(value) = caller.general.get_mut(usize::from(*number)) else { continue };
            match *rule {
                RegisterRule::Offset(offset) => *value = load(frame.wrapping_add_signed(offset))?,
                RegisterRule::Register(other) => {
                    *value = *self.general.get(usize::from(other.0))?
                }
                RegisterRule::Undefined => *value = 0,
                _ => {}
            }
        }
        caller.pc = *caller.general.get(usize::from(return_address.0))?;
        // The outermost frame has no rule for its return address, and would be its own caller.
        let is_saved = row.registers().any(|(register, _)| *register == return_address);
        (is_saved || caller.pc != self.pc).then_some(caller)
    }
}

/// Finds the FDE for `pc`. Returns the bytes from the start of its CIE to its own end, and its
/// offset in them.
fn unwind_entry(pc: u64) -> Option<(&'static [u8], EhFrameOffset)> {
    unsafe extern "C" {
        fn _Unwind_Find_FDE(pc: *const c_void, bases: *mut [usize; 3]) -> *const u8;
    }
    // SAFETY: any address may be asked about, and the answer is null or an entry. That starts with
    // its length and its distance from its CIE, which lies in the same section.
    unsafe {
        let entry = _Unwind_Find_FDE(Addr::new(pc).as_ptr(), &mut [0; 3]);
        let [len, back] =
            std::ptr::NonNull::new(entry.cast_mut())?.cast::<[u32; 2]>().read_unaligned();
        let offset = (back as usize).checked_sub(4)?;
        let table =
            Span::new(Addr::from_ptr(entry.wrapping_sub(offset)), offset + 4 + len as usize)?;
        let bytes = || slice::from_raw_parts(table.start().as_ptr(), table.len());
        Os.permits(table, Access::READ).then(|| (bytes(), EhFrameOffset(offset)))
    }
}

fn load(addr: u64) -> Option<u64> {
    let word = Span::new(Addr::new(addr), 8).filter(|&word| Os.permits(word, Access::READ))?;
    // SAFETY: it is readable.
    Some(unsafe { word.start().as_ptr::<u64>().read_unaligned() })
}
