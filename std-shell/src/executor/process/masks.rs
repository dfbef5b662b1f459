//! Giving the program's signals only to the threads that run its code.
//!
//! The kernel delivers a process's signal to any thread that does not block it. So the executor's
//! threads block all signals but faults, and a worker takes the program's mask only to run a call.
//! Changing the mask around each call would cost more than a short call does, so a worker keeps the
//! program's mask between calls for as long as it is the only one at work.
//!
//! While no worker has that mask an idle thread does, so that an idle executor still takes signals.
//! [`Handover`] keeps these threads in step.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::Once;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::{io, mem, ptr};

use jitport_core::internal::extension::FATAL_SIGNALS;

use crate::dispatch::{BETWEEN_JOBS, Transport, spawn};
use crate::executor::crash::STOP_SIGNAL;
use crate::executor::event_count::EventCount;
use crate::executor::handover::Handover;

/// The program's handlers run on the idle thread, so it has a main thread's usual stack.
const IDLE_STACK_LEN: usize = 8 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// A thread of ours with its signals blocked, or one of the program's, whose mask is left alone.
    Other,
    /// The main thread before the first call. It has the program's mask while it waits for that.
    Starting,
    InCall,
    /// A worker that still has the program's mask.
    BetweenCalls,
}

thread_local! {
    static ROLE: Cell<Role> = const { Cell::new(Role::Other) };
    /// What this worker last read from [`PROGRAM_MASK`] or wrote to it.
    static KNOWN_MASK: Cell<u64> = const { Cell::new(0) };
}

static HANDOVER: Handover = Handover {
    unblocked_workers: AtomicU32::new(0),
    idle_thread_is_unblocked: AtomicBool::new(false),
    worker_is_undecided: AtomicBool::new(false),
    idle_changed: EventCount(AtomicU32::new(0)),
    handed_over: EventCount(AtomicU32::new(0)),
};

/// The mask as the program last left it, so that it holds from one call to the next.
static PROGRAM_MASK: AtomicU64 = AtomicU64::new(0);
/// Whether the program imports a function that blocks signals. Others need no [`share_mask`].
static MAY_CHANGE_MASK: AtomicBool = AtomicBool::new(false);
static HAS_RUN_A_CALL: AtomicBool = AtomicBool::new(false);
/// Which thread last read from the controller, as the address of its [`ROLE`], or else zero.
static LAST_READER: AtomicUsize = AtomicUsize::new(0);

/// Blocks the main thread's signals, and takes the mask that it had as the program's.
pub(super) fn start() {
    // A crash report must not depend on what the process's parent had blocked.
    let inherited = swap_mask(all_but_faults());
    PROGRAM_MASK.store(inherited & all_but_faults() & !bit(STOP_SIGNAL), Relaxed);
    ROLE.set(Role::Starting);
    let _ = BETWEEN_JOBS.set(block_worker);
}

/// Gives this thread the program's mask.
pub(super) fn begin_call() {
    if ROLE.replace(Role::InCall) == Role::BetweenCalls {
        return HANDOVER.set_undecided(false);
    }
    HAS_RUN_A_CALL.store(true, Relaxed);
    HANDOVER.join();
    KNOWN_MASK.set(PROGRAM_MASK.load(SeqCst));
    swap_mask(KNOWN_MASK.get());
}

pub(super) fn end_call() {
    ROLE.set(Role::BetweenCalls);
    if HANDOVER.is_alone() { HANDOVER.set_undecided(true) } else { block_worker() }
}

/// Whether this worker's call has `signal` blocked, unless the code has just changed that.
pub(in crate::executor) fn is_blocked_in_calls(signal: c_int) -> bool {
    KNOWN_MASK.get() & bit(signal) != 0
}

/// Notes that JIT'd code imports `name`.
pub(super) fn note_look_up(name: &[u8]) {
    if matches!(name, b"sigprocmask" | b"pthread_sigmask" | b"sighold" | b"sigblock") {
        MAY_CHANGE_MASK.store(true, Relaxed);
    }
}

/// Makes this worker's mask the one for calls that begin from now on.
///
/// A program that calls the controller, or starts a thread that may, causes calls on other workers.
/// Those must not take a signal that the program has blocked since its own call began.
pub(in crate::executor) fn share_mask() {
    if MAY_CHANGE_MASK.load(Relaxed) && ROLE.get() == Role::InCall {
        store_if_changed(change_mask(libc::SIG_BLOCK, 0));
    }
}

/// A call that has not changed its mask must not undo the change of a call beside it.
fn store_if_changed(mask: u64) {
    if KNOWN_MASK.replace(mask) != mask {
        PROGRAM_MASK.store(mask, SeqCst);
    }
}

fn block_worker() {
    static IDLE_THREAD: Once = Once::new();
    if ROLE.replace(Role::Other) != Role::BetweenCalls {
        return;
    }
    store_if_changed(swap_mask(all_but_faults()));
    if HANDOVER.leave() {
        // If it cannot start, signals stay pending until the next call.
        IDLE_THREAD.call_once(|| _ = spawn(c"jitport-signals", IDLE_STACK_LEN, run_idle_thread));
    }
}

fn run_idle_thread() {
    loop {
        HANDOVER.idle(|is_unblocked| {
            swap_mask(if is_unblocked { PROGRAM_MASK.load(SeqCst) } else { all_but_faults() });
        });
    }
}

/// Blocks a worker's signals before it reads, unless that worker will surely run the next call.
pub(super) struct MaskingTransport(pub(super) Box<dyn Transport>);

impl Transport for MaskingTransport {
    fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let this_thread = ROLE.with(|role| ptr::from_ref(role).addr());
        // Only one thread reads at a time, so a load and a store are enough.
        let read_last_too = [0, this_thread].contains(&LAST_READER.load(Relaxed));
        LAST_READER.store(this_thread, Relaxed);
        match ROLE.get() {
            Role::Starting if !HAS_RUN_A_CALL.load(Relaxed) => {
                swap_mask(PROGRAM_MASK.load(Relaxed));
                let outcome = self.0.read(buffer);
                swap_mask(all_but_faults());
                // The worker that gets the first call can count this read as its own.
                LAST_READER.store(0, Relaxed);
                return outcome;
            }
            Role::BetweenCalls if read_last_too && HANDOVER.is_alone() => {
                HANDOVER.set_undecided(false);
            }
            Role::BetweenCalls => block_worker(),
            _ => {}
        }
        self.0.read(buffer)
    }

    fn write_all(&self, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all(bytes)
    }

    fn interrupt(&self) {
        self.0.interrupt();
    }
}

/// Faults stay unblocked, since the kernel kills a thread that causes a blocked one, with no report.
fn all_but_faults() -> u64 {
    FATAL_SIGNALS.iter().fold(u64::MAX, |mask, &(fault, _)| mask & !bit(fault))
}

fn bit(signal: c_int) -> u64 {
    1 << (signal - 1)
}

fn swap_mask(mask: u64) -> u64 {
    change_mask(libc::SIG_SETMASK, mask)
}

/// `pthread_sigmask` for masks that fit an atomic. Returns the old mask.
fn change_mask(how: c_int, mask: u64) -> u64 {
    // SAFETY: a `sigset_t` is plain integers, of which the kernel uses the first 64 bits.
    unsafe {
        let (mut new, mut old): (libc::sigset_t, libc::sigset_t) = mem::zeroed();
        (&raw mut new).cast::<u64>().write_unaligned(mask);
        libc::pthread_sigmask(how, &raw const new, &raw mut old);
        (&raw const old).cast::<u64>().read_unaligned()
    }
}
