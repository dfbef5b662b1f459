//! The run-time half of a JIT compiler, on an operating system.
//!
//! - [`executor`] holds and runs the code that LLVM's tools, or any other controller, link.
//! - [`controller`] runs your code in another process, without LLVM.
//! - [`connection`] is the protocol between them, for adding services or a dispatcher of your own.
//! - [`ring`] carries calls between threads and processes over shared memory.
//! - [`device`] serves GPU code that was built with LLVM's libc or sanitizers.
//! - [`heap`] and [`buffer`] hold code and data that are compiled in this process.
//! - [`slab`] holds what a linker in this process lays out.
//! - [`runtime`] keeps what must be known about compiled functions, and frees them safely.
//! - [`tools`] makes that code known to the unwinder, gdb and perf.
//!
//! Windows and macOS have [`heap`], [`buffer`], [`runtime`], [`connection`] and [`slab`]. The
//! other modules are Linux's alone.

#![cfg_attr(
    not(target_os = "linux"),
    allow(rustdoc::broken_intra_doc_links, reason = "the text also names Linux's modules")
)]

pub mod buffer;
#[cfg(target_os = "linux")]
mod c_stdout;
#[cfg(target_os = "linux")]
mod clock;
#[cfg(target_os = "linux")]
pub mod controller;
#[cfg(target_os = "linux")]
mod deadline;
#[cfg(target_os = "linux")]
pub mod device;
#[cfg(target_os = "linux")]
mod diagnostics;
#[cfg(target_os = "linux")]
mod dispatch;
#[cfg(target_os = "linux")]
pub mod executor;
#[cfg(target_os = "linux")]
mod extension;
#[cfg(target_os = "linux")]
mod fork_locks;
pub mod heap;
mod os;
#[cfg(target_os = "linux")]
mod report;
#[cfg(target_os = "linux")]
pub mod ring;
pub mod runtime;
#[cfg(all(test, target_os = "linux"))]
mod seeded;
#[cfg(target_os = "linux")]
mod signals;
#[cfg(target_os = "linux")]
mod spin;
#[cfg(target_os = "linux")]
pub mod tools;

#[cfg(target_os = "linux")]
pub use dispatch::{Descriptors, Transport};
pub use jitport_core::connection;
pub use jitport_core::memory::slab;
pub use jitport_core::platform::{Access, Addr, PlatformError, Span};
pub use jitport_core::{Bytes, Errors, Escaped, Text};
pub use os::{Os, OsThread};
#[cfg(target_os = "linux")]
pub use report::{Cause, Report, StackFrame};
