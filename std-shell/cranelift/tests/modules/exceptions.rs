//! `try_call`, with Wasmtime's unwinder.

use std::sync::Arc;

use cranelift_module::Linkage;
use jitport_cranelift::JitModule;
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::tests;
use wasmtime_unwinder::{Frame, Handler, UnwindHost};

use crate::ir::{calls, declare, define};
use crate::jit::{blocks, builder, finalized, run, unary};

pub(crate) fn tests() -> Vec<Trial> {
    tests![a_throw_reaches_its_handler_in_a_version_that_was_replaced_meanwhile]
}

/// Adds `amount` to what is thrown with tag 1.
fn catches(amount: i64) -> String {
    format!(
        "(i64) -> i64 {{ sig0 = (i64) -> i64 tail  fn0 = colocated @passes sig0
         block0(v0: i64): try_call fn0(v0), sig0, block1(ret0), [tag0: block1(exn0), tag1: block2(exn0)]
         block1(v1: i64): return v1
         block2(v2: i64): v3 = iconst.i64 {amount}  v4 = iadd v2, v3  return v4 }}"
    )
}

/// Replaces the catcher, and throws 40 with tag 1 from the frame at `fp`.
extern "C" fn throw(module: &mut JitModule, pc: usize, fp: usize) {
    finalized(module, "catcher", &catches(-1));
    module.runtime().reclaim();
    let handler_of = |frame: &Frame| {
        let (start, table) = module.lookup_wasmtime_exception_data(frame.pc()).unwrap();
        let (frame_size, mut handlers) = table.lookup_pc((frame.pc() - start) as u32);
        let handler = handlers.find(|handler| handler.tag == Some(1))?;
        Some((start + handler.handler_offset as usize, frame.fp() - frame_size? as usize))
    };
    // SAFETY: the frames up to the handler's are Cranelift's, and this one has nothing to drop.
    unsafe { Handler::find(&UnwindHost, handler_of, pc, fp, !15).unwrap().resume_tailcc(40, 0) }
}

fn a_throw_reaches_its_handler_in_a_version_that_was_replaced_meanwhile() -> Outcome {
    let mut builder = builder(&[("preserve_frame_pointers", "true")]);
    builder.symbol("throw", throw as *const u8);
    let mut module = JitModule::new(builder).unwrap();
    declare(&mut module, "throw", Linkage::Import, "(i64, i64, i64)");
    let throws = "(i64) -> i64 { fn0 = @throw(i64, i64, i64)
        block0(v0: i64): v1 = get_return_address.i64  v2 = get_frame_pointer.i64  v3 = load.i64 v2
            call fn0(v0, v1, v3)  return v0 }";
    define(&mut module, "throws", throws);
    define(&mut module, "passes", &calls("throws").replacen("i64 {", "i64 tail {", 1));
    let catcher = declare(&mut module, "catcher", Linkage::Local, "(i64) -> i64");
    module.make_replaceable(catcher).unwrap();
    finalized(&mut module, "catcher", &catches(2));

    let (runtime, before) = (Arc::clone(module.runtime()), blocks(&module));
    let catcher = unary(module.get_finalized_function(catcher));
    for expected in [42, 39] {
        let _guard = runtime.enter().unwrap();
        assert_eq!(run(catcher, (&raw mut module).expose_provenance() as i64), expected);
    }
    assert!(module.lookup_wasmtime_exception_data(throw as *const () as usize).is_none());
    module.finalize_definitions().unwrap();
    assert_eq!(blocks(&module), before);
    Ok(())
}
