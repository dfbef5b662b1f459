//! The run-time half of a JIT compiler, on an operating system.
//!
//! - [`executor`] holds and runs the code that LLVM's tools, or any other controller, link.
//! - [`controller`] runs your code in another process, without LLVM.
//! - [`connection`] is the protocol between them, for adding services or a dispatcher of your own.
//! - [`ring`] carries calls between threads and processes over shared memory.
//! - [`device`] serves GPU code that was built with LLVM's libc or sanitizers.
//! - [`heap`] and [`buffer`] hold code and data that are compiled in this process.
//! - [`runtime`] keeps what must be known about compiled functions, and frees them safely.
//! - [`tools`] makes that code known to the unwinder, gdb and perf.

pub mod buffer;
pub mod controller;
pub mod device;
mod dispatch;
pub mod executor;
mod extension;
pub mod heap;
mod os;
mod report;
pub mod ring;
pub mod runtime;
#[cfg(test)]
mod seeded;
mod spin;
pub mod tools;

pub use dispatch::{Descriptors, Transport};
pub use jitport_core::connection;
pub use jitport_core::memory::{
    Action, ActionPair, ActionRunner, Lifetime, Segment, SlabError, SlabMap,
};
pub use jitport_core::platform::{Access, Addr, PlatformError, Span};
pub use jitport_core::{Bytes, Errors, Escaped, Text};
pub use os::{Os, OsLock, OsThread};
pub use report::{Cause, Report, StackFrame};
