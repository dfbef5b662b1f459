//! The memory behind the range: every platform call that depends on the [`Strategy`].
//!
//! | Method | A chunk is | A block is written | Publishing it |
//! |---|---|---|---|
//! | private | committed | in place | changes nothing |
//! | views | mapped twice | through the alias | changes nothing |
//! | switched | committed | in place, with the switch on | changes nothing |
//! | flipped | only reserved | in place, on pages committed for it | protects its pages |
//!
//! Programs built with `-fsanitize=function` read the bytes before a function that they call, which
//! may belong to a freed neighbour. So freed pages are discarded *to zeros*, which leaves them
//! readable on hosts that can run such programs.

#![allow(clippy::disallowed_types, reason = "the one atomic is a statistic")]

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use super::geometry::{Extent, GRANULE, Geometry};
use super::space::Space;
use super::{HeapError, HeapOptions, Section, Strategy};
use crate::memory::reservation::part;
use crate::platform::{Access, Addr, HeapPlatform, PlatformError, Span, Views};
use crate::prefetch::will_load;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Method {
    Private,
    Views,
    Switched,
    Flipped,
}

impl Method {
    fn of(section: Section, strategy: Strategy) -> Self {
        match (section, strategy) {
            (Section::Writable, _) => Self::Private,
            (Section::CodeInPlace | Section::ReadOnlyInPlace, _) => Self::Flipped,
            (_, Strategy::GuardedViews | Strategy::TwoViews) => Self::Views,
            (_, Strategy::SwitchedPages) => Self::Switched,
            (_, Strategy::FlippedPages) => Self::Flipped,
        }
    }
}

pub(super) struct Backing<P: HeapPlatform> {
    strategy: Strategy,
    methods: [Method; Section::ALL.len()],
    main: Space<P>,
    /// Where the writable views lie, at the same offsets as in the range and in the file.
    alias: Option<Space<P>>,
    committed: AtomicUsize,
    /// Whether the platform knows of the range. It does not for those that the setup only tries.
    is_added: bool,
}

impl<P: HeapPlatform> Drop for Backing<P> {
    fn drop(&mut self) {
        if self.is_added {
            self.platform().remove_range(self.range());
        }
    }
}

impl<P: HeapPlatform> Backing<P> {
    pub(super) fn reserve(
        platform: &P,
        geometry: Geometry,
        options: &HeapOptions,
        strategy: Strategy,
    ) -> Result<Self, HeapError> {
        let (main, alias) = if strategy.has_views() {
            let [main, alias] = Space::for_views(platform, geometry, options)?;
            (main, Some(alias))
        } else {
            (Space::reserve(platform, geometry, options)?, None)
        };
        let methods = Section::ALL.map(|section| Method::of(section, strategy));
        Ok(Self { strategy, methods, main, alias, committed: AtomicUsize::new(0), is_added: false })
    }

    /// Tells the platform of the range.
    pub(super) fn add_range(&mut self) {
        // SAFETY: `drop` removes it, and `sync_code` follows each store to code.
        unsafe { self.platform().add_range(self.range(), self.alias.as_ref().map(|it| it.span)) };
        self.is_added = true;
    }

    pub(super) fn platform(&self) -> &P {
        self.main.platform()
    }

    pub(super) fn strategy(&self) -> Strategy {
        self.strategy
    }

    pub(super) fn range(&self) -> Span {
        self.main.span
    }

    pub(super) fn committed(&self) -> usize {
        self.committed.load(Relaxed)
    }

    /// What blocks of `section` are rounded to.
    #[inline(always)]
    pub(super) fn unit(&self, section: Section) -> usize {
        match self.method(section) {
            Method::Flipped => self.platform().page_size(),
            _ => GRANULE,
        }
    }

    /// Whether `section` lies in shared memory, which a fork does not copy.
    pub(super) fn is_in_file(&self, section: Section) -> bool {
        self.method(section) == Method::Views
    }

    /// Whether blocks of `section` are written by changing the access of their pages.
    pub(super) fn flips(&self, section: Section) -> bool {
        self.method(section) == Method::Flipped
    }

    /// What to add to an address in shared memory to get its alias.
    pub(super) fn write_offset(&self) -> isize {
        let alias = self.alias.as_ref().unwrap_or(&self.main);
        alias.span.start().get().wrapping_sub(self.main.span.start().get()) as isize
    }

    /// How far `addr` lies into the aliases.
    pub(super) fn offset_of_alias(&self, addr: Addr) -> Option<usize> {
        let aliases = self.alias.as_ref()?.span;
        Span::between(aliases.start(), addr).map(Span::len).filter(|&offset| offset < aliases.len())
    }

    /// Where `bytes` are written.
    #[inline(always)]
    pub(super) fn writable(&self, section: Section, bytes: &Extent) -> Span {
        match (self.method(section), &self.alias) {
            (Method::Views, Some(alias)) => part(alias.span, bytes.clone()),
            _ => self.span(bytes),
        }
    }

    /// Commits vacant chunks, to hold blocks of `section`.
    ///
    /// # Safety
    ///
    /// `chunks` are vacant, and no other process has a view of `file`.
    pub(super) unsafe fn commit(
        &self,
        file: &mut Option<P::File>,
        section: Section,
        chunks: Extent,
    ) -> Result<(), PlatformError> {
        let (platform, span) = (self.platform(), self.span(&chunks));
        // SAFETY: nothing uses vacant chunks, or their part of the alias and of the file.
        let outcome = unsafe {
            match self.method(section) {
                Method::Flipped if platform.code_needs_readable_prefix() => {
                    return platform.discard_to_zeros(span);
                }
                Method::Flipped => return Ok(()),
                Method::Private => platform.commit(span),
                Method::Switched => platform.commit_switched(span, section.access()),
                Method::Views => {
                    platform.map_views(self.opened(file)?, self.views(section, &chunks))
                }
            }
        };
        self.committed.fetch_add(chunks.len(), Relaxed);
        // SAFETY: nothing uses the chunks yet.
        outcome.inspect_err(|_| unsafe { self.decommit(None, section, chunks) })
    }

    /// Makes the bytes just below `chunks` readable, if the platform needs that of code.
    ///
    /// # Safety
    ///
    /// The chunk below is vacant, or there is none.
    pub(super) unsafe fn make_prefix_readable(&self, chunks: &Extent) -> Result<(), PlatformError> {
        let prefix = self.main.prefix_of(chunks.start);
        // SAFETY: nothing uses a vacant chunk, or what is reserved below the range.
        prefix.map_or(Ok(()), |prefix| unsafe { self.platform().discard_to_zeros(prefix) })
    }

    /// Undoes [`commit`](Self::commit). If the platform refuses, there is no one to tell, and the
    /// next `commit` replaces whatever is left.
    ///
    /// # Safety
    ///
    /// `chunks` hold no block. With a `file`, they lie in it, and no other process has a view of
    /// it.
    pub(super) unsafe fn decommit(
        &self,
        file: Option<&mut P::File>,
        section: Section,
        chunks: Extent,
    ) {
        // SAFETY: the caller's promise.
        let _ = unsafe {
            match self.method(section) {
                Method::Flipped => return,
                Method::Private | Method::Switched => {
                    self.platform().discard_to_zeros(self.span(&chunks))
                }
                Method::Views => self.platform().unmap_views(file, self.views(section, &chunks)),
            }
        };
        self.committed.fetch_sub(chunks.len(), Relaxed);
    }

    /// Moves `chunks` out of a file that another process shares, and into `file`.
    ///
    /// # Safety
    ///
    /// `chunks` are copy-on-write, and hold `section`.
    pub(super) unsafe fn move_to(
        &self,
        file: &mut Option<P::File>,
        section: Section,
        chunks: Extent,
    ) -> Result<(), PlatformError> {
        // SAFETY: nothing writes to chunks that are marked copy-on-write.
        unsafe { self.platform().move_views(self.opened(file)?, self.views(section, &chunks)) }
    }

    /// Lets [`store`](Self::store) write to a new block, or to one that was published. The block
    /// may lose its contents.
    ///
    /// # Safety
    ///
    /// `block` is the caller's, and is whole units.
    #[inline(always)]
    pub(super) unsafe fn unseal(
        &self,
        section: Section,
        block: &Extent,
    ) -> Result<(), PlatformError> {
        if self.method(section) != Method::Flipped {
            return Ok(());
        }
        // SAFETY: the block has pages of its own.
        unsafe { self.platform().commit(self.span(block)) }
    }

    /// Unseals a new block. It must be [closed](Self::close) even if this fails.
    ///
    /// # Safety
    ///
    /// As for [`unseal`](Self::unseal).
    #[inline(always)]
    pub(super) unsafe fn open(
        &self,
        section: Section,
        block: &Extent,
    ) -> Result<(), PlatformError> {
        if self.method(section) == Method::Flipped {
            self.committed.fetch_add(block.len(), Relaxed);
        }
        // SAFETY: the caller's promise.
        unsafe { self.unseal(section, block) }
    }

    /// Lends `store` a pointer through which to write `bytes`.
    ///
    /// # Safety
    ///
    /// `bytes` lie in an unsealed block of the caller's, in chunks that are not copy-on-write.
    #[inline(always)]
    pub(super) unsafe fn store(
        &self,
        section: Section,
        bytes: &Extent,
        store: impl FnOnce(*mut u8),
    ) {
        let span = self.writable(section, bytes);
        match self.method(section) {
            Method::Private | Method::Flipped => store(span.start().as_ptr()),
            Method::Views | Method::Switched => {
                self.platform().while_writable(span, || store(span.start().as_ptr()));
            }
        }
    }

    /// Lets the heap's user write `bytes`, which lie in `chunks`, outside the heap's calls. The
    /// result is the platform's ticket, if it needs to know.
    ///
    /// # Safety
    ///
    /// As for [`store`](Self::store). The ticket is ended before the block is freed.
    pub(super) unsafe fn begin_write(
        &self,
        section: Section,
        bytes: &Extent,
        chunks: &Extent,
    ) -> Result<Option<usize>, PlatformError> {
        let views = match self.method(section) {
            Method::Private | Method::Flipped => return Ok(None),
            Method::Views => Some(self.views(section, chunks)),
            Method::Switched => None,
        };
        // SAFETY: the caller's promise.
        unsafe { self.platform().begin_write(self.writable(section, bytes), views) }.map(Some)
    }

    /// Sets the access of pages that flip, and keeps their contents.
    ///
    /// # Safety
    ///
    /// `pages` lie in a block of the caller's, and nothing uses them in a way that this would break.
    pub(super) unsafe fn protect(
        &self,
        pages: &Extent,
        access: Access,
    ) -> Result<(), PlatformError> {
        // SAFETY: the caller's promise.
        unsafe { self.platform().protect(self.span(pages), access) }
    }

    /// Gives a block the access of its section, and makes code visible to every core.
    ///
    /// # Safety
    ///
    /// `block` is the caller's, unsealed, and whole units.
    #[inline(always)]
    pub(super) unsafe fn seal(
        &self,
        section: Section,
        block: &Extent,
    ) -> Result<(), PlatformError> {
        let (platform, span) = (self.platform(), self.span(block));
        if self.method(section) == Method::Flipped {
            // SAFETY: the block has pages of its own, which are readable.
            unsafe { platform.protect(span, section.access()) }?;
        }
        if section.is_code() {
            // SAFETY: the block is executable by now.
            unsafe { self.sync_code(section, span) }?;
            if !platform.fetch_is_coherent() {
                platform.sync_cores()?;
            }
        }
        Ok(())
    }

    /// Undoes [`open`](Self::open), for a block or the end of one.
    ///
    /// # Safety
    ///
    /// `block` is the caller's, is whole units, and is not used again.
    #[inline(always)]
    pub(super) unsafe fn close(&self, section: Section, block: &Extent) {
        let span = self.span(block);
        if self.method(section) == Method::Flipped {
            // SAFETY: the block has pages of its own. If they stay, the next block replaces them.
            let _ = unsafe { self.platform().discard_to_zeros(span) };
            self.committed.fetch_sub(block.len(), Relaxed);
        } else if section == Section::Code {
            // SAFETY: the chunks are still executable. This makes the traps take effect. If it
            // fails, the next block to be sealed here tries again.
            let _ = unsafe { self.sync_code(section, span) };
        }
    }

    /// Makes instruction fetches from `code` see what was stored.
    ///
    /// # Safety
    ///
    /// `code` is executable, and lies in a block that stays meanwhile.
    #[inline(always)]
    pub(super) unsafe fn sync_code(
        &self,
        section: Section,
        code: Span,
    ) -> Result<(), PlatformError> {
        // SAFETY: the caller's promise.
        unsafe {
            self.platform().sync_instruction_cache(code);
            if self.is_in_file(section) { self.platform().sync_views(code) } else { Ok(()) }
        }
    }

    /// A hint that a block at `offset`, of a length not yet known, is about to be written.
    pub(super) fn prefetch(&self, offset: usize) {
        const LIKELY_GRANULES: usize = 8;
        // The CPU drops a prefetch through an alias that a protection key closes.
        let view = self.main.span.start().as_ptr::<u8>();
        (0..LIKELY_GRANULES)
            .for_each(|index| will_load(view.wrapping_add(offset + index * GRANULE)));
    }

    pub(super) fn span(&self, extent: &Extent) -> Span {
        part(self.main.span, extent.clone())
    }

    pub(super) fn alias_of(&self, extent: &Extent) -> Option<Span> {
        self.alias.as_ref().map(|alias| part(alias.span, extent.clone()))
    }

    #[inline(always)]
    fn method(&self, section: Section) -> Method {
        self.methods[section as usize]
    }

    fn views(&self, section: Section, chunks: &Extent) -> Views {
        let alias = self.alias.as_ref().expect("a strategy with views has an alias");
        Views {
            offset: chunks.start,
            main: self.span(chunks),
            access: section.access(),
            alias: part(alias.span, chunks.clone()),
            guarded: self.strategy == Strategy::GuardedViews,
        }
    }

    fn opened<'f>(&self, file: &'f mut Option<P::File>) -> Result<&'f mut P::File, PlatformError> {
        Ok(match file {
            Some(file) => file,
            None => file.insert(self.platform().create_file()?),
        })
    }
}
