//! x86-64 code that uses the runtime's records by their exported offsets.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};

use jitport::runtime::{
    CacheEntry, CacheKind, Footer, FrameState, Function, GeneratorState, InlineCache, Key,
    Language, Runtime,
};
use jitport::{Addr, Os};
use jitport_tests::harness::Outcome;

use crate::machine_code::*;

cases![
    a_function_retires_itself_and_lasts_until_it_returns,
    a_running_function_sees_its_guard_word_and_a_global,
    code_probes_an_inline_cache,
    a_generator_runs_on_its_heap_frame_after_it_is_retired,
];

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new(()).unwrap());

/// Publishes the x86-64 code of these `dynasm!` lines in `heap`.
macro_rules! assemble {
    ($heap:expr $(; $($lines:tt)*)?) => {{
        #[allow(unused_imports, reason = "not all code has labels")]
        use dynasmrt::{DynasmApi, DynasmLabelApi};
        let mut ops = dynasmrt::VecAssembler::<dynasmrt::x64::X64Relocation>::new(0);
        dynasmrt::dynasm!(ops; .arch x64 $(; $($lines)*)?);
        $heap.publish(&ops.finalize().unwrap()).unwrap()
    }};
}

fn key(word: usize) -> Key {
    Key::new(word).unwrap()
}

fn word(addr: Addr) -> i64 {
    addr.get() as i64
}

fn a_function_retires_itself_and_lasts_until_it_returns() -> Outcome {
    extern "C" fn retire(function: Addr, return_addr: Addr) -> usize {
        // SAFETY: the function's own code passes its address.
        unsafe { Function::from_addr(function) }.retire();
        let backlog = RUNTIME.reclaim();
        assert_eq!(backlog.held_up_by.unwrap().tid(), u64::from(std::process::id()));
        let lookup = RUNTIME.lookup();
        backlog.functions
            + lookup.returning_to(return_addr).unwrap().bytecode_offset().unwrap() as usize
    }
    let (cell, mut builder) = (new_cell(&RUNTIME), RUNTIME.builder("quitter").unwrap());
    let code = assemble!(RUNTIME.heap()
        ; push rax
        ; mov rdi, QWORD word(builder.addr())
        ; lea rsi, [>back]
        ; mov rax, QWORD retire as *const () as i64
        ; call rax
        ; back:
        ; add rax, 100
        ; pop rcx
        ; ret
    );
    builder.install_in(&cell).unwrap();
    builder.location(0, FrameState::OUTERMOST, 20).unwrap();
    builder.publish(code).unwrap();
    assert_eq!([(); 2].map(|()| call_through(&RUNTIME, &cell, 0)), [121, 0]);
    assert_eq!(RUNTIME.reclaim().functions, 0);
    Ok(())
}

fn a_running_function_sees_its_guard_word_and_a_global() -> Outcome {
    extern "C" fn run(action: &&dyn Fn()) {
        action();
    }
    let (module, builtins, name) = (key(1), key(2), key(3));
    let look_up = |namespace| (namespace == builtins).then_some(key(7));
    let global = RUNTIME.globals().cell(module, name, Some(builtins), look_up).unwrap();
    let (cell, assumption) = (new_cell(&RUNTIME), RUNTIME.assumption().unwrap());
    let mut builder = RUNTIME.builder("guarded").unwrap();
    builder.assume(&assumption).and_then(|()| builder.install_in(&cell)).unwrap();
    let global = builder.reads(&global).unwrap();
    let code = assemble!(RUNTIME.heap()
        ; push rax
        ; mov rax, QWORD run as *const () as i64
        ; call rax
        ; pop rax
        ; mov rax, QWORD word(builder.guard_word())
        ; cmp DWORD [rax], 0
        ; jne >exit
        ; mov rax, QWORD word(global)
        ; mov rax, [rax]
        ; ret
        ; exit:
        ; mov eax, 999
        ; ret
    );
    builder.publish(code).unwrap();

    let after =
        |action: &dyn Fn()| call_through(&RUNTIME, &cell, (&raw const action).expose_provenance());
    assert_eq!(after(&|| ()), 7);
    assert_eq!(after(&|| RUNTIME.globals().assign(module, name, Some(key(8)))), 8);
    assert_eq!(after(&|| RUNTIME.globals().assign(module, name, None)), 7);
    assert_eq!(after(&|| assumption.invalidate()), 999);
    assert_eq!(after(&|| unreachable!()), 0);
    Ok(())
}

fn code_probes_an_inline_cache() -> Outcome {
    static MISSES: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn miss(key: Key, cache: Addr) -> usize {
        MISSES.fetch_add(1, Relaxed);
        // SAFETY: the function's own code passes its cache.
        unsafe { InlineCache::from_addr(cache) }.fill(key, || Some(key.get() * 10)).unwrap()
    }
    let (cell, kind) = (new_cell(&RUNTIME), CacheKind::new(0, 2));
    let mut builder = RUNTIME.builder("cached").unwrap();
    builder.cache_pool(kind, 1).and_then(|()| builder.install_in(&cell)).unwrap();
    let cache = builder.cache(kind).unwrap();
    let ways = InlineCache::WAYS_OFFSET as i32;
    let code = assemble!(RUNTIME.heap()
        ; mov rsi, QWORD word(cache)
        ; mov rax, [rsi + ways]
        ; cmp rdi, [rax + CacheEntry::KEY_OFFSET as i32]
        ; je >hit
        ; mov rax, [rsi + ways + 8]
        ; cmp rdi, [rax + CacheEntry::KEY_OFFSET as i32]
        ; je >hit
        ; mov rax, QWORD miss as *const () as i64
        ; jmp rax
        ; hit:
        ; mov rax, [rax + CacheEntry::PAYLOAD_OFFSET as i32]
        ; ret
    );
    builder.publish(code).unwrap();

    let probe = |key| (call_through(&RUNTIME, &cell, key), MISSES.swap(0, Relaxed));
    let outcomes = [1, 1, 2, 2, 3, 3, 1].map(probe);
    assert_eq!(outcomes, [(10, 1), (10, 0), (20, 1), (20, 0), (30, 1), (30, 1), (10, 0)]);
    RUNTIME.invalidate_key(key(1));
    assert_eq!([3, 3, 1].map(probe), [(30, 1), (30, 0), (10, 1)]);
    Ok(())
}

/// Adds up the keys that it is told to release.
struct Summing(Arc<AtomicUsize>);

impl Language<Os> for Summing {
    fn release(&self, object: Key) {
        self.0.fetch_add(object.get(), Relaxed);
    }
}

fn a_generator_runs_on_its_heap_frame_after_it_is_retired() -> Outcome {
    let released = Arc::new(AtomicUsize::new(0));
    let runtime = Runtime::new(Summing(Arc::clone(&released))).unwrap();
    let mut builder = runtime.builder("counter").unwrap();
    builder.generator(16, 0).unwrap();
    builder.yield_point(0, &[], None).unwrap();
    let point = builder.yield_point(0, &[8], Some(8)).unwrap();
    // Adds its owner to its last slot, and yields that.
    let code = assemble!(runtime.heap()
        ; mov [rdi + Footer::LINK_OFFSET as i32], rbp
        ; pop QWORD [rdi + Footer::RETURN_ADDR_OFFSET as i32]
        ; mov rbp, rdi
        ; mov rax, [rbp + Footer::OWNER_OFFSET as i32]
        ; add rax, [rbp - 8]
        ; mov [rbp - 8], rax
        ; mov DWORD [rbp + Footer::YIELD_POINT_OFFSET as i32], point as i32
        ; mov DWORD [rbp + Footer::STATE_OFFSET as i32], GeneratorState::Suspended as i32
        ; push QWORD [rbp + 8]
        ; mov rbp, [rbp]
        ; ret
    );
    let function = builder.publish(code).unwrap();
    let mut frame = runtime.enter().unwrap().generator(&function, Some(key(5))).unwrap();
    frame.spill_mut().fill(0);
    function.retire();
    drop(function);

    for expected in [5, 10, 15] {
        assert_eq!(runtime.reclaim().functions, 1);
        // SAFETY: that is the code above, which the frame keeps.
        let resume =
            unsafe { frame.resume().unwrap().as_function::<extern "C" fn(Addr) -> usize>() };
        assert_eq!((resume(frame.addr()), frame.delegate()), (expected, Some(key(expected))));
    }
    drop(frame);
    assert_eq!((released.load(Relaxed), runtime.reclaim().functions), (15, 0));
    Ok(())
}
