//! Turns faults in compiled code into errors, and stops compiled code that runs too long.
//!
//! ```
//! use jitport::heap::CodeHeap;
//! use jitport::traps::{TrapKind, catch};
//!
//! # #[cfg(target_arch = "x86_64")] {
//! let heap = CodeHeap::new()?;
//! let block = heap.publish(&[0x0f, 0x0b])?; // ud2
//! // SAFETY: the block is a function of this type, and the closure has nothing to drop.
//! let trap = unsafe { catch(&heap, || block.addr().as_function::<extern "C" fn()>()()) };
//!
//! let trap = trap.unwrap_err();
//! assert!(matches!(trap.kind, TrapKind::Fault { .. }));
//! assert_eq!(trap.pc, Some(block.addr()));
//! # }
//! # Ok::<(), jitport::heap::HeapError>(())
//! ```
//!
//! [`catch`] saves the registers that its caller relies on, as `setjmp` does. The signal handler
//! records where the code was, and changes the interrupted context so that the thread resumes
//! inside `catch`. It then returns normally, so the kernel restores the signal mask and the
//! protection-key rights. Callee-saved registers and the rounding mode are restored too.
//!
//! # What it takes from the process
//!
//! Nothing is installed until the first call, and the handlers then stay. A handler that was there
//! before is called on the alternate signal stack. A thread's first call unblocks `SIGSEGV`,
//! `SIGBUS`, `SIGILL`, `SIGFPE` and `SIGTRAP` for good, and maps 320 KiB of addresses for that stack.
//! Its first call with [`Limits`] makes a POSIX timer, which counts against `ulimit -i`. Both are
//! freed with the thread. A call that does not trap makes no system call, unless it has limits.
//!
//! The timer does not make a host function's system calls fail with `EINTR`, except that it can for
//! one that is busy in a kernel without `CONFIG_POSIX_CPU_TIMERS_TASK_WORK`.
//!
//! Listing the callers beyond a host function needs glibc 2.35.

#![allow(unsafe_code, reason = "handles signals, and reads and abandons stack frames")]

mod call;
mod code;
#[cfg_attr(target_arch = "x86_64", path = "cpu/x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "cpu/aarch64.rs")]
#[cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), path = "cpu/other.rs")]
mod cpu;
mod handler;
mod host_frames;
mod install;
mod limits;
#[cfg(feature = "runtime")]
pub(crate) mod runtimes;
mod sanitizers;
mod stop;
mod thread;
mod timer;
mod trap;
mod walk;

pub use call::{catch, catch_with, should_stop};
pub use code::Code;
pub use handler::handle_signal;
pub use limits::{Limits, Stopper};
#[cfg(feature = "executor")]
pub(crate) use timer::TICK_SIGNAL;
pub use trap::{MAX_CALLERS, Trap, TrapKind};
