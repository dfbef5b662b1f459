//! An executor that owns its process: arguments, channels, signals and limits.

#![allow(unsafe_code, reason = "takes over descriptors and signals")]

mod call_clock;
mod channel;
mod descriptors;
mod masks;
mod monitor;
mod options;
mod resident;
mod tcp;

use std::error::Error;
use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use jitport_core::connection::{PublishError, Services};
use jitport_core::internal::Escaped;
use jitport_core::internal::extension;
use jitport_core::platform::Addr;

pub(super) use masks::{is_blocked_in_calls, share_mask};
pub(super) use monitor::{Monitor, exit_for};
pub use options::{ProcessLimits, limits_from_environment};

use super::services::after_reply::JobsAfterWrites;
use super::{Executor, crash, isolation, recovery};
use crate::Os;
use crate::diagnostics::print;
use crate::dispatch::Logged;
use crate::os::Descriptor;
use options::{Options, Request};

/// The stack size of the threads that the executor starts for its own work.
pub(super) const HELPER_STACK_LEN: usize = 1 << 20;

/// Runs this process as `jitport-executor` with these arguments, which omit the program's name.
///
/// It takes over the fatal signals, and the descriptors that the arguments name. It gives `SIGPIPE`
/// its default action, which Rust's runtime takes away. Return what it returns from `main`.
///
/// # Arguments
///
/// `--help` lists them, and `--version` prints the version. A flag overrides its environment
/// variable, and an empty variable counts as unset. A switch can be turned off, as in
/// `--quiet-exit=0`. A time needs its unit. A size is in bytes, or has a unit such as `MiB` or
/// `MB`.
///
/// Write an IPv6 address as `[::1]:PORT`. With port 0 it prints `listening on ADDRESS` on standard
/// output. With `stdio`, the code reads an empty input. With `ring`, if no ring can be made, it
/// speaks over the socket, which jitport's controller accepts and `RingTransport` does not.
///
/// # Limits
///
/// The message for a limit contains `call timeout`, `memory limit`, `frame size limit` or
/// `concurrent call limit`. If the controller goes while calls run, it contains `still running`.
///
/// - The timeout does not count waiting for a CPU, and may also credit a call with its worker's
///   earlier waits, up to the length of the timeout. Without `/proc/self/schedstat`, all time
///   counts. A call of an isolated module is stopped alone, if it is in compiled code.
/// - Without `/proc`, the memory limit is refused.
/// - A frame takes memory as its bytes arrive, whatever size it claims.
/// - A call over a limit ends the connection and gets no result, because LLVM would read an empty
///   result of a `void` call as success.
/// - A controller that leaves more than 1 GiB of results unread is disconnected.
/// - The process exits 4 s after the controller has gone, even if a dealloc action or an exit
///   handler is stuck. It first removes its shared-memory names, as it does on a crash. After a
///   clean end in which those have all finished, shared libraries' destructors have until 30 s.
///
/// If the system refuses a request, the error names the limit: address space (`ulimit -v`), data
/// size (`ulimit -d`), file size (`ulimit -f`) or mapping count (`vm.max_map_count`). The kernel
/// has one error code for all but file size, so the executor counts its mappings and otherwise
/// names the limit that is set. With both `-d` and `-v` set, the kernel does not check `-d` for a
/// request that is larger than the address space left, and a later `malloc` fails instead. The
/// executor also works under `PR_SET_MDWE`.
///
/// # Signals
///
/// Only a thread that runs a call takes signals, or one idle thread while no call runs. The mask
/// that a call leaves holds for later calls. The mask that it has set also holds for the calls that
/// it causes, as through a lazy link. `SIGXCPU` and the signals that get crash reports start
/// unblocked, whatever was inherited.
///
/// Workers and the code's threads have an alternate signal stack, so that a stack overflow can be
/// reported. A handler with `SA_ONSTACK` runs there. That stack has a guard, and is as long as the
/// thread's own, or under `ulimit -v` or `-d` at most 1/128 of the limit.
///
/// # Descriptors
///
/// The executor's descriptors have numbers from 992 on, or among the last 32 under a lower limit.
/// The code's `close`, `closefrom` and `close_range` skip them. If a library or a raw system call
/// closes one, a thread with a descriptor table of its own restores it. Before Linux 5.9 the
/// connection ends instead, with an error. The executor's messages go to the standard error that it
/// started with.
///
/// # LLVM's development branch
///
/// Its `llvm-jitlink` takes `--oop-launch` in place of `--oop-executor`. The branch still changes,
/// so these are provisional: the `tcp:` and `socket:` channels, `orc_rt_ci_sps_mem_*`,
/// `orc_rt_ci_sps_call_*`, `orc_rt_ci_sps_*_create` and `orc_rt_ci_aa_sps_*`.
///
/// No message states a version. A controller counts as the development branch if it uses a
/// provisional channel and calls an `orc_rt_ci_sps_mem_*` or `orc_rt_ci_sps_call_*` function. It
/// then gets the text of out-of-band errors, and must end with a Hangup. Released LLVMs get an
/// empty result, with the text on standard error, and may simply close.
///
/// # Safety
///
/// It is called once, and nothing else in the process uses those descriptors. Whoever supplies the
/// arguments is trusted with the process, as is the controller that they lead to.
pub unsafe fn main(args: impl IntoIterator<Item = OsString>) -> ExitCode {
    // SAFETY: the caller's promise.
    unsafe { main_with(args, |_| Ok(())) }
}

/// Like [`main`], with services of your own, which `add` adds.
///
/// # Safety
///
/// As for [`main`].
pub unsafe fn main_with(
    args: impl IntoIterator<Item = OsString>,
    add: impl FnOnce(&mut Services<Os>) -> Result<(), PublishError<Os>>,
) -> ExitCode {
    // SAFETY: the default action is always sound, and the rest is the caller's promise.
    unsafe {
        libc::signal(libc::SIGPIPE, libc::SIG_DFL);
        executor_main(args, add)
    }
}

/// Like [`main_with`], but leaves `SIGPIPE` as it is, for a program that has kept what it inherited.
///
/// # Safety
///
/// As for [`main`].
pub unsafe fn executor_main(
    args: impl IntoIterator<Item = OsString>,
    add: impl FnOnce(&mut Services<Os>) -> Result<(), PublishError<Os>>,
) -> ExitCode {
    let served = match Request::parse(args, |name| std::env::var_os(name)) {
        Ok(Request::Print(text)) => writeln!(io::stdout(), "{text}").map_err(Into::into),
        // SAFETY: the caller's promise.
        Ok(Request::Serve(options)) => unsafe { serve(&options, add) },
        Err(mistake) => Err(format!("{mistake}\n\n{}", options::usage()).into()),
    };
    served.map_or_else(
        |error| {
            print(error);
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// # Safety
///
/// As for [`main`].
unsafe fn serve(
    options: &Options,
    add: impl FnOnce(&mut Services<Os>) -> Result<(), PublishError<Os>>,
) -> Result<(), Box<dyn Error>> {
    let fillers = descriptors::fill_closed_streams();
    limit_malloc_arenas();
    let mut watch = options.settings.watch;
    if options.settings.recover {
        recovery::enable(watch.call_timeout.take())?;
    }
    let monitor = Monitor::new(watch);
    let mut executor =
        Executor::launched(options.channel.launch())?.limits(options.settings.limits);
    add_extension(executor.services(), Arc::clone(&monitor))?;
    isolation::offer(executor.services())?;
    add(executor.services())?;

    Descriptor::start_keeping();
    // SAFETY: the caller's promise about the descriptors.
    let mut transport = unsafe { options.channel.open(options.settings.policy) }?;
    if options.settings.watch.max_memory.is_some() {
        resident::open()
            .map_err(|error| format!("cannot enforce the memory limit without /proc: {error}"))?;
    }
    if options.settings.log {
        transport = Box::new(Logged::new(transport, options.settings.limits)?);
    }
    drop(fillers);
    masks::start();
    let transport = Box::new(JobsAfterWrites(masks::MaskingTransport(transport)));
    // SAFETY: the caller's promise about the controller.
    let outcome = unsafe { executor.serve_monitored(transport, Some(Arc::clone(&monitor))) };
    crash::expect_exit();
    match outcome? {
        outcome if outcome.is_clean() => {
            monitor.ended_cleanly();
            Ok(())
        }
        outcome => Err(outcome.to_string().into()),
    }
}

/// The function that JIT'd code gets in place of libc's `name`, if this process is an executor's.
pub(super) fn interposer(name: &[u8]) -> Option<Addr> {
    masks::note_look_up(name);
    let for_descriptors = descriptors::interposer(name).filter(|_| Descriptor::is_keeping());
    for_descriptors.or_else(|| recovery::interposer(name))
}

/// glibc reserves a 64 MiB arena for each thread that allocates, which soon exhausts `ulimit -v`.
fn limit_malloc_arenas() {
    #[cfg(target_env = "gnu")]
    if rustix::process::getrlimit(rustix::process::Resource::As).current.is_some() {
        // SAFETY: this only tunes the allocator.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    }
}

fn add_extension(
    services: &mut Services<Os>,
    monitor: Arc<Monitor>,
) -> Result<(), PublishError<Os>> {
    // jitport's own controller says hello. It then gets each error itself, and decides what to print.
    static IS_GREETED: AtomicBool = AtomicBool::new(false);
    services.set_reporter(|error| {
        if !IS_GREETED.load(Ordering::Relaxed) {
            print(error);
        }
    })?;
    extension::offer(services, move |call_timeout, max_memory| {
        IS_GREETED.store(true, Ordering::Relaxed);
        monitor.set_limits(call_timeout, max_memory)
    })
}

fn shown(text: &str) -> Escaped<'_> {
    Escaped(text.as_bytes())
}
