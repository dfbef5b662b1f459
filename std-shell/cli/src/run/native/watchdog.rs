//! A process that holds a native program to the executor's limits of time and memory.
//!
//! A thread would not survive `exec`, and one that the program started would keep it from ending
//! by `pthread_exit`.

#![allow(unsafe_code, reason = "only libc has `fork` and `sigqueue`")]

use std::io::Write;
use std::time::{Duration, Instant};
use std::{fs, io, ptr};

use jitport::Cause;
use jitport::internal::ProcessLimits;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{PidfdFlags, Signal, getpid, pidfd_open, pidfd_send_signal};

const CHECK_INTERVAL: Duration = Duration::from_millis(5);

/// How long the program gets for its report, before it is killed.
const REPORT_TIME: Duration = Duration::from_secs(5);

/// Starts watching this process, if there are any `limits`. With `has_crash_c` it can report itself.
pub(super) fn start(limits: ProcessLimits, has_crash_c: bool) -> io::Result<()> {
    if limits == ProcessLimits::default() {
        return Ok(());
    }
    let (pid, started) = (getpid(), Instant::now());
    let process = pidfd_open(pid, PidfdFlags::empty())?;
    let ends_within = |time: Duration| {
        let timeout = Timespec::try_from(time).ok();
        poll(&mut [PollFd::new(&process, PollFlags::IN)], timeout.as_ref()).is_ok_and(|n| n > 0)
    };
    let resident = || {
        let figures = fs::read_to_string(format!("/proc/{}/statm", pid.as_raw_pid())).ok()?;
        let pages: u64 = figures.split(' ').nth(1)?.parse().ok()?;
        Some(pages * rustix::param::page_size() as u64)
    };
    detached(|| {
        while !ends_within(CHECK_INTERVAL) {
            // `crash.c` reads the limit from the signal's value, whose lowest bit tells which it is.
            let (cause, value) = match (limits.call_timeout, limits.max_memory) {
                (Some(limit), _) if started.elapsed() > limit => {
                    (Cause::CallTimeout(limit), (limit.as_nanos() as usize) << 1)
                }
                (_, Some(limit)) if resident() > Some(limit) => {
                    (Cause::MemoryLimit(limit), (limit as usize) << 1 | 1)
                }
                _ => continue,
            };
            let value = libc::sigval { sival_ptr: ptr::without_provenance_mut(value) };
            // SAFETY: this only sends a signal, to a process that was alive a moment ago.
            let is_asked = has_crash_c
                && unsafe { libc::sigqueue(pid.as_raw_pid(), libc::SIGSYS, value) } == 0;
            if !(is_asked && ends_within(REPORT_TIME)) {
                // The signal comes first, since standard error may be full or broken.
                let _ = pidfd_send_signal(&process, Signal::KILL);
                let _ = writeln!(io::stderr(), "jitport: {cause}");
            }
            return;
        }
    })
}

/// Runs `work` in a grandchild, which the program's `wait` does not see and its Ctrl-C does not reach.
fn detached(work: impl FnOnce()) -> io::Result<()> {
    // SAFETY: this process has one thread, so its children may do anything. Nothing in the
    // grandchild uses the two streams, which would keep the program's pipes open.
    unsafe {
        match libc::fork() {
            -1 => return Err(io::Error::last_os_error()),
            0 => {}
            child => {
                let mut status = 0;
                libc::waitpid(child, &raw mut status, 0);
                return if status == 0 { Ok(()) } else { Err(io::ErrorKind::WouldBlock.into()) };
            }
        }
        let grandchild = libc::fork();
        if grandchild == 0 {
            libc::setpgid(0, 0);
            libc::close(libc::STDIN_FILENO);
            libc::close(libc::STDOUT_FILENO);
            work();
        }
        libc::_exit((grandchild == -1).into())
    }
}
