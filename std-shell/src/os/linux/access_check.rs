//! Asking the kernel whether an access would fault.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use jitport_core::platform::{Access, Span};
use rustix::io::Errno;
use rustix::mm::{Advice, madvise};

/// Once it is set, the kernel is asked no more. It is no `LazyLock`, which a fork could find held.
static KERNEL_CANNOT_TELL: AtomicBool = AtomicBool::new(false);

/// The pages that were last known to hold code, so that calling them costs no system call. It is
/// only a hint: if it is stale, a bad call faults where it would have been refused.
///
/// One word holds both their start and, in the bits below that, their length in units of `UNIT`.
static KNOWN_CODE: AtomicU64 = AtomicU64::new(0);

/// The smallest page size.
const UNIT: u64 = 4096;

fn known_code() -> Range<u64> {
    let word = KNOWN_CODE.load(Relaxed);
    let start = word / UNIT * UNIT;
    start..start + word % UNIT * UNIT
}

/// `pages` now have this access.
pub(super) fn note(pages: Span, access: Access) {
    let (start, known) = (pages.start().get(), known_code());
    if access.contains(Access::EXECUTE) {
        KNOWN_CODE.store(start + (pages.len() as u64 / UNIT).min(UNIT - 1), Relaxed);
    } else if start < known.end && known.start < pages.end().get() {
        KNOWN_CODE.store(0, Relaxed);
    }
}

/// `false` if `access` to `pages` would fault. Code is only checked for being readable.
pub(super) fn may(pages: Span, access: Access) -> bool {
    if pages.start().as_ptr::<u8>().is_null() {
        return false;
    }
    let is_known_code = access == Access::EXECUTE && known_code().contains(&pages.start().get());
    if is_known_code || KERNEL_CANNOT_TELL.load(Relaxed) {
        return true;
    }
    let faults = matches!(fault_in(pages, access), Err(Errno::NOMEM | Errno::INVAL | Errno::FAULT));
    if !faults && access == Access::EXECUTE {
        note(pages, access);
    }
    !(faults && kernel_can_tell())
}

/// Kernels before 5.14 refuse the advice with the same code as for a forbidden access.
fn kernel_can_tell() -> bool {
    let readable = Span::of(b"readable").round_out(rustix::param::page_size());
    let outcome = readable.map(|pages| fault_in(pages, Access::READ));
    KERNEL_CANNOT_TELL.store(outcome == Some(Err(Errno::INVAL)), Relaxed);
    outcome == Some(Ok(()))
}

/// Takes the page faults that the access would take, with an error in place of a signal.
fn fault_in(pages: Span, access: Access) -> rustix::io::Result<()> {
    let writes = access.contains(Access::WRITE);
    let advice = if writes { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
    // SAFETY: populating changes no contents, and the kernel checks the addresses.
    unsafe { madvise(pages.start().as_ptr(), pages.len(), advice) }
}
