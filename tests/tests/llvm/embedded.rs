//! An embedded `Executor` leaves its host nothing that points at freed code.
//!
//! The host is this test program, which llvm-jitlink starts as its executor.

#![allow(unsafe_code, reason = "serves a controller, and then uses what its code has touched")]

use std::{
    env,
    os::fd::{FromRawFd, OwnedFd},
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
};

use jitport::{Descriptors, executor::Executor};
use jitport_tests::{
    emulator,
    harness::{Outcome, Trial},
    process::run,
    tests,
    tools::{self, LLVM_JITLINK, Missing},
    workshop::Workshop,
};

use crate::{controller::option, endings::assert_native};

pub(crate) fn tests() -> Vec<Trial> {
    tests![for ["plain", "runtime"] => the_host_outlives_a_program, a_thread_outlives_the_executor, no_cxx_handler_outlives_its_code]
}

/// If llvm-jitlink has started this process, serves it, goes on as a host would, and exits.
pub(crate) fn serve_if_asked() {
    static WAS_SIGNALLED: AtomicBool = AtomicBool::new(false);
    extern "C" fn on_signal(_: libc::c_int) {
        WAS_SIGNALLED.store(true, Ordering::Relaxed);
    }
    unsafe extern "C" {
        fn quick_exit(status: libc::c_int) -> !;
    }
    let argument = env::args().nth(1).unwrap_or_default();
    let Some(numbers) = argument.strip_prefix("filedescs=") else { return };
    // SAFETY: the descriptors were inherited for this, and the controller is the test's.
    unsafe {
        libc::signal(libc::SIGUSR1, on_signal as *const () as usize);
        let mut ends = numbers.split(',').map(|it| OwnedFd::from_raw_fd(it.parse().unwrap()));
        let transport = Descriptors::new(ends.next().unwrap(), ends.next().unwrap()).unwrap();
        let outcome = Executor::new().unwrap().serve(transport).unwrap();
        assert!(outcome.is_clean(), "{outcome}");
        // Time for the last worker to drop the executor, and for a thread to miss its code.
        std::thread::sleep(std::time::Duration::from_millis(200));

        libc::raise(libc::SIGUSR1);
        assert!(WAS_SIGNALLED.load(Ordering::Relaxed));
        for getter in [c"_ZSt13get_terminatev", c"_ZSt15get_new_handlerv"] {
            let getter = libc::dlsym(libc::RTLD_DEFAULT, getter.as_ptr());
            let getter: Option<extern "C" fn() -> *mut libc::c_void> = std::mem::transmute(getter);
            let handler = getter.map(|get| get()).filter(|handler| !handler.is_null());
            let mut library = std::mem::zeroed();
            assert!(handler.is_none_or(|handler| libc::dladdr(handler, &raw mut library) != 0));
        }
        assert!(env::vars_os().count() > 0);
        let mut status = libc::fork();
        if status == 0 {
            quick_exit(0);
        }
        libc::waitpid(status, &raw mut status, 0);
        assert_eq!(status, 0);
        libc::fflush(std::ptr::null_mut());
    }
    std::fs::write(env::var_os("SURVIVAL").unwrap(), "survived").unwrap();
    std::process::exit(0);
}

fn jitlink(way: &str, workshop: &Workshop) -> Result<Command, Missing> {
    emulator::rule_out("this program to be an executor")?;
    let mut jitlink = LLVM_JITLINK.command()?;
    jitlink.arg(option("--oop-executor=", &env::current_exe().unwrap()));
    jitlink.env("SURVIVAL", workshop.path().join("survival"));
    if way == "runtime" {
        jitlink.arg(option("--orc-runtime=", &tools::orc_runtime()?));
    }
    Ok(jitlink)
}

fn the_host_outlives_a_program(way: &str) -> Outcome {
    const PROGRAM: &str = "endings/handlers.c";
    let workshop = Workshop::new();
    assert_native(PROGRAM, "return", jitlink(way, &workshop)?.arg(workshop.object(PROGRAM)?))?;
    assert!(workshop.path().join("survival").exists());
    Ok(())
}

fn a_thread_outlives_the_executor(way: &str) -> Outcome {
    let workshop = Workshop::new();
    let object = workshop.object("endings/threads.cpp")?;
    run(jitlink(way, &workshop)?.arg(object).args(["--args", "std"]))
        .assert_status(0)
        .assert_quiet();
    assert!(workshop.path().join("survival").exists());
    Ok(())
}

fn no_cxx_handler_outlives_its_code(way: &str) -> Outcome {
    let workshop = Workshop::new();
    let object = workshop.object("endings/global_handlers.cpp")?;
    run(jitlink(way, &workshop)?.arg(object)).assert_status(0).assert_quiet();
    assert!(workshop.path().join("survival").exists());
    Ok(())
}
