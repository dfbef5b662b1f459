//! The memory of one profile.
//!
//! S1. A site is freed only with its [`Profiles`](super::Profiles). Before that it may be given to
//!     another place of the same arity, so a stale pointer still leads to a site.
//! S2. Its generation is even while it serves a place and odd while it is spare. Its place changes
//!     only while it is spare, under the table's lock.

#![allow(unsafe_code, reason = "a site's types follow it in memory")]

use core::mem::offset_of;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::tally::{Counters, ROWS, Tally};
use crate::platform::{Platform, PlatformError, records};
use crate::runtime::Key;
use crate::sync::{AtomicPtr, AtomicU32, AtomicUsize, fence};

/// A function of the language, and a bytecode offset in it.
pub(super) type Place = (Key, u32);

#[repr(C)]
pub(super) struct Header {
    counters: Counters,
    generation: AtomicU32,
    arity: u32,
    offset: AtomicU32,
    function: AtomicUsize,
    next_spare: AtomicPtr<Header>,
}

pub(super) const COUNTS_OFFSET: usize = offset_of!(Header, counters.counts);
pub(super) const OVERFLOW_OFFSET: usize = offset_of!(Header, counters.overflow);
pub(super) const TYPES_OFFSET: usize = size_of::<Header>();

/// A header and the types after it. Nothing uses one after its table is gone (S1).
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Site(NonNull<Header>);

// SAFETY: all that changes in a site is atomic.
unsafe impl Send for Site {}
// SAFETY: likewise.
unsafe impl Sync for Site {}

impl Site {
    /// A spare site.
    pub(super) fn new(platform: &impl Platform, arity: usize) -> Result<Self, PlatformError> {
        let site = Self(records::allocate(platform, Self::size(arity))?.cast());
        // SAFETY: the block is new, and has room for the header and the types.
        unsafe {
            site.0.write(Header {
                counters: Counters::default(),
                generation: AtomicU32::new(1),
                arity: arity as u32,
                offset: AtomicU32::new(0),
                function: AtomicUsize::new(0),
                next_spare: AtomicPtr::default(),
            });
            (0..ROWS * arity).for_each(|index| site.types().add(index).write(AtomicUsize::new(0)));
        }
        Ok(site)
    }

    /// # Safety
    ///
    /// The site came from `platform`, and no copy of it is used again.
    pub(super) unsafe fn free(self, platform: &impl Platform) {
        // SAFETY: `new` allocated it with this length.
        unsafe { records::free(platform, self.0.cast(), Self::size(self.arity())) };
    }

    pub(super) fn load(link: &AtomicPtr<Header>) -> Option<Self> {
        NonNull::new(link.load(Acquire)).map(Self)
    }

    pub(super) fn store(site: Option<Self>, link: &AtomicPtr<Header>) {
        link.store(site.map_or_else(core::ptr::null_mut, Self::as_ptr), Release);
    }

    pub(super) fn as_ptr(self) -> *mut Header {
        self.0.as_ptr()
    }

    #[inline]
    pub(super) fn arity(self) -> usize {
        self.header().arity as usize
    }

    #[inline]
    pub(super) fn generation(self) -> u32 {
        self.header().generation.load(Relaxed)
    }

    #[inline]
    pub(super) fn tally(&self) -> Tally<'_> {
        let types = NonNull::slice_from_raw_parts(self.types(), ROWS * self.arity());
        // SAFETY: `new` wrote that many, and they live as long as the header (S1).
        Tally::new(&self.header().counters, unsafe { types.as_ref() })
    }

    /// Its generation, if it serves `place`. This needs no lock.
    pub(super) fn serving(self, (function, offset): Place) -> Option<u32> {
        let header = self.header();
        let generation = header.generation.load(Acquire);
        let is_here = header.function.load(Relaxed) == function.get()
            && header.offset.load(Relaxed) == offset;
        fence(Acquire);
        (is_here && generation.is_multiple_of(2) && self.generation() == generation)
            .then_some(generation)
    }

    /// Puts a spare site to work, with nothing counted.
    pub(super) fn serve(self, (function, offset): Place) {
        let header = self.header();
        self.tally().clear();
        fence(Release);
        header.function.store(function.get(), Relaxed);
        header.offset.store(offset, Relaxed);
        header.generation.store(self.generation().wrapping_add(1), Release);
    }

    /// Makes the site spare, and links it to the `next` that is.
    pub(super) fn dismiss(self, next: Option<Self>) {
        self.header().generation.store(self.generation() | 1, Relaxed);
        Self::store(next, &self.header().next_spare);
    }

    pub(super) fn next_spare(self) -> Option<Self> {
        Self::load(&self.header().next_spare)
    }

    #[inline]
    fn header(&self) -> &Header {
        // SAFETY: S1.
        unsafe { self.0.as_ref() }
    }

    #[inline]
    fn types(self) -> NonNull<AtomicUsize> {
        // SAFETY: the block goes on past the header.
        unsafe { self.0.add(1).cast() }
    }

    fn size(arity: usize) -> usize {
        TYPES_OFFSET + ROWS * arity * size_of::<AtomicUsize>()
    }
}
