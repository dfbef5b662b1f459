//! Register capture on x86-64.

pub(super) const LEN: usize = 39;

pub(super) fn entry(context: usize, handler: usize, capture: usize) -> [u8; LEN] {
    const END_BRANCH: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
    const PUSH_RAX_AND_LOAD_IT: [u8; 3] = [0x50, 0x48, 0xb8];
    const JUMP_TO_RAX: [u8; 2] = [0xff, 0xe0];

    let mut code = heapless::Vec::<u8, LEN>::from_iter(END_BRANCH);
    for word in [context, handler, capture] {
        code.extend(PUSH_RAX_AND_LOAD_IT.into_iter().chain(word.to_le_bytes()));
    }
    code.extend(JUMP_TO_RAX);
    core::array::from_fn(|index| code[index])
}

/// ```text
/// rbp + 32   return address
/// rbp + 24   rax
/// rbp + 16   context
/// rbp +  8   handler
/// rbp        rbp
///            padding to 16 bytes
/// rsp        Registers
/// ```
#[unsafe(naked)]
pub(super) unsafe extern "C" fn capture() {
    function_body!(
        ".cfi_def_cfa_offset 32",
        "endbr64",
        "push rbp",
        ".cfi_def_cfa_offset 40",
        ".cfi_offset rbp, -40",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        "sub rsp, {size}",
        "and rsp, -16",
        //
        "mov [rsp + {general} + 8 * 1], rdx",
        "mov [rsp + {general} + 8 * 2], rcx",
        "mov [rsp + {general} + 8 * 3], rbx",
        "mov [rsp + {general} + 8 * 4], rsi",
        "mov [rsp + {general} + 8 * 5], rdi",
        ".irp n, 8,9,10,11,12,13,14,15",
        r"mov [rsp + {general} + 8 * \n], r\n",
        ".endr",
        "mov rax, [rbp + 24]",
        "mov [rsp + {general}], rax",
        "mov rax, [rbp]",
        "mov [rsp + {general} + 8 * 6], rax",
        "lea rax, [rbp + 40]",
        "mov [rsp + {general} + 8 * 7], rax",
        "mov rax, [rbp + 32]",
        "mov [rsp + {return_address}], rax",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
        r"movaps [rsp + {vector} + 16 * \n], xmm\n",
        ".endr",
        // The halves that only AArch64 needs.
        "xorps xmm0, xmm0",
        ".irp n, 0,1,2,3,4,5,6,7",
        r"movaps [rsp + {general} + 128 + 16 * \n], xmm0",
        r"movaps [rsp + {vector} + 256 + 16 * \n], xmm0",
        r"movaps [rsp + {vector} + 384 + 16 * \n], xmm0",
        ".endr",
        //
        "mov rdi, [rbp + 16]",
        "mov rsi, rsp",
        "call [rbp + 8]",
        // From here on the frames above are being taken apart, and an unwinder must stop.
        ".cfi_undefined rip",
        // The return address goes just below the new stack pointer, for `ret` to find.
        "mov rax, [rsp + {general} + 8 * 7]",
        "mov rcx, [rsp + {return_address}]",
        "sub rax, 8",
        "mov [rax], rcx",
        "mov [rsp + {general} + 8 * 7], rax",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
        r"movaps xmm\n, [rsp + {vector} + 16 * \n]",
        ".endr",
        ".irp n, 8,9,10,11,12,13,14,15",
        r"mov r\n, [rsp + {general} + 8 * \n]",
        ".endr",
        "mov rax, [rsp + {general}]",
        "mov rdx, [rsp + {general} + 8 * 1]",
        "mov rcx, [rsp + {general} + 8 * 2]",
        "mov rbx, [rsp + {general} + 8 * 3]",
        "mov rsi, [rsp + {general} + 8 * 4]",
        "mov rdi, [rsp + {general} + 8 * 5]",
        "mov rbp, [rsp + {general} + 8 * 6]",
        // Last, since a signal may overwrite whatever is below the stack pointer.
        "mov rsp, [rsp + {general} + 8 * 7]",
        "ret",
    )
}
