//! What must work on every host. The suite `modules` needs Linux.

#[allow(dead_code, reason = "the suites use the rest")]
#[path = "../../tests/modules/ir.rs"]
mod ir;

use cranelift_codegen::ir::TrapCode;
use cranelift_module::{Linkage, default_libcall_names};

use super::*;
use ir::{accumulates, adds, calls, declare, define, define_bytes};

fn builder() -> JitBuilder {
    let mut builder = JitBuilder::new(default_libcall_names()).unwrap();
    builder.runtime(Arc::new(Runtime::new(()).unwrap()));
    builder
}

fn call(module: &JitModule, function: FuncId, argument: i64) -> i64 {
    let _guard = module.runtime().enter().unwrap();
    let code = Addr::from_ptr(module.get_finalized_function(function));
    // SAFETY: each function that the tests call has this type.
    unsafe { code.as_function::<extern "C" fn(i64) -> i64>()(argument) }
}

#[test]
fn code_and_data_are_linked_replaced_and_freed() {
    let mut module = JitModule::new(builder()).unwrap();
    define_bytes(&mut module, "total", true, &40i64.to_ne_bytes());
    let step = declare(&mut module, "step", Linkage::Local, "(i64) -> i64");
    module.make_replaceable(step).unwrap();
    define(&mut module, "inner", &calls("step"));
    let outer = define(&mut module, "outer", &calls("inner"));
    for (version, expected) in [(adds(1), 3), (accumulates("total"), 42), (adds(5), 7)] {
        define(&mut module, "step", &version);
        module.finalize_definitions().unwrap();
        assert_eq!(call(&module, outer, 2), expected);
    }
    let runtime = Arc::clone(module.runtime());
    // SAFETY: none of it runs.
    unsafe { module.free_memory() };
    assert_eq!(runtime.heap().stats().blocks, 0);
}

#[test]
fn imports_come_from_the_builder_and_the_c_library() {
    extern "C" fn negate(value: i64) -> i64 {
        -value
    }
    let mut builder = builder();
    builder.symbol("negate", negate as *const u8);
    let mut module = JitModule::new(builder).unwrap();
    let users = ["negate", "llabs", "no_such_symbol"].map(|import| {
        declare(&mut module, import, Linkage::Import, "(i64) -> i64");
        define(&mut module, &format!("calls_{import}"), &calls(import))
    });
    let error = module.finalize_definitions().unwrap_err().to_string();
    assert!(error.ends_with("refers to no_such_symbol, which is not defined"), "{error}");
    // SAFETY: it has no address.
    unsafe { module.free_function(users[2]) }.unwrap();
    module.finalize_definitions().unwrap();
    assert_eq!([call(&module, users[0], 3), call(&module, users[1], -4)], [-3, 4]);
}

#[test]
fn a_look_up_finds_the_trap_and_its_source() {
    let mut module = JitModule::new(builder()).unwrap();
    define(&mut module, "first", &adds(1));
    let text = "(i64) -> i64 { block0(v0: i64): @0010 trapz v0, user6  return v0 }";
    let picky = define(&mut module, "picky", text);
    module.finalize_definitions().unwrap();
    let (lookup, start) = (module.runtime().lookup(), module.get_finalized_function(picky));
    let mut positions = (0..).map_while(|at| lookup.at(Addr::from_ptr(start.wrapping_add(at))));
    let trap = positions.find(|it| trap_code(it) == TrapCode::user(6)).unwrap();
    assert_eq!((trap.function().name(), trap.bytecode_offset()), ("picky", Some(0x10)));
}
