//! A platform over one block of memory, for hosts without an operating system.

use core::mem::MaybeUninit;

use super::{Access, Addr, Lock, Mmu, Pages, Platform, PlatformError, Records, Span, SpinLock};

/// A platform that hands out the pages of one block of memory.
///
/// Made with [`new`](Self::new), it enforces no protections and assumes that one core runs the
/// code. A board that has more to offer makes it [`with_mmu`](Self::with_mmu).
#[derive(Clone, Copy)]
pub struct FixedRegion(&'static Header);

impl core::fmt::Debug for FixedRegion {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_tuple("FixedRegion").field(&self.0.pages).finish()
    }
}

/// Lies at the start of the block, followed by the bitmap and then the pages.
struct Header {
    pages: Span,
    page_size: usize,
    hardware: Hardware,
    taken: SpinLock<Bitmap>,
    records: SpinLock<Records>,
}

#[derive(Clone, Copy)]
enum Hardware {
    Plain { sync_instruction_cache: fn(Span) },
    Guarded(&'static dyn Mmu),
}

struct Bitmap(&'static mut [u8]);

impl Bitmap {
    fn get(&self, page: usize) -> bool {
        self.0[page / 8] & (1 << (page % 8)) != 0
    }

    fn flip(&mut self, first: usize, count: usize) {
        for page in first..first + count {
            self.0[page / 8] ^= 1 << (page % 8);
        }
    }

    /// Takes the lowest run of `count` free pages among the first `total`.
    fn take(&mut self, count: usize, total: usize) -> Option<usize> {
        let mut run = 0;
        let last = (0..total).find(|&page| {
            run = if self.get(page) { 0 } else { run + 1 };
            run == count
        })?;
        self.flip(last + 1 - count, count);
        Some(last + 1 - count)
    }
}

impl FixedRegion {
    /// Takes over `memory`. `sync_instruction_cache` makes the CPU fetch what was stored in a span.
    ///
    /// Returns `None` unless `page_size` is a power of two of at least 256, and `memory` holds a
    /// page beside the region's own bookkeeping.
    pub fn new(
        memory: &'static mut [MaybeUninit<u8>],
        page_size: usize,
        sync_instruction_cache: fn(Span),
    ) -> Option<Self> {
        Self::lay_out(memory, page_size, Hardware::Plain { sync_instruction_cache })
    }

    /// Like [`new`](Self::new), but `mmu` enforces each page's access. A page that was discarded
    /// or released has none, so a stale pointer faults until the page is used again.
    pub fn with_mmu(memory: &'static mut [MaybeUninit<u8>], mmu: &'static dyn Mmu) -> Option<Self> {
        Self::lay_out(memory, mmu.page_size(), Hardware::Guarded(mmu))
    }

    fn mmu(&self) -> Option<&dyn Mmu> {
        match self.0.hardware {
            Hardware::Plain { .. } => None,
            Hardware::Guarded(mmu) => Some(mmu),
        }
    }

    fn lay_out(
        memory: &'static mut [MaybeUninit<u8>],
        page_size: usize,
        hardware: Hardware,
    ) -> Option<Self> {
        if !page_size.is_power_of_two() || page_size < super::records::MAX_ALIGN {
            return None;
        }
        let padding = memory.as_ptr().align_offset(align_of::<Header>());
        let (header, rest) = memory.get_mut(padding..)?.split_at_mut_checked(size_of::<Header>())?;
        let (bitmap, rest) = rest.split_at_mut_checked((rest.len() / page_size).div_ceil(8))?;
        bitmap.fill(MaybeUninit::new(0));
        let value = Header {
            pages: Span::new(Addr::from_ptr(rest.as_mut_ptr()), rest.len())?.round_in(page_size)?,
            page_size,
            hardware,
            // SAFETY: filled just above.
            taken: SpinLock::new(Bitmap(unsafe { bitmap.assume_init_mut() })),
            records: SpinLock::new(Records::new()),
        };
        // SAFETY: `header` has the size and alignment of a `Header`, and is ours for ever.
        let header = unsafe { &mut *header.as_mut_ptr().cast::<MaybeUninit<Header>>() };
        Some(Self(header.write(value)))
    }
}

// SAFETY: the bitmap gives each page of the block, which is ours for ever, to one reservation.
unsafe impl Pages for FixedRegion {
    fn page_size(&self) -> usize {
        self.0.page_size
    }

    fn reserve(&self, len: usize) -> Result<Span, PlatformError> {
        const FULL: PlatformError =
            PlatformError::new("reserve", PlatformError::OUT_OF_MEMORY, "the region is full");
        let Header { pages, page_size, taken, .. } = self.0;
        let (count, total) = (len.div_ceil(*page_size).max(1), pages.len() / page_size);
        let first = taken.with(|taken| taken.take(count, total)).ok_or(FULL)?;
        Ok(pages.split_at(first * page_size).1.split_at(count * page_size).0)
    }

    fn reserving_is_free(&self) -> bool {
        false
    }

    unsafe fn commit(&self, span: Span) -> Result<(), PlatformError> {
        // SAFETY: the span is the caller's, and is made writable first.
        unsafe {
            self.protect(span, Access::READ_WRITE)?;
            span.start().as_ptr::<u8>().write_bytes(0, span.len());
        }
        Ok(())
    }

    unsafe fn protect(&self, span: Span, access: Access) -> Result<(), PlatformError> {
        // SAFETY: the caller's promise.
        self.mmu().map_or(Ok(()), |mmu| unsafe { mmu.protect(span, access) })
    }

    unsafe fn discard(&self, span: Span) -> Result<(), PlatformError> {
        // SAFETY: the caller's promise.
        unsafe { self.protect(span, Access::empty()) }
    }

    unsafe fn release(&self, span: Span) -> Result<(), PlatformError> {
        // SAFETY: the caller's promise.
        unsafe { self.discard(span)? };
        let Header { pages, page_size, taken, .. } = self.0;
        let offset = (span.start().get() - pages.start().get()) as usize;
        taken.with(|taken| taken.flip(offset / page_size, span.len() / page_size));
        Ok(())
    }

    unsafe fn truncate(&self, reservation: Span, len: usize) -> Result<Span, PlatformError> {
        let (kept, rest) = reservation.split_at(len);
        // SAFETY: the caller's promise. The bitmap takes back any whole pages.
        unsafe { self.release(rest) }.map(|()| kept)
    }

    unsafe fn sync_instruction_cache(&self, span: Span) {
        match self.0.hardware {
            Hardware::Plain { sync_instruction_cache } => sync_instruction_cache(span),
            // SAFETY: the caller's promise.
            Hardware::Guarded(mmu) => unsafe { mmu.sync_instruction_cache(span) },
        }
    }

    fn sync_cores(&self) -> Result<(), PlatformError> {
        self.mmu().map_or(Ok(()), Mmu::sync_cores)
    }

    fn permits(&self, span: Span, access: Access) -> bool {
        super::pages::may_exist(span) && self.mmu().is_none_or(|mmu| mmu.permits(span, access))
    }
}

// SAFETY: clones share the header, which holds this region's own `Records`.
unsafe impl Platform for FixedRegion {
    type Lock<T: Send> = SpinLock<T>;

    unsafe fn records(&self) -> &SpinLock<Records> {
        &self.0.records
    }
}

// SAFETY: the defaults refuse.
unsafe impl super::SecondView for FixedRegion {
    type File = core::convert::Infallible;
}

// SAFETY: the defaults refuse.
unsafe impl super::WriteSwitch for FixedRegion {}

// SAFETY: nothing forks without an operating system.
unsafe impl super::Lanes for FixedRegion {}

// SAFETY: the same.
unsafe impl super::RuntimePlatform for FixedRegion {
    type ThreadId = ();

    fn current_thread(&self) {}
}

#[cfg(test)]
mod tests {
    use std::boxed::Box;
    use std::sync::Mutex;
    use std::vec::Vec;

    use super::*;

    const LOCKED: PlatformError = PlatformError::new("protect", 1, "locked");

    /// An MMU that notes the access it was last asked for. It refuses when it has none noted.
    struct Noting(Mutex<Option<Access>>);

    // SAFETY: the tests run no code, and rely on no fault.
    unsafe impl Mmu for Noting {
        fn page_size(&self) -> usize {
            1024
        }

        unsafe fn protect(&self, _: Span, access: Access) -> Result<(), PlatformError> {
            self.0.lock().unwrap().as_mut().map(|noted| *noted = access).ok_or(LOCKED)
        }

        fn permits(&self, _: Span, access: Access) -> bool {
            self.0.lock().unwrap().is_some_and(|noted| noted.contains(access))
        }

        unsafe fn sync_instruction_cache(&self, _: Span) {}

        fn sync_cores(&self) -> Result<(), PlatformError> {
            Err(LOCKED)
        }
    }

    fn block(len: usize) -> &'static mut [MaybeUninit<u8>] {
        Box::leak(Box::new_uninit_slice(len))
    }

    #[test]
    fn a_block_without_room_or_an_odd_page_size_is_refused() {
        assert!(FixedRegion::new(block(8), 256, |_| ()).is_none());
        assert!(FixedRegion::new(block(300), 256, |_| ()).is_none());
        assert!(FixedRegion::new(block(8192), 300, |_| ()).is_none());
    }

    #[test]
    fn an_mmu_follows_a_page_through_its_life() {
        static MMU: Noting = Noting(Mutex::new(Some(Access::empty())));
        let region = FixedRegion::with_mmu(block(8192), &MMU).unwrap();
        let page = region.reserve(1).unwrap();
        let access = || Access::all().iter().filter(|&it| region.permits(page, it)).collect();
        assert_eq!(page.len(), 1024);
        // SAFETY: reserved above, and unused.
        unsafe {
            for end in [Pages::discard, Pages::release] {
                region.commit(page).unwrap();
                assert_eq!(Access::READ_WRITE, access());
                region.protect(page, Access::READ_EXECUTE).unwrap();
                assert_eq!(Access::READ_EXECUTE, access());
                end(&region, page).unwrap();
                assert_eq!(Access::empty(), access());
            }
        }
        assert_eq!(region.sync_cores(), Err(LOCKED));
    }

    #[test]
    fn a_page_that_the_mmu_will_not_change_is_neither_written_nor_given_away() {
        static MMU: Noting = Noting(Mutex::new(None));
        let memory = block(8192);
        memory.fill(MaybeUninit::new(7));
        let region = FixedRegion::with_mmu(memory, &MMU).unwrap();
        let page = region.reserve(1024).unwrap();
        // SAFETY: reserved above, and filled.
        unsafe {
            assert_eq!((region.commit(page), region.release(page)), (Err(LOCKED), Err(LOCKED)));
            assert_eq!(page.start().as_ptr::<u8>().read(), 7);
        }
        assert_ne!(region.reserve(1024), Ok(page));
    }

    #[test]
    fn truncating_frees_the_rest_and_releasing_frees_only_what_was_kept() {
        let region = FixedRegion::new(block(16 * 1024), 1024, |_| ()).unwrap();
        let whole = region.reserve(12 * 1024).unwrap();
        // SAFETY: reserved above, and unused.
        let kept = unsafe { region.truncate(whole, 1024) }.unwrap();
        let rest = region.reserve(11 * 1024).unwrap();
        assert_eq!((kept, rest), whole.split_at(1024));

        // SAFETY: the same.
        unsafe { region.release(kept) }.unwrap();
        assert_eq!(region.reserve(1024), Ok(kept));
        assert_eq!(region.reserve(1024).unwrap().start(), whole.end());
    }

    #[test]
    fn pages_run_out_and_neighbours_join_when_released() {
        let memory = block(16 * 1024);
        let whole = Span::new(Addr::from_ptr(memory.as_ptr()), memory.len()).unwrap();
        let region = FixedRegion::new(memory, 1024, |_| ()).unwrap();

        let pages: Vec<Span> = core::iter::from_fn(|| region.reserve(1024).ok()).collect();
        assert!(pages.len() >= 14);
        assert!(pages.iter().all(|&page| whole.covers(page)));
        assert!(pages.windows(2).all(|pair| pair[0].end() == pair[1].start()));

        for index in [1, 3, 4] {
            // SAFETY: reserved above, and unused.
            unsafe { region.release(pages[index]).unwrap() };
        }
        assert_eq!(region.reserve(3072).unwrap_err().code(), PlatformError::OUT_OF_MEMORY);
        assert_eq!(region.reserve(2048).unwrap().start(), pages[3].start());
    }
}
