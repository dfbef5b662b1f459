//! Register capture on AArch64.

pub(super) const LEN: usize = 64;

pub(super) fn entry(context: usize, handler: usize, capture: usize) -> [u8; LEN] {
    const BRANCH_TARGET: u32 = 0xd503_245f;
    const PUSH_X16_AND_X17: u32 = 0xa9bf_47f0;
    const JUMP_TO_X16: u32 = 0xd61f_0200;
    // Four `movk`s, which between them replace every bit.
    let load = |register: u32, word: usize| {
        let quarter = move |index: u32| u32::from((word >> (16 * index)) as u16);
        (0..4).map(move |index| 0xf280_0000 | index << 21 | quarter(index) << 5 | register)
    };

    let mut code = heapless::Vec::<u32, { LEN / 4 }>::from_iter([BRANCH_TARGET, PUSH_X16_AND_X17]);
    code.extend(load(16, handler).chain(load(17, context)).chain([PUSH_X16_AND_X17]));
    code.extend(load(16, capture).chain([JUMP_TO_X16]));
    core::array::from_fn(|index| code[index / 4].to_le_bytes()[index % 4])
}

/// ```text
/// x29 + 32   x16, x17
/// x29 + 16   handler, context
/// x29        x29, x30
/// sp         Registers
/// ```
#[unsafe(naked)]
pub(super) unsafe extern "C" fn capture() {
    function_body!(
        ".cfi_def_cfa_offset 32",
        "hint #34", // bti c
        "stp x29, x30, [sp, #-16]!",
        ".cfi_def_cfa_offset 48",
        ".cfi_offset x29, -48",
        ".cfi_offset x30, -40",
        "mov x29, sp",
        ".cfi_def_cfa_register x29",
        "sub sp, sp, #{size}",
        //
        "ldp x16, x17, [x29, #32]",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,30",
        r"str x\n, [sp, #{general} + 8 * \n]",
        ".endr",
        "ldr x0, [x29]",
        "str x0, [sp, #{general} + 8 * 29]",
        "add x0, x29, #48",
        "str x0, [sp, #{general} + 8 * 31]",
        "str x30, [sp, #{return_address}]",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
        r"str q\n, [sp, #{vector} + 16 * \n]",
        ".endr",
        //
        "ldp x16, x0, [x29, #16]",
        "mov x1, sp",
        "blr x16",
        // From here on the frames above are being taken apart, and an unwinder must stop.
        ".cfi_undefined x30",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
        r"ldr q\n, [sp, #{vector} + 16 * \n]",
        ".endr",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,17,18,19,20,21,22,23,24,25,26,27,28,29",
        r"ldr x\n, [sp, #{general} + 8 * \n]",
        ".endr",
        "ldr x30, [sp, #{return_address}]",
        // Last, since a signal may overwrite whatever is below the stack pointer.
        "ldr x16, [sp, #{general} + 8 * 31]",
        "mov sp, x16",
        "ret",
    )
}
