//! Cranelift 0.135 on jitport: free and replace single functions, in this process or an isolated one.
//!
//! | Type | For |
//! |---|---|
//! | [`JitModule`] | what cranelift-jit's `JITModule` does, with freeing and redefinition |
//! | [`IsolatedModule`] | the same code in another process, where a crash is an error (Linux) |
//! | [`CompiledFunction`] | one function with the caches, exits and assumptions of a runtime |
//!
//! Cranelift's types are part of this interface, so use the crates that are re-exported here, or
//! the same version of them.
//!
//! ```
//! # use cranelift_codegen::Context;
//! use cranelift_module::{Linkage, Module, default_libcall_names};
//! use jitport_cranelift::{JitBuilder, JitModule};
//! # let returns = |value: u32| {
//! #     let text = format!("function %f() -> i32 system_v {{ block0: v0 = iconst.i32 {value} return v0 }}");
//! #     Context::for_function(cranelift_reader::parse_functions(&text).unwrap().remove(0))
//! # };
//! # let signature = returns(0).func.signature.clone();
//!
//! let mut module = JitModule::new(JitBuilder::new(default_libcall_names())?)?;
//! let answer = module.declare_function("answer", Linkage::Export, &signature)?;
//! module.make_replaceable(answer)?;
//!
//! for value in [41, 42] {
//!     module.define_function(answer, &mut returns(value))?;
//!     module.finalize_definitions()?;
//!
//!     let code = module.get_finalized_function(answer);
//!     let _guard = module.runtime().enter()?;
//!     // SAFETY: that is its signature, and it runs under the guard.
//!     assert_eq!(unsafe { std::mem::transmute::<_, extern "C" fn() -> u32>(code) }(), value);
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![cfg_attr(docsrs, feature(doc_cfg))]
#![expect(clippy::result_large_err, reason = "Cranelift's interface has its own error type")]
#![cfg_attr(
    not(target_os = "linux"),
    allow(dead_code, reason = "some of what the modules share is used only by the isolated one")
)]

#[cfg(target_os = "linux")]
mod crash;
mod definitions;
mod error;
mod graph;
mod isa;
#[cfg(target_os = "linux")]
mod isolated;
mod jit;
mod link;
mod object;
mod prefault;
#[cfg(target_os = "linux")]
mod traps;
mod unwind;

#[cfg(target_os = "linux")]
pub use crash::Crash;
pub use error::JitError;
pub use isa::host_isa;
#[cfg(target_os = "linux")]
pub use isolated::*;
pub use jit::{CompiledFunction, JitBuilder, JitModule, trap_code};
#[cfg(target_os = "linux")]
pub use traps::*;
pub use {cranelift_codegen, cranelift_frontend, cranelift_module};
