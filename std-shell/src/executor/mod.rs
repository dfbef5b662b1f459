//! Holding and running the code that a controller links.
//!
//! [`main`] is the whole of `jitport-executor`: it reads the arguments, reports crashes and
//! enforces limits. An [`Executor`] serves one connection inside a process that has other work.
//!
//! # What the code sees
//!
//! - **Threads.** Calls run on worker threads, whose stacks are as large as the main thread's and
//!   at least 8 MiB. Workers never exit, and later connections reuse them. There are about as many
//!   as the most calls that ever ran at once. `pthread_exit` aborts on a worker, but the code's own
//!   threads may use it.
//! - **Output.** C's `stdout`, and `std::cout` with it, is flushed when a call returns.
//! - **`fork`.** A child that returns from `main` exits with that status.
//! - **`exit`.** It ends the executor with that status. LLVM's controllers then print
//!   `disconnecting` and return 1.
//! - **C++ libraries.** libstdc++ or libc++ is loaded when a look-up needs it. If both are, the
//!   first handles all exceptions, and code that makes the other's `std::exception_ptr` fails to
//!   link. An ORC runtime that was built against libc++ is served as a program is, but has not been
//!   tested.
//!
//! [`main`] describes signals, descriptors and limits.
//!
//! # The end of a program
//!
//! A program ends when its `main` returns, it calls `exit`, the ORC runtime closes it, the
//! controller frees its code, or the connection ends. With glibc, the executor then does what the
//! end of a process would.
//!
//! | What the program has left | What happens |
//! |---|---|
//! | Thread-local objects of the threads that ran its calls | They are destroyed first. |
//! | Static objects, and handlers of `atexit` and `on_exit` | They run last to first. |
//! | C streams, and C++ streams after `sync_with_stdio(false)` | They are flushed. |
//! | Handlers of `at_quick_exit` and `pthread_atfork`, and pthread keys | They are removed when the code is freed. |
//! | Signal handlers | The earlier action is restored when the code is freed. A timer's signal is then ignored, so that it is not fatal. |
//! | Handlers of `std::set_terminate` and `std::set_new_handler` | The earlier handler is restored when the code is freed. |
//! | A `setvbuf` buffer, an `fopencookie` function or a `putenv` string | When its memory is freed, the stream becomes unbuffered, the stream fails, or the string is copied. |
//! | Threads from `pthread_create`, `thrd_create` or `std::thread` | They keep running, and their code stays. |
//!
//! A return from `main` ends only that program. It runs the handlers that the call registered and
//! those in its own object, or under the ORC runtime those of its own library. The ORC runtime
//! never runs what `atexit` registers, so on x86-64 the executor redirects the runtime's `atexit`
//! and `__cxa_atexit` to its own. It cannot do so for LLVM 19's runtime.
//!
//! While one of a program's threads lives, a request to free code succeeds but is deferred, with
//! its dealloc actions. Code that was loaded after the thread started is freed at the next load.
//! Older code is freed at the first request after the thread has ended. If the controller loads new
//! code into the same place, the old code is freed then. But if the thread started in that code, or
//! has outlived its `main`, the load fails.
//!
//! A shared library may call the program from its own threads and destructors. So once a `main` has
//! returned and a library may be open, [`main`] leaves freed code mapped until the controller next
//! reserves or loads, and unmaps nothing after the connection ends. An [`Executor`] unmaps at once,
//! so there a library must have finished with the code by the time it is freed.
//!
//! # Crash reports and debugging
//!
//! A report goes to the standard error that the executor started with, even if the program has
//! closed or replaced that. Its first line names the innermost frame of JIT'd code, and its
//! backtrace has up to 48 frames.
//!
//! - A stack overflow is named as such, in place of `SIGSEGV`. It is reported on threads that run
//!   calls, and on those that JIT'd code starts with `pthread_create`, `thrd_create` or
//!   `std::thread`. Other faults are reported on every thread.
//! - An uncaught C++ exception prints its type and `what()`, and then a `SIGABRT` report with the
//!   stack of the throw.
//! - A call of `exit` is reported only with glibc.
//! - If the crashed thread holds a lock that the report needs, then after 3 s one line is printed,
//!   with the signal and the address of the instruction.
//!
//! The signal handler only passes the registers to a monitor thread, so a corrupt heap does not
//! keep the process from dying. JIT'd code may install its own handlers, and may call or restore
//! the executor's.
//!
//! The log names functions from the Setup message and from earlier look-ups. The executor does not
//! know the argument types of JIT'd functions, so it shows the arguments' length and first 16
//! bytes.
//!
//! GDB's JIT interface works in a stripped executor too. A debug object or an unwind table is
//! deregistered with its memory, even if the controller does not ask. The executor does not merge
//! unwind tables, so with libgcc 12 it frees many objects in linear time only if the newest go
//! first. Line and unwind records for perf are passed on to the jitdump.

#![cfg_attr(
    not(all(target_arch = "x86_64", target_env = "gnu")),
    allow(dead_code, unused_imports, reason = "some of it is only for the recovery of cells")
)]

// `services` answers the controller's calls, and `program` starts and ends what they load. Only an
// executor that owns its process uses `process` (arguments, signals, limits), `crash` (reports) and
// `isolation` (calls that fail alone).
mod barrier;
mod crash;
mod event_count;
mod futex;
mod handover;
pub(crate) mod isolation;
mod loader;
pub(crate) mod process;
mod program;
#[cfg_attr(not(all(target_arch = "x86_64", target_env = "gnu")), path = "recovery/unsupported.rs")]
mod recovery;
mod services;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use jitport_core::Text;
use jitport_core::connection::{
    Connection, IncomingCall, Limits, Outcome, PublishError, Reply, ReplyError, Services, sps,
};
use jitport_core::internal::executor::Launch;
use jitport_core::platform::PlatformError;

pub use process::{main, main_with};

use crate::Os;
use crate::c_stdout::flush_stdout;
use crate::diagnostics::log_error;
use crate::dispatch::{Endpoint, Handler, Transport};
use barrier::stop_cpp_exceptions;
use process::Monitor;
use program::Session;
use services::postponed::IS_EXITING;

/// An executor with every service that LLVM's controllers expect.
///
/// It isolates the controller from the code's faults. It is not a sandbox: whoever is at the other
/// end of the transport can do anything that this process can.
///
/// ```no_run
/// use std::os::unix::net::UnixStream;
///
/// use jitport::Descriptors;
/// use jitport::executor::Executor;
///
/// # fn serve(socket: UnixStream) -> Result<(), Box<dyn std::error::Error>> {
/// let mut executor = Executor::new()?;
/// executor.services().add_function("double", |call| call.reply(call.args::<u64>()? * 2))?;
/// // SAFETY: the controller at the other end is our own.
/// let outcome = unsafe { executor.serve(Descriptors::socket(socket)?) }?;
/// assert!(outcome.is_clean(), "{outcome}");
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct Executor {
    session: Session,
    services: Services<Os>,
    limits: Limits,
    grace: Duration,
}

impl Executor {
    /// An executor that reports failed calls to the `log` facade, or without a logger on standard
    /// error.
    ///
    /// # Errors
    ///
    /// If there is no memory for its services.
    pub fn new() -> Result<Self, PublishError<Os>> {
        Self::launched(Launch::Released)
    }

    fn launched(launch: Launch) -> Result<Self, PublishError<Os>> {
        let session = Session::new();
        let mut services = services::llvm_services(launch, session.id())?;
        services.set_reporter(|error| log_error(error))?;
        Ok(Self { session, services, limits: Limits::new(), grace: Duration::from_secs(2) })
    }

    /// The services, for adding your own, setting the reporter, or using another dispatcher.
    pub fn services(&mut self) -> &mut Services<Os> {
        &mut self.services
    }

    /// Sets the limits of the connection.
    #[must_use]
    pub fn limits(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }

    /// Sets how long running calls are awaited after the connection ends. The default is 2 s.
    #[must_use]
    pub fn grace(self, grace: Duration) -> Self {
        Self { grace, ..self }
    }

    /// The target triple that the Setup announces.
    pub fn triple() -> String {
        let vendor = if cfg!(target_arch = "x86_64") { "pc" } else { "unknown" };
        let libc = if cfg!(target_env = "musl") { "musl" } else { "gnu" };
        format!("{}-{vendor}-linux-{libc}", std::env::consts::ARCH)
    }

    /// Serves one controller until the connection ends, and then shuts the services down.
    ///
    /// Calls run on other threads, whose stacks are as large as the main thread's. If some outlast
    /// the [grace](Self::grace), or threads that the code has started still run, its memory stays
    /// until the last of them ends.
    ///
    /// Once the connection has ended, calls to the controller fail. If the code's memory has to
    /// stay, its dealloc actions do not run.
    ///
    /// # Errors
    ///
    /// If there is no memory to start. Whatever happens later is in the outcome.
    ///
    /// # Safety
    ///
    /// The controller is trusted with this process, and each address that was published to it is
    /// what the name leads it to expect. Threads that its code has not started itself, such as a
    /// library's, must not call back or run that code after this returns.
    #[allow(unsafe_code, reason = "serving a controller trusts it")]
    pub unsafe fn serve(self, transport: impl Transport) -> Result<Outcome<Os>, PlatformError> {
        // SAFETY: the caller's promise.
        unsafe { self.serve_monitored(Box::new(transport), None) }
    }

    /// # Safety
    ///
    /// As for [`serve`](Self::serve).
    #[allow(unsafe_code, reason = "serving a controller trusts it")]
    unsafe fn serve_monitored(
        self,
        transport: Box<dyn Transport>,
        monitor: Option<Arc<Monitor>>,
    ) -> Result<Outcome<Os>, PlatformError> {
        let handler = CallHandler { session: self.session, services: self.services, monitor };
        let endpoint = Endpoint::new(Connection::executor, self.limits, transport, handler)?;
        let CallHandler { session, services, monitor } = &endpoint.handler;
        let triple = Self::triple();
        let setup = services.setup(&triple, program::InterceptedPeer::new(&*endpoint));
        endpoint.send(|connection| connection.send_setup(&setup));

        monitor.iter().for_each(|monitor| monitor.connected(&endpoint));
        endpoint.read_first_call();
        let ending = endpoint.supervise();
        monitor.iter().for_each(|monitor| monitor.disconnected());
        let still_running = endpoint.drain(self.grace);
        IS_EXITING.fetch_or(monitor.is_some(), Ordering::Relaxed);
        let outcome = stop_cpp_exceptions(|| {
            if still_running == 0 {
                session.end();
            }
            services.shutdown(ending, still_running, &*endpoint)
        });
        session.keep_for_threads(Arc::clone(&endpoint));
        Ok(outcome)
    }
}

/// Runs the controller's calls. One exists only for a trusted controller.
struct CallHandler {
    /// Fields drop in order, so the exit handlers run before the services free their code.
    session: Session,
    services: Services<Os>,
    monitor: Option<Arc<Monitor>>,
}

impl Handler for CallHandler {
    #[allow(unsafe_code, reason = "serving a controller trusts it")]
    fn serve(endpoint: &Endpoint<Self>, call: &IncomingCall<Os>) -> Reply<Os> {
        let this = &endpoint.handler;
        let watched = this.monitor.as_ref().map(|monitor| monitor.watch_call());
        let _noted = recovery::note_call();
        // SAFETY: the promise made to `Executor::serve`.
        let run = || unsafe { this.services.call(call.function(), call.args(), endpoint) };
        let run = || this.session.during_call(call.args(), run);
        let reply = catch_unwind(AssertUnwindSafe(|| stop_cpp_exceptions(run)))
            .unwrap_or_else(|_| Err(ReplyError::Other(Text::new(&Os, "the service panicked"))));

        if endpoint.check_process().is_err() {
            // The code forked, and the child returned from `main`. Only the parent may answer.
            let status = reply.ok().and_then(|bytes| sps::decode(&bytes).ok());
            // SAFETY: `exit` is what returning from `main` does.
            unsafe { libc::exit(status.unwrap_or(0)) }
        }
        flush_stdout();
        drop(watched);
        reply
    }
}
