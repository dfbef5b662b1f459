//! Machine code for this CPU. No function takes an argument, so it suits every calling convention.

use dynasmrt::{DynasmApi, VecAssembler, dynasm};
use jitport::Addr;
use jitport::heap::Reach;

cfg_select! {
    target_arch = "x86_64" => {
        type Assembler = VecAssembler<dynasmrt::x64::X64Relocation>;

        pub(crate) const BRANCH: Reach = Reach::REL32;
        /// An instruction that does nothing, as long as a [`jump`].
        pub(crate) const NOTHING: &[u8] = &[0x0f, 0x1f, 0x44, 0, 0];

        pub(crate) fn returning(value: u32) -> Vec<u8> {
            assembled(|ops| dynasm!(ops; .arch x64; mov eax, value as i32; ret))
        }

        /// A jump of `by` bytes, counted from its own start.
        pub(crate) fn jump(by: i64) -> Vec<u8> {
            assembled(|ops| dynasm!(ops; .arch x64; .u8 0xe9; .i32 by as i32 - 5))
        }
    }
    target_arch = "aarch64" => {
        type Assembler = VecAssembler<dynasmrt::aarch64::Aarch64Relocation>;

        pub(crate) const BRANCH: Reach = Reach::AARCH64_BRANCH;
        /// An instruction that does nothing.
        pub(crate) const NOTHING: &[u8] = &0xd503_201f_u32.to_le_bytes();

        pub(crate) fn returning(value: u32) -> Vec<u8> {
            let (high, low) = (value >> 16, value & 0xffff);
            assembled(|ops| dynasm!(ops; .arch aarch64; movz w0, low; movk w0, high, lsl 16; ret))
        }

        /// A jump of `by` bytes, counted from its own start.
        pub(crate) fn jump(by: i64) -> Vec<u8> {
            assembled(|ops| dynasm!(ops; .arch aarch64; b by as i32))
        }
    }
}

fn assembled(emit: impl FnOnce(&mut Assembler)) -> Vec<u8> {
    let mut ops = Assembler::new(0);
    emit(&mut ops);
    ops.finalize().unwrap()
}

/// Calls a function that was made here, and is still in place.
pub(crate) fn call(function: Addr) -> u32 {
    // SAFETY: the tests pass only such functions.
    (unsafe { function.as_function::<extern "C" fn() -> u32>() })()
}
