//! Work that a call leaves until its reply is written, so that the controller need not wait for it.
//!
//! The work is done before the next call begins, and before the reply if another call or one of the
//! program's threads is running, so no code sees it undone. A failure is logged, since the reply has
//! gone. Only an executor that owns its process does this.

use std::io;
use std::sync::Mutex;

use crate::dispatch::Transport;
use crate::executor::program;
use crate::os::lock;

struct State {
    jobs: Vec<Box<dyn FnOnce() + Send>>,
    running_calls: usize,
}

/// It is locked while the jobs run, so that no call begins meanwhile.
static STATE: Mutex<State> = Mutex::new(State { jobs: Vec::new(), running_calls: 0 });

impl State {
    fn run_jobs(&mut self) {
        self.jobs.drain(..).for_each(|job| job());
    }
}

/// Whether the running call may [`add`] work.
pub(super) fn is_possible() -> bool {
    lock(&STATE).running_calls > 0
}

/// `job` must be brief, and must neither run the program's code nor add another.
pub(super) fn add(job: impl FnOnce() + Send + 'static) {
    lock(&STATE).jobs.push(Box::new(job));
}

pub(in crate::executor) fn begin_call() {
    let mut state = lock(&STATE);
    state.running_calls += 1;
    state.run_jobs();
}

pub(in crate::executor) fn end_call() {
    let mut state = lock(&STATE);
    state.running_calls -= 1;
    if !state.jobs.is_empty() && (state.running_calls > 0 || program::has_any_threads()) {
        state.run_jobs();
    }
}

/// A transport that runs the jobs after each write.
pub(in crate::executor) struct JobsAfterWrites<T>(pub(in crate::executor) T);

impl<T: Transport> Transport for JobsAfterWrites<T> {
    fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }

    fn write_all(&self, bytes: &[u8]) -> io::Result<()> {
        let outcome = self.0.write_all(bytes);
        lock(&STATE).run_jobs();
        outcome
    }

    fn interrupt(&self) {
        self.0.interrupt();
    }
}
