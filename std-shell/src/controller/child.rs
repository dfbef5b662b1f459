//! An executor's process.

use std::process::{self, ExitStatus};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use rustix::io::retry_on_intr;
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};

use crate::os::lock;

/// It is killed and reaped only under its lock, so a signal never goes to a reused process id.
pub(super) struct Child {
    /// The program's name, for messages.
    pub(super) program: String,
    process: Mutex<process::Child>,
    pid: Pid,
    exited: Condvar,
}

impl Child {
    pub(super) fn new(program: String, process: process::Child) -> Self {
        Self {
            program,
            pid: Pid::from_child(&process),
            process: Mutex::new(process),
            exited: Condvar::new(),
        }
    }

    pub(super) fn id(&self) -> u32 {
        self.pid.as_raw_pid().unsigned_abs()
    }

    /// Blocks until the process has exited, and then reaps it. One thread calls this.
    pub(super) fn watch(&self) {
        let unreaped = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        // It fails only if the process is gone already.
        let _ = retry_on_intr(|| waitid(WaitId::Pid(self.pid), unreaped));
        let _ = lock(&self.process).try_wait();
        self.exited.notify_all();
    }

    /// The exit status, if the process exits within `time`. If not, it is killed.
    pub(super) fn end_within(&self, time: Duration) -> Option<ExitStatus> {
        let is_running = |process: &mut process::Child| matches!(process.try_wait(), Ok(None));
        let waited = self.exited.wait_timeout_while(lock(&self.process), time, is_running);
        let (mut process, _) = waited.unwrap_or_else(PoisonError::into_inner);
        // An error means that the program ignores `SIGCHLD`, so the process is gone and its id free.
        let status = process.try_wait().ok()?;
        if status.is_none() {
            let _ = process.kill().and_then(|()| process.wait());
        }
        status
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.end_within(Duration::ZERO);
    }
}
