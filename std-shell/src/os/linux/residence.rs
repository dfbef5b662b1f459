//! Which pages of a heap's views exist and are in the page table, and how large they are.

use std::ffi::c_void;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use jitport_core::platform::{Addr, Pages, PlatformError, Span};
use rustix::io::{Errno, retry_on_intr};
use rustix::mm::{self, Advice};

use super::key::with_switch_on;
use super::pages::HUGE_PAGE;
use super::shared::SharedMemory;
use super::{Os, refused};
use crate::clock::now_nanos;

/// `MADV_COLLAPSE`, from Linux 6.1.
const COLLAPSE: i32 = 25;

/// A read fault maps the pages that exist in this much of a view, by default. A write fault maps one.
const FAULT_AROUND: usize = 64 << 10;

/// The next eviction is due after this many times as long as the last one took. The faults that
/// follow one take about twice as long as it does, so all of it takes some 2% of the time.
const PAUSE_PER_EVICTION: u64 = 128;

/// In nanoseconds of [`now_nanos`].
static NEXT_EVICTION: AtomicU64 = AtomicU64::new(0);

/// Takes the page faults of `view` in one go, with an error in place of `SIGBUS`. `advice` is the
/// way to populate it.
pub(super) fn populate(
    memory: &SharedMemory,
    view: Span,
    advice: Advice,
) -> Result<(), PlatformError> {
    let fault_in = |span: Span| {
        // SAFETY: populating changes no contents.
        retry_on_intr(|| unsafe { mm::madvise(span.start().as_ptr(), span.len(), advice) })
    };
    // A huge page costs a sixth of the small ones that it replaces, which serve if the kernel
    // declines. This works whatever the default for shared memory is.
    for page in huge_pages_of(view) {
        // The kernel does not collapse what is wholly empty.
        let _ = fault_in(page.split_at(Os.page_size()).0);
        // SAFETY: the advice changes no contents.
        unsafe { libc::madvise(page.start().as_ptr(), page.len(), COLLAPSE) };
    }
    match fault_in(view) {
        // Kernels before 5.14 do not know the advice.
        Err(Errno::INVAL) => memory.allocate(view.len()),
        Err(Errno::FAULT) => Err(refused("madvise")(Errno::NOMEM)),
        outcome => outcome.map_err(refused("madvise")),
    }
}

/// Keeps the kernel from mapping whole the huge pages on both sides of `border`, where an alias has
/// just grown, so that only the parts which are being written count as resident. It maps one in parts
/// if it spans two mappings, and advice that differs is enough to split a mapping.
///
/// The split at the border before is undone, since small entries make scattered writes slower.
///
/// # Safety
///
/// `border` is the start of a huge page of a heap's aliases, which is `offset` bytes into them.
pub(super) unsafe fn split_at(border: Addr, offset: usize) {
    let page_size = Os.page_size();
    let advise = |below: usize, len, advice| {
        let start = border.as_ptr::<c_void>().wrapping_byte_sub(below);
        // SAFETY: that is in the aliases, whose contents none of this advice changes.
        let _ = (below <= offset).then(|| unsafe { mm::madvise(start, len, advice) });
    };
    advise(page_size, 2 * page_size, Advice::Random);
    advise(HUGE_PAGE + page_size, 2 * page_size, Advice::Normal);
    // This frees its table of small entries.
    advise(2 * HUGE_PAGE, HUGE_PAGE, Advice::LinuxDontNeed);
}

/// # Safety
///
/// As for [`SecondView::prefault_alias`](jitport_core::platform::SecondView::prefault_alias).
pub(super) unsafe fn prefault(alias: Span) {
    let (start, end) = (alias.start().get() as usize, alias.end().get() as usize);
    let later = ((start + 1).next_multiple_of(FAULT_AROUND)..end).step_by(FAULT_AROUND);
    with_switch_on(|| {
        for addr in [start].into_iter().chain(later) {
            // SAFETY: the byte is mapped, and no other thread writes it.
            unsafe { alias.start().as_ptr::<u8>().add(addr - start).read_volatile() };
        }
    });
}

/// # Safety
///
/// As for [`SecondView::evict_alias`](jitport_core::platform::SecondView::evict_alias).
pub(super) unsafe fn evict(alias: Span) {
    let start = now_nanos();
    // SAFETY: the span shows shared memory, which keeps its contents, or is only reserved.
    let _ = unsafe { mm::madvise(alias.start().as_ptr(), alias.len(), Advice::LinuxDontNeed) };
    let end = now_nanos();
    NEXT_EVICTION.store(end + end.saturating_sub(start) * PAUSE_PER_EVICTION, Relaxed);
}

pub(super) fn eviction_is_due() -> bool {
    now_nanos() >= NEXT_EVICTION.load(Relaxed)
}

fn huge_pages_of(view: Span) -> impl Iterator<Item = Span> {
    let whole = view.round_in(HUGE_PAGE).unwrap_or_default();
    (0..whole.len()).step_by(HUGE_PAGE).map(move |at| whole.split_at(at).1.split_at(HUGE_PAGE).0)
}
