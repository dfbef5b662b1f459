//! The two views of a heap's chunks, backed by shared memory *objects*.
//!
//! Each object costs two mappings, and a huge page cannot span two objects. So an object is made
//! longer than what is asked for, and a section that grows maps the rest of it later.

use jitport_core::platform::{Access, Pages, PlatformError, SecondView, Span, Views};
use rustix::mm::Advice;

use super::key::{Key, with_switch_on};
use super::pages::HUGE_PAGE;
use super::residence::{self, populate};
use super::shared::SharedMemory;
use super::{Os, breakpoints, code_ranges, debugger, holes, refused, translator};
use crate::os::unix::mapping;

/// A section's first views are left to page faults if they are no longer than this, so that a heap
/// of a few functions takes a few pages.
const LONGEST_UNPOPULATED: usize = 64 << 10;

/// While a section grows, each object is twice as long as the last, up to this. The call that ends
/// an object's last view frees all of it, which takes 0.2 ms for each MiB of small pages.
const LONGEST_OBJECT: usize = 8 << 20;

/// Without hole punching one live chunk keeps all of its object, so none is longer than this.
const LONGEST_UNPUNCHED: usize = 256 << 10;

/// The object that a heap last made for code, and the one for constants. A heap drops this at a
/// fork, and so never maps more of an object that another process shares.
#[derive(Debug, Default)]
pub struct LastObjects([Option<Object>; 2]);

#[derive(Clone, Copy, Debug)]
struct Object {
    len: usize,
    /// The main view of the last part that is in use.
    last: Span,
    /// How many bytes after that have never had a view.
    spare: usize,
}

/// The main view and the alias of one [`SharedMemory`].
#[derive(Clone, Copy)]
pub(super) struct Pair {
    pub(super) main: Span,
    pub(super) access: Access,
    pub(super) alias: Span,
    pub(super) guarded: bool,
}

impl Pair {
    fn of(Views { main, access, alias, guarded, .. }: Views) -> Self {
        Self { main, access, alias, guarded }
    }

    fn split_at(self, len: usize) -> (Self, Self) {
        let (main, alias) = (self.main.split_at(len), self.alias.split_at(len));
        (
            Self { main: main.0, alias: alias.0, ..self },
            Self { main: main.1, alias: alias.1, ..self },
        )
    }

    /// Maps as much from the start as one object can hold. That is `before` if its views end here
    /// and it has bytes to spare, and else a new one.
    ///
    /// # Safety
    ///
    /// As for [`map`](Self::map). The last view of `before` is still in place.
    unsafe fn map_some(self, before: Option<Object>) -> Result<Object, PlatformError> {
        let (start, wanted) = (self.main.start(), self.main.len());
        let is_left_to_faults = before.is_none() && wanted <= LONGEST_UNPOPULATED;
        let before = before.filter(|before| before.last.end() == start);
        if let Some(before) = before.filter(|before| before.spare > 0) {
            let len = wanted.min(before.spare);
            // SAFETY: the caller's promise, and that many bytes are spare.
            if let Some(memory) = unsafe { SharedMemory::following(before.last, len) } {
                let part = self.split_at(len).0;
                // SAFETY: the caller's promise.
                unsafe { part.map(memory) }?;
                return Ok(Object { last: part.main, spare: before.spare - len, ..before });
            }
        }

        // The kernel counts huge pages from the start of an object, so a long one starts at one.
        let (len, whole) = match (start.get() as usize).wrapping_neg() % HUGE_PAGE {
            _ if !holes::can_punch_holes() => {
                (wanted.min(LONGEST_UNPUNCHED), wanted.min(LONGEST_UNPUNCHED))
            }
            0 => {
                let ample = before.map_or(0, |before| before.len.min(LONGEST_OBJECT / 2) * 2);
                (wanted, wanted.max(ample).next_multiple_of(HUGE_PAGE))
            }
            to_huge_page => (wanted.min(to_huge_page), wanted.min(to_huge_page)),
        };
        let (memory, spare) = SharedMemory::new(len, whole - len, self.access)?;
        let part = self.split_at(len).0;
        // SAFETY: the caller's promise.
        unsafe { if is_left_to_faults { part.map_unpopulated(memory) } else { part.map(memory) } }?;
        Ok(Object { len: len + spare, last: part.main, spare })
    }

    /// Makes both views show `memory`, which was made for them.
    ///
    /// # Safety
    ///
    /// Both spans are owned, in the sense of [`Pages`].
    pub(super) unsafe fn map(self, mut memory: SharedMemory) -> Result<(), PlatformError> {
        // SAFETY: the caller's promise.
        unsafe { self.place(&mut memory) }?;
        // The main view is enough. The alias gets its pages a few at a time, as they are written.
        populate(&memory, self.main, Advice::LinuxPopulateRead)
    }

    /// Like [`map`](Self::map), but a page takes memory only once it is used.
    ///
    /// # Safety
    ///
    /// As for [`map`](Self::map).
    unsafe fn map_unpopulated(self, mut memory: SharedMemory) -> Result<(), PlatformError> {
        // SAFETY: the caller's promise.
        unsafe { self.place(&mut memory) }?;
        memory.allocate(self.main.len())
    }

    /// # Safety
    ///
    /// As for [`map`](Self::map).
    unsafe fn place(self, memory: &mut SharedMemory) -> Result<(), PlatformError> {
        // SAFETY: the caller's promise.
        unsafe {
            self.map_alias(memory)?;
            if self.access.contains(Access::EXECUTE) {
                // perf hears of `mmap` but not of `mremap`. This tells it that here is anonymous
                // code, which it looks up in the perf map.
                let _ = mapping::replace(self.main, self.access);
            }
            memory.map_at(self.main, self.access)
        }
    }

    /// Makes both views show a copy of what the main one shows.
    ///
    /// # Safety
    ///
    /// As for [`SecondView::move_views`].
    unsafe fn unshare(self) -> Result<(), PlatformError> {
        let (from, to) = (self.main.start().as_ptr::<u8>(), self.alias.start().as_ptr::<u8>());
        let (mut memory, _) = SharedMemory::new(self.main.len(), 0, self.access)?;
        // SAFETY: nothing uses the alias. The kernel replaces the main view in one step, with the
        // same bytes, so threads that run it only see a page fault.
        unsafe {
            self.map_alias(&mut memory)?;
            with_switch_on(|| populate(&memory, self.alias, Advice::LinuxPopulateWrite))?;
            with_switch_on(|| {
                to.copy_from_nonoverlapping(from, self.main.len());
                // Other threads run the copy as soon as it is mapped, so this comes first. The
                // kernel would do it only for a page that it has never mapped executable, and a
                // huge page may have been.
                Os.sync_instruction_cache(self.alias);
            });
            residence::evict(self.alias);
            memory.map_at(self.main, self.access)
        }
    }

    /// Maps `memory` at the alias.
    ///
    /// # Safety
    ///
    /// The alias is owned, in the sense of [`Pages`].
    unsafe fn map_alias(self, memory: &mut SharedMemory) -> Result<(), PlatformError> {
        let alias = self.alias;
        // SAFETY: the caller's promise.
        unsafe {
            memory.map_at(alias, self.access)?;
            if self.guarded {
                Key::get()?.guard(alias)?;
            } else {
                mapping::protect(alias, Access::READ_WRITE).map_err(refused("mprotect"))?;
            }
            // A core dump has these bytes from the main view.
            Os.set_dumped(alias, false);
        }
        Ok(())
    }
}

// SAFETY: both views are shared mappings of the same memory.
unsafe impl SecondView for Os {
    type File = LastObjects;

    const EVICTS_ALIASES: bool = true;

    unsafe fn add_range(&self, range: Span, alias: Option<Span>) {
        code_ranges::add(range, alias);
        if alias.is_some() && (breakpoints::are_in_use() || debugger::is_attached()) {
            debugger::allow_breakpoints();
        }
    }

    fn remove_range(&self, range: Span) {
        code_ranges::remove(range);
    }

    fn create_file(&self) -> Result<LastObjects, PlatformError> {
        translator::check_host().map(|()| LastObjects::default())
    }

    unsafe fn map_views(&self, file: &mut LastObjects, views: Views) -> Result<(), PlatformError> {
        let last = &mut file.0[usize::from(views.access.contains(Access::EXECUTE))];
        let mut rest = Pair::of(views);
        while !rest.main.is_empty() {
            // SAFETY: the caller's promise. An object is forgotten when its last view is unmapped,
            // which includes after a failure here.
            let object = unsafe { rest.map_some(last.take()) }?;
            rest = rest.split_at(object.last.len()).1;
            *last = Some(object);
        }
        if views.alias.len() == HUGE_PAGE && views.alias.round_in(HUGE_PAGE) == Some(views.alias) {
            // SAFETY: the aliases have the offsets of the file.
            unsafe { residence::split_at(views.alias.start(), views.offset) };
        }
        if views.access.contains(Access::EXECUTE) {
            // SAFETY: the caller's promise.
            unsafe { breakpoints::detach(views.main) };
        }
        Ok(())
    }

    unsafe fn move_views(&self, _: &mut LastObjects, views: Views) -> Result<(), PlatformError> {
        // SAFETY: the caller's promise.
        unsafe { breakpoints::move_alias(views).unwrap_or_else(|| Pair::of(views).unshare()) }
    }

    #[inline]
    unsafe fn sync_views(&self, main: Span) -> Result<(), PlatformError> {
        // SAFETY: the caller's promise.
        unsafe { breakpoints::report_write(main).and(translator::report_write_through_alias(main)) }
    }

    unsafe fn evict_alias(&self, alias: Span) {
        // SAFETY: the caller's promise.
        unsafe { residence::evict(alias) }
    }

    fn eviction_is_due(&self) -> bool {
        residence::eviction_is_due()
    }

    unsafe fn prefault_alias(&self, alias: Span) {
        // SAFETY: the caller's promise.
        unsafe { residence::prefault(alias) }
    }

    unsafe fn unmap_views(
        &self,
        file: Option<&mut LastObjects>,
        views: Views,
    ) -> Result<(), PlatformError> {
        let is_ours_alone = file.is_some();
        for last in file.into_iter().flat_map(|file| &mut file.0) {
            last.take_if(|object| object.last.overlaps(views.main));
        }
        // SAFETY: the caller's promise, which with a file is that no other process has a view.
        // The main view goes first. UBSan reads the bytes before a function in the next chunk,
        // which would allocate a removed page again.
        unsafe {
            let unmapped = self.discard_to_zeros(views.main);
            let removed = if is_ours_alone { holes::punch(views.alias) } else { Ok(()) };
            unmapped.and(removed).and(self.discard(views.alias))
        }
    }
}
