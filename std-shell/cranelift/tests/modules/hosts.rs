//! Hardened hosts, forks, signals and tools. Each of these needs a process to itself.

use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{env, fs, panic, ptr, thread};

use cranelift_codegen::ir::TrapCode;
use cranelift_module::{DataDescription, Linkage, Module, default_libcall_names};
use jitport::Addr;
use jitport::controller::Launcher;
use jitport::heap::{CodeHeap, HeapOptions, Strategy};
use jitport::runtime::Runtime;
use jitport::tools::Tools;
use jitport_cranelift::{IsolatedModule, JitBuilder, JitModule, trap_code};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::perf::Profiler;
use jitport_tests::process::{run, stdout_of};
use jitport_tests::tools::{GDB, Missing, VALGRIND};
use jitport_tests::{emulator, sanitizer, tests};

use crate::ir::{accumulates, adds, calls, declare, define, define_bytes};
use crate::jit::{self, builder, call, finalized, free, module};

const AS_SUBJECT: &str = "--subject";

/// The status of a subject whose kernel is too old.
const UNSUPPORTED: i32 = 77;

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        both_modules_work_where_memory_may_not_become_executable,
        each_side_of_a_fork_redefines_by_itself,
        a_child_uses_the_shared_runtime_whatever_its_parent_was_doing,
        dropped_modules_leave_room_for_later_ones_and_their_zeros_untouched,
        an_isolated_module_belongs_to_the_parent_of_a_fork,
        a_signal_handler_learns_the_function_trap_and_source,
        a_panic_unwinds_through_the_code,
        gdb_shows_the_functions_in_a_backtrace,
        perf_names_the_hot_function,
        reused_memory_runs_its_new_code_under_valgrind,
    ]
}

/// If this process was started as a subject, is that and exits.
pub(crate) fn be_subject_if_asked() {
    let [_, flag, name] = &env::args().collect::<Vec<_>>()[..] else { return };
    if flag == AS_SUBJECT {
        match name.as_str() {
            "hardened" => hardened(),
            "forks" => forks(),
            "forks-shared" => forks_shared(),
            "forks-isolated" => forks_isolated(),
            "drops" => drops(),
            "traps" => traps(),
            "panics" => panics(),
            "crashes" => crashes(),
            "spins" => spins(),
            "reuses" => reuses(),
            "tutorial" => crate::tutorial::run_program(),
            _ => panic!("no subject is called {name}"),
        }
        std::process::exit(0);
    }
}

pub(crate) fn subject(name: &str) -> Command {
    let mut this = emulator::this_program();
    this.args([AS_SUBJECT, name]);
    this
}

fn in_runtime(runtime: Runtime) -> JitBuilder {
    let mut builder = builder(&[]);
    builder.runtime(Arc::new(runtime));
    builder
}

fn observed_by(tools: Tools) -> JitBuilder {
    in_runtime(Runtime::observed(CodeHeap::new().unwrap(), (), tools).unwrap())
}

fn default_module() -> JitModule {
    JitModule::new(JitBuilder::new(default_libcall_names()).unwrap()).unwrap()
}

fn both_modules_work_where_memory_may_not_become_executable() -> Outcome {
    emulator::rule_out("PR_SET_MDWE")?;
    let finished = run(&mut subject("hardened"));
    if finished.status.code() == Some(UNSUPPORTED) {
        return Err(Missing::from_host("PR_SET_MDWE needs Linux 6.3"));
    }
    finished.assert_status(0);
    Ok(())
}

fn hardened() {
    // SAFETY: this only narrows what the process may do.
    if unsafe { libc::prctl(libc::PR_SET_MDWE, 1usize, 0usize, 0usize, 0usize) } != 0 {
        std::process::exit(UNSUPPORTED);
    }
    let flipping = CodeHeap::with_options(HeapOptions::new().strategy(Strategy::FlippedPages));
    let flipping = JitModule::new(in_runtime(Runtime::with_heap(flipping.unwrap(), ()).unwrap()));
    for mut module in [default_module(), flipping.unwrap()] {
        define_bytes(&mut module, "total", true, &[0; 8]);
        let step = declare(&mut module, "step", Linkage::Local, "(i64) -> i64");
        module.make_replaceable(step).unwrap();
        for (text, expected) in
            [(adds(1), 6), (accumulates("total"), 5), (accumulates("total"), 10)]
        {
            finalized(&mut module, "step", &text);
            assert_eq!(call(&module, step, 5), expected);
        }
        free(&mut module, step);
    }
    assert!(!fs::read_to_string("/proc/self/maps").unwrap().contains(" rwx"));

    let mut isolated = IsolatedModule::new(Launcher::this_program()).unwrap();
    let increment = define(&mut isolated, "increment", &adds(1));
    isolated.finalize_definitions().unwrap();
    assert_eq!(isolated.call(increment, &[1i64.into()]).unwrap(), [2i64.into()]);
}

fn each_side_of_a_fork_redefines_by_itself() -> Outcome {
    run(&mut subject("forks")).assert_status(0).assert_stdout("child\nparent\n");
    Ok(())
}

/// The child goes first, and frees and overwrites all that it can of what the parent then runs.
fn forks() {
    let mut module = default_module();
    define_bytes(&mut module, "total", true, &[0; 8]);
    let add = define(&mut module, "add", &accumulates("total"));
    let step = declare(&mut module, "step", Linkage::Local, "(i64) -> i64");
    module.make_replaceable(step).unwrap();
    finalized(&mut module, "step", &calls("add"));

    let mut status = 0;
    // SAFETY: the process has one thread, and waits for its own child.
    let is_child = unsafe { libc::fork() == 0 || libc::wait(&raw mut status) < 0 };
    assert_eq!((status, call(&module, step, 5)), (0, 5));
    free(&mut module, add);
    for version in 0..emulator::rounds(150) as i64 {
        finalized(&mut module, "step", &adds(version));
        assert_eq!(call(&module, step, 0), version);
    }
    println!("{}", if is_child { "child" } else { "parent" });
}

fn a_child_uses_the_shared_runtime_whatever_its_parent_was_doing() -> Outcome {
    emulator::rule_out("a fork while other threads run")?;
    jitport_tests::sanitizer::rule_out_address("a fork while other threads allocate")?;
    run(&mut subject("forks-shared")).assert_status(0);
    Ok(())
}

/// The first forks race the making of the runtime, and the later ones its use.
fn forks_shared() {
    let use_a_module = |addend: i64| {
        let mut module = default_module();
        let add = finalized(&mut module, "add", &adds(addend));
        assert_eq!(call(&module, add, 1), addend + 1);
        // SAFETY: no pointer is kept.
        unsafe { module.free_memory() };
    };
    // Cranelift and its reader set lazy statics at first use, which a fork must not interrupt.
    finalized(&mut module(), "warm", &adds(0));
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| (0..).take_while(|_| !is_done.load(Relaxed)).for_each(use_a_module));
        let statuses = [(); 100].map(|()| {
            // SAFETY: the child ends by `_exit`, or by the alarm. The status has room.
            unsafe {
                let mut status = libc::fork();
                if status == 0 {
                    libc::alarm(20);
                    libc::_exit(panic::catch_unwind(|| use_a_module(-7)).is_err().into());
                }
                libc::waitpid(status, &raw mut status, 0);
                status
            }
        });
        is_done.store(true, Relaxed);
        assert_eq!(statuses, [0; 100]);
    });
}

fn dropped_modules_leave_room_for_later_ones_and_their_zeros_untouched() -> Outcome {
    emulator::rule_out("a count of resident memory")?;
    sanitizer::rule_out("a count of resident memory")?;
    run(&mut subject("drops")).assert_status(0);
    Ok(())
}

/// Together they have more than two heaps can hold.
fn drops() {
    const LEN: usize = 16 << 20;
    let leave_data = |round: usize| {
        let (mut module, mut zeros) = (default_module(), DataDescription::new());
        let add = define(&mut module, "add", &adds(round as i64));
        let id = module.declare_anonymous_data(!round.is_multiple_of(4), false).unwrap();
        zeros.define_zeroinit(LEN);
        let add = module.declare_func_in_data(add, &mut zeros);
        zeros.write_function_addr(0, add);
        module.define_data(id, &zeros).unwrap();
        module.finalize_definitions().unwrap();
        module.get_finalized_data(id)
    };
    let all = Vec::from_iter((0..140).map(leave_data));
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let peak = status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap();
    assert!(peak.parse::<usize>().unwrap() < 140 * LEN / 1024 / 16, "{peak} KiB");
    for (round, (data, len)) in (0..).zip(all) {
        // SAFETY: pointers outlive their modules.
        let (add, last) = unsafe { (data.cast::<*const u8>().read(), data.add(LEN - 1).read()) };
        assert_eq!((jit::run(jit::unary(add), 0), last, len), (round, 0, LEN));
    }
}

fn an_isolated_module_belongs_to_the_parent_of_a_fork() -> Outcome {
    emulator::rule_out("the kernel to start this program")?;
    run(&mut subject("forks-isolated")).assert_status(0);
    Ok(())
}

fn forks_isolated() {
    let mut module = IsolatedModule::new(Launcher::this_program()).unwrap();
    define_bytes(&mut module, "total", true, &[0; 8]);
    let add = define(&mut module, "add", &accumulates("total"));
    module.finalize_definitions().unwrap();
    assert_eq!(module.call(add, &[5i64.into()]).unwrap(), [5i64.into()]);

    // SAFETY: the child only uses the module.
    let mut status = unsafe { libc::fork() };
    if status == 0 {
        let calls = [(); 2].map(|()| module.call(add, &[1i64.into()]).map(drop));
        for outcome in calls.into_iter().chain([module.free_function(add)]) {
            assert!(outcome.unwrap_err().to_string().contains("belongs to the parent"));
        }
        drop(module);
        // SAFETY: `_exit` has no preconditions.
        unsafe { libc::_exit(0) }
    }
    // SAFETY: it is our child, and the status has room.
    unsafe { libc::waitpid(status, &raw mut status, 0) };
    assert_eq!((status, module.call(add, &[5i64.into()]).unwrap()), (0, vec![10i64.into()]));
}

fn a_signal_handler_learns_the_function_trap_and_source() -> Outcome {
    run(&mut subject("traps")).assert_status(42);
    Ok(())
}

const TRAPS: &str = "(i64) -> i64 { block0(v0: i64):
    @0010 trapz v0, user6
    @0020 trapnz v0, user7
    return v0 }";

fn traps() {
    static RUNTIME: OnceLock<Arc<Runtime>> = OnceLock::new();
    extern "C" fn handle(_: i32, info: &libc::siginfo_t, _: *mut ()) {
        let lookup = RUNTIME.get().unwrap().lookup();
        // SAFETY: an illegal instruction comes with its address.
        let position = lookup.at(Addr::from_ptr(unsafe { info.si_addr() })).unwrap();
        let found = (position.function().name(), trap_code(&position), position.bytecode_offset());
        assert_eq!(found, ("picky", TrapCode::user(7), Some(0x20)));
        // SAFETY: it has no preconditions.
        unsafe { libc::_exit(42) }
    }
    let mut module = module();
    RUNTIME.set(Arc::clone(module.runtime())).unwrap();
    // SAFETY: the handler has the type that the flag asks for.
    unsafe {
        let (sa_sigaction, sa_flags) = (handle as *const () as usize, libc::SA_SIGINFO);
        let mut action: libc::sigaction = std::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (sa_sigaction, sa_flags);
        libc::sigaction(libc::SIGILL, &raw const action, ptr::null_mut());
    }
    let picky = finalized(&mut module, "picky", TRAPS);
    call(&module, picky, 1);
}

fn a_panic_unwinds_through_the_code() -> Outcome {
    run(&mut subject("panics")).assert_status(0);
    Ok(())
}

fn panics() {
    extern "C-unwind" fn throw(value: i64) -> i64 {
        panic::resume_unwind(Box::new(value))
    }
    let mut builder = observed_by(Tools::new().unwinder(true));
    builder.symbol("throw", throw as *const u8);
    let mut module = JitModule::new(builder).unwrap();
    declare(&mut module, "throw", Linkage::Import, "(i64) -> i64");
    let inner = declare(&mut module, "inner", Linkage::Local, "(i64) -> i64");
    module.make_replaceable(inner).unwrap();
    let outer = define(&mut module, "outer", &calls("inner"));
    for version in 0..emulator::rounds(200) as i64 {
        finalized(&mut module, "inner", &calls("throw"));
        let thrown = panic::catch_unwind(panic::AssertUnwindSafe(|| call(&module, outer, version)));
        assert_eq!(thrown.unwrap_err().downcast_ref(), Some(&version));
    }
}

fn gdb_shows_the_functions_in_a_backtrace() -> Outcome {
    let mut gdb = GDB.command()?;
    gdb.args(["-nx", "-batch", "--readnever", "-ex", "run", "-ex", "bt 3", "--args"]);
    let subject = subject("crashes");
    let said = run(gdb.arg(subject.get_program()).args(subject.get_args())).stdout;
    let frames = Vec::from_iter(said.lines().filter(|line| line.starts_with('#')));
    let names = ["in picky ()", "in outer ()", "::jit::run"];
    assert!(
        frames.len() == 3 && frames.iter().zip(names).all(|(it, name)| it.contains(name)),
        "{said}"
    );
    Ok(())
}

fn crashes() {
    let mut module = JitModule::new(observed_by(Tools::new().gdb(true))).unwrap();
    define(&mut module, "picky", TRAPS);
    let outer = finalized(&mut module, "outer", &calls("picky"));
    call(&module, outer, 1);
}

fn perf_names_the_hot_function() -> Outcome {
    let profiler = Profiler::new()?;
    stdout_of(&mut profiler.record(&subject("spins"))?);
    let report = profiler.report()?;
    assert!(report.contains("count_down"), "{report}");
    Ok(())
}

fn spins() {
    let mut module = JitModule::new(observed_by(Tools::new().jitdump(true))).unwrap();
    let text = "(i64) -> i64 { block0(v0: i64): v1 = iconst.i64 1  jump block1(v0)
        block1(v2: i64): v3 = isub v2, v1  brif v3, block1(v3), block2
        block2: return v3 }";
    let (count_down, start) = (finalized(&mut module, "count_down", text), Instant::now());
    while start.elapsed() < Duration::from_millis(200) {
        assert_eq!(call(&module, count_down, 100_000_000), 0);
    }
}

fn reused_memory_runs_its_new_code_under_valgrind() -> Outcome {
    sanitizer::rule_out("to run under another tool")?;
    let mut valgrind = VALGRIND.command()?;
    valgrind.args(["--quiet", "--tool=none"]).arg(env::current_exe().unwrap());
    run(valgrind.args([AS_SUBJECT, "reuses"])).assert_status(0);
    Ok(())
}

fn reuses() {
    let mut module = module();
    // It keeps the heap from unmapping the chunk, which Valgrind would notice by itself.
    finalized(&mut module, "stays", &adds(0));
    let addresses = [1, 2, 3, 4].map(|amount| {
        let function = finalized(&mut module, &format!("add{amount}"), &adds(amount));
        assert_eq!(call(&module, function, 0), amount);
        let address = module.get_finalized_function(function);
        free(&mut module, function);
        module.runtime().reclaim();
        module.runtime().heap().trim().unwrap();
        address
    });
    assert_eq!(addresses, [addresses[0]; 4]);
}
