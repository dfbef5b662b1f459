//! The module whose code runs in an executor.

use std::sync::{Arc, OnceLock, Weak};
use std::thread;
use std::time::Duration;

use cranelift_codegen::Context;
use cranelift_codegen::data_value::DataValue;
use cranelift_codegen::ir::{SourceLoc, TrapCode};
use cranelift_module::{DataDescription, FuncId, Linkage, Module};
use jitport::controller::{self, Launcher, Options};
use jitport::{Addr, Cause, Span};
use jitport_cranelift::{IsolatedModule, JitError};
use jitport_tests::emulator::{own_executor, rounds, rule_out};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::sanitizer;
use jitport_tests::tests;
use jitport_tests::tools;
use jitport_tests::workshop::Workshop;

use crate::common::{
    DIVIDES, FAULTS, SPINS, call, crash, crashed, end_executor, finalized, module, process_id,
    quiet_module, try_call,
};
use crate::ir::{accumulates, adds, calls, declare, define, define_bytes, define_words, parse};

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        a_trap_fails_its_call_and_leaves_the_executor_and_its_data,
        a_fault_in_the_c_library_names_the_function_that_called_it,
        a_timeout_and_an_endless_recursion_name_their_function,
        an_interrupt_ends_a_call_and_not_the_module,
        a_host_function_takes_and_returns_values_and_reads_memory,
        a_host_function_that_fails_fails_only_its_call,
        a_host_function_may_call_the_module,
        threads_call_at_once_and_all_recover,
        freed_code_stays_for_its_callers_also_after_a_crash,
        most_of_a_huge_batch_is_freed_before_it_is_finalized,
        data_is_aligned_protected_and_relocated,
        zeros_take_no_memory_whatever_is_loaded_with_them,
        an_executor_that_ends_between_calls_fails_one_use,
        every_calling_convention_can_be_called_and_call_back,
        an_unresolved_name_loses_nothing,
        wrong_calls_are_errors_that_leave_the_executor_alone,
        a_library_is_opened_again_after_a_crash,
        llvms_executor_serves_too,
    ]
}

fn a_trap_fails_its_call_and_leaves_the_executor_and_its_data() -> Outcome {
    let mut module = module();
    define_bytes(&mut module, "total", true, &5i64.to_ne_bytes());
    let add = finalized(&mut module, "add", &accumulates("total"));
    finalized(&mut module, "divide", DIVIDES);
    finalized(&mut module, "middle", &calls("divide"));
    let outer = finalized(&mut module, "outer", &calls("middle"));
    for total in 6..9 {
        assert_eq!(call(&module, add, 1), total);
        assert_eq!(call(&module, outer, 4), 25);

        let (before, crash) = (process_id(&module), crash(&module, outer, 0));
        assert_eq!(crash.to_string(), "trap int_divz in divide at @002a, called from middle");
        assert_eq!(crash.callers, ["middle", "outer"]);
        assert_eq!(crash.trap, Some(TrapCode::INTEGER_DIVISION_BY_ZERO));
        assert_eq!(crash.source, Some(SourceLoc::new(0x2a)));
        assert_eq!((crash.is_fatal(), process_id(&module)), (false, before));
    }
    Ok(())
}

fn a_fault_in_the_c_library_names_the_function_that_called_it() -> Outcome {
    let mut module = module();
    declare(&mut module, "strlen", Linkage::Import, "(i64) -> i64");
    finalized(&mut module, "measure", &calls("strlen"));
    let outer = finalized(&mut module, "outer", &calls("measure"));
    let crash = crash(&module, outer, 64);
    assert_eq!(crash.to_string(), "SIGSEGV at address 0x40 in measure, called from outer");
    assert!(crash.is_fatal());
    Ok(())
}

fn a_timeout_and_an_endless_recursion_name_their_function() -> Outcome {
    sanitizer::rule_out_thread("a signal to reach a loop at once")?;
    let limit = Duration::from_secs(1);
    let launcher = own_executor().options(Options::new().call_timeout(limit));
    let mut module = IsolatedModule::new(launcher).unwrap();
    define(&mut module, "spin", SPINS);
    let (waits, recurses) = (
        finalized(&mut module, "waits", &calls("spin")),
        finalized(&mut module, "recurses", &calls("recurses")),
    );
    let (before, timeout) = (process_id(&module), crash(&module, waits, 0));
    assert_eq!((timeout.cause(), &*timeout.function), (Some(Cause::CallTimeout(limit)), "spin"));
    let overflow = crash(&module, recurses, 0);
    assert!(matches!(overflow.cause(), Some(Cause::StackOverflow { .. })), "{overflow}");
    assert_eq!((overflow.trap, &*overflow.function), (None, "recurses"));
    assert_eq!(process_id(&module), before);
    Ok(())
}

fn an_interrupt_ends_a_call_and_not_the_module() -> Outcome {
    let mut module = quiet_module(own_executor());
    declare(&mut module, "stop", Linkage::Import, "(i64) -> i64");
    module.host_function("stop", |executor, args| {
        executor.interrupt();
        Ok(args.to_vec())
    });
    let (stops, increment) =
        (finalized(&mut module, "stops", &calls("stop")), finalized(&mut module, "inc", &adds(1)));
    assert_eq!(crash(&module, stops, 0).to_string(), "the executor was interrupted, in stops");
    assert_eq!(call(&module, increment, 1), 2);
    Ok(())
}

fn a_host_function_takes_and_returns_values_and_reads_memory() -> Outcome {
    let mut module = module();
    define_bytes(&mut module, "text", false, b"hello");
    declare(&mut module, "inspect", Linkage::Import, "(i64, f64, i32x4) -> i32x4, i8, f64");
    module.host_function("inspect", |executor, args| {
        let [DataValue::I64(addr), float, vector] = args else { panic!("{args:?}") };
        let bytes = executor.read(Span::new(Addr::new(*addr as u64), 5).unwrap())?;
        Ok(vec![vector.clone(), i8::from(bytes == b"hello").into(), float.clone()])
    });
    let text = "(f64, i32x4) -> i32x4, i8, f64 {
        gv0 = symbol @text
        fn0 = @inspect(i64, f64, i32x4) -> i32x4, i8, f64
        block0(v0: f64, v1: i32x4):
            v2 = symbol_value.i64 gv0  v3, v4, v5 = call fn0(v2, v0, v1)  return v3, v4, v5 }";
    let ask = finalized(&mut module, "ask", text);
    let (float, vector) = (DataValue::F64(1.5.into()), DataValue::V128(*b"0123456789abcdef"));
    for _ in 0..2 {
        let results = module.call(ask, &[float.clone(), vector.clone()]).unwrap();
        assert_eq!(results, [vector.clone(), 1i8.into(), float.clone()]);
        end_executor(&module);
    }
    Ok(())
}

fn a_host_function_that_fails_fails_only_its_call() -> Outcome {
    let mut module = module();
    declare(&mut module, "moody", Linkage::Import, "(i64) -> i64");
    module.host_function("moody", |_, args| match args {
        [DataValue::I64(0)] => Err("no\nway".into()),
        [DataValue::I64(1)] => Ok(vec![1i32.into()]),
        [DataValue::I64(2)] => std::panic::resume_unwind(Box::new(())),
        // The whole text is as long as results might be.
        [DataValue::I64(3)] => Err("".into()),
        [DataValue::I64(4)] => std::panic::resume_unwind(Box::new("no rows")),
        [DataValue::I64(5)] => std::panic::resume_unwind(Box::new(String::from("row\n5"))),
        _ => Ok(args.to_vec()),
    });
    let user = finalized(&mut module, "user", &calls("moody"));
    let before = process_id(&module);
    let faults = [
        "failed: no\\nway",
        "returned (i32) where the signature has (i64)",
        "panicked",
        "failed: ",
        "panicked: no rows",
        "panicked: row\\n5",
    ];
    for (argument, fault) in (0..).zip(faults) {
        let crash = crash(&module, user, argument);
        assert_eq!(crash.to_string(), format!("the host function moody {fault}, in user"));
        assert_eq!((call(&module, user, 9), process_id(&module)), (9, before));
    }
    Ok(())
}

fn a_host_function_may_call_the_module() -> Outcome {
    let (mut module, way_back) = (module(), Arc::new(OnceLock::<(Weak<IsolatedModule>, _)>::new()));
    declare(&mut module, "count", Linkage::Import, "(i64) -> i64");
    module.host_function("count", {
        let way_back = Arc::clone(&way_back);
        move |_, args| {
            let ((module, function), &[DataValue::I64(left @ 1..)]) = (way_back.wait(), args)
            else {
                return Ok(vec![0i64.into()]);
            };
            Ok(vec![(left + try_call(&module.upgrade().unwrap(), *function, left - 1)?).into()])
        }
    });
    let sum = finalized(&mut module, "sum", &calls("count"));
    let module = Arc::new(module);
    way_back.set((Arc::downgrade(&module), sum)).unwrap();
    assert_eq!(call(&module, sum, 10), 55);
    Ok(())
}

fn threads_call_at_once_and_all_recover() -> Outcome {
    let mut module = module();
    let divide = finalized(&mut module, "divide", DIVIDES);
    let faults = finalized(&mut module, "faults", FAULTS);
    let work = |function, divisor, calls| {
        for _ in 0..calls {
            match try_call(&module, function, divisor) {
                Ok(quotient) => assert_eq!(quotient, 100 / divisor),
                Err(JitError::Crashed(crash)) => {
                    assert_eq!((divisor, crash.is_fatal()), (0, function == faults), "{crash}");
                }
                Err(JitError::Bystander(_)) => {}
                Err(other) => panic!("{other}"),
            }
        }
    };
    thread::scope(|scope| {
        let callers = [(faults, 0, 10), (divide, 0, 300), (divide, 2, 300), (divide, 5, 300)];
        for (function, divisor, calls) in callers {
            scope.spawn(move || work(function, divisor, rounds(calls)));
        }
    });
    assert_eq!(call(&module, divide, 10), 10);
    Ok(())
}

fn freed_code_stays_for_its_callers_also_after_a_crash() -> Outcome {
    let mut module = module();
    let step = finalized(&mut module, "step", &adds(1));
    let old_user = finalized(&mut module, "old_user", &calls("step"));
    module.free_function(step).unwrap();
    assert!(matches!(try_call(&module, step, 0), Err(JitError::Undefined(name)) if name == "step"));

    assert_eq!(finalized(&mut module, "step", &adds(2)), step);
    let new_user = finalized(&mut module, "new_user", &calls("step"));
    for _ in 0..2 {
        assert_eq!([step, old_user, new_user].map(|it| call(&module, it, 0)), [2, 1, 2]);
        end_executor(&module);
    }
    Ok(())
}

/// Searching the batch for each would take tens of billions of steps.
fn most_of_a_huge_batch_is_freed_before_it_is_finalized() -> Outcome {
    let mut module = module();
    let words = define_words(&mut module, rounds(300_000));
    let (kept, freed): (Vec<_>, _) = words.into_iter().enumerate().partition(|it| it.0 % 999 == 0);
    freed.into_iter().for_each(|(_, id)| module.free_data(id).unwrap());
    module.finalize_definitions().unwrap();
    for (index, id) in kept {
        let word = module.executor().unwrap().read(module.data_span(id).unwrap()).unwrap();
        assert_eq!(word, index.to_ne_bytes());
    }
    Ok(())
}

fn data_is_aligned_protected_and_relocated() -> Outcome {
    let mut module = module();
    let constant = define_bytes(&mut module, "constant", false, &[7; 8]);
    let empty = define_bytes(&mut module, "empty", true, &[]);
    let table = module.declare_data("table", Linkage::Local, true, false).unwrap();
    let mut data = DataDescription::new();
    data.define_zeroinit(1 << 28);
    data.set_align(1 << 20);
    let reference = module.declare_data_in_data(constant, &mut data);
    data.write_data_addr(8, reference, 3);
    module.define_data(table, &data).unwrap();
    let scribble = finalized(&mut module, "scribble", &accumulates("constant"));

    let [constant, empty, table] = [constant, empty, table].map(|it| module.data_span(it).unwrap());
    assert_eq!((table.start().get() % (1 << 20), table.len(), empty.len()), (0, 1 << 28, 0));
    let words = module.executor().unwrap().read(table.split_at(24).0).unwrap();
    assert_eq!(words, [0, constant.start().get() + 3, 0].map(u64::to_ne_bytes).concat());

    let crash = crash(&module, scribble, 1);
    let fault = format!("trap heap_oob (SIGSEGV at address {}) in scribble", constant.start());
    assert_eq!(crash.to_string(), fault);
    Ok(())
}

fn zeros_take_no_memory_whatever_is_loaded_with_them() -> Outcome {
    rule_out("a true count of its memory")?;
    sanitizer::rule_out("a true count of its memory")?;
    let launcher = own_executor().options(Options::new().max_memory(128 << 20));
    let mut module = IsolatedModule::new(launcher).unwrap();
    let mut adders = Vec::new();
    // Together they are more than the executor's heap could hold.
    for name in ["first", "second", "third"] {
        let mut zeros = DataDescription::new();
        zeros.define_zeroinit(1 << 29);
        let id = module.declare_data(name, Linkage::Local, true, false).unwrap();
        module.define_data(id, &zeros).unwrap();
        define_bytes(&mut module, &format!("after_{name}"), true, &[5; 1 << 16]);
        adders.push(define(&mut module, &format!("add_{name}"), &accumulates(name)));
    }
    module.finalize_definitions().unwrap();
    assert!(adders.into_iter().all(|add| call(&module, add, 1) == 1));
    Ok(())
}

fn an_executor_that_ends_between_calls_fails_one_use() -> Outcome {
    let mut module = quiet_module(own_executor());
    let total = define_bytes(&mut module, "total", false, &[7; 8]);
    module.finalize_definitions().unwrap();
    let read = |module: &IsolatedModule| {
        module.executor()?.read(module.data_span(total)?).map_err(JitError::from)
    };
    let uses: [&dyn Fn(&mut IsolatedModule) -> bool; 3] = [
        &|module| module.executor().is_ok(),
        &|module| module.data_span(total).is_ok(),
        &|module| module.finalize_definitions().is_ok(),
    ];
    for succeeds in uses {
        let executor = module.executor().unwrap();
        let ended = executor.run(executor.process().unwrap().lookup("abort").unwrap().unwrap());
        assert!(matches!(ended, Err(controller::ControllerError::Died(_))), "{ended:?}");
        assert!(!succeeds(&mut module));
        assert_eq!(read(&module).unwrap(), [7; 8]);
    }
    Ok(())
}

fn every_calling_convention_can_be_called_and_call_back() -> Outcome {
    let mut module = module();
    let (types, values) = ("i8 sext, f64, i128, i32x4, i16 uext, f32", "v0, v1, v2, v3, v4, v5");
    let (reversed, results) =
        ("f32, i16 uext, i32x4, i128, f64, i8 sext", "v6, v7, v8, v9, v10, v11");
    let args = [
        DataValue::I8(-1),
        DataValue::F64(1.5.into()),
        DataValue::I128(i128::MIN + 1),
        DataValue::V128(*b"0123456789abcdef"),
        DataValue::I16(-2),
        DataValue::F32(2.5.into()),
    ];
    let foreign = if cfg!(target_arch = "aarch64") { "apple_aarch64" } else { "windows_fastcall" };
    for convention in ["fast", "tail", "system_v", foreign] {
        let (host, signature) =
            (format!("host_{convention}"), format!("({types}) -> {reversed} {convention}"));
        module.host_function(&host, |_, args| Ok(args.iter().rev().cloned().collect()));
        declare(&mut module, &host, Linkage::Import, &signature);
        let text = format!(
            "{signature} {{ fn0 = @{host}{signature}
             block0(v0: i8, v1: f64, v2: i128, v3: i32x4, v4: i16, v5: f32):
                {results} = call fn0({values})  return {results} }}"
        );
        let function = finalized(&mut module, convention, &text);
        let results = module.call(function, &args).unwrap();
        assert!(results.iter().eq(args.iter().rev()), "{convention}: {results:?}");
    }
    Ok(())
}

fn an_unresolved_name_loses_nothing() -> Outcome {
    let mut module = module();
    declare(&mut module, "later", Linkage::Import, "(i64) -> i64");
    let user = define(&mut module, "user", &calls("later"));
    let error = module.finalize_definitions().unwrap_err().to_string();
    assert!(error.ends_with("user refers to later, which is not defined"), "{error}");
    assert!(matches!(try_call(&module, user, 0), Err(JitError::Undefined(_))));

    finalized(&mut module, "later", &adds(3));
    assert_eq!(call(&module, user, 1), 4);
    Ok(())
}

fn wrong_calls_are_errors_that_leave_the_executor_alone() -> Outcome {
    let mut module = module();
    let (increment, before) = (finalized(&mut module, "inc", &adds(1)), process_id(&module));
    let complaint = |args: &[DataValue]| module.call(increment, args).unwrap_err().to_string();
    assert_eq!(complaint(&[]), "inc is given () where the signature has (i64)");
    assert_eq!(complaint(&[1i32.into()]), "inc is given (i32) where the signature has (i64)");
    assert!(matches!(try_call(&module, FuncId::from_u32(9), 0), Err(JitError::Undefined(_))));
    assert!(matches!(module.free_function(FuncId::from_u32(9)), Err(JitError::Undefined(_))));

    let narrow = declare(&mut module, "narrow", Linkage::Local, "(i32) -> i32");
    let mut wide = Context::for_function(parse(&module, &adds(1)));
    let error = module.define_function(narrow, &mut wide).unwrap_err().to_string();
    assert!(error.contains("narrow is declared as `(i32) -> i32"), "{error}");
    assert_eq!(process_id(&module), before);
    Ok(())
}

fn a_library_is_opened_again_after_a_crash() -> Outcome {
    let (workshop, mut module) = (Workshop::new(), module());
    let source = workshop.write("triple.c", "long triple(long x) { return 3 * x; }");
    let library = workshop.compile(source, "so", ["-shared", "-fPIC"])?;
    assert!(matches!(module.open_library("absent.so"), Err(JitError::Executor(_))));
    module.open_library(library).unwrap();

    declare(&mut module, "triple", Linkage::Import, "(i64) -> i64");
    let user = finalized(&mut module, "user", &calls("triple"));
    end_executor(&module);
    assert_eq!(call(&module, user, 5), 15);
    Ok(())
}

fn llvms_executor_serves_too() -> Outcome {
    let program = tools::LLVM_EXECUTOR.find()?;
    let mut module = quiet_module(Launcher::new(program));
    finalized(&mut module, "divide", DIVIDES);
    let outer = finalized(&mut module, "outer", &calls("divide"));
    let crash = crash(&module, outer, 0);
    assert!(
        matches!(&crash.ending, controller::ControllerError::Died(death) if death.report.is_none())
    );
    assert_eq!((&*crash.function, call(&module, outer, 5)), ("outer", 20));

    // It can stop a call only by ending.
    let spin = finalized(&mut module, "spin", SPINS);
    let (spin, limit) = (module.function(spin).unwrap(), Duration::from_millis(10));
    let crash = crashed(spin.start(&[0i64.into()]).unwrap().timeout(limit).wait());
    assert_eq!((crash.cause(), crash.is_fatal()), (Some(Cause::CallTimeout(limit)), true));

    declare(&mut module, "host", Linkage::Import, "(i64) -> i64");
    module.host_function("host", |_, args| match args {
        [DataValue::I64(0)] => Err("zero".into()),
        _ => Ok(args.to_vec()),
    });
    let user = finalized(&mut module, "user", &calls("host"));
    assert_eq!(call(&module, user, 3), 3);
    let failure = crashed(try_call(&module, user, 0)).host_failure;
    assert_eq!(failure.unwrap(), "the host function host failed: zero");
    Ok(())
}
