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
//! - [`traps`] turns its faults into errors, and stops it when it runs too long.
//!
//! Windows and macOS have [`heap`], [`buffer`], [`runtime`], [`connection`] and [`slab`], and
//! Windows has [`tools`]. The other modules are Linux's alone.
//!
//! [`heap`], [`buffer`] and [`slab`] are always there. Each other module has a cargo feature of its
//! name, which is on by default.

#![cfg_attr(docsrs, feature(doc_cfg))]
#![cfg_attr(
    not(all(feature = "controller", feature = "device", feature = "tools")),
    allow(dead_code, unused_imports, reason = "the parts share helpers, and each uses only some")
)]
#![cfg_attr(
    not(target_os = "linux"),
    allow(rustdoc::broken_intra_doc_links, reason = "the text also names Linux's modules")
)]

pub mod buffer;
#[cfg(target_os = "linux")]
mod c_stdout;
#[cfg(target_os = "linux")]
mod clock;
#[cfg(all(target_os = "linux", feature = "controller"))]
pub mod controller;
#[cfg(target_os = "linux")]
mod deadline;
#[cfg(all(target_os = "linux", feature = "device"))]
pub mod device;
#[cfg(all(target_os = "linux", any(feature = "device", feature = "executor")))]
mod diagnostics;
#[cfg(all(target_os = "linux", feature = "executor"))]
mod dispatch;
#[cfg(all(target_os = "linux", feature = "executor"))]
pub mod executor;
#[cfg(target_os = "linux")]
mod fork_locks;
pub mod heap;
#[doc(hidden)]
pub mod internal;
mod os;
#[cfg(all(target_os = "linux", feature = "ring"))]
pub mod ring;
#[cfg(feature = "runtime")]
pub mod runtime;
#[cfg(all(test, target_os = "linux"))]
mod seeded;
#[cfg(target_os = "linux")]
mod signals;
#[cfg(target_os = "linux")]
mod spin;
#[cfg(any(
    all(target_os = "linux", feature = "executor"),
    all(any(target_os = "linux", windows), feature = "tools")
))]
pub mod tools;
#[cfg(all(target_os = "linux", feature = "ring"))]
mod transport;
#[cfg(all(target_os = "linux", feature = "traps"))]
pub mod traps;

#[cfg(all(target_os = "linux", feature = "executor"))]
pub use dispatch::Descriptors;
#[cfg(feature = "connection")]
pub use jitport_core::connection;
#[cfg(all(target_os = "linux", feature = "executor"))]
pub use jitport_core::connection::{Cause, Report, StackFrame};
pub use jitport_core::memory::slab;
pub use jitport_core::platform::{Access, Addr, PlatformError, Span};
pub use jitport_core::{Bytes, Errors, Text};
pub use os::{Os, OsThread};
#[cfg(all(target_os = "linux", feature = "ring"))]
pub use transport::Transport;
