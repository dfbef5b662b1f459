//! What the runtime is told about Cranelift's code.

use cranelift_codegen::Context;
use cranelift_codegen::ir::{TrapCode, UserExternalName};
use cranelift_module::{Linkage, Module};
use jitport::Addr;
use jitport::runtime::{FrameState, Key, Runtime, RuntimeError};
use jitport_cranelift::{CompiledFunction, JitError, JitModule, trap_code};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::tests;

use crate::ir::{adds, calls, declare, define, parse};
use crate::jit::{builder, call, finalized, module, run};

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        a_collector_finds_and_moves_what_a_stack_map_lists,
        a_function_from_another_thread_keeps_its_traps_locations_and_stack_maps,
        a_compiled_function_has_its_symbols_and_inlined_frames,
        a_broken_assumption_comes_back_as_the_runtime_tells_it,
    ]
}

fn a_collector_finds_and_moves_what_a_stack_map_lists() -> Outcome {
    extern "C" fn collect(runtime: &Runtime, return_address: Addr, stack: *mut u8) {
        let lookup = runtime.lookup();
        let call = lookup.returning_to(return_address).unwrap();
        assert_eq!((call.function().name(), call.bytecode_offset()), ("mutator", Some(0x77)));
        for &slot in call.safepoint().unwrap() {
            assert!(slot < call.function().frame_size());
            // SAFETY: the map says that a word is there.
            unsafe { *stack.add(slot as usize).cast::<i64>() *= 2 };
        }
    }
    let mut builder = builder(&[("preserve_frame_pointers", "true")]);
    builder.symbol("collect", collect as *const u8);
    let mut module = JitModule::new(builder).unwrap();
    declare(&mut module, "collect", Linkage::Import, "(i64, i64, i64)");
    // The caller's stack pointer lies just above the saved frame pointer and return address.
    let allocate = "(i64) { fn0 = @collect(i64, i64, i64)
        block0(v0: i64): v1 = get_return_address.i64  v2 = get_frame_pointer.i64
            v3 = iconst.i64 16  v4 = iadd v2, v3  call fn0(v0, v1, v4)  return }";
    define(&mut module, "allocate", allocate);
    let mutator = "(i64) -> i64 { ss0 = explicit_slot 24, align = 8  fn0 = @allocate(i64)
        block0(v0: i64):
            v1 = stack_addr.i64 ss0
            v2 = iconst.i64 1  v3 = iconst.i64 10  v4 = iconst.i64 100
            store v2, v1  store v3, v1+8  store v4, v1+16
            @0077 call fn0(v0), stack_map=[i64 @ ss0+0, i64 @ ss0+16]
            v5 = load.i64 v1  v6 = load.i64 v1+8  v7 = load.i64 v1+16
            v8 = iadd v5, v6  v9 = iadd v8, v7  return v9 }";
    let mutator = finalized(&mut module, "mutator", mutator);
    assert_eq!(call(&module, mutator, Addr::from_ptr(&**module.runtime()).get() as i64), 212);
    Ok(())
}

fn a_function_from_another_thread_keeps_its_traps_locations_and_stack_maps() -> Outcome {
    let mut module = module();
    define(&mut module, "callee", &adds(1));
    let text = "(i64) -> i64 { ss0 = explicit_slot 8  fn0 = colocated @callee(i64) -> i64
        block0(v0: i64):
            @0010 trapz v0, user6
            @0020 v1 = call fn0(v0), stack_map=[i64 @ ss0+0]
            return v1 }";
    let id = declare(&mut module, "far", Linkage::Local, "(i64) -> i64");
    let mut context = Context::for_function(parse(&module, text));
    let error = module.define_compiled_function(id, &context).unwrap_err().to_string();
    assert!(error.ends_with("far has not been compiled"), "{error}");

    let isa = module.isa();
    let compile = || _ = context.compile(isa, &mut Default::default()).unwrap();
    std::thread::scope(|scope| drop(scope.spawn(compile)));
    module.define_compiled_function(id, &context).unwrap();
    module.finalize_definitions().unwrap();
    assert_eq!(call(&module, id, 1), 2);

    let (lookup, start) = (module.runtime().lookup(), module.get_finalized_function(id));
    let code = lookup.at(Addr::from_ptr(start)).unwrap().function().code();
    let positions = (code.start().get()..code.end().get()).map(|addr| lookup.at(Addr::new(addr)));
    let positions = Vec::from_iter(positions.map(Option::unwrap));
    let traps = positions.iter().filter_map(|it| Some((trap_code(it)?, it.bytecode_offset())));
    assert_eq!(Vec::from_iter(traps), [(TrapCode::unwrap_user(6), Some(0x10))]);
    let maps =
        positions.iter().filter_map(|it| Some((it.safepoint()?.len(), it.bytecode_offset())));
    assert_eq!(Vec::from_iter(maps), [(1, Some(0x20))]);
    Ok(())
}

fn a_compiled_function_has_its_symbols_and_inlined_frames() -> Outcome {
    extern "C" fn negate(value: i64) -> i64 {
        -value
    }
    let (module, callee) = (module(), Key::new(9).unwrap());
    let text = calls("x").replace("@x", "u0:5").replace("v1 = call", "@0003 v1 = call");
    let compile = || {
        let mut context = Context::for_function(parse(&module, &text));
        CompiledFunction::new(module.runtime(), module.isa(), &mut context).unwrap()
    };
    let runtime = module.runtime();
    let error = compile().publish(runtime.builder("f").unwrap()).unwrap_err();
    assert_eq!(error.to_string(), "the function refers to u0:5, which is not defined");

    let mut builder = runtime.builder("f").unwrap();
    let inlined = builder.inline(FrameState::OUTERMOST, 70, callee).unwrap();
    let function = compile()
        .symbol(UserExternalName::new(0, 5), Addr::from_ptr(negate as *const ()))
        .locations(move |source| (inlined, source.bits() * 10))
        .publish(builder)
        .unwrap();
    // SAFETY: that is its type, and it is held.
    assert_eq!(run(unsafe { function.entry() }, 4), -4);

    let (lookup, code) = (runtime.lookup(), function.code());
    let frames = |addr| {
        let frames = lookup.at(Addr::new(addr)).unwrap().frames();
        Vec::from_iter(frames.map(|frame| (frame.function, frame.bytecode_offset)))
    };
    let mut stretches = Vec::from_iter((code.start().get()..code.end().get()).map(frames));
    stretches.dedup();
    assert_eq!(stretches, [vec![], vec![(Some(callee), 30), (None, 70)], vec![]]);
    Ok(())
}

fn a_broken_assumption_comes_back_as_the_runtime_tells_it() -> Outcome {
    let module = module();
    let runtime = module.runtime();
    let (assumption, mut builder) = (runtime.assumption().unwrap(), runtime.builder("f").unwrap());
    builder.assume(&assumption).unwrap();
    let mut context = Context::for_function(parse(&module, &adds(1)));
    let compiled = CompiledFunction::new(runtime, module.isa(), &mut context).unwrap();
    assumption.invalidate();
    assert!(matches!(
        compiled.publish(builder),
        Err(JitError::Runtime(RuntimeError::AssumptionBroken))
    ));
    assert_eq!(runtime.heap().stats().blocks, 0);
    Ok(())
}
