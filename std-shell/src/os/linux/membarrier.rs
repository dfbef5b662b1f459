//! Registering for `membarrier` before the first barrier needs it.
//!
//! Registering is immediate in a process of one thread, so that is done as the library loads. In
//! any other, such as one that loads it with `dlopen`, the kernel makes the caller wait for an RCU
//! grace period, about 10 ms. There the first heap has a short-lived thread make the call.
//!
//! This only saves time: a barrier that finds the process unregistered registers by itself.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::{mem, ptr};

use rustix::thread::{MembarrierCommand, membarrier};

use super::proc::thread_count;
use crate::os::generation;
use crate::os::tsan::weak;
use crate::signals::with_signals_blocked;

/// The thread needs little, but the program's thread-locals are taken from this too.
const STACK_LEN: usize = 256 << 10;

/// Whether there is nothing to wait for. The child of a fork inherits the registration.
static IS_DONE: AtomicBool = AtomicBool::new(false);
/// The [`process`] that has started to register. Its children lack the thread, and start again.
static STARTED_BY: AtomicU32 = AtomicU32::new(0);
/// The [`process`] that has yet to join [`THREAD`]. Whoever clears this may do so.
static JOINABLE_BY: AtomicU32 = AtomicU32::new(0);
static THREAD: AtomicUsize = AtomicUsize::new(0);

/// This comes before the program's own constructors, which may start threads.
#[used]
#[unsafe(link_section = ".init_array.00099")]
static AT_LOAD: extern "C" fn() = {
    extern "C" fn at_load() {
        // glibc's flag saves reading `/proc`, which takes a few percent of a process's start.
        let flag = weak!("__libc_single_threaded": &AtomicBool);
        if flag.is_some_and(|flag| flag.load(Relaxed)) || thread_count() == Some(1) {
            register(ptr::null_mut());
            IS_DONE.store(true, Relaxed);
        }
    }
    at_load
};

/// The thread must have left this library's code before `dlclose` unmaps it.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_UNLOAD: extern "C" fn() = {
    extern "C" fn at_unload() {
        join(libc::pthread_join);
    }
    at_unload
};

/// Starts to register, and returns whether that is over.
#[inline]
pub(super) fn prepare() -> bool {
    IS_DONE.load(Relaxed) || advance()
}

#[cold]
fn advance() -> bool {
    let is_done = if STARTED_BY.swap(process(), Relaxed) == process() {
        join(libc::pthread_tryjoin_np)
    } else if thread_count() > Some(1) {
        !start_thread()
    } else {
        register(ptr::null_mut());
        true
    };
    IS_DONE.fetch_or(is_done, Relaxed) || is_done
}

/// Tells this process from its ancestors, and is never zero.
fn process() -> u32 {
    generation() + 1
}

extern "C" fn register(_: *mut c_void) -> *mut c_void {
    // After a refusal, barriers are made in another way.
    let _ = membarrier(MembarrierCommand::RegisterPrivateExpeditedSyncCore);
    ptr::null_mut()
}

/// A thread of `std` would call `malloc`, and glibc would reserve an arena of 64 MiB for it.
fn start_thread() -> bool {
    let mut thread = 0;
    // SAFETY: zeros are a value of the attributes, which are initialized, used in place and
    // destroyed. `register` is sound on any thread.
    let status = with_signals_blocked(|| unsafe {
        let mut attributes = mem::zeroed();
        libc::pthread_attr_init(&raw mut attributes);
        libc::pthread_attr_setstacksize(&raw mut attributes, STACK_LEN);
        let status =
            libc::pthread_create(&raw mut thread, &raw const attributes, register, ptr::null_mut());
        libc::pthread_attr_destroy(&raw mut attributes);
        status
    });
    if status == 0 {
        THREAD.store(thread as usize, Relaxed);
        JOINABLE_BY.store(process(), Release);
    }
    status == 0
}

/// Returns whether this call has joined the thread.
fn join(how: unsafe extern "C" fn(libc::pthread_t, *mut *mut c_void) -> c_int) -> bool {
    let owner = JOINABLE_BY.swap(0, Acquire);
    if owner == 0 || owner != process() {
        return false;
    }
    // SAFETY: the thread is this process's, and the swap gave this call the right to join it.
    let is_joined = unsafe { how(THREAD.load(Relaxed) as libc::pthread_t, ptr::null_mut()) } == 0;
    if !is_joined {
        JOINABLE_BY.store(owner, Release);
    }
    is_joined
}
