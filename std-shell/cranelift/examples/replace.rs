//! Redefines a function while another thread runs it. The old versions are reclaimed.

#![allow(unsafe_code, reason = "runs the code that it compiles")]

use std::error::Error;
use std::sync::Arc;
use std::{mem, thread};

use cranelift_codegen::Context;
use cranelift_codegen::ir::{AbiParam, InstBuilder, types::I64};
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext};
use cranelift_module::{Linkage, Module, default_libcall_names};
use jitport_cranelift::{JitBuilder, JitModule};

const LAST_VERSION: i64 = 1000;

fn returning(module: &JitModule, value: i64) -> Context {
    let (mut context, mut scratch) = (module.make_context(), FunctionBuilderContext::new());
    context.func.signature.returns.push(AbiParam::new(I64));
    let mut builder = FunctionBuilder::new(&mut context.func, &mut scratch);
    let block = builder.create_block();
    builder.switch_to_block(block);
    let value = builder.ins().iconst(I64, value);
    builder.ins().return_(&[value]);
    context
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut module = JitModule::new(JitBuilder::new(default_libcall_names())?)?;
    let mut first = returning(&module, 0);
    let version = module.declare_function("version", Linkage::Export, &first.func.signature)?;
    module.make_replaceable(version)?;
    module.define_function(version, &mut first)?;
    module.finalize_definitions()?;
    println!("the first version takes {} bytes", module.runtime().heap().stats().live);

    let runtime = Arc::clone(module.runtime());
    // SAFETY: that is its signature, and each call has a guard.
    let code: extern "C" fn() -> i64 =
        unsafe { mem::transmute(module.get_finalized_function(version)) };
    let caller = thread::spawn(move || {
        let call = || {
            let _guard = runtime.enter().expect("memory for a guard");
            code()
        };
        (1..).find(|_: &u64| call() == LAST_VERSION)
    });

    for value in 1..=LAST_VERSION {
        module.define_function(version, &mut returning(&module, value))?;
        module.finalize_definitions()?;
    }
    let calls = caller.join().expect("it does not panic").unwrap_or_default();
    module.runtime().reclaim();
    let live = module.runtime().heap().stats().live;
    println!("after {LAST_VERSION} more and {calls} calls, the last takes {live} bytes");
    Ok(())
}
