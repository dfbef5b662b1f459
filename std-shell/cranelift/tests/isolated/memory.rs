//! Native helpers, shared buffers, and how much room code takes.

use std::collections::HashSet;
use std::fs;
use std::process::Stdio;

use cranelift_module::{DataDescription, Linkage, Module};
use jitport::Cause;
use jitport::controller::{ControllerError, InputBuffer, Launcher, Options, SharedBuffer};
use jitport_cranelift::IsolatedModule;
use jitport_tests::emulator::{own_executor, rule_out};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::{sanitizer, tests, tools};

use crate::common::{
    DIVIDES, LOADS, call, crash, crashed, end_executor, finalized, gate, mapped_ranges, module,
    process_id,
};
use crate::ir::{calls, declare, define, define_bytes};

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        a_native_helper_runs_in_the_executor_and_in_the_next,
        a_helper_that_the_executor_cannot_have_is_refused,
        buffers_are_used_in_place_and_outlive_the_executor,
        an_access_beside_a_buffer_fails_its_call,
        a_buffers_guards_go_with_it,
        pages_that_are_read_from_a_buffer_count_against_the_memory_limit,
        llvms_executor_refuses_a_buffer,
        what_a_dropped_call_may_use_stays_until_it_has_ended,
        a_plan_cache_takes_few_mappings_and_little_memory,
        freeing_gives_the_memory_back,
    ]
}

extern "C" fn own_process_id(offset: i64) -> i64 {
    i64::from(std::process::id()) + offset
}

/// A module whose `user` calls `helper`, and is not finalized.
fn importing(launcher: Launcher, helper: *const u8) -> (IsolatedModule, cranelift_module::FuncId) {
    let mut module = IsolatedModule::new(launcher).unwrap();
    module.symbol("helper", helper);
    declare(&mut module, "helper", Linkage::Import, "(i64) -> i64");
    let user = define(&mut module, "user", &calls("helper"));
    (module, user)
}

fn a_native_helper_runs_in_the_executor_and_in_the_next() -> Outcome {
    rule_out("to be its own executor")?;
    let (mut module, user) = importing(Launcher::this_program(), own_process_id as *const u8);
    module.finalize_definitions().unwrap();
    for _ in 0..2 {
        assert_eq!(call(&module, user, 1), i64::from(process_id(&module)) + 1);
        end_executor(&module);
    }
    Ok(())
}

fn a_helper_that_the_executor_cannot_have_is_refused() -> Outcome {
    let refusal = |launcher, helper| {
        importing(launcher, helper).0.finalize_definitions().unwrap_err().to_string()
    };
    let error = refusal(own_executor(), &*Box::new(0u8));
    assert!(error.contains("is not code or a constant of this program"), "{error}");
    let error = refusal(Launcher::new(tools::LLVM_EXECUTOR.find()?), own_process_id as *const u8);
    assert!(error.contains("cannot import helper: the executor does not support"), "{error}");
    Ok(())
}

fn buffers_are_used_in_place_and_outlive_the_executor() -> Outcome {
    const LAST: usize = (8 << 20) - 8;
    let mut module = module();
    let text = "(i64, i64) { block0(v0: i64, v1: i64): v2 = load.i64 v0  store v2, v1  return }";
    let copy = finalized(&mut module, "copy", text);
    let (mut input, output) = (InputBuffer::new(LAST + 8).unwrap(), SharedBuffer::new(8).unwrap());
    for round in 1..3 {
        let executor = module.executor().unwrap();
        let mappings = [input.share(&executor).unwrap(), output.share(&executor).unwrap()];
        let [from, to] = mappings.each_ref().map(|it| it.addr().unwrap().get() as i64);
        input[LAST..].fill(round);
        module.call(copy, &[(from + LAST as i64).into(), to.into()]).unwrap();
        let mut copied = [0; 8];
        output.read(0, &mut copied);
        assert_eq!(copied, [round; 8]);

        assert!(!crashed(module.call(copy, &[to.into(), from.into()])).is_fatal());
        assert_eq!(input[..8], [0; 8]);
        end_executor(&module);
    }
    Ok(())
}

fn an_access_beside_a_buffer_fails_its_call() -> Outcome {
    let mut module = module();
    let text = "(i64) -> i64 { block0(v0: i64): istore8 v0, v0  return v0 }";
    let stores = finalized(&mut module, "stores", text);
    let executor = module.executor().unwrap();
    let page = executor.page_size() as i64;
    for (len, mapped) in [(page, page), (page + 1, 2 * page), (0, page)] {
        let share = |_| SharedBuffer::new(len as usize).unwrap().share(&executor).unwrap();
        for mapping in &Vec::from_iter((0..8).map(share)) {
            let start = mapping.addr().unwrap().get() as i64;
            for inside in [start, start + mapped - 1] {
                assert_eq!(call(&module, stores, inside), inside);
            }
            for outside in [start - page, start - 1, start + mapped, start + mapped + page - 1] {
                assert!(!crash(&module, stores, outside).is_fatal());
            }
        }
    }
    Ok(())
}

fn a_buffers_guards_go_with_it() -> Outcome {
    rule_out("a true list of its mappings")?;
    sanitizer::rule_out("its addresses to stay unused")?;
    let (module, buffer) = (module(), SharedBuffer::new(1).unwrap());
    let executor = module.executor().unwrap();
    let (mapping, page) = (buffer.share(&executor).unwrap(), executor.page_size());
    let start = mapping.addr().unwrap().get();
    let are_mapped = || {
        let ranges = mapped_ranges(&module);
        [start - page, start, start + page].map(|at| ranges.iter().any(|it| it.contains(&at)))
    };
    assert_eq!(are_mapped(), [true; 3]);
    drop(mapping);
    while are_mapped()[1] {
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    assert_eq!(are_mapped(), [false; 3]);
    Ok(())
}

fn pages_that_are_read_from_a_buffer_count_against_the_memory_limit() -> Outcome {
    const LIMIT: usize = 64 << 20;
    rule_out("a true count of its memory")?;
    sanitizer::rule_out("a true count of its memory")?;
    let launcher = own_executor().options(Options::new().max_memory(LIMIT as u64));
    let mut module = IsolatedModule::new(launcher).unwrap();
    let text = "(i64, i64) { block0(v0: i64, v1: i64): jump block1(v0)
        block1(v2: i64):
            v3 = atomic_load.i64 v2  v4 = iconst.i64 4096  v5 = iadd v2, v4
            v6 = icmp ult v5, v1  v7 = select v6, v5, v0  jump block1(v7) }";
    let scans = finalized(&mut module, "scans", text);
    let mapping = InputBuffer::new(LIMIT).unwrap().share(&module.executor().unwrap()).unwrap();
    let start = mapping.addr().unwrap().get() as i64;
    let crash = crashed(module.call(scans, &[start.into(), (start + LIMIT as i64).into()]));
    assert!(matches!(crash.cause(), Some(Cause::MemoryLimit(_))), "{crash}");
    Ok(())
}

fn llvms_executor_refuses_a_buffer() -> Outcome {
    let launcher = Launcher::new(tools::LLVM_EXECUTOR.find()?);
    let executor = launcher.configure(|it| _ = it.stderr(Stdio::null())).spawn().unwrap();
    let refusal = SharedBuffer::new(8).unwrap().share(&executor);
    assert!(matches!(refusal, Err(ControllerError::Unsupported(_))), "{refusal:?}");
    Ok(())
}

fn what_a_dropped_call_may_use_stays_until_it_has_ended() -> Outcome {
    let mut module = module();
    let gate = gate(&mut module);
    let data = define_bytes(&mut module, "data", true, &[3; 1 << 16]);
    let (waits, loads) =
        (finalized(&mut module, "waits", &calls("gate")), finalized(&mut module, "loads", LOADS));
    let mapping = SharedBuffer::new(8).unwrap().share(&module.executor().unwrap()).unwrap();
    let addrs = [mapping.addr().unwrap(), module.data_span(data).unwrap().start()];
    let are_mapped = |module: &IsolatedModule| {
        addrs.map(|addr| module.call(loads, &[(addr.get() as i64).into()]).is_ok())
    };

    let dropped = module.function(waits).unwrap().start(&[0i64.into()]).unwrap();
    gate.arrivals.recv().unwrap();
    drop((dropped, mapping));
    module.free_data(data).unwrap();
    assert!((0..100).all(|_| are_mapped(&module) == [true; 2]));
    drop(gate);
    while are_mapped(&module) != [false; 2] {
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    Ok(())
}

/// A query is a function and 8 writable bytes. `JITPORT_QUERIES` asks for another number of them.
fn a_plan_cache_takes_few_mappings_and_little_memory() -> Outcome {
    rule_out("a true count of its memory")?;
    sanitizer::rule_out("a true count of its memory")?;
    let queries = std::env::var("JITPORT_QUERIES").map_or(5000, |it| it.parse().unwrap());
    let mut module = module();
    let first = finalized(&mut module, "first", DIVIDES);
    let signature = module.declarations().get_function_decl(first).signature.clone();
    let mut compiled = cranelift_codegen::Context::for_function(crate::ir::parse(&module, DIVIDES));
    let code = compiled.compile(module.isa(), &mut Default::default()).unwrap().code_buffer();
    let usage = |module: &IsolatedModule| {
        let read =
            |file| fs::read_to_string(format!("/proc/{}/{file}", process_id(module))).unwrap();
        let rollup = read("smaps_rollup");
        let kib = |name| -> usize {
            rollup.split(name).nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
        };
        (read("maps").lines().count(), (kib("Pss_Anon:") + kib("Pss_Shmem:")) * 1024)
    };
    let (mut zeros, mut last, before) = (DataDescription::new(), first, usage(&module));
    zeros.define_zeroinit(8);
    for _ in 0..queries {
        last = module.declare_anonymous_function(&signature).unwrap();
        module.define_function_bytes(last, 16, code, &[]).unwrap();
        let data = module.declare_anonymous_data(true, false).unwrap();
        module.define_data(data, &zeros).unwrap();
        module.finalize_definitions().unwrap();
    }
    let after = usage(&module);
    assert!(after.0 < before.0 + 100, "{before:?} to {after:?}");
    assert!(after.1 < before.1 + (2 << 20) + queries * 256, "{before:?} to {after:?}");
    assert_eq!([call(&module, first, 4), call(&module, last, 5)], [25, 20]);
    assert!(!crash(&module, first, 0).is_fatal());
    Ok(())
}

/// An address is used again only if its block was freed, and these go only as a whole cycle.
fn freeing_gives_the_memory_back() -> Outcome {
    const ROUNDS: usize = 1000;
    let (mut module, mut code, mut data) = (module(), HashSet::new(), HashSet::new());
    let function = declare(&mut module, "function", Linkage::Local, "()");
    let cycle = [(); 2].map(|()| module.declare_anonymous_data(true, false).unwrap());
    for _ in 0..ROUNDS {
        module.define_function_bytes(function, 16, &[0; 16], &[]).unwrap();
        for (id, other) in [(cycle[0], cycle[1]), (cycle[1], cycle[0])] {
            let mut pointers = DataDescription::new();
            pointers.define_zeroinit(16);
            let function = module.declare_func_in_data(function, &mut pointers);
            let other = module.declare_data_in_data(other, &mut pointers);
            pointers.write_function_addr(0, function);
            pointers.write_data_addr(8, other, 0);
            module.define_data(id, &pointers).unwrap();
        }
        module.finalize_definitions().unwrap();
        let last_owner = module.data(cycle[0]).unwrap();
        module.free_function(function).unwrap();
        cycle.into_iter().for_each(|id| module.free_data(id).unwrap());
        code.insert(last_owner.read(0..8).unwrap());
        data.insert(last_owner.read(8..16).unwrap());
    }
    assert!(code.len().max(data.len()) < ROUNDS * 3 / 4, "{} and {}", code.len(), data.len());
    Ok(())
}
