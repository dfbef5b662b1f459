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
    let transport = Box::new(masks::MaskingTransport(transport));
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
