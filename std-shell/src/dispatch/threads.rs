//! The pool of worker threads, which grows on demand. The loom models replace this file.
//!
//! Workers are shared by all connections, and block signals except while they run calls. One that
//! has run JIT'd code never exits: that code leaves thread-local destructors on it, which would run
//! after the code is gone.

pub(super) use super::locks::{Condvar, Mutex, MutexGuard, lock, wait};

use std::cell::Cell;
use std::collections::VecDeque;
use std::ffi::{CStr, c_void};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{io, mem, ptr};

use jitport_core::platform::{Lanes, Pages};
use rustix::process::{Resource, getrlimit};

use crate::Os;
use crate::deadline::Deadline;
pub(super) use crate::os::generation;
pub(super) use crate::signals::Mask;
use crate::signals::with_signals_blocked;

type Job = Box<dyn FnOnce() + Send>;

/// How long an idle worker waits for a job before it exits.
const IDLE_TIME: Duration = Duration::from_secs(5);

/// Set by an executor that owns its process, which gives workers their signal masks itself. It runs
/// on a worker after each job, and blocks its signals.
pub(crate) static BETWEEN_JOBS: OnceLock<fn()> = OnceLock::new();

thread_local! {
    static HAS_RUN_CODE: Cell<bool> = const { Cell::new(false) };
}

/// Where an idle worker waits for its next job.
#[derive(Default)]
struct JobSlot {
    job: Mutex<Option<Job>>,
    filled: Condvar,
}

/// The idle workers, and the [`generation`] of the process that has them. The last to go idle is
/// the first to get a job, since its stack is most likely to be in the cache.
static IDLE: Mutex<(VecDeque<Arc<JobSlot>>, u32)> = Mutex::new((VecDeque::new(), 0));

/// A `fork` waits until this returns, so that no child inherits the lock while it is held.
fn with_idle<R>(change: impl FnOnce(&mut VecDeque<Arc<JobSlot>>) -> R) -> R {
    let this_process = generation();
    Os.enter(|_| {
        let (workers, owner) = &mut *lock(&IDLE);
        if mem::replace(owner, this_process) != this_process {
            workers.clear();
        }
        change(workers)
    })
}

/// Runs `job` on an idle worker, or on a new one.
pub(super) fn run_on_worker(job: impl FnOnce() + Send + 'static) -> io::Result<()> {
    if let Some(job_slot) = with_idle(VecDeque::pop_back) {
        *lock(&job_slot.job) = Some(Box::new(job));
        job_slot.filled.notify_one();
        return Ok(());
    }
    let start = || spawn(c"jitport-worker", stack_len(), || work(Box::new(job)));
    check_room(stack_len()).and_then(|()| start()).map_err(|error| {
        // `pthread_create` gives the same error for a lack of memory as for too many threads.
        match crate::os::memory_limit(true) {
            Some(limit) => io::Error::new(error.kind(), format!("{error}, probably {limit}")),
            None => error,
        }
    })
}

/// Gives this worker `mask` for the rest of its job, in which it will run JIT'd code.
pub(super) fn prepare_for_code(mask: &Mask) {
    HAS_RUN_CODE.set(true);
    if BETWEEN_JOBS.get().is_none() {
        mask.install();
    }
}

/// Blocks this worker's signals again, since it has nothing more to do.
pub(super) fn prepare_to_idle() {
    match BETWEEN_JOBS.get() {
        Some(hook) => hook(),
        None if HAS_RUN_CODE.get() => _ = Mask::block_all(),
        None => {}
    }
}

/// Under an address-space limit, fails unless a stack fits with room to spare. If it only just fit,
/// the next `malloc` would fail and abort the process.
fn check_room(stack_len: usize) -> io::Result<()> {
    const ROOM: usize = 1 << 20;
    if getrlimit(Resource::As).current.is_none() {
        return Ok(());
    }
    let len = stack_len.saturating_add(ROOM) & !(Os.page_size() - 1);
    let span = Os.reserve(len).map_err(|error| io::Error::from_raw_os_error(error.code()))?;
    #[allow(unsafe_code, reason = "gives the probe back")]
    // SAFETY: the reservation is new, so nothing uses it.
    let _ = unsafe { Os.release(span) };
    Ok(())
}

/// Starts a detached thread that takes none of the program's signals. Unlike one of `std`'s, it
/// does not begin by taking the loader's lock, which a library's constructor may hold for as long
/// as it likes. A panic in it aborts.
#[allow(unsafe_code, reason = "only libc has bare threads")]
pub(crate) fn spawn(
    name: &'static CStr,
    stack_len: usize,
    job: impl FnOnce() + Send + 'static,
) -> io::Result<()> {
    extern "C" fn start(argument: *mut c_void) -> *mut c_void {
        // SAFETY: this is the box made below, and the thread's alone.
        let (name, job) = *unsafe { Box::from_raw(argument.cast::<(&CStr, Job)>()) };
        let _ = rustix::thread::set_name(name);
        job();
        ptr::null_mut()
    }
    let argument = Box::into_raw(Box::<(&CStr, Job)>::new((name, Box::new(job))));
    // SAFETY: the attributes are initialised before use. Without a thread, the box is still ours.
    unsafe {
        let (mut attributes, mut thread) = mem::zeroed();
        libc::pthread_attr_init(&raw mut attributes);
        libc::pthread_attr_setstacksize(&raw mut attributes, stack_len);
        libc::pthread_attr_setdetachstate(&raw mut attributes, libc::PTHREAD_CREATE_DETACHED);
        let error = with_signals_blocked(|| {
            libc::pthread_create(&raw mut thread, &raw const attributes, start, argument.cast())
        });
        libc::pthread_attr_destroy(&raw mut attributes);
        if error != 0 {
            drop(Box::from_raw(argument));
            return Err(io::Error::from_raw_os_error(error));
        }
    }
    Ok(())
}

fn work(first: Job) {
    let (job_slot, mut next) = (Arc::new(JobSlot::default()), Some(first));
    while let Some(job) = next {
        job();
        prepare_to_idle();
        next = wait_for_job(&job_slot);
    }
}

/// Returns `None` if the worker should exit.
fn wait_for_job(job_slot: &Arc<JobSlot>) -> Option<Job> {
    with_idle(|workers| workers.push_back(Arc::clone(job_slot)));
    if !HAS_RUN_CODE.get() {
        let leave = |workers: &mut VecDeque<_>| {
            workers.remove(workers.iter().position(|it| Arc::ptr_eq(it, job_slot))?)
        };
        let job = job_slot.take(Deadline::after(IDLE_TIME));
        // A worker that is no longer listed has been picked, and its job is on the way.
        if job.is_some() || with_idle(leave).is_some() {
            return job;
        }
    }
    job_slot.take(Deadline::after(Duration::MAX))
}

impl JobSlot {
    fn take(&self, deadline: Deadline) -> Option<Job> {
        let mut slot = lock(&self.job);
        while slot.is_none() && deadline.remaining() != Some(Duration::ZERO) {
            slot = wait(&self.filled, slot, deadline.remaining());
        }
        slot.take()
    }
}

/// A worker's stack: as much as the main thread may use, and room for our frames and thread-locals.
pub(crate) fn stack_len() -> usize {
    const USUAL: u64 = 8 << 20;
    const FOR_UNLIMITED: u64 = 256 << 20;
    const OVERHEAD: u64 = 128 << 10;
    let main = getrlimit(Resource::Stack).current.unwrap_or(FOR_UNLIMITED);
    usize::try_from(main.max(USUAL).saturating_add(OVERHEAD)).unwrap_or(usize::MAX)
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::thread;

    use super::*;

    #[test]
    #[allow(unsafe_code, reason = "forks")]
    fn a_child_gets_workers_although_another_thread_was_picking_one() {
        let (entered, has_entered) = mpsc::channel();
        let picker = thread::spawn(move || {
            with_idle(|_| {
                entered.send(()).unwrap();
                thread::sleep(Duration::from_millis(100));
            });
        });
        has_entered.recv().unwrap();
        // SAFETY: the child ends by its worker's `_exit`, or by the alarm.
        let status = unsafe {
            let mut status = libc::fork();
            if status == 0 {
                libc::alarm(20);
                let _ = run_on_worker(|| libc::_exit(7));
                loop {
                    libc::pause();
                }
            }
            libc::waitpid(status, &raw mut status, 0);
            status
        };
        picker.join().unwrap();
        assert_eq!(status, 7 << 8);
    }
}
