//! The in-process module as a stand-in for cranelift-jit's.

use std::sync::Arc;

use cranelift_codegen::binemit::Reloc;
use cranelift_codegen::settings::{self, Configurable, Flags};
use cranelift_codegen::{Context, isa};
use cranelift_jit::{JITBuilder, JITModule};
use cranelift_module::{
    DataDescription, FuncId, Linkage, Module, ModuleError, ModuleReloc, ModuleRelocTarget,
    default_libcall_names,
};
use jitport::Addr;
use jitport::heap::{CodeHeap, HeapError, HeapOptions, Reach};
use jitport::runtime::{Runtime, RuntimeError};
use jitport_cranelift::{JitBuilder, JitError, JitModule, host_isa};
use jitport_tests::emulator::rounds;
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::tests;

use crate::ir::{accumulates, adds, calls, declare, define, define_bytes, parse};
use crate::jit::{blocks, builder, call, finalized, free, module, run, unary};

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = tests![
        random_programs_agree_with_cranelift_jit,
        library_calls_work_near_and_far,
        imports_are_found_in_cranelift_jits_order,
        raw_code_can_point_into_itself_and_others,
        pointers_outlive_their_module,
        data_of_any_size_and_alignment_starts_as_defined,
        a_failure_to_finalize_changes_nothing,
        bad_definitions_are_errors,
        a_bad_flag_is_named,
    ];
    tests.extend(tests![for ["false", "true"] => far_symbols_work_where_near_ones_are_promised]);
    tests
}

extern "C" fn triple(value: i64) -> i64 {
    value.wrapping_mul(3)
}

/// Each function calls earlier ones, directly and through a table, and the host, and keeps a sum.
fn random_program<M: Module>(module: &mut M, seed: u64, finalize: fn(&mut M)) -> Vec<FuncId> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut functions = vec![define(module, "f0", &adds(random.i64(..)))];
    declare(module, "triple", Linkage::Import, "(i64) -> i64");
    for index in 1..12 {
        let (table_name, sum_name) = (format!("table{index}"), format!("sum{index}"));
        let sum = define_bytes(module, &sum_name, true, &random.u128(..).to_ne_bytes());
        let table = module.declare_data(&table_name, Linkage::Local, random.bool(), false).unwrap();
        let mut data = DataDescription::new();
        data.define_zeroinit(16);
        data.set_align(8 << random.u8(..8));
        let callee = module.declare_func_in_data(functions[random.usize(..index)], &mut data);
        let sum = module.declare_data_in_data(sum, &mut data);
        data.write_function_addr(0, callee);
        data.write_data_addr(8, sum, 8);
        module.define_data(table, &data).unwrap();

        let [near, also_near] = [(); 2].map(|()| if random.bool() { "colocated" } else { "" });
        let text = format!(
            "(i64) -> i64 {{
                gv0 = symbol {near} @{table_name}
                sig0 = (i64) -> i64
                fn0 = {also_near} @f{}(i64) -> i64
                fn1 = @triple(i64) -> i64
             block0(v0: i64):
                v1 = symbol_value.i64 gv0  v2 = load.i64 v1  v3 = load.i64 v1+8
                v4 = call fn0(v0)  v5 = call_indirect sig0, v2(v4)  v6 = call fn1(v5)
                v7 = load.i64 v3  v8 = iadd v6, v7  store v8, v3
                return v8 }}",
            random.usize(..index)
        );
        functions.push(define(module, &format!("f{index}"), &text));
        if random.bool() {
            finalize(module);
        }
    }
    finalize(module);
    functions
}

fn random_programs_agree_with_cranelift_jit() -> Outcome {
    for seed in 0..rounds(10) as u64 {
        let mut ours = JitBuilder::new(default_libcall_names()).unwrap();
        ours.symbol("triple", triple as *const u8);
        let mut ours = JitModule::new(ours).unwrap();
        let mut theirs = JITBuilder::new(default_libcall_names()).unwrap();
        theirs.symbol("triple", triple as *const u8);
        // With its default memory, it panics if its allocations happen to lie far apart.
        let arena = cranelift_jit::ArenaMemoryProvider::new_with_size(1 << 24).unwrap();
        theirs.memory_provider(Box::new(arena));
        let mut theirs = JITModule::new(theirs);

        let functions = random_program(&mut ours, seed, |it| it.finalize_definitions().unwrap());
        assert_eq!(
            functions,
            random_program(&mut theirs, seed, |it| it.finalize_definitions().unwrap())
        );
        for (&id, argument) in functions.iter().cycle().zip(0..40) {
            let expected = run(unary(theirs.get_finalized_function(id)), argument);
            assert_eq!(call(&ours, id, argument), expected, "seed {seed}, {id}");
        }
    }
    Ok(())
}

fn far_symbols_work_where_near_ones_are_promised(is_pic: &str) -> Outcome {
    let mut total = Box::new([0i64, 5]);
    // Nothing reads this, and no mapping is within 4 GiB of it.
    let nowhere = 0x1234_5678_9abc_0000_u64;
    let mut builder = builder(&[("is_pic", is_pic)]);
    let word = (&raw mut total[1]).cast_const().cast();
    builder.symbols([("triple", triple as *const u8), ("total", word), ("nowhere", nowhere as _)]);
    let mut module = JitModule::new(builder).unwrap();
    let heap = module.runtime().heap().range().start();
    assert_eq!(Reach::REL32.displacement(heap, Addr::from_ptr(triple as *const u8)), None);

    declare(&mut module, "triple", Linkage::Import, "(i64) -> i64");
    for name in ["total", "nowhere"] {
        module.declare_data(name, Linkage::Import, true, false).unwrap();
    }
    let address_of_function = "(i64) -> i64 { fn0 = colocated @triple(i64) -> i64
        block0(v0: i64): v1 = func_addr.i64 fn0  return v1 }";
    let address_of_data = "(i64) -> i64 { gv0 = symbol colocated @nowhere+24
        block0(v0: i64): v1 = symbol_value.i64 gv0  return v1 }";
    let cases = [
        (&*calls("triple"), 21),
        (&*accumulates("total"), 12),
        (address_of_function, triple as *const u8 as i64),
        (address_of_data, nowhere as i64 + 24),
    ];
    for (index, (text, expected)) in cases.into_iter().enumerate() {
        let function = finalized(&mut module, &index.to_string(), text);
        assert_eq!(call(&module, function, 7), expected, "{text}");
    }
    assert_eq!(*total, [0, 12]);
    Ok(())
}

fn library_calls_work_near_and_far() -> Outcome {
    for (colocated, names) in
        [("false", default_libcall_names()), ("true", Box::new(|_| "unknown".into()))]
    {
        let mut flags = settings::builder();
        flags.set("use_colocated_libcalls", colocated).unwrap();
        // Without its extensions, x86-64 cannot round.
        let plain = isa::lookup(host_isa(&[]).unwrap().triple().clone()).unwrap();
        let plain = plain.finish(Flags::new(flags)).unwrap();
        let mut module = JitModule::new(JitBuilder::with_isa(plain, names)).unwrap();

        for (operation, expected) in [
            ("ceil", [-2., 3.]),
            ("floor", [-3., 2.]),
            ("trunc", [-2., 2.]),
            ("nearest", [-2., 2.]),
        ] {
            let text = format!(
                "(i64) -> i64 {{ block0(v0: i64): v1 = bitcast.f64 v0  v2 = {operation} v1
                    v3 = fdemote.f32 v1  v4 = {operation} v3  v5 = fpromote.f64 v4
                    v6 = fma v2, v5, v1  v7 = bitcast.i64 v6  return v7 }}"
            );
            let function = finalized(&mut module, operation, &text);
            for (value, rounded) in [-2.5f64, 2.5].into_iter().zip(expected) {
                let result = f64::from_bits(call(&module, function, value.to_bits() as i64) as u64);
                assert_eq!(result, rounded * rounded + value, "{operation} {value}");
            }
        }
        let swizzles = "(i64) -> i64 { block0(v0: i64):
            v1 = vconst.i8x16 0x1f1e1d1c1b1a19181716151413121110
            v2 = splat.i64x2 v0  v3 = bitcast.i8x16 little v2  v4 = swizzle v1, v3
            v5 = bitcast.i64x2 little v4  v6 = extractlane v5, 1  return v6 }";
        let swizzles = finalized(&mut module, "swizzles", swizzles);
        assert_eq!(call(&module, swizzles, 0x00ff_1080_0f07_0102), 0x1000_0000_1f17_1112);

        let fills = "(i64) -> i64 { fn0 = %Memset(i64, i32, i64) -> i64
            block0(v0: i64): v1 = iconst.i32 7  v2 = iconst.i64 3  v3 = call fn0(v0, v1, v2)  return v3 }";
        let (fills, mut bytes) = (finalized(&mut module, "fills", fills), [0u8; 4]);
        call(&module, fills, bytes.as_mut_ptr().expose_provenance() as i64);
        assert_eq!(bytes, [7, 7, 7, 0]);
    }
    Ok(())
}

fn imports_are_found_in_cranelift_jits_order() -> Outcome {
    let mut builder = builder(&[]);
    builder.symbol("given", 1 as _).symbol("given", 2 as _);
    builder.symbol_lookup_fn(Box::new(|name| {
        ["given", "early", "both", "abs"].contains(&name).then_some(3 as _)
    }));
    builder.symbol_lookup_fn(Box::new(|name| (name == "both").then_some(4 as _)));
    let mut module = JitModule::new(builder).unwrap();
    let mut address = |name, linkage| {
        let id = declare(&mut module, name, linkage, "()");
        module.get_address(&id.into()).addr()
    };
    let found =
        ["given", "early", "both", "abs", "getpid"].map(|name| address(name, Linkage::Import));
    assert_eq!(found, [2, 3, 4, 3, libc::getpid as *const () as usize]);
    assert_eq!(address("weak", Linkage::Preemptible), 0);
    Ok(())
}

fn raw_code_can_point_into_itself_and_others() -> Outcome {
    let mut module = module();
    let other = finalized(&mut module, "other", &adds(1));
    let raw = declare(&mut module, "raw", Linkage::Local, "()");
    let reloc = |offset, id| ModuleReloc {
        offset,
        kind: Reloc::Abs8,
        name: ModuleRelocTarget::FunctionOffset(id, 4),
        addend: -1,
    };
    module.define_function_bytes(raw, 4096, &[0; 16], &[reloc(0, raw), reloc(8, other)]).unwrap();
    module.finalize_definitions().unwrap();

    let [raw, other] = [raw, other].map(|id| module.get_finalized_function(id));
    assert_eq!(raw.addr() % 4096, 0);
    // SAFETY: code is readable.
    assert_eq!(unsafe { raw.cast::<[usize; 2]>().read() }, [raw.addr() + 3, other.addr() + 3]);
    Ok(())
}

fn pointers_outlive_their_module() -> Outcome {
    let mut module = module();
    let total = define_bytes(&mut module, "total", true, &[0; 8]);
    let add = declare(&mut module, "add", Linkage::Local, "(i64) -> i64");
    module.make_replaceable(add).unwrap();
    finalized(&mut module, "add", &accumulates("total"));
    let (add, (total, len)) =
        (unary(module.get_finalized_function(add)), module.get_finalized_data(total));
    drop(module);
    assert_eq!([run(add, 2), run(add, 3)], [2, 5]);
    // SAFETY: that is what is being tested.
    assert_eq!((unsafe { total.cast::<i64>().read() }, len), (5, 8));
    Ok(())
}

fn data_of_any_size_and_alignment_starts_as_defined() -> Outcome {
    let mut random = fastrand::Rng::with_seed(1);
    let mut module = module();
    // As with cranelift-jit's, another thread may take the module over.
    let work = move || {
        for _ in 0..rounds(200) {
            let (len, align) = (random.usize(..3) << random.u8(..14), 1 << random.u8(..18));
            let (mut data, byte) = (DataDescription::new(), random.u8(..2));
            match byte {
                0 => data.define_zeroinit(len),
                _ => data.define(vec![byte; len].into()),
            }
            data.set_align(align);
            let id = module.declare_anonymous_data(random.bool(), false).unwrap();
            module.define_data(id, &data).unwrap();
            module.finalize_definitions().unwrap();

            let (start, found) = module.get_finalized_data(id);
            assert_eq!((start.addr() % align as usize, found), (0, len));
            // SAFETY: that is the data, which is not used after it is freed.
            unsafe {
                assert!(std::slice::from_raw_parts(start, len).iter().all(|&it| it == byte));
                module.free_data(id).unwrap();
            }
        }
        assert_eq!(blocks(&module), 0);
    };
    std::thread::spawn(work).join().unwrap();
    Ok(())
}

fn cause(error: ModuleError) -> JitError {
    let ModuleError::Backend(error) = error else { panic!("{error}") };
    error.downcast().unwrap()
}

fn a_failure_to_finalize_changes_nothing() -> Outcome {
    let heap = CodeHeap::with_options(HeapOptions::new().budget(1 << 20)).unwrap();
    let mut builder = builder(&[]);
    builder.runtime(Arc::new(Runtime::with_heap(heap, ()).unwrap()));
    let mut module = JitModule::new(builder).unwrap();
    let step = declare(&mut module, "step", Linkage::Local, "(i64) -> i64");
    module.make_replaceable(step).unwrap();
    finalized(&mut module, "step", &adds(1));
    let before = blocks(&module);
    let fail = |module: &mut JitModule| {
        let error = cause(module.finalize_definitions().unwrap_err());
        assert_eq!((call(module, step, 0), blocks(module)), (1, before));
        error
    };

    declare(&mut module, "later", Linkage::Local, "(i64) -> i64");
    define(&mut module, "step", &calls("later"));
    assert_eq!(fail(&mut module).to_string(), "step refers to later, which is not defined");
    define(&mut module, "later", &adds(2));

    let raw = declare(&mut module, "raw", Linkage::Local, "()");
    module.define_function_bytes(raw, 1, &vec![0; 2 << 20], &[]).unwrap();
    let error = fail(&mut module);
    assert!(matches!(error, JitError::Runtime(RuntimeError::Memory(HeapError::OverBudget { .. }))));
    free(&mut module, raw);

    // This fails last of all, when the others are published already.
    let narrow = ModuleReloc { offset: 0, kind: Reloc::Abs4, name: step.into(), addend: 0 };
    module.define_function_bytes(raw, 1, &[0; 4], &[narrow]).unwrap();
    assert!(matches!(fail(&mut module), JitError::Relocation { kind: Reloc::Abs4, .. }));
    free(&mut module, raw);

    module.finalize_definitions().unwrap();
    assert_eq!(call(&module, step, 0), 2);
    Ok(())
}

fn a_bad_flag_is_named() -> Outcome {
    let error = host_isa(&[("opt_level", "fast")]).err().unwrap().to_string();
    assert!(error.starts_with("cannot set Cranelift's flag opt_level to fast: "), "{error}");
    Ok(())
}

fn bad_definitions_are_errors() -> Outcome {
    use ModuleError::{Compilation, DuplicateDefinition, InvalidImportDefinition, Undeclared};
    let mut module = module();
    let defined = define(&mut module, "defined", &adds(1));
    let [import, new] = [("import", Linkage::Import), ("new", Linkage::Local)]
        .map(|(name, linkage)| declare(&mut module, name, linkage, "(i64) -> i64"));
    let mut from_text = |id, text: &str| {
        let mut context = Context::for_function(parse(&module, text));
        module.define_function(id, &mut context).unwrap_err()
    };
    assert!(matches!(from_text(defined, &adds(1)), DuplicateDefinition(name) if name == "defined"));
    assert!(matches!(from_text(import, &adds(1)), InvalidImportDefinition(_)));
    assert!(matches!(from_text(FuncId::from_u32(99), &adds(1)), Undeclared(_)));
    assert!(matches!(from_text(new, "(i64) -> i64 { block0(v0: i64): return }"), Compilation(_)));
    let undeclared = cause(from_text(new, &calls("x").replace('@', "%")));
    assert_eq!(undeclared.to_string(), "new refers to %x, which the module did not declare");
    assert!(matches!(module.make_replaceable(defined), Err(DuplicateDefinition(_))));

    let mut from_bytes = |align, offset, kind, name| {
        let relocs = [ModuleReloc { offset, kind, name, addend: 0 }];
        cause(module.define_function_bytes(new, align, &[0; 8], &relocs).unwrap_err()).to_string()
    };
    assert!(from_bytes(3, 0, Reloc::Abs8, new.into()).contains("no power of two"));
    assert!(from_bytes(1, 1, Reloc::Abs8, new.into()).ends_with("new+0x1: it lies past the end"));
    assert!(from_bytes(1, 0, Reloc::ElfX86_64TlsGd, new.into()).ends_with("not supported"));
    assert!(
        from_bytes(1, 0, Reloc::Abs8, ModuleRelocTarget::user(2, 0))
            .ends_with("no function or data")
    );

    assert!(module.declare_data("local", Linkage::Local, true, true).is_err());
    let blank = module.declare_anonymous_data(true, false).unwrap();
    assert!(module.define_data(blank, &DataDescription::new()).is_err());

    module.finalize_definitions().unwrap();
    assert_eq!((call(&module, defined, 1), blocks(&module)), (2, 1));
    Ok(())
}
