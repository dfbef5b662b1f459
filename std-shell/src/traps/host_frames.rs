//! Stepping over the host's frames, which need not have frame pointers, by their `.eh_frame`.
//!
//! The system's unwinder will not do. It takes locks, which a tick may have interrupted, and it
//! does not say where a return address is stored. DWARF expressions are not evaluated, so a walk
//! also ends at the frame of a signal.

use std::ffi::{c_int, c_void};
use std::slice;

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameOffset, NativeEndian, Register, RegisterRule,
    UnwindContext, UnwindContextStorage, UnwindSection, UnwindTableRow,
};

use super::call::Call;
use super::cpu;
use super::walk::{Frame, Stack};
use crate::Addr;
use crate::os::tsan::weak;

/// A frame has no unwind table that can be used here.
pub(super) struct Unreadable;

/// Finds the nearest compiled frame above the host's `frame`, and the word that holds its return
/// address. `None` means that only host frames lie between `frame` and `call`.
///
/// `link` is the saved link register, if `frame` was interrupted and the CPU has one.
pub(super) fn compiled_caller(
    call: &Call<'_>,
    stack: &Stack,
    mut frame: Frame,
    mut link: Option<*mut u64>,
) -> Result<Option<(Frame, *mut u64)>, Unreadable> {
    while frame.sp != call.stack_pointer.get() {
        let (caller, slot) = step(stack, frame, link.take()).ok_or(Unreadable)?;
        if caller.is_compiled(call) {
            return Ok(Some((caller, slot)));
        }
        frame = Frame { pc: caller.pc.wrapping_sub(1), ..caller };
    }
    Ok(None)
}

/// Keeps gimli from allocating.
struct OnStack;

impl UnwindContextStorage<usize> for OnStack {
    type Rules = [(Register, RegisterRule<usize>); 40];
    type Stack = [UnwindTableRow<usize, Self>; 4];
}

fn step(stack: &Stack, frame: Frame, link: Option<*mut u64>) -> Option<(Frame, *mut u64)> {
    let (bytes, offset) = unwind_entry(frame.pc)?;
    let bases = BaseAddresses::default().set_eh_frame(Addr::from_ptr(bytes).get());
    let mut table = EhFrame::new(bytes, NativeEndian);
    if cfg!(target_arch = "aarch64") {
        table.set_vendor(gimli::Vendor::AArch64);
    }
    let entry = table.fde_from_offset(&bases, offset, EhFrame::cie_from_offset).ok()?;
    let mut context = UnwindContext::<usize, OnStack>::new_in();
    let row = entry.unwind_info_for_address(&table, &bases, &mut context, frame.pc).ok()?;

    let sp = match *row.cfa() {
        CfaRule::RegisterAndOffset { register: Register(cpu::DWARF_SP), offset } => {
            frame.sp.checked_add_signed(offset)?
        }
        CfaRule::RegisterAndOffset { register: Register(cpu::DWARF_FP), offset } => {
            frame.fp.checked_add_signed(offset)?
        }
        _ => return None,
    };
    let slot = match row.register(entry.cie().return_address_register()) {
        Some(RegisterRule::Offset(offset)) if sp > frame.sp => {
            stack.slot(sp.wrapping_add_signed(offset))?
        }
        None | Some(RegisterRule::Undefined | RegisterRule::SameValue) if sp >= frame.sp => link?,
        _ => return None,
    };
    let fp = match row.register(Register(cpu::DWARF_FP)) {
        Some(RegisterRule::Offset(offset)) => stack.load(sp.wrapping_add_signed(offset))?,
        None | Some(RegisterRule::Undefined | RegisterRule::SameValue) => frame.fp,
        _ => return None,
    };
    // SAFETY: it is a word of the stack or of the signal's context.
    let pc = unsafe { slot.read_volatile() } & cpu::ADDRESS_BITS;
    (sp <= stack.0.end).then_some((Frame { pc, sp, fp }, slot))
}

/// The start of an `.eh_frame_hdr` section. A sorted table of functions and their entries follows.
#[repr(C)]
struct SearchHeader {
    format: [u8; 4],
    eh_frame: i32,
    count: u32,
}

/// Version 1, with the encodings that every linker uses: 32 bits, relative to the header.
const SEARCH_FORMAT: [u8; 4] = [1, 0x1b, 0x03, 0x3b];

/// glibc's `struct dl_find_object`, on 64-bit CPUs.
#[repr(C)]
#[derive(Default)]
struct LoadedObject {
    flags_and_bounds: [u64; 4],
    search_header: *const SearchHeader,
    reserved: [u64; 7],
}

/// Finds the entry (FDE) that may cover `pc`. Returns the bytes from the start of its CIE to its
/// own end, and its offset in them.
fn unwind_entry(pc: u64) -> Option<(&'static [u8], EhFrameOffset)> {
    // The only way to ask the loader that is safe in a signal handler. It came with glibc 2.35.
    let find =
        weak!("_dl_find_object": unsafe extern "C" fn(*const c_void, *mut LoadedObject) -> c_int)?;
    let mut object = LoadedObject::default();
    // SAFETY: any address may be asked about. An object stays loaded while its code is on the stack,
    // and its tables are the linker's. An entry starts with its length and its distance from its CIE.
    unsafe {
        (find(Addr::new(pc).as_ptr(), &raw mut object) == 0).then_some(())?;
        let header = object.search_header;
        let count = header.as_ref().filter(|header| header.format == SEARCH_FORMAT)?.count;
        let rows = slice::from_raw_parts(header.add(1).cast::<[i32; 2]>(), count as usize);
        let wanted = pc.wrapping_sub(Addr::from_ptr(header).get()).cast_signed();
        let index =
            rows.partition_point(|&[start, _]| i64::from(start) <= wanted).checked_sub(1)?;
        let entry = header.cast::<u8>().wrapping_offset(rows[index][1] as isize);
        let [len, back] = entry.cast::<[u32; 2]>().read_unaligned();
        let offset = (back as usize).checked_sub(4)?;
        let bytes = slice::from_raw_parts(entry.wrapping_sub(offset), offset + 4 + len as usize);
        Some((bytes, EhFrameOffset(offset)))
    }
}
