//! What a fault gives, and what it leaves.

use std::hint::black_box;
use std::{fs, mem, panic, ptr, thread};

use jitport::Addr;
use jitport::traps::{MAX_CALLERS, Trap, TrapKind};
use jitport_tests::harness::Outcome;
use jitport_tests::tools::Missing;
use jitport_tests::{cases, emulator, sanitizer};

use crate::machine::*;

cases![
    a_call_gives_its_value_or_the_fault,
    a_call_to_where_no_code_is_faults_in_the_caller,
    callers_are_listed_across_host_frames,
    a_leaf_without_a_frame_has_its_caller,
    the_callers_registers_and_rounding_mode_come_back,
    any_thread_survives_many_overflows,
    a_trap_ends_only_the_innermost_call,
    a_panic_passes_through,
    a_thread_that_blocks_every_signal_catches_faults,
    threads_leave_no_mappings,
    a_thread_locals_destructor_can_catch,
];

fn fault(trap: &Trap) -> (i32, Option<Addr>) {
    let TrapKind::Fault { signal, address, .. } = trap.kind else { panic!("{trap}") };
    (signal, address)
}

fn a_call_gives_its_value_or_the_fault() -> Outcome {
    let load = LOAD.publish();
    assert_eq!(catch(|| load.call(address_of_data(&42u64), 0)).unwrap(), 42);
    for (function, expected, text) in [
        (load, (libc::SIGSEGV, Some(Addr::new(24))), "bad access to 0x18"),
        (ILLEGAL.publish(), (libc::SIGILL, None), "illegal instruction"),
        (BREAKPOINT.publish(), (libc::SIGTRAP, None), "breakpoint"),
    ] {
        let trap = catch(|| function.call(24, 0)).unwrap_err();
        assert_eq!((fault(&trap), trap.pc), (expected, Some(function.0)));
        assert_eq!(trap.to_string(), format!("{text} in code at {}", function.0));
    }
    Ok(())
}

fn a_call_to_where_no_code_is_faults_in_the_caller() -> Outcome {
    let (call, data) = (CALL.publish(), Box::new(0u64));
    for target in [0, 24, address_of_data(&*data)] {
        let trap = catch(|| call.call(0, target)).unwrap_err();
        assert_eq!(fault(&trap), (libc::SIGSEGV, Some(Addr::new(target))));
        assert!(call.contains(trap.pc.unwrap()), "{trap:?}");
        assert_eq!((trap.callers, trap.skipped_host_frames), (vec![], Some(false)));
    }
    Ok(())
}

fn callers_are_listed_across_host_frames() -> Outcome {
    extern "C-unwind" fn call_back(functions: u64) -> u64 {
        // SAFETY: it is the array below.
        let [inner, fail] = unsafe { *Addr::new(functions).as_ptr::<[Function; 2]>() };
        black_box(inner.call(0, fail.0.get()))
    }
    let [outer, inner, fail] = [CALL, CALL, FAIL].map(Template::publish);
    let trap = catch(|| inner.call(0, fail.0.get())).unwrap_err();
    assert!(matches!(trap.callers[..], [only] if inner.contains(only)), "{trap:?}");
    assert_eq!(trap.skipped_host_frames, Some(false));

    let functions = [inner, fail];
    let trap =
        catch(|| outer.call(address_of_data(&functions), address_of(call_back))).unwrap_err();
    let are_right = |first, second| inner.contains(first) && outer.contains(second);
    assert!(matches!(trap.callers[..], [first, second] if are_right(first, second)), "{trap:?}");
    assert_eq!(trap.skipped_host_frames, Some(true));
    Ok(())
}

/// Cranelift's leaves are like this on AArch64. On x86-64 they all have frames.
fn a_leaf_without_a_frame_has_its_caller() -> Outcome {
    if !cfg!(target_arch = "aarch64") {
        return Err(Missing::from_host("no link register"));
    }
    let [call, load] = [CALL, LOAD].map(Template::publish);
    let trap = catch(|| call.call(8, load.0.get())).unwrap_err();
    assert!(matches!(trap.callers[..], [only] if call.contains(only)), "{trap:?}");
    let trap = catch(|| load.call(8, 0)).unwrap_err();
    assert_eq!((trap.callers, trap.skipped_host_frames), (vec![], Some(false)));
    Ok(())
}

fn the_callers_registers_and_rounding_mode_come_back() -> Outcome {
    extern "C-unwind" fn survive(clobber: u64) -> u64 {
        catch(|| Function(Addr::new(clobber)).call(0, 0)).unwrap_err();
        0
    }
    assert_eq!(PRESERVE.in_host().call(CLOBBER.publish().0.get(), address_of(survive)), 1);
    assert_eq!((black_box(1.0f64) / black_box(10.0)).to_bits(), 0.1f64.to_bits());
    Ok(())
}

fn any_thread_survives_many_overflows() -> Outcome {
    let recurse = RECURSE.publish();
    let overflow = move || {
        for _ in 0..3 {
            let trap = catch(|| recurse.call(0, 0)).unwrap_err();
            assert_eq!((trap.kind, trap.callers.len()), (TrapKind::StackOverflow, MAX_CALLERS));
            assert!(trap.callers.iter().chain(&trap.pc).all(|&at| recurse.contains(at)));
        }
    };
    overflow();
    thread::Builder::new().stack_size(256 << 10).spawn(overflow).unwrap().join().unwrap();
    // As on a thread that C has started.
    let without_a_signal_stack = move || {
        let none = libc::stack_t { ss_sp: ptr::null_mut(), ss_flags: libc::SS_DISABLE, ss_size: 0 };
        // SAFETY: no handler is running.
        assert_eq!(unsafe { libc::sigaltstack(&raw const none, ptr::null_mut()) }, 0);
        overflow();
    };
    thread::spawn(without_a_signal_stack).join().unwrap();
    Ok(())
}

fn a_trap_ends_only_the_innermost_call() -> Outcome {
    extern "C-unwind" fn nest(fail: u64) -> u64 {
        let trap = catch(|| Function(Addr::new(fail)).call(0, 0)).unwrap_err();
        assert_eq!(trap.callers, []);
        7
    }
    let [call, fail, illegal] = [CALL, FAIL, ILLEGAL].map(Template::publish);
    let mut value = 0;
    let outer = catch(|| {
        value = call.call(fail.0.get(), address_of(nest));
        illegal.call(0, 0)
    });
    assert_eq!((value, outer.unwrap_err().pc), (7, Some(illegal.0)));
    Ok(())
}

fn a_panic_passes_through() -> Outcome {
    let illegal = ILLEGAL.publish();
    let mut payload = None;
    let outer = catch(|| {
        let panicked = panic::catch_unwind(|| catch(|| panic::resume_unwind(Box::new(5))));
        payload = panicked.unwrap_err().downcast_ref::<i32>().copied();
        illegal.call(0, 0)
    });
    assert_eq!((payload, outer.unwrap_err().pc), (Some(5), Some(illegal.0)));
    Ok(())
}

fn a_thread_that_blocks_every_signal_catches_faults() -> Outcome {
    // SAFETY: the set is filled before it is read.
    let is_blocked = unsafe {
        let mut set = mem::zeroed();
        libc::sigfillset(&raw mut set);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const set, ptr::null_mut());
        catch(|| ILLEGAL.publish().call(0, 0)).unwrap_err();
        libc::pthread_sigmask(libc::SIG_SETMASK, ptr::null(), &raw mut set);
        libc::sigismember(&raw const set, libc::SIGINT) == 1
    };
    assert!(is_blocked);
    Ok(())
}

fn threads_leave_no_mappings() -> Outcome {
    emulator::rule_out("its own list of mappings")?;
    sanitizer::rule_out("a steady count of mappings")?;
    let illegal = ILLEGAL.publish();
    let mappings_after = |threads| {
        for _ in 0..threads {
            thread::spawn(move || catch(|| illegal.call(0, 0)).unwrap_err()).join().unwrap();
        }
        fs::read_to_string("/proc/self/maps").unwrap().lines().count()
    };
    assert_eq!(mappings_after(2), mappings_after(50));
    Ok(())
}

fn a_thread_locals_destructor_can_catch() -> Outcome {
    struct Late(Function);
    impl Drop for Late {
        fn drop(&mut self) {
            assert_eq!(catch(|| self.0.call(0, 0)).unwrap_err().pc, Some(self.0.0));
        }
    }
    thread_local!(static LATE: Late = Late(ILLEGAL.publish()));
    thread::spawn(|| LATE.with(|late| catch(|| late.0.call(0, 0)).unwrap_err())).join().unwrap();
    Ok(())
}
