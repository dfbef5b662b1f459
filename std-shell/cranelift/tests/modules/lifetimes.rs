//! Freeing and replacing, in this process.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier};
use std::thread;

use cranelift_codegen::binemit::Reloc;
use cranelift_module::{DataDescription, FuncId, Linkage, Module, ModuleReloc};
use jitport::Addr;
use jitport::heap::{CodeHeap, HeapOptions};
use jitport::runtime::Runtime;
use jitport_cranelift::{JitError, JitModule};
use jitport_tests::emulator::rounds;
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::tests;

use crate::ir::{
    accumulates, adds, calls, declare, define, define_bytes, define_parity, define_words,
};
use crate::jit::{blocks, builder, call, finalized, free, module, run, unary};

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        a_batch_goes_with_its_last_function,
        one_function_that_stays_keeps_at_most_a_page_of_its_batch,
        any_order_of_defining_freeing_and_finalizing_keeps_each_function_whole,
        a_batch_of_megabytes_is_linked_whole,
        freed_code_and_data_stay_for_what_refers_to_them,
        functions_that_call_each_other_go_together,
        a_new_version_reaches_old_callers_and_pointers,
        a_freed_replaceable_function_keeps_its_last_version_for_its_callers,
        a_thread_finishes_in_what_was_replaced_and_freed_under_it,
        threads_run_on_while_versions_come_and_go,
        free_memory_takes_everything_of_one_module,
        freeing_makes_room_in_a_full_heap,
        most_of_a_huge_batch_is_freed_before_it_is_finalized,
    ]
}

fn replaceable(module: &mut JitModule, name: &str) -> FuncId {
    let id = declare(module, name, Linkage::Local, "(i64) -> i64");
    module.make_replaceable(id).unwrap();
    id
}

fn a_batch_goes_with_its_last_function() -> Outcome {
    let mut module = module();
    let [first, second, third] =
        [1, 2, 3].map(|it| define(&mut module, &it.to_string(), &adds(it)));
    module.finalize_definitions().unwrap();
    let address = Addr::from_ptr(module.get_finalized_function(second));
    let is_retired = |module: &JitModule| {
        module.runtime().lookup().at(address).map(|position| position.function().is_retired())
    };

    free(&mut module, second);
    assert_eq!((blocks(&module), is_retired(&module)), (1, Some(true)));
    // SAFETY: there is nothing to free.
    assert!(matches!(unsafe { module.free_function(second) }, Err(JitError::Undefined(_))));
    finalized(&mut module, "2", &adds(20));
    assert_eq!([first, second, third].map(|id| call(&module, id, 0)), [1, 20, 3]);

    [first, third].into_iter().for_each(|id| free(&mut module, id));
    assert_eq!((blocks(&module), is_retired(&module)), (1, None));
    Ok(())
}

fn one_function_that_stays_keeps_at_most_a_page_of_its_batch() -> Outcome {
    // So many short ones fit in a page that their number is the limit.
    for len in [1, 200] {
        let mut module = module();
        let signature = module.make_signature();
        let functions = Vec::from_iter((0..2000).map(|_| {
            let id = module.declare_anonymous_function(&signature).unwrap();
            module.define_function_bytes(id, 1, &vec![0; len], &[]).unwrap();
            id
        }));
        module.finalize_definitions().unwrap();
        assert!(blocks(&module) < 110);
        functions.iter().skip(1).for_each(|&id| free(&mut module, id));
        assert!(blocks(&module) == 1 && module.runtime().heap().stats().live <= 4096);
    }
    Ok(())
}

/// Each function is its own address, and then a byte that is repeated.
fn any_order_of_defining_freeing_and_finalizing_keeps_each_function_whole() -> Outcome {
    for seed in 0..rounds(40) as u64 {
        let (mut random, mut module) = (fastrand::Rng::with_seed(seed), module());
        let ids = Vec::from_iter(
            (0..40).map(|index| declare(&mut module, &format!("f{index}"), Linkage::Local, "()")),
        );
        let mut defined = BTreeMap::new();
        for _ in 0..400 {
            let index = random.usize(..ids.len());
            let id = ids[index];
            if defined.remove(&index).is_some() {
                free(&mut module, id);
            } else {
                let longest = 8 << random.u8(..11);
                let code = vec![random.u8(..); 8 + random.usize(..longest)];
                let align = 1 << random.u8(..9);
                let own = ModuleReloc { offset: 0, kind: Reloc::Abs8, name: id.into(), addend: 0 };
                module.define_function_bytes(id, align, &code, &[own]).unwrap();
                defined.insert(index, (code, align));
            }
            if random.u8(..60) > 0 {
                continue;
            }
            module.finalize_definitions().unwrap();
            let lookup = module.runtime().lookup();
            for (&index, (code, align)) in &defined {
                let start = module.get_finalized_function(ids[index]);
                // SAFETY: code is readable.
                let found = unsafe { std::slice::from_raw_parts(start, code.len()) };
                assert_eq!(found.split_at(8), (&start.addr().to_ne_bytes()[..], &code[8..]));
                assert_eq!(start.addr() as u64 % align, 0, "seed {seed}");
                let last = lookup.at(Addr::from_ptr(&found[code.len() - 1])).unwrap();
                assert_eq!(last.function().name(), format!("f{index}"), "seed {seed}");
            }
        }
        defined.into_keys().for_each(|index| free(&mut module, ids[index]));
        assert_eq!(blocks(&module), 0, "seed {seed}");
    }
    Ok(())
}

/// Each function is the address of the next, and then a byte that is repeated.
fn a_batch_of_megabytes_is_linked_whole() -> Outcome {
    const LEN: usize = 400;
    let mut module = module();
    let signature = module.make_signature();
    let ids = [(); 6000].map(|()| module.declare_anonymous_function(&signature).unwrap());
    let chain = || ids.into_iter().zip(ids.into_iter().cycle().skip(1));
    for (id, next) in chain() {
        let link = ModuleReloc { offset: 0, kind: Reloc::Abs8, name: next.into(), addend: 0 };
        module.define_function_bytes(id, 1, &[id.as_u32() as u8; LEN], &[link]).unwrap();
    }
    module.finalize_definitions().unwrap();
    for (id, next) in chain() {
        // SAFETY: code is readable.
        let code = unsafe { std::slice::from_raw_parts(module.get_finalized_function(id), LEN) };
        assert_eq!(code[..8], module.get_finalized_function(next).addr().to_ne_bytes());
        assert_eq!(code[8..], [id.as_u32() as u8; LEN - 8]);
    }
    Ok(())
}

fn freed_code_and_data_stay_for_what_refers_to_them() -> Outcome {
    let mut module = module();
    let total = define_bytes(&mut module, "total", true, &[0; 8]);
    let add = define(&mut module, "add", &accumulates("total"));
    let user = finalized(&mut module, "user", &calls("add"));
    let (table, mut data) =
        (module.declare_anonymous_data(false, false).unwrap(), DataDescription::new());
    data.define_zeroinit(8);
    let reference = module.declare_func_in_data(user, &mut data);
    data.write_function_addr(0, reference);
    module.define_data(table, &data).unwrap();
    module.finalize_definitions().unwrap();

    // SAFETY: only the table is used from here on, and not after it is freed.
    unsafe {
        module.free_data(total).unwrap();
        [add, user].into_iter().for_each(|id| free(&mut module, id));
        assert_eq!(blocks(&module), 3);
        let user = unary(module.get_finalized_data(table).0.cast::<*const u8>().read());
        assert_eq!([run(user, 2), run(user, 3)], [2, 5]);
        module.free_data(table).unwrap();
    }
    assert_eq!(blocks(&module), 0);
    Ok(())
}

fn functions_that_call_each_other_go_together() -> Outcome {
    let mut module = module();
    let [even, odd] = define_parity(&mut module);
    module.finalize_definitions().unwrap();
    free(&mut module, odd);
    assert_eq!((blocks(&module), call(&module, even, 10), call(&module, even, 7)), (1, 1, 0));
    free(&mut module, even);
    assert_eq!(blocks(&module), 0);
    Ok(())
}

fn a_new_version_reaches_old_callers_and_pointers() -> Outcome {
    let mut module = module();
    let step = replaceable(&mut module, "step");
    define(&mut module, "step", &adds(0));
    let user = finalized(&mut module, "user", &calls("step"));
    let (pointer, before) = (module.get_finalized_function(step), blocks(&module));
    for version in 1..1 + rounds(50) as i64 {
        define(&mut module, "step", &adds(-1));
        define(&mut module, "step", &adds(version));
        assert_eq!(call(&module, user, 0), version - 1);
        module.finalize_definitions().unwrap();
        assert_eq!([call(&module, user, 0), run(unary(pointer), 0)], [version; 2]);
        assert_eq!((module.get_finalized_function(step), blocks(&module)), (pointer, before));
    }
    Ok(())
}

fn a_freed_replaceable_function_keeps_its_last_version_for_its_callers() -> Outcome {
    let mut module = module();
    let [even, odd] = ["even", "odd"].map(|name| replaceable(&mut module, name));
    define_parity(&mut module);
    let user = finalized(&mut module, "user", &calls("odd"));
    define(&mut module, "odd", &adds(-1));
    [even, odd].into_iter().for_each(|id| free(&mut module, id));

    finalized(&mut module, "odd", &adds(5));
    blocks(&module);
    assert_eq!([call(&module, user, 7), call(&module, odd, 7)], [1, 12]);
    [user, odd].into_iter().for_each(|id| free(&mut module, id));
    assert_eq!(blocks(&module), 0);
    Ok(())
}

fn a_thread_finishes_in_what_was_replaced_and_freed_under_it() -> Outcome {
    static MEETING: Barrier = Barrier::new(2);
    extern "C" fn pause(value: i64) -> i64 {
        MEETING.wait();
        MEETING.wait();
        value
    }
    let mut builder = builder(&[]);
    builder.symbol("pause", pause as *const u8);
    let mut module = JitModule::new(builder).unwrap();
    declare(&mut module, "pause", Linkage::Import, "(i64) -> i64");
    let total = define_bytes(&mut module, "total", true, &40i64.to_ne_bytes());
    let [add, slow] = ["add", "slow"].map(|name| replaceable(&mut module, name));
    define(&mut module, "add", &accumulates("total"));
    let text = "(i64) -> i64 { fn0 = @pause(i64) -> i64  fn1 = colocated @add(i64) -> i64
        block0(v0: i64): v1 = call fn0(v0)  v2 = call fn1(v1)  return v2 }";
    finalized(&mut module, "slow", text);

    let (runtime, code) =
        (Arc::clone(module.runtime()), unary(module.get_finalized_function(slow)));
    let inside = thread::spawn(move || {
        let _guard = runtime.enter().unwrap();
        run(code, 2)
    });
    MEETING.wait();
    finalized(&mut module, "slow", &adds(1));
    assert_eq!(call(&module, slow, 2), 3);
    [add, slow].into_iter().for_each(|id| free(&mut module, id));
    // SAFETY: the thread has a guard.
    unsafe { module.free_data(total) }.unwrap();
    assert!(module.runtime().reclaim().held_up_by.is_some());

    MEETING.wait();
    assert_eq!(inside.join().unwrap(), 42);
    assert_eq!(blocks(&module), 0);
    Ok(())
}

/// Each version of `outer` brings a callee that is new, and that is freed with it.
fn threads_run_on_while_versions_come_and_go() -> Outcome {
    let versions = rounds(150) as i64;
    let mut module = module();
    let outer = replaceable(&mut module, "outer");
    finalized(&mut module, "outer", &adds(0));
    let (runtime, code) =
        (Arc::clone(module.runtime()), unary(module.get_finalized_function(outer)));
    let (before, is_done) = (blocks(&module), AtomicBool::new(false));
    let keep_calling = || {
        let mut last = 0;
        while !is_done.load(Ordering::Relaxed) {
            let _guard = runtime.enter().unwrap();
            let version = run(code, 0);
            assert!((last..=versions).contains(&version), "{version} after {last}");
            last = version;
        }
    };
    thread::scope(|scope| {
        scope.spawn(keep_calling);
        scope.spawn(keep_calling);
        for version in 1..=versions {
            let inner = replaceable(&mut module, "inner");
            define(&mut module, "outer", &calls("inner"));
            finalized(&mut module, "inner", &adds(version));
            free(&mut module, inner);
        }
        finalized(&mut module, "outer", &adds(versions));
        is_done.store(true, Ordering::Relaxed);
    });
    assert_eq!(blocks(&module), before);
    Ok(())
}

fn free_memory_takes_everything_of_one_module() -> Outcome {
    let mut other = module();
    let survivor = finalized(&mut other, "survivor", &adds(1));
    let mut builder = builder(&[]);
    builder.runtime(Arc::clone(other.runtime()));
    let mut module = JitModule::new(builder).unwrap();
    replaceable(&mut module, "even");
    define_parity(&mut module);
    define_bytes(&mut module, "total", true, &[0; 8]);
    finalized(&mut module, "add", &accumulates("total"));
    define(&mut module, "unfinished", &adds(1));

    // SAFETY: none of it runs.
    unsafe { module.free_memory() };
    assert_eq!((other.runtime().heap().stats().blocks, Arc::strong_count(other.runtime())), (1, 1));
    assert_eq!(call(&other, survivor, 1), 2);
    Ok(())
}

fn freeing_makes_room_in_a_full_heap() -> Outcome {
    let heap = CodeHeap::with_options(HeapOptions::new().budget(1 << 20)).unwrap();
    let mut builder = builder(&[]);
    builder.runtime(Arc::new(Runtime::with_heap(heap, ()).unwrap()));
    let mut module = JitModule::new(builder).unwrap();
    let (code, most) = (declare(&mut module, "code", Linkage::Local, "()"), vec![1; 600 << 10]);
    for _ in 0..3 {
        module.define_function_bytes(code, 1, &most, &[]).unwrap();
        module.finalize_definitions().unwrap();
        free(&mut module, code);
    }
    for _ in 0..3 {
        let data = define_bytes(&mut module, "data", true, &most);
        module.finalize_definitions().unwrap();
        // SAFETY: no pointer was given for it.
        unsafe { module.free_data(data) }.unwrap();
    }
    Ok(())
}

/// Searching the batch for each would take tens of billions of steps.
fn most_of_a_huge_batch_is_freed_before_it_is_finalized() -> Outcome {
    let mut module = module();
    let words = define_words(&mut module, rounds(300_000));
    let (kept, freed): (Vec<_>, _) = words.into_iter().enumerate().partition(|it| it.0 % 999 == 0);
    // SAFETY: no pointer was given for them.
    freed.into_iter().for_each(|(_, id)| unsafe { module.free_data(id) }.unwrap());
    module.finalize_definitions().unwrap();
    assert_eq!(blocks(&module), kept.len());
    for (index, id) in kept {
        // SAFETY: it is a word, and is not freed.
        assert_eq!(unsafe { *module.get_finalized_data(id).0.cast::<usize>() }, index);
    }
    Ok(())
}
