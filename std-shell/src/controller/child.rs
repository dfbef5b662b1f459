//! An executor's process.
//!
//! The program may reap it first, by ignoring `SIGCHLD` or by waiting for any child, and its id may
//! then go to another process. So it is named by a pidfd where there is one, and never named again
//! once it is known to be gone.

#![allow(unsafe_code, reason = "rustix lacks `PIDFD_GET_INFO`")]

use std::mem;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, WaitIdStatus, kill_process, pidfd_open,
    pidfd_send_signal, waitid,
};

use super::spawning::Process;
use crate::deadline::Deadline;
use crate::os::{Descriptor, generation, lock};

/// It is killed and reaped only under its lock, so that a signal never goes to a reaped id.
pub(super) struct Child {
    /// The program's name, for messages.
    pub(super) program: String,
    pid: Pid,
    state: Mutex<State>,
    exited: Condvar,
    /// The [`generation`] of its parent.
    parent: u32,
    _process: Process,
}

enum State {
    /// With its pidfd, from Linux 5.4 on.
    Running(Option<Descriptor>),
    Gone(Option<ExitStatus>),
}

impl Child {
    pub(super) fn new(program: String, process: Process) -> Self {
        let pid = process.pid;
        let pidfd = pidfd_open(pid, PidfdFlags::empty()).ok();
        // Linux 5.3 has pidfds, and cannot wait for one.
        let can_wait = |pidfd: &Descriptor| {
            let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
            pidfd.get().is_ok_and(|it| waitid(WaitId::PidFd(it), peek).err() != Some(Errno::INVAL))
        };
        let pidfd = pidfd.and_then(|pidfd| Descriptor::new(pidfd).ok()).filter(can_wait);
        Self {
            program,
            pid,
            state: Mutex::new(State::Running(pidfd)),
            exited: Condvar::new(),
            parent: generation(),
            _process: process,
        }
    }

    pub(super) fn id(&self) -> u32 {
        self.pid.as_raw_pid().unsigned_abs()
    }

    /// Blocks until the process has exited, and then reaps it. One thread calls this, at the start.
    pub(super) fn watch(&self) {
        let unreaped = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        // It fails only if the process is gone already.
        let _ = retry_on_intr(|| waitid(WaitId::Pid(self.pid), unreaped));
        self.reap(&mut lock(&self.state), WaitIdOptions::NOHANG);
        self.exited.notify_all();
    }

    /// The exit status, if the process exits within `time`. If not, it is killed.
    pub(super) fn end_within(&self, time: Duration) -> Option<ExitStatus> {
        let is_running = |state: &mut State| {
            self.reap(state, WaitIdOptions::NOHANG);
            matches!(state, State::Running(_))
        };
        let waited = self.exited.wait_timeout_while(lock(&self.state), time, is_running);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        let killed = match &*state {
            State::Gone(status) => return *status,
            State::Running(pidfd) => match still_open(pidfd) {
                Some(pidfd) => pidfd_send_signal(pidfd, Signal::KILL),
                None => kill_process(self.pid, Signal::KILL),
            },
        };
        if killed.is_ok() {
            self.reap(&mut state, WaitIdOptions::empty());
        }
        None
    }

    fn reap(&self, state: &mut State, options: WaitIdOptions) {
        let State::Running(pidfd) = state else { return };
        let pidfd = still_open(pidfd);
        let id = || pidfd.map_or(WaitId::Pid(self.pid), WaitId::PidFd);
        *state =
            State::Gone(match retry_on_intr(|| waitid(id(), WaitIdOptions::EXITED | options)) {
                Ok(None) => return,
                Ok(Some(status)) => exit_status(status),
                Err(_) => pidfd.and_then(status_after_reaping),
            });
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if self.parent == generation() {
            self.end_within(Duration::ZERO);
        }
    }
}

fn still_open(pidfd: &Option<Descriptor>) -> Option<BorrowedFd<'_>> {
    pidfd.as_ref()?.get().ok()
}

/// In the encoding of `waitpid`.
fn exit_status(status: WaitIdStatus) -> Option<ExitStatus> {
    let core = if status.dumped() { 0x80 } else { 0 };
    let signalled = status.terminating_signal().map(|signal| signal | core);
    signalled.or(status.exit_status().map(|code| code << 8)).map(ExitStatus::from_raw)
}

/// The status of a process that someone else has reaped. Linux keeps it from 6.15 on.
fn status_after_reaping(pidfd: BorrowedFd<'_>) -> Option<ExitStatus> {
    const EXIT: u64 = libc::PIDFD_INFO_EXIT as u64;
    // The other thread may not have finished reaping. The pidfd reports `POLLHUP` once it has.
    let hangup = &mut [PollFd::new(&pidfd, PollFlags::empty())];
    Deadline::after(Duration::from_millis(100)).poll(hangup).ok()?;
    // SAFETY: it is made of integers, and is what this request fills.
    let (outcome, info) = unsafe {
        let mut info: libc::pidfd_info = mem::zeroed();
        info.mask = EXIT;
        (libc::ioctl(pidfd.as_raw_fd(), libc::PIDFD_GET_INFO, &raw mut info), info)
    };
    (outcome == 0 && info.mask & EXIT != 0).then(|| ExitStatus::from_raw(info.exit_code))
}
