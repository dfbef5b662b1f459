//! Two views of shared memory. Each pair has memory of its own.

use jitport_core::platform::{Access, Addr, Pages, PlatformError, SecondView, Span, Views};
use rustix::io::{Errno, retry_on_intr};
use rustix::mm::{self, Advice};

use super::key::{Key, with_switch_on};
use super::pages::HUGE_PAGE;
use super::shared::SharedMemory;
use super::{Os, refused, translator};
use crate::os::unix::mapping;

/// `MADV_COLLAPSE`, from Linux 6.1.
const COLLAPSE: i32 = 25;

/// The main view and the alias of one [`SharedMemory`].
#[derive(Clone, Copy)]
pub(super) struct Pair {
    pub(super) main: Span,
    pub(super) access: Access,
    pub(super) alias: Span,
    pub(super) guarded: bool,
}

impl Pair {
    /// Splits `views` into its whole huge pages and what lies on either side, since the kernel
    /// counts huge pages from the start of a piece of shared memory.
    fn all_of(views: Views) -> impl Iterator<Item = Self> {
        let Views { main, access, alias, guarded, .. } = views;
        let offset_of = |addr: Addr| (addr.get() - main.start().get()) as usize;
        let huge = main.round_in(HUGE_PAGE).unwrap_or(main);
        let (start, end) = (offset_of(huge.start()), offset_of(huge.end()));
        let parts = [0..start, start..end, end..main.len()];
        parts.into_iter().filter(|part| !part.is_empty()).map(move |part| {
            let [main, alias] =
                [main, alias].map(|view| view.split_at(part.end).0.split_at(part.start).1);
            Self { main, access, alias, guarded }
        })
    }

    /// Makes both views show new memory.
    ///
    /// # Safety
    ///
    /// Both spans are owned, in the sense of [`Pages`].
    pub(super) unsafe fn map(self) -> Result<(), PlatformError> {
        // SAFETY: the caller's promise.
        unsafe {
            let mut memory = self.map_alias()?;
            if self.access.contains(Access::EXECUTE) {
                // perf hears of `mmap` but not of `mremap`. This tells it that here is anonymous
                // code, which it looks up in the perf map.
                let _ = mapping::replace(self.main, self.access);
            }
            memory.show_at(self.main, self.access)?;
        }
        // This only saves faults: the memory is there.
        let _ = populate(self.main, Advice::LinuxPopulateRead);
        Ok(())
    }

    /// Makes both views show a copy of what the main one shows.
    ///
    /// # Safety
    ///
    /// As for [`SecondView::move_views`].
    unsafe fn unshare(self) -> Result<(), PlatformError> {
        let (from, to) = (self.main.start().as_ptr::<u8>(), self.alias.start().as_ptr::<u8>());
        // SAFETY: nothing uses the alias. The kernel replaces the main view in one step, with the
        // same bytes, so threads that run it only see a page fault.
        unsafe {
            let mut memory = self.map_alias()?;
            with_switch_on(|| {
                to.copy_from_nonoverlapping(from, self.main.len());
                // Before the mapping, since other threads run the copy from then on. The kernel
                // does this only for a page that it has never mapped executable, large or small.
                Os.sync_instruction_cache(self.alias);
            });
            memory.show_at(self.main, self.access)
        }
    }

    /// Makes the alias show new memory, which is backed.
    ///
    /// # Safety
    ///
    /// The alias is owned, in the sense of [`Pages`].
    unsafe fn map_alias(self) -> Result<SharedMemory, PlatformError> {
        let alias = self.alias;
        let mut memory = SharedMemory::new(alias.len(), self.access)?;
        // SAFETY: the caller's promise.
        unsafe {
            memory.show_at(alias, self.access)?;
            if self.guarded {
                Key::get()?.guard(alias)?;
            } else {
                mapping::protect(alias, Access::READ_WRITE).map_err(refused("mprotect"))?;
            }
            // A core dump has these bytes from the main view.
            Os.set_dumped(alias, false);
        }
        with_switch_on(|| back(&memory, alias))?;
        Ok(memory)
    }
}

/// Takes the page faults of `alias` in one go, with an error in place of `SIGBUS`.
fn back(memory: &SharedMemory, alias: Span) -> Result<(), PlatformError> {
    choose_page_size(alias);
    match populate(alias, Advice::LinuxPopulateWrite) {
        // Kernels before 5.14 do not know the advice.
        Err(Errno::INVAL) => memory.allocate(alias.len()),
        Err(Errno::FAULT) => Err(refused("madvise")(Errno::NOMEM)),
        outcome => outcome.map_err(refused("madvise")),
    }
}

fn populate(span: Span, advice: Advice) -> rustix::io::Result<()> {
    // SAFETY: populating changes no contents.
    retry_on_intr(|| unsafe { mm::madvise(span.start().as_ptr(), span.len(), advice) })
}

/// Asks for huge pages if `alias` is made of them and for small ones if not, whatever the default
/// for shared memory is. A huge page costs a sixth of the small pages that it replaces, which serve
/// if the kernel declines.
fn choose_page_size(alias: Span) {
    let start = alias.start().as_ptr();
    // SAFETY: no advice here changes any contents.
    unsafe {
        if alias.round_in(HUGE_PAGE) != Some(alias) {
            let _ = mm::madvise(start, alias.len(), Advice::LinuxNoHugepage);
            return;
        }
        for page in (0..alias.len()).step_by(HUGE_PAGE).map(|offset| start.byte_add(offset)) {
            // The kernel collapses only what is not wholly empty.
            let _ = mm::madvise(page, Os.page_size(), Advice::LinuxPopulateWrite);
            libc::madvise(page, HUGE_PAGE, COLLAPSE);
        }
    }
}

/// Frees the memory behind `alias`, which would otherwise stay until every view of its
/// [`SharedMemory`] has gone. This needs no new mapping, so it works when those have run out.
///
/// # Safety
///
/// No process needs that memory.
unsafe fn remove(alias: Span) -> Result<(), PlatformError> {
    let (start, len) = (alias.start().as_ptr(), alias.len());
    // SAFETY: the caller's promise.
    let remove = || retry_on_intr(|| unsafe { mm::madvise(start, len, Advice::LinuxRemove) });
    match remove() {
        // SAFETY: unlocking changes no contents. The advice is refused after `mlockall`.
        Err(Errno::INVAL) => unsafe { mm::munlock(start, len) }.and_then(|()| remove()),
        outcome => outcome,
    }
    .map_err(refused("madvise"))
}

// SAFETY: both views are shared mappings of the same memory.
unsafe impl SecondView for Os {
    type File = ();

    fn create_file(&self) -> Result<(), PlatformError> {
        translator::examine()
    }

    unsafe fn map_views(&self, (): &mut (), views: Views) -> Result<(), PlatformError> {
        // SAFETY: the caller's promise.
        Pair::all_of(views).try_for_each(|pair| unsafe { pair.map() })
    }

    unsafe fn move_views(&self, (): &mut (), views: Views) -> Result<(), PlatformError> {
        // SAFETY: the caller's promise.
        Pair::all_of(views).try_for_each(|pair| unsafe { pair.unshare() })
    }

    #[inline]
    unsafe fn sync_views(&self, main: Span) -> Result<(), PlatformError> {
        // SAFETY: the caller's promise.
        unsafe { translator::report_write_through_alias(main) }
    }

    unsafe fn unmap_views(&self, file: Option<&mut ()>, views: Views) -> Result<(), PlatformError> {
        // SAFETY: the caller's promise, which with a file is that no other process has a view.
        // The main view goes first, since a neighbour's caller that read it would fault a page in.
        unsafe {
            let unmapped = self.discard_to_zeros(views.main);
            let removed = file.map_or(Ok(()), |()| remove(views.alias));
            unmapped.and(removed).and(self.discard(views.alias))
        }
    }
}
