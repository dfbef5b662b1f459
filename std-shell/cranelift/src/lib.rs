//! Cranelift on jitport.

mod definitions;
mod error;
mod graph;
mod isa;
mod isolated;
mod link;
mod object;
mod sites;
mod unwind;

pub use error::Error;
pub use isolated::{Crash, IsolatedModule};
pub use {cranelift_codegen, cranelift_frontend, cranelift_module};
