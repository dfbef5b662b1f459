//! Each way in which Cranelift's code faults.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{env, thread};

use cranelift_codegen::Context;
use cranelift_codegen::ir::{SourceLoc, TrapCode};
use cranelift_module::{Linkage, Module};
use jitport::runtime::Runtime;
use jitport_cranelift::{CompiledFunction, JitModule, TrapKind, catch_traps};
use jitport_tests::harness::Outcome;
use jitport_tests::{cases, emulator, process, sanitizer};

use crate::{Function, builder, callers, calls, ir, module, module_with_its_own_runtime};

cases![
    each_kind_of_trap_has_its_code_and_location,
    callers_have_their_names_and_locations,
    callers_are_found_across_the_host_and_other_runtimes,
    small_and_large_frames_overflow,
    an_unmarked_fault_is_not_caught,
    a_function_without_a_module_is_caught_even_after_its_runtime,
    a_function_that_was_freed_meanwhile_is_named_and_then_reclaimed,
    threads_trap_while_runtimes_come_and_go,
];

const DIVIDE: &str = "block0(v0: i64, v1: i64): @002a v2 = sdiv v0, v1  return v2";

fn each_kind_of_trap_has_its_code_and_location() -> Outcome {
    let module = &mut module();
    let user = TrapCode::user(7).unwrap();
    let convert = "v3 = bitcast.f64 v0  @002a v2 = fcvt_to_sint.i64 v3";
    for (index, (instructions, [first, second], code)) in [
        ("@002a v2 = udiv v0, v1", [1, 0], TrapCode::INTEGER_DIVISION_BY_ZERO),
        ("@002a v2 = srem v0, v1", [1, 0], TrapCode::INTEGER_DIVISION_BY_ZERO),
        ("@002a v2 = sdiv v0, v1", [i64::MIN, -1], TrapCode::INTEGER_OVERFLOW),
        (convert, [-1, 0], TrapCode::BAD_CONVERSION_TO_INTEGER),
        ("@002a v2 = uadd_overflow_trap v0, v1, user7", [-1, 1], user),
        ("@002a trapz v0, user7  v2 = iadd v0, v1", [0, 0], user),
        ("@002a v2 = load.i64 v0", [8, 0], TrapCode::HEAP_OUT_OF_BOUNDS),
        ("@002a v2 = load.i64 v0", [i64::MIN + (1 << 50), 0], TrapCode::HEAP_OUT_OF_BOUNDS),
        ("@002a store user7 v1, v0  v2 = iadd v0, v1", [8, 0], user),
    ]
    .into_iter()
    .enumerate()
    {
        let (name, body) =
            (format!("f{index}"), format!("block0(v0: i64, v1: i64): {instructions}  return v2"));
        let trap = Function::new(module, &name, &body).call(first, second).unwrap_err();
        let expected = (Some(code), &name, Some(SourceLoc::new(0x2a)));
        assert_eq!((trap.code, &trap.function, trap.source), expected, "{instructions}");
        assert_eq!((callers(&trap), trap.skipped_host_frames), (vec![], Some(false)));
    }
    Ok(())
}

fn callers_have_their_names_and_locations() -> Outcome {
    let module = &mut module();
    Function::new(module, "divide", DIVIDE);
    Function::new(module, "average", &calls("divide", 1));
    let report = Function::new(module, "report", &calls("average", 2));
    let trap = report.call(84, 0).unwrap_err();
    assert_eq!(callers(&trap), [("average", Some(1)), ("report", Some(2))]);
    assert_eq!(trap.to_string(), "trap int_divz in divide at @002a, called from average");
    assert_eq!(report.call(84, 2), Ok(42));

    let load =
        Function::new(module, "a\nb", "block0(v0: i64, v1: i64): v2 = load.i64 v0  return v2");
    let text = load.call(16, 0).unwrap_err().to_string();
    assert_eq!(text, r"trap heap_oob (bad access to 0x10) in a\nb");
    Ok(())
}

fn callers_are_found_across_the_host_and_other_runtimes() -> Outcome {
    extern "C" fn host(divide: unsafe extern "C" fn(i64, i64) -> i64, nests: i64) -> i64 {
        // SAFETY: it is the function below, and this frame has nothing to drop.
        unsafe {
            match nests {
                0 => std::hint::black_box(divide(1, 0)),
                _ => catch_traps(|| divide(1, 0)).unwrap_or(-1),
            }
        }
    }
    let divide =
        Function::new(&mut module_with_its_own_runtime(), "divide", DIVIDE).0 as usize as i64;
    let mut builder = builder();
    builder.symbol("host", host as *const u8);
    let module = &mut JitModule::new(builder).unwrap();
    ir::declare(module, "host", Linkage::Import, "(i64, i64) -> i64");
    let outer = Function::new(module, "outer", &calls("host", 3));

    let trap = outer.call(divide, 0).unwrap_err();
    assert_eq!((&*trap.function, callers(&trap)), ("divide", vec![("outer", Some(3))]));
    assert_eq!(trap.skipped_host_frames, Some(true));
    assert_eq!(outer.call(divide, 1), Ok(-1));
    Ok(())
}

fn small_and_large_frames_overflow() -> Outcome {
    let module = &mut module();
    for len in [8, 10_000, 100_000, 3_000_000] {
        let name = format!("frame{len}");
        ir::declare(module, &name, Linkage::Local, "(i64, i64) -> i64");
        let body = format!(
            "ss0 = explicit_slot {len}  fn0 = colocated @{name}(i64, i64) -> i64
             block0(v0: i64, v1: i64): v2 = stack_addr.i64 ss0  store v1, v0
                 v3 = call fn0(v2, v1)  return v3"
        );
        let recurse = Function::new(module, &name, &body);
        let overflow = move || {
            let mut word = 0i64;
            let trap = recurse.call(&raw mut word as i64, 5).unwrap_err();
            assert_eq!(
                (trap.kind, trap.code, &trap.function),
                (TrapKind::StackOverflow, None, &name)
            );
            assert!(trap.callers.iter().all(|caller| caller.function == name));
        };
        overflow();
        thread::Builder::new().stack_size(256 << 10).spawn(overflow).unwrap().join().unwrap();
    }
    Ok(())
}

fn an_unmarked_fault_is_not_caught() -> Outcome {
    sanitizer::rule_out("the default action")?;
    if env::var_os("IS_CHILD").is_some() {
        let body = "block0(v0: i64, v1: i64): v2 = load.i64 notrap v0  return v2";
        panic!("{:?}", Function::new(&mut module(), "load", body).call(8, 0));
    }
    let mut child = emulator::this_program();
    let status = process::run(child.args(env::args().skip(1)).env("IS_CHILD", "1")).status;
    assert_eq!(std::os::unix::process::ExitStatusExt::signal(&status), Some(libc::SIGSEGV));
    Ok(())
}

fn a_function_without_a_module_is_caught_even_after_its_runtime() -> Outcome {
    let (runtime, module) = (Runtime::new(()).unwrap(), module());
    let function = ir::parse(&module, &format!("(i64, i64) -> i64 {{ {DIVIDE} }}"));
    let compiled =
        CompiledFunction::new(&runtime, module.isa(), &mut Context::for_function(function));
    let held = compiled.unwrap().publish(runtime.builder("alone").unwrap()).unwrap();
    // SAFETY: that is its signature, and it is held.
    let trap = || Function(unsafe { held.entry() }).call(1, 0).unwrap_err().to_string();
    assert_eq!(trap(), "trap int_divz in alone at @002a");
    drop(runtime);
    let _next = Runtime::new(()).unwrap();
    assert_eq!(trap(), "trap int_divz in alone at @002a");
    Ok(())
}

fn a_function_that_was_freed_meanwhile_is_named_and_then_reclaimed() -> Outcome {
    let module = &mut module_with_its_own_runtime();
    let (divide, runtime) = (Function::new(module, "divide", DIVIDE), module.runtime().clone());
    let id = ir::declare(module, "divide", Linkage::Local, "(i64, i64) -> i64");
    // SAFETY: it runs under a guard from before it was freed, and only that guard is skipped.
    let outcome = unsafe {
        catch_traps(|| {
            let _guard = runtime.enter().unwrap();
            module.free_function(id).unwrap();
            assert_ne!(runtime.reclaim().bytes, 0);
            divide.0(1, 0)
        })
    };
    assert_eq!(outcome.unwrap_err().function, "divide");
    assert_eq!((runtime.reclaim().bytes, runtime.heap().stats().blocks), (0, 0));
    Ok(())
}

fn threads_trap_while_runtimes_come_and_go() -> Outcome {
    let (divide, is_done) =
        (Function::new(&mut module(), "lasting", DIVIDE), AtomicBool::new(false));
    let come_and_go = |name| {
        for _ in 0..emulator::rounds(50) {
            let mut module = module_with_its_own_runtime();
            let trap = Function::new(&mut module, name, DIVIDE).call(1, 0).unwrap_err();
            assert_eq!(trap.function, name);
            // SAFETY: nothing calls it any more.
            unsafe { module.free_memory() };
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                assert_eq!(divide.call(1, 0).unwrap_err().function, "lasting");
            }
        });
        let ends =
            ["one", "two"].map(|name| scope.spawn(move || come_and_go(name))).map(|it| it.join());
        is_done.store(true, Relaxed);
        assert!(ends.iter().all(Result::is_ok));
    });
    Ok(())
}
