//! Traps in Cranelift's code are errors.

#![allow(unsafe_code, reason = "runs the code that it compiles")]

mod faults;
#[allow(dead_code, reason = "the other suite uses the rest")]
#[path = "../modules/ir.rs"]
mod ir;
mod stops;

use std::process::ExitCode;
use std::sync::Arc;

use cranelift_module::default_libcall_names;
use jitport::runtime::Runtime;
use jitport_cranelift::{JitBuilder, JitModule, Limits, Trap, catch_traps_with};
use jitport_tests::alone;

fn main() -> ExitCode {
    alone::run([faults::cases(), stops::cases()])
}

#[derive(Clone, Copy)]
struct Function(unsafe extern "C" fn(i64, i64) -> i64);

impl Function {
    /// Defines and finalizes an `(i64, i64) -> i64`.
    fn new(module: &mut JitModule, name: &str, body: &str) -> Self {
        let id = ir::define(module, name, &format!("(i64, i64) -> i64 {{ {body} }}"));
        module.finalize_definitions().unwrap();
        // SAFETY: that is its signature.
        Self(unsafe { jitport::Addr::from_ptr(module.get_finalized_function(id)).as_function() })
    }

    fn call(self, first: i64, second: i64) -> Result<i64, Trap> {
        self.call_with(Limits::new(), first, second)
    }

    fn call_with(self, limits: Limits, first: i64, second: i64) -> Result<i64, Trap> {
        // SAFETY: the tests free nothing that they call, and skip no destructor that matters.
        unsafe { catch_traps_with(limits, || self.0(first, second)) }
    }
}

fn builder() -> JitBuilder {
    JitBuilder::new(default_libcall_names()).unwrap()
}

fn module() -> JitModule {
    JitModule::new(builder()).unwrap()
}

fn module_with_its_own_runtime() -> JitModule {
    let mut builder = builder();
    builder.runtime(Arc::new(Runtime::new(()).unwrap()));
    JitModule::new(builder).unwrap()
}

/// A body that passes its arguments to `callee`, at source location `source`.
fn calls(callee: &str, source: u32) -> String {
    format!(
        "fn0 = @{callee}(i64, i64) -> i64
         block0(v0: i64, v1: i64): @{source:04x} v2 = call fn0(v0, v1)  return v2"
    )
}

fn callers(trap: &Trap) -> Vec<(&str, Option<u32>)> {
    trap.callers.iter().map(|it| (&*it.function, it.source.map(|source| source.bits()))).collect()
}
