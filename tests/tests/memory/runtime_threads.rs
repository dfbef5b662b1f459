//! The runtime among threads, signals and forks.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{LazyLock, mpsc};
use std::{mem, ptr, thread};

use jitport::Addr;
use jitport::runtime::{CacheKind, EntryCell, FrameState, Guard, Key, Runtime};
use jitport_tests::harness::Outcome;
use jitport_tests::{emulator, sanitizer};

use crate::host::*;
use crate::machine_code::*;

cases![
    a_profiling_timer_looks_addresses_up_while_threads_publish_and_retire,
    a_cache_never_mixes_entries_while_keys_come_and_go,
    a_child_reclaims_whatever_its_parents_threads_were_doing,
    a_thread_can_enter_and_leave_as_it_ends,
    a_million_functions_that_come_and_go_leave_memory_flat,
    a_thread_is_inside_only_those_runtimes_whose_guards_it_has,
];

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new(()).unwrap());

/// Runs each of `chores` over and over, on a thread of its own, while `main` runs.
pub(crate) fn meanwhile(chores: &[&(dyn Fn() + Sync)], main: impl FnOnce()) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let is_over = &AtomicBool::new(false);
    thread::scope(|scope| {
        for chore in chores {
            scope.spawn(move || {
                while !is_over.load(Relaxed) {
                    chore();
                }
            });
        }
        let _stop = Stop(is_over);
        main();
    });
}

/// Publishes a function that spins for a while and returns `number`. So do its key and its
/// location, and it is in the code at [`NUMBER_AT`].
fn publish_spinner(cell: &EntryCell, number: u32) -> Addr {
    let mut builder = RUNTIME.builder("spinner").unwrap();
    builder.key(Key::new(number as usize).unwrap());
    builder.location(0, FrameState::OUTERMOST, number).unwrap();
    builder.install_in(cell).unwrap();
    let mut code = spinning_and_returning(number);
    code.resize(code.len() + number as usize % 300, 0xcc);
    builder.publish(RUNTIME.heap().publish(&code).unwrap()).unwrap().code().start()
}

fn a_profiling_timer_looks_addresses_up_while_threads_publish_and_retire() -> Outcome {
    static SAMPLES_IN_CODE: AtomicUsize = AtomicUsize::new(0);
    static SAMPLES_ELSEWHERE: AtomicUsize = AtomicUsize::new(0);
    static RECENT: [AtomicU64; 8] = [const { AtomicU64::new(0) }; 8];

    extern "C" fn sample(_: c_int, _: *mut libc::siginfo_t, context: *mut c_void) {
        // SAFETY: the kernel passes the interrupted context.
        let machine = unsafe { &(*context.cast::<libc::ucontext_t>()).uc_mcontext };
        let pc = cfg_select! {
            target_arch = "x86_64" => machine.gregs[libc::REG_RIP as usize] as u64,
            target_arch = "aarch64" => machine.pc,
        };
        let (pc, lookup) = (Addr::new(pc), RUNTIME.lookup());
        let is_in_code = RUNTIME.heap().range().contains(pc);
        assert_eq!(lookup.at(pc).is_some(), is_in_code);
        // These may be on their way out, or gone.
        let recent = RECENT.iter().map(|addr| Addr::new(addr.load(Relaxed)));
        for position in recent.chain([pc]).filter_map(|addr| lookup.at(addr)) {
            let function = position.function();
            // SAFETY: the code is readable while the look-up lasts.
            let number = unsafe {
                function.code().start().as_ptr::<u8>().add(NUMBER_AT).cast::<u32>().read_unaligned()
            };
            assert_eq!(function.key().map(Key::get), Some(number as usize));
            assert_eq!(position.frames().next().map(|frame| frame.bytecode_offset), Some(number));
        }
        [&SAMPLES_ELSEWHERE, &SAMPLES_IN_CODE][usize::from(is_in_code)].fetch_add(1, Relaxed);
    }

    let (cell, numbers) = (new_cell(&RUNTIME), AtomicUsize::new(1));
    let every = libc::timeval { tv_sec: 0, tv_usec: 100 };
    // SAFETY: the handler has the type that the flag asks for, and only looks addresses up.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        (action.sa_sigaction, action.sa_flags) =
            (sample as *const () as usize, libc::SA_SIGINFO | libc::SA_RESTART);
        assert_eq!(libc::sigaction(libc::SIGPROF, &action, ptr::null_mut()), 0);
        let timer = libc::itimerval { it_interval: every, it_value: every };
        assert_eq!(libc::setitimer(libc::ITIMER_PROF, &timer, ptr::null_mut()), 0);
    }
    let replace_and_run = || {
        let number = numbers.fetch_add(1, Relaxed);
        RECENT[number % 8].store(publish_spinner(&cell, number as u32).get(), Relaxed);
        assert!(call_through(&RUNTIME, &cell, 30_000) > 0);
    };
    meanwhile(&[&replace_and_run, &replace_and_run], || {
        while SAMPLES_IN_CODE.load(Relaxed).min(SAMPLES_ELSEWHERE.load(Relaxed)) < 150 {
            replace_and_run();
        }
    });
    assert_eq!((RUNTIME.reclaim().functions, RUNTIME.heap().stats().blocks), (0, 2));
    Ok(())
}

fn a_cache_never_mixes_entries_while_keys_come_and_go() -> Outcome {
    let (kind, mut builder) = (CacheKind::new(0, 2), RUNTIME.builder("cached").unwrap());
    builder.cache_pool(kind, 1).and_then(|()| builder.cache(kind)).unwrap();
    let function = builder.publish(RUNTIME.heap().publish(&returning(0, 12)).unwrap()).unwrap();
    let (cache, keys) =
        (function.caches().next().unwrap(), [1, 2, 3].map(|word| Key::new(word).unwrap()));
    let probe = || {
        for key in keys {
            let guard = RUNTIME.enter().unwrap();
            let payload = cache.get(&guard, key).or_else(|| cache.fill(key, || Some(!key.get())));
            assert_eq!(payload, Some(!key.get()));
        }
    };
    meanwhile(&[&probe, &probe], || {
        for key in keys.into_iter().cycle().take(emulator::rounds(100_000)) {
            RUNTIME.invalidate_key(key);
            RUNTIME.reclaim();
        }
    });
    Ok(())
}

fn a_child_reclaims_whatever_its_parents_threads_were_doing() -> Outcome {
    let cell = new_cell(&RUNTIME);
    let churn = || {
        let _inside = (RUNTIME.enter().unwrap(), RUNTIME.lookup());
        publish_spinner(&cell, 1);
    };
    meanwhile(&[&churn, &churn], || {
        for _ in 0..40 {
            let own = RUNTIME.enter().unwrap();
            let child = in_child(|| {
                (2..4).for_each(|number| _ = publish_spinner(&cell, number));
                assert_eq!(call_through(&RUNTIME, &cell, 1), 3);
                assert!(RUNTIME.reclaim().held_up_by.is_some());
                drop(own);
                // Each of the parent's threads may have had a hold, which stays.
                let backlog = RUNTIME.reclaim();
                assert!(backlog.held_up_by.is_none() && backlog.functions <= 2, "{backlog:?}");
                cell.function().unwrap().retire();
                assert_eq!(RUNTIME.reclaim(), backlog);
            });
            assert!(child.success());
        }
    });
    Ok(())
}

fn a_thread_can_enter_and_leave_as_it_ends() -> Outcome {
    struct Farewell(mpsc::Sender<usize>, Option<Guard<'static>>);
    impl Drop for Farewell {
        fn drop(&mut self) {
            let cell = new_cell(&RUNTIME);
            (1..3).for_each(|number| _ = publish_spinner(&cell, number));
            self.0.send(RUNTIME.reclaim().functions).unwrap();
            self.1 = None;
            self.0.send(call_through(&RUNTIME, &cell, 1)).unwrap();
        }
    }
    thread_local!(static FAREWELL: Cell<Option<Farewell>> = const { Cell::new(None) });
    let (sender, receiver) = mpsc::channel();
    let thread = thread::spawn(|| {
        // Used first, so that it is dropped after the runtime's own thread-local.
        FAREWELL.set(None);
        FAREWELL.set(Some(Farewell(sender, RUNTIME.enter().ok())));
    });
    assert!(receiver.iter().eq([1, 2]) && thread.join().is_ok());
    assert_eq!(RUNTIME.reclaim().functions, 0);
    Ok(())
}

fn a_million_functions_that_come_and_go_leave_memory_flat() -> Outcome {
    emulator::rule_out("a true count of its memory")?;
    sanitizer::rule_out("a true count of its memory")?;
    let cells: Vec<_> = (0..50).map(|_| new_cell(&RUNTIME)).collect();
    let (assumption, kind) = (RUNTIME.assumption().unwrap(), CacheKind::new(0, 1));
    let cycle = |number: u32| {
        let (cell, mut builder) = (&cells[number as usize % 50], RUNTIME.builder("f").unwrap());
        builder.install_in(cell).unwrap();
        // Most are plain, which keeps an unoptimized build quick.
        if number.is_multiple_of(16) {
            builder.assume(&assumption).and_then(|()| builder.cache_pool(kind, 1)).unwrap();
            builder
                .cache(kind)
                .and_then(|_| builder.location(0, FrameState::OUTERMOST, 0))
                .unwrap();
        }
        let code = RUNTIME.heap().publish(&returning(number, 12 + number as usize % 200));
        let function = builder.publish(code.unwrap()).unwrap();
        function
            .caches()
            .for_each(|cache| _ = cache.fill(Key::new(1 + number as usize).unwrap(), || Some(1)));
        assert_eq!(call_through(&RUNTIME, cell, 0), number as usize);
    };
    (0..50_000).for_each(cycle);
    let settled = resident_bytes();
    (50_000..1_000_000).for_each(cycle);
    assert!(resident_bytes() < settled + 256 * KIB, "{} after {settled}", resident_bytes());
    Ok(())
}

fn a_thread_is_inside_only_those_runtimes_whose_guards_it_has() -> Outcome {
    // Each round's runtimes may have the addresses of the last round's.
    for _ in 0..3 {
        let runtimes = [(); 3].map(|()| Runtime::new(()).unwrap());
        let mut guards = Vec::from([0, 1, 0, 2, 1].map(|at| (at, runtimes[at].enter().unwrap())));
        for runtime in &runtimes {
            let code = runtime.heap().publish(&[0]).unwrap();
            runtime.builder("f").unwrap().publish(code).unwrap().retire();
        }
        while !guards.is_empty() {
            drop(guards.remove(0));
            for (at, runtime) in runtimes.iter().enumerate() {
                let is_inside = guards.iter().any(|(entered, _)| *entered == at);
                assert_eq!(runtime.reclaim().functions, usize::from(is_inside));
            }
        }
    }
    Ok(())
}
