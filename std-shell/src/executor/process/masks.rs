//! Which threads take the program's signals.
//!
//! The kernel gives a process's signal to any thread that does not block it. So the executor's
//! threads block all but faults, and a thread is *open*, with the program's mask, only to run a
//! call. Changing the mask around each call would cost more than a short call does. So a worker
//! stays open between calls for as long as it is the only one at work.
//!
//! While no worker is open, a spare thread is, so that an idle executor still takes signals.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::Once;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;
use std::{io, mem, ptr};

use super::event::Event;
use super::signals::WHERE_ARE_YOU;
use crate::deadline::Deadline;
use crate::dispatch::{BETWEEN_JOBS, Transport, spawn};
use jitport_core::connection::extension::FATAL_SIGNALS;

/// How long a call waits for the thread that was open before it. That one may be stuck in a
/// handler, or in a write that the controller does not read.
const HANDOVER_TIME: Duration = Duration::from_millis(250);
const HANDOVER_CHECK_INTERVAL: Duration = Duration::from_micros(100);

/// The program's handlers run on the spare thread, so it has a main thread's usual stack.
const SPARE_STACK_LEN: usize = 8 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// A thread of ours with its signals blocked, or one of the program's, whose mask is left alone.
    Other,
    /// The main thread before the first call. It is open while it waits for that.
    Starting,
    InCall,
    BetweenCalls,
}

thread_local! {
    static ROLE: Cell<Role> = const { Cell::new(Role::Other) };
    /// The mask with which this thread was opened.
    static OPENED_WITH: Cell<u64> = const { Cell::new(0) };
}

/// The mask as the program last left it, so that it holds from one call to the next.
static PROGRAM_MASK: AtomicU64 = AtomicU64::new(0);
/// Spares other programs the system call in [`share_mask`].
static MAY_CHANGE_MASK: AtomicBool = AtomicBool::new(false);
static HAS_RUN_A_CALL: AtomicBool = AtomicBool::new(false);
static OPEN_WORKERS: AtomicUsize = AtomicUsize::new(0);
static SPARE_IS_OPEN: AtomicBool = AtomicBool::new(false);
/// The count of open workers has left zero or reached it.
static OPENED_OR_CLOSED: Event = Event::new();
static HANDED_OVER: Event = Event::new();

/// The one open worker has finished a call, and is about to read, to run another or to close.
static WORKER_IS_UNDECIDED: AtomicBool = AtomicBool::new(false);
/// Which thread last read from the controller, as the address of its [`ROLE`], or else zero.
static LAST_READER: AtomicUsize = AtomicUsize::new(0);

/// Closes the main thread, and takes its mask as the program's.
pub(super) fn start() {
    // A report must not depend on what the process's parent had blocked.
    let inherited = swap_mask(all_but_faults());
    PROGRAM_MASK.store(inherited & all_but_faults() & !bit(WHERE_ARE_YOU), Relaxed);
    ROLE.set(Role::Starting);
    let _ = BETWEEN_JOBS.set(close);
}

/// Starts a helper thread that never takes a signal, not even at its start.
pub(super) fn spawn_deaf(spawn: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    let before = swap_mask(u64::MAX);
    let spawned = spawn();
    swap_mask(before);
    spawned
}

/// Gives this thread the program's mask.
pub(super) fn begin_call() {
    if ROLE.replace(Role::InCall) == Role::BetweenCalls {
        return WORKER_IS_UNDECIDED.store(false, Relaxed);
    }
    HAS_RUN_A_CALL.store(true, Relaxed);
    match OPEN_WORKERS.fetch_add(1, SeqCst) {
        0 => {
            OPENED_OR_CLOSED.signal();
            wait_for_handover(&SPARE_IS_OPEN);
        }
        1 => wait_for_handover(&WORKER_IS_UNDECIDED),
        // Calls run side by side, and any of them may take a signal.
        _ => {}
    }
    OPENED_WITH.set(PROGRAM_MASK.load(SeqCst));
    swap_mask(OPENED_WITH.get());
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
        let mask = change_mask(libc::SIG_BLOCK, 0);
        if OPENED_WITH.replace(mask) != mask {
            PROGRAM_MASK.store(mask, SeqCst);
        }
    }
}

pub(super) fn end_call() {
    ROLE.set(Role::BetweenCalls);
    if OPEN_WORKERS.load(Relaxed) > 1 { close() } else { WORKER_IS_UNDECIDED.store(true, Relaxed) }
}

fn wait_for_handover(is_pending: &AtomicBool) {
    let deadline = Deadline::after(HANDOVER_TIME);
    loop {
        let seen = HANDED_OVER.count();
        if !is_pending.load(SeqCst) || deadline.remaining() == Some(Duration::ZERO) {
            return;
        }
        // A worker that stays open does not signal, since that is the path of every call.
        HANDED_OVER.wait(seen, Some(Deadline::after(HANDOVER_CHECK_INTERVAL)));
    }
}

fn close() {
    if ROLE.replace(Role::Other) != Role::BetweenCalls {
        return;
    }
    let left_by_the_program = swap_mask(all_but_faults());
    if left_by_the_program != OPENED_WITH.get() {
        PROGRAM_MASK.store(left_by_the_program, SeqCst);
    }
    let was_last = OPEN_WORKERS.fetch_sub(1, SeqCst) == 1;
    if WORKER_IS_UNDECIDED.swap(false, SeqCst) && !was_last {
        HANDED_OVER.signal();
    }
    if was_last {
        static SPARE: Once = Once::new();
        // Without it, signals stay pending until the next call.
        SPARE.call_once(|| _ = spawn(c"jitport-signals", SPARE_STACK_LEN, take_signals_when_idle));
        OPENED_OR_CLOSED.signal();
    }
}

fn take_signals_when_idle() {
    loop {
        let seen = OPENED_OR_CLOSED.count();
        // This is set first, so that a worker that opens just now either is seen or waits.
        SPARE_IS_OPEN.store(true, SeqCst);
        if OPEN_WORKERS.load(SeqCst) == 0 {
            swap_mask(PROGRAM_MASK.load(SeqCst));
        } else {
            swap_mask(all_but_faults());
            SPARE_IS_OPEN.store(false, SeqCst);
            HANDED_OVER.signal();
        }
        OPENED_OR_CLOSED.wait(seen, None);
    }
}

/// A transport that closes a worker before it reads, unless the next call is sure to be its own.
pub(super) struct Masking(pub(super) Box<dyn Transport>);

impl Transport for Masking {
    fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let this_thread = ROLE.with(|role| ptr::from_ref(role).addr());
        // One thread at a time reads, so this needs no exchange.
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
            Role::BetweenCalls if read_last_too && OPEN_WORKERS.load(Relaxed) == 1 => {
                WORKER_IS_UNDECIDED.store(false, Relaxed);
            }
            Role::BetweenCalls => close(),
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

/// A fault that is blocked kills the process with no report.
fn all_but_faults() -> u64 {
    FATAL_SIGNALS.iter().fold(u64::MAX, |mask, &(fault, _)| mask & !bit(fault))
}

fn bit(signal: c_int) -> u64 {
    1 << (signal - 1)
}

/// Sets this thread's mask and returns the old one. libc leaves out the signals that it needs.
fn swap_mask(mask: u64) -> u64 {
    change_mask(libc::SIG_SETMASK, mask)
}

fn change_mask(how: c_int, mask: u64) -> u64 {
    // SAFETY: a `sigset_t` is plain integers, of which the kernel uses the first 64 bits.
    unsafe {
        let (mut new, mut old): (libc::sigset_t, libc::sigset_t) = mem::zeroed();
        (&raw mut new).cast::<u64>().write_unaligned(mask);
        libc::pthread_sigmask(how, &raw const new, &raw mut old);
        (&raw const old).cast::<u64>().read_unaligned()
    }
}
