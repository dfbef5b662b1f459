//! What Linux and macOS share: `fork`, and anonymous mappings.

#[cfg(target_os = "linux")]
mod exclusive;
mod fork;
mod generation;
pub(super) mod mapping;
mod threads;

use std::sync::atomic::AtomicBool;
use std::sync::{Mutex, MutexGuard};

use jitport_core::platform::{Caller, Lanes, Records};

#[cfg(target_os = "linux")]
use super::host::Snapshot;
use super::{Os, RECORDS, lock, shards, tsan};

#[cfg(target_os = "linux")]
pub(super) use exclusive::exclude_all;
pub(super) use fork::install_handlers;
pub(crate) use generation::generation;
pub(crate) use mapping::protection;
pub(super) use threads::tid_of;

/// The fork handlers that are registered first take their locks last, and release them first. Ours
/// are registered as the library loads, so that the program's own may use a heap, or take a lock
/// that is held around calls to one. Priorities from 101 on are the program's.
#[cfg(target_os = "linux")]
#[used]
#[unsafe(link_section = ".init_array.00099")]
static AT_LOAD: extern "C" fn() = {
    extern "C" fn at_load() {
        install_handlers();
    }
    at_load
};

/// Without second views, the kernel gives the child of a fork its own copy of what is being written.
#[cfg(not(target_os = "linux"))]
struct Snapshot;

#[cfg(not(target_os = "linux"))]
impl Snapshot {
    fn take() -> Self {
        Self
    }

    fn restore(&self) {}
}

fn lock_records() -> MutexGuard<'static, Records> {
    lock(&RECORDS.0)
}

/// Called in the child of a fork, while it has one thread.
fn note_child(parent_generation: u32) {
    generation::wipe();
    threads::note_survivor(parent_generation);
}

// SAFETY: a fork holds every shard's lock, and changes the count behind each before it unlocks. One
// that runs no handlers changes the generation in the child, and the manual states the limits.
unsafe impl Lanes for Os {
    const LANES: usize = shards::SHARDS;

    #[inline]
    fn enter<R>(&self, operation: impl FnOnce(Caller) -> R) -> R {
        // Blocks are written outside the heap's locks, ordered by atomics that the sanitizer
        // cannot see.
        fork::hold_off(|caller| tsan::unchecked_for_races(|| operation(caller)))
    }

    // Not a thread-local, whose first use in a library that `dlopen` loaded may allocate.
    #[inline]
    fn thread_token(&self) -> usize {
        // SAFETY: `pthread_self` has no preconditions.
        unsafe { libc::pthread_self() as usize }
    }
}
