//! What the tests of the in-process module share.

use std::sync::Arc;

use cranelift_module::{FuncId, default_libcall_names};
use jitport::runtime::Runtime;
use jitport_cranelift::{JitBuilder, JitModule};

use crate::ir::define;

pub(crate) type Unary = unsafe extern "C-unwind" fn(i64) -> i64;

/// It has a runtime of its own, so that its blocks can be counted.
pub(crate) fn builder(flags: &[(&str, &str)]) -> JitBuilder {
    let mut builder = JitBuilder::with_flags(flags, default_libcall_names()).unwrap();
    builder.runtime(Arc::new(Runtime::new(()).unwrap()));
    builder
}

pub(crate) fn module() -> JitModule {
    JitModule::new(builder(&[])).unwrap()
}

pub(crate) fn finalized(module: &mut JitModule, name: &str, text: &str) -> FuncId {
    let id = define(module, name, text);
    module.finalize_definitions().unwrap();
    id
}

pub(crate) fn unary(code: *const u8) -> Unary {
    // SAFETY: it is not null, and calling it is unsafe.
    unsafe { std::mem::transmute(code) }
}

/// Calls an `(i64) -> i64` that is alive.
pub(crate) fn run(code: Unary, argument: i64) -> i64 {
    // SAFETY: that is what each test passes.
    unsafe { code(argument) }
}

pub(crate) fn call(module: &JitModule, function: FuncId, argument: i64) -> i64 {
    let _guard = module.runtime().enter().unwrap();
    run(unary(module.get_finalized_function(function)), argument)
}

pub(crate) fn free(module: &mut JitModule, function: FuncId) {
    // SAFETY: tests keep no pointer to what they free, except under a guard.
    unsafe { module.free_function(function) }.unwrap();
}

/// The blocks of the heap, once all that can be reclaimed has been.
pub(crate) fn blocks(module: &JitModule) -> usize {
    module.runtime().reclaim();
    module.runtime().heap().stats().blocks
}
