//! Which pages of a heap's views exist and are in the page table, and how large they are.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use jitport_core::platform::{Pages, PlatformError, Span};
use rustix::io::{Errno, retry_on_intr};
use rustix::mm::{self, Advice};
use rustix::time::{ClockId, clock_gettime};

use super::key::with_switch_on;
use super::pages::HUGE_PAGE;
use super::shared::SharedMemory;
use super::{Os, refused};

/// `MADV_COLLAPSE`, from Linux 6.1.
const COLLAPSE: i32 = 25;

/// A read fault maps the pages that exist in this much of a view, by default. A write fault maps one.
const FAULT_AROUND: usize = 64 << 10;

/// The next eviction is due after this many times as long as the last one took. The faults that
/// follow one take about twice as long as it does, so all of it takes some 2% of the time.
const PAUSE_PER_EVICTION: u64 = 128;

/// In nanoseconds of [`now`].
static NEXT_EVICTION: AtomicU64 = AtomicU64::new(0);

/// Takes the page faults of `view` in one go, with an error in place of `SIGBUS`. `advice` is the
/// way to populate it.
pub(super) fn back(memory: &SharedMemory, view: Span, advice: Advice) -> Result<(), PlatformError> {
    let populate = |span: Span| {
        // SAFETY: populating changes no contents.
        retry_on_intr(|| unsafe { mm::madvise(span.start().as_ptr(), span.len(), advice) })
    };
    // A huge page costs a sixth of the small ones that it replaces, which serve if the kernel
    // declines. This works whatever the default for shared memory is.
    for page in huge_pages_of(view) {
        // The kernel does not collapse what is wholly empty.
        let _ = populate(page.split_at(Os.page_size()).0);
        // SAFETY: the advice changes no contents.
        unsafe { libc::madvise(page.start().as_ptr(), page.len(), COLLAPSE) };
    }
    match populate(view) {
        // Kernels before 5.14 do not know the advice.
        Err(Errno::INVAL) => memory.allocate(view.len()),
        Err(Errno::FAULT) => Err(refused("madvise")(Errno::NOMEM)),
        outcome => outcome.map_err(refused("madvise")),
    }
}

/// Has the kernel map the huge pages behind `alias` a part at a time, so that the parts which are
/// not being written can be evicted. It does so for as long as a page has a table of small entries,
/// and one fault makes that table.
///
/// # Safety
///
/// `alias` is a view of the caller's that is backed.
pub(super) unsafe fn map_in_small_pages(alias: Span) {
    for page in huge_pages_of(alias) {
        let start = page.start().as_ptr();
        // SAFETY: the page is readable with the switch on, and neither advice changes it.
        unsafe {
            let _ = mm::madvise(start, page.len(), Advice::LinuxNoHugepage);
            prefault(page.split_at(1).0);
            let _ = mm::madvise(start, page.len(), Advice::LinuxHugepage);
        }
    }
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
    let start = now();
    // SAFETY: the span shows shared memory, which keeps its contents, or is only reserved.
    let _ = unsafe { mm::madvise(alias.start().as_ptr(), alias.len(), Advice::LinuxDontNeed) };
    let end = now();
    NEXT_EVICTION.store(end + end.saturating_sub(start) * PAUSE_PER_EVICTION, Relaxed);
}

pub(super) fn eviction_is_due() -> bool {
    now() >= NEXT_EVICTION.load(Relaxed)
}

fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

fn huge_pages_of(view: Span) -> impl Iterator<Item = Span> {
    let whole = view.round_in(HUGE_PAGE).unwrap_or_default();
    (0..whole.len()).step_by(HUGE_PAGE).map(move |at| whole.split_at(at).1.split_at(HUGE_PAGE).0)
}
