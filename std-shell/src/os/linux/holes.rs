//! Punching holes in shared memory, which gVisor cannot do.

use std::ptr;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use jitport_core::platform::{PlatformError, Span};
use rustix::io::{Errno, retry_on_intr};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::refused;

/// One of the values below. It is no `LazyLock`, since a probe that finds no memory is repeated.
static HOST: AtomicU8 = AtomicU8::new(UNKNOWN);

const UNKNOWN: u8 = 0;
const PUNCHES: u8 = 1;
const REFUSES: u8 = 2;

/// Whether a part of a shared memory object can be freed. If not, it all stays until its last view
/// has gone.
pub fn can_punch_holes() -> bool {
    if HOST.load(Relaxed) == UNKNOWN {
        let (len, access) = (rustix::param::page_size(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel picks addresses that are not in use, and nothing else learns of them.
        unsafe {
            if let Ok(page) = mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::SHARED) {
                HOST.store(if remove(page, len).is_ok() { PUNCHES } else { REFUSES }, Relaxed);
                let _ = mm::munmap(page, len);
            }
        }
    }
    HOST.load(Relaxed) != REFUSES
}

/// Frees the memory behind `view`, where the host can. This needs no new mapping, so it works when
/// those have run out.
///
/// # Safety
///
/// `view` is the caller's and writable, and no process needs that memory.
pub(super) unsafe fn punch(view: Span) -> Result<(), PlatformError> {
    // SAFETY: the caller's promise.
    match unsafe { remove(view.start().as_ptr(), view.len()) } {
        Err(_) if !can_punch_holes() => Ok(()),
        outcome => outcome.map_err(refused("madvise")),
    }
}

/// # Safety
///
/// As for [`punch`].
unsafe fn remove(start: *mut libc::c_void, len: usize) -> rustix::io::Result<()> {
    // SAFETY: the caller's promise.
    let remove = || retry_on_intr(|| unsafe { mm::madvise(start, len, Advice::LinuxRemove) });
    match remove() {
        // SAFETY: unlocking changes no contents. The advice is refused after `mlockall`.
        Err(Errno::INVAL) => unsafe { mm::munlock(start, len) }.and_then(|()| remove()),
        outcome => outcome,
    }
}
