//! The trampoline, register by register.

use std::arch::naked_asm;
use std::ffi::c_void;
use std::ptr;

use jitport::heap::CodeHeap;
use jitport::runtime::deopt::{Register, Registers};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::sanitizer;

use crate::rig::{HOST, Trampoline};

pub(crate) fn tests() -> Vec<Trial> {
    jitport_tests::tests![
        every_register_is_captured_and_loaded_again,
        an_unwinder_gets_from_the_handler_to_the_code_that_stopped,
    ]
}

/// Loads every register from `registers`, calls `target`, and stores them all back. The stack
/// pointer is stored before the call as the return address, and after it as itself. On x86-64
/// the stack is not aligned for the call.
#[unsafe(naked)]
unsafe extern "C" fn call_with(registers: &mut Registers, target: *const u8) {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        ".irp name, rbx,rbp,r12,r13,r14,r15,rdi,rsi",
        r"push \name",
        ".endr",
        "mov [rdi + {return_address}], rsp",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
        r"movups xmm\n, [rdi + {vector} + 16 * \n]",
        r"push qword ptr [rdi + {general} + 8 * \n]",
        ".endr",
        ".irp name, r15,r14,r13,r12,r11,r10,r9,r8,rax,rbp,rdi,rsi,rbx,rcx,rdx,rax",
        r"pop \name",
        ".endr",
        "call [rsp]",
        ".irp name, r15,r14,r13,r12,r11,r10,r9,r8,rsp,rbp,rdi,rsi,rbx,rcx,rdx,rax",
        r"push \name",
        ".endr",
        "mov rdi, [rsp + 8 * 17]",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
        r"movups [rdi + {vector} + 16 * \n], xmm\n",
        r"pop qword ptr [rdi + {general} + 8 * \n]",
        ".endr",
        "mov [rdi + {general} + 8 * 7], rsp",
        ".irp name, rsi,rdi,r15,r14,r13,r12,rbp,rbx",
        r"pop \name",
        ".endr",
        "ret",
        general = const Registers::GENERAL_OFFSET,
        vector = const Registers::VECTOR_OFFSET,
        return_address = const Registers::RETURN_ADDRESS_OFFSET,
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        "sub sp, sp, #320",
        ".irp n, 0,18,19,20,21,22,23,24,25,26,27,28,29,30",
        r"str x\n, [sp, #8 * \n]",
        ".endr",
        ".irp n, 8,9,10,11,12,13,14,15",
        r"str d\n, [sp, #192 + 8 * \n]",
        ".endr",
        "mov x30, sp",
        "str x30, [x0, #{return_address}]",
        "mov x30, x1",
        ".irp n, 31,30,29,28,27,26,25,24,23,22,21,20,19,18,17,16,15,14,13,12,11,10,9,8,7,6,5,4,3,2,1,0",
        r"ldr q\n, [x0, #{vector} + 16 * \n]",
        r".if \n < 30",
        r"ldr x\n, [x0, #{general} + 8 * \n]",
        ".endif",
        ".endr",
        "blr x30",
        "ldr x30, [sp]",
        ".irp n, 31,30,29,28,27,26,25,24,23,22,21,20,19,18,17,16,15,14,13,12,11,10,9,8,7,6,5,4,3,2,1,0",
        r"str q\n, [x30, #{vector} + 16 * \n]",
        r".if \n < 30",
        r"str x\n, [x30, #{general} + 8 * \n]",
        ".endif",
        ".endr",
        "mov x0, sp",
        "str x0, [x30, #{general} + 8 * 31]",
        ".irp n, 18,19,20,21,22,23,24,25,26,27,28,29,30",
        r"ldr x\n, [sp, #8 * \n]",
        ".endr",
        ".irp n, 8,9,10,11,12,13,14,15",
        r"ldr d\n, [sp, #192 + 8 * \n]",
        ".endr",
        "add sp, sp, #320",
        "ret",
        general = const Registers::GENERAL_OFFSET,
        vector = const Registers::VECTOR_OFFSET,
        return_address = const Registers::RETURN_ADDRESS_OFFSET,
    );
}

fn every_register_is_captured_and_loaded_again() -> Outcome {
    let on_aarch64 = |dwarf| HOST.register(dwarf).filter(|_| cfg!(target_arch = "aarch64"));
    let (stack_pointer, link, scratch) = (HOST.stack_pointer(), on_aarch64(30), on_aarch64(16));
    let free: Vec<Register> = (0..100)
        .filter_map(|dwarf| HOST.register(dwarf))
        .filter(|&register| register != stack_pointer && Some(register) != link)
        .collect();
    let mut random = fastrand::Rng::with_seed(1);
    let [sent, replacements] = [(); 2].map(|()| {
        let mut registers = Registers::default();
        free.iter().for_each(|&register| registers.set(register, random.u128(..)));
        registers
    });

    let heap = CodeHeap::new().unwrap();
    let trampoline = Trampoline::new(&heap);
    let (mut captured, mut after) = (Registers::default(), sent.clone());
    trampoline.handling(
        |registers| {
            captured = registers.clone();
            free.iter().for_each(|&register| registers.set(register, replacements.get(register)));
        },
        // SAFETY: the target is a trampoline whose handler leaves the stack alone.
        || unsafe { call_with(&mut after, trampoline.addr().as_ptr()) },
    );

    let stack_before = u128::from(after.return_address);
    let mut expected = Registers { return_address: captured.return_address, ..sent };
    expected.set(stack_pointer, stack_before);
    link.into_iter().for_each(|link| expected.set(link, captured.return_address.into()));
    assert_eq!(captured, expected);

    assert_eq!(after.get(stack_pointer), stack_before);
    for register in free.into_iter().filter(|&register| Some(register) != scratch) {
        assert_eq!(after.get(register), replacements.get(register), "{register:?}");
    }
    Ok(())
}

/// The return addresses on this thread's stack, the innermost first.
#[inline(never)]
fn backtrace() -> Vec<*mut c_void> {
    let mut addresses = vec![ptr::null_mut(); 100];
    // SAFETY: there is room for that many.
    let depth = unsafe { libc::backtrace(addresses.as_mut_ptr(), 100) };
    addresses.truncate(depth as usize);
    addresses
}

fn an_unwinder_gets_from_the_handler_to_the_code_that_stopped() -> Outcome {
    let heap = CodeHeap::new().unwrap();
    let trampoline = Trampoline::new(&heap);
    // SAFETY: with a handler that changes nothing, the trampoline is a function that does nothing.
    let stop = unsafe { trampoline.addr().as_function::<extern "C" fn()>() };

    let (mut inside, mut stopped_at) = (Vec::new(), 0);
    let outside = trampoline.handling(
        |registers| (inside, stopped_at) = (backtrace(), registers.return_address),
        || {
            stop();
            backtrace()
        },
    );
    // The first two frames are those of `backtrace` and of the closure that stops. A sanitizer
    // wraps the C library's function in one more.
    let own = 2 + usize::from(sanitizer::is_in_use());
    let callers = inside.into_iter().skip_while(|address| address.addr() as u64 != stopped_at);
    assert_eq!(callers.skip(1).collect::<Vec<_>>(), outside[own..]);
    assert!(outside.len() > 4);
    Ok(())
}
