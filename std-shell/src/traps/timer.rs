//! A timer that signals one thread at each scheduler tick during which that thread runs.
//!
//! A signal that is sent in any other way wakes a thread that is blocked, and `poll`, `nanosleep`
//! and others then fail with `EINTR` whatever the handler's flags. This timer counts the thread's
//! CPU time, and the kernel raises its signal only as the thread returns to user mode.
//!
//! The price is that a thread which mostly sleeps seldom gets a tick. No other thread can safely
//! make up for that:
//!
//! - It cannot signal only while that is harmless, since the thread may enter `poll` at any moment.
//!   Nor can the handler restart the call: the kernel keeps neither its number nor its time left.
//! - It cannot replace a return address, since the thread may wake and reuse that word.
//! - It cannot protect or patch the code, which other threads run too, nor turn on syscall user
//!   dispatch. Each forces a signal, and that kills a process whose thread has it blocked.

use std::ffi::{c_int, c_void};
pub(super) use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::time::Duration;
use std::{mem, ptr, thread};

use rustix::io::Errno;

use crate::PlatformError;
use crate::os::{generation, last_errno, refused};

/// Few programs use it, its default action is to do nothing, and debuggers pass it on silently.
pub(crate) const TICK_SIGNAL: c_int = libc::SIGURG;

/// No longer than any scheduler's tick.
const INTERVAL_NANOS: i32 = 500_000;

/// Its address tells a tick from the program's own uses of the signal.
static TICK_MARK: u8 = 0;

#[derive(Clone, Copy)]
pub(super) struct Timer {
    id: c_int,
    /// The child of a fork inherits no timers, and may give the id to one of its own.
    generation: u32,
}

impl Timer {
    pub(super) fn for_this_thread() -> Result<Self, PlatformError> {
        let mut id: c_int = 0;
        // SAFETY: zeros are an event, and the kernel only reads it and writes the id.
        let status = unsafe {
            let mut event: libc::sigevent = mem::zeroed();
            event.sigev_notify = libc::SIGEV_THREAD_ID;
            event.sigev_notify_thread_id = rustix::thread::gettid().as_raw_nonzero().get();
            event.sigev_signo = TICK_SIGNAL;
            event.sigev_value.sival_ptr = tick_mark();
            let clock = libc::CLOCK_THREAD_CPUTIME_ID;
            libc::syscall(libc::SYS_timer_create, clock, &raw const event, &raw mut id)
        };
        match (status, last_errno()) {
            (0, _) => Ok(Self { id, generation: generation() }),
            (_, Errno::AGAIN) => {
                let reason = "over the limit on pending signals (ulimit -i)";
                Err(PlatformError::new("timer_create", libc::EAGAIN, reason))
            }
            (_, errno) => Err(refused("timer_create")(errno)),
        }
    }

    pub(super) fn is_of_this_process(self) -> bool {
        self.generation == generation()
    }

    /// The first tick counts however soon it comes, so restarting often cannot put it off.
    pub(super) fn start(self) {
        self.set(0, 1);
    }

    /// Starts it at a time that has passed, which signals at once. Only its own thread may.
    pub(super) fn tick_now(self) {
        self.set(libc::TIMER_ABSTIME, 1);
    }

    pub(super) fn cancel(self) {
        self.set(0, 0);
    }

    pub(super) fn delete(self) {
        if self.is_of_this_process() {
            // SAFETY: the timer is ours.
            unsafe { libc::syscall(libc::SYS_timer_delete, self.id) };
        }
    }

    fn set(self, flags: c_int, first_nanos: i32) {
        if self.is_of_this_process() {
            // SAFETY: zeros are a setting, and the timer is ours, so the call cannot fail.
            unsafe {
                let mut setting: libc::itimerspec = mem::zeroed();
                setting.it_value.tv_nsec = first_nanos.into();
                setting.it_interval.tv_nsec = INTERVAL_NANOS.into();
                let old = ptr::null_mut::<c_void>();
                libc::syscall(libc::SYS_timer_settime, self.id, flags, &raw const setting, old);
            }
        }
    }

    /// Only 64-bit CPUs get as far as making a timer.
    pub(super) fn to_bits(self) -> usize {
        (u64::from(self.generation) << 32 | u64::from(self.id.cast_unsigned())) as usize
    }

    pub(super) fn from_bits(bits: usize) -> Self {
        Self { id: bits as c_int, generation: (bits as u64 >> 32) as u32 }
    }
}

pub(super) fn is_tick(signal: c_int, info: &libc::siginfo_t) -> bool {
    // SAFETY: a timer's signal has a value.
    let has_mark = || unsafe { info.si_value() }.sival_ptr == tick_mark();
    signal == TICK_SIGNAL && info.si_code == libc::SI_TIMER && has_mark()
}

/// Waits for another thread to make one system call. Yielding would starve one of lower priority.
pub(super) fn pause() {
    thread::sleep(Duration::from_micros(10));
}

fn tick_mark() -> *mut c_void {
    ptr::from_ref(&TICK_MARK).cast_mut().cast()
}
