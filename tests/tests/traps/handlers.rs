//! Sharing the signals with the rest of the program.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;
use std::{fs, mem, ptr};

use jitport::Addr;
use jitport::runtime::Runtime;
use jitport::traps::{Limits, TrapKind, handle_signal};
use jitport_tests::harness::Outcome;
use jitport_tests::{cases, emulator, sanitizer};
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect};

use crate::machine::*;

cases![
    nothing_is_installed_until_it_is_needed,
    other_faults_reach_the_earlier_handler,
    without_one_they_kill_the_process,
    a_handler_that_resets_itself_runs_once,
    the_programs_own_urgent_signal_reaches_it,
    a_later_handler_can_hand_signals_over,
];

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

static SIGNALS_SEEN: AtomicU32 = AtomicU32::new(0);

fn set_handler(signal: c_int, handler: Handler, flags: c_int) {
    // SAFETY: zeros are an action, and the handlers here are async-signal-safe.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (handler as usize, libc::SA_SIGINFO | flags);
        assert_eq!(libc::sigaction(signal, &raw const action, ptr::null_mut()), 0);
    }
}

extern "C" fn count(_: c_int, _: *mut libc::siginfo_t, _: *mut c_void) {
    SIGNALS_SEEN.fetch_add(1, Relaxed);
}

fn raise(signal: c_int) {
    // SAFETY: any signal may be raised.
    unsafe { libc::raise(signal) };
}

/// Runs `body` in a child, and returns the signal that killed it.
pub(crate) fn death_of(body: impl FnOnce()) -> Option<c_int> {
    let mut status = 0;
    // SAFETY: the child only runs `body`, and exits.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
            body();
            libc::_exit(0);
        }
        assert_eq!(libc::waitpid(child, &raw mut status, 0), child);
    }
    assert!(status == 0 || libc::WIFSIGNALED(status), "status {status:#x}");
    (status != 0).then(|| libc::WTERMSIG(status))
}

fn nothing_is_installed_until_it_is_needed() -> Outcome {
    let handlers = || {
        // SAFETY: this only fills the action.
        [libc::SIGSEGV, libc::SIGILL, libc::SIGURG].map(|signal| unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            libc::sigaction(signal, ptr::null(), &raw mut action);
            action.sa_sigaction
        })
    };
    let at_first = handlers();
    let changed = || std::array::from_fn(|index| handlers()[index] != at_first[index]);
    let (runtime, mut limits) = (Runtime::new(()).unwrap(), Limits::new());
    let _stopper = (runtime.enter().unwrap(), limits.stopper(), ILLEGAL.publish());
    assert_eq!(changed(), [false; 3]);
    catch(|| ()).unwrap();
    assert_eq!(changed(), [true, true, false]);
    assert!(!fs::read_to_string("/proc/self/timers").unwrap_or_default().contains("ID"));
    catch_in(&runtime, limits, || ()).unwrap();
    assert_eq!(changed(), [true; 3]);
    Ok(())
}

fn other_faults_reach_the_earlier_handler() -> Outcome {
    static REPAIRED: AtomicU64 = AtomicU64::new(0);
    extern "C" fn repair(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
        // SAFETY: the address is that of a page from below.
        unsafe {
            mprotect((*info).si_addr(), 1, MprotectFlags::READ).unwrap();
            REPAIRED.store(Addr::from_ptr((*info).si_addr()).get(), Relaxed);
        }
    }
    let is_repaired = |load: &dyn Fn(u64) -> Option<u64>| {
        // SAFETY: the page is new.
        let page =
            unsafe { mmap_anonymous(ptr::null_mut(), 1, ProtFlags::empty(), MapFlags::PRIVATE) };
        let page = Addr::from_ptr(page.unwrap()).get();
        let was_loaded = load(page) == Some(0);
        assert_eq!(REPAIRED.load(Relaxed) == page, was_loaded);
        was_loaded
    };
    set_handler(libc::SIGSEGV, repair, 0);
    let (host, compiled) = (LOAD.in_host(), LOAD.publish());
    assert!(!is_repaired(&|page| catch(|| compiled.call(page, 0)).ok()));
    assert!(is_repaired(&|page| catch(|| host.call(page, 0)).ok()));
    assert!(is_repaired(&|page| Some(compiled.call(page, 0))));

    let runtime = Runtime::new(()).unwrap();
    for is_marked in [false, true] {
        let mut builder = runtime.builder("load").unwrap();
        is_marked.then(|| builder.trap(0, 1).unwrap());
        let function = builder.publish(runtime.heap().publish(LOAD.bytes()).unwrap()).unwrap();
        let load = Function(function.code().start());
        let caught = |page| catch_in(&runtime, Limits::new(), || load.call(page, 0)).ok();
        assert_eq!(is_repaired(&caught), !is_marked);
    }
    Ok(())
}

fn without_one_they_kill_the_process() -> Outcome {
    sanitizer::rule_out("the default actions")?;
    for (host, signal) in
        [(LOAD, libc::SIGSEGV), (ILLEGAL, libc::SIGILL), (BREAKPOINT, libc::SIGTRAP)]
    {
        assert_eq!(death_of(|| _ = catch(|| host.in_host().call(8, 0))), Some(signal));
    }
    let call_null = || CALL.in_host().call(0, 0);
    assert_eq!(death_of(|| _ = catch(call_null)), Some(libc::SIGSEGV));
    assert_eq!(death_of(|| _ = catch(|| raise(libc::SIGFPE))), Some(libc::SIGFPE));
    // Rust's own handler reports an overflow of host code, and aborts.
    emulator::rule_out("the main thread's true bounds")?;
    assert_eq!(death_of(|| _ = catch(|| RECURSE.in_host().call(0, 0))), Some(libc::SIGABRT));
    Ok(())
}

fn a_handler_that_resets_itself_runs_once() -> Outcome {
    set_handler(libc::SIGILL, count, libc::SA_RESETHAND);
    catch(|| raise(libc::SIGILL)).unwrap();
    assert_eq!(SIGNALS_SEEN.load(Relaxed), 1);
    catch(|| ILLEGAL.publish().call(0, 0)).unwrap_err();
    assert_eq!(death_of(|| raise(libc::SIGILL)), Some(libc::SIGILL));
    Ok(())
}

fn the_programs_own_urgent_signal_reaches_it() -> Outcome {
    set_handler(libc::SIGURG, count, 0);
    let (spin, limits) = (SPIN.publish(), Limits::new().timeout(Duration::from_millis(30)));
    assert_eq!(catch_in(&*HEAP, limits, || spin.call(0, 0)).unwrap_err().kind, TrapKind::TimedOut);
    raise(libc::SIGURG);
    assert_eq!(SIGNALS_SEEN.load(Relaxed), 1);
    Ok(())
}

fn a_later_handler_can_hand_signals_over() -> Outcome {
    extern "C" fn later(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
        // SAFETY: they are a handler's arguments.
        if !unsafe { handle_signal(signal, info.cast(), context) } {
            count(signal, info, context);
        }
    }
    catch(|| ()).unwrap();
    set_handler(libc::SIGILL, later, 0);
    catch(|| ILLEGAL.publish().call(0, 0)).unwrap_err();
    catch(|| raise(libc::SIGILL)).unwrap();
    assert_eq!(SIGNALS_SEEN.load(Relaxed), 1);
    Ok(())
}
