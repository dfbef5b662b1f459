//! The memory of one profile, which is called a site.
//!
//! Sites are type-stable memory: one is freed only with its [`Profiles`](super::Profiles). Until
//! then it may be reused for another place of the same arity, so a stale pointer still leads to a
//! site, and readers need neither a lock nor an epoch. They detect reuse by a seqlock: the site's
//! version is even while it is assigned to a place and odd while it is free, and the place changes
//! only while it is free, under the table's lock.

#![allow(unsafe_code, reason = "a site's types follow it in memory")]

use core::mem::offset_of;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::histogram::{Counters, Histogram, ROWS};
use crate::platform::{Platform, PlatformError, records};
use crate::runtime::Key;
use crate::sync::{AtomicPtr, AtomicU32, AtomicUsize, fence};

/// A function of the language, and a bytecode offset in it.
pub(super) type Place = (Key, u32);

#[repr(C)]
pub(super) struct Header {
    counters: Counters,
    version: AtomicU32,
    arity: u32,
    offset: AtomicU32,
    function: AtomicUsize,
    next_free: AtomicPtr<Header>,
}

pub(super) const COUNTS_OFFSET: usize = offset_of!(Header, counters.counts);
pub(super) const OVERFLOW_OFFSET: usize = offset_of!(Header, counters.overflow);
pub(super) const TYPES_OFFSET: usize = size_of::<Header>();

/// A header and the types after it. Nothing uses one after its `Profiles` is dropped.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Site(NonNull<Header>);

// SAFETY: all that changes in a site is atomic.
unsafe impl Send for Site {}
// SAFETY: likewise.
unsafe impl Sync for Site {}

impl Site {
    /// A free site.
    pub(super) fn new(platform: &impl Platform, arity: usize) -> Result<Self, PlatformError> {
        let site = Self(records::allocate(platform, Self::size(arity))?.cast());
        // SAFETY: the block is new, and has room for the header and the types.
        unsafe {
            site.0.write(Header {
                counters: Counters::default(),
                version: AtomicU32::new(1),
                arity: arity as u32,
                offset: AtomicU32::new(0),
                function: AtomicUsize::new(0),
                next_free: AtomicPtr::default(),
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
    pub(super) fn version(self) -> u32 {
        self.header().version.load(Relaxed)
    }

    #[inline]
    pub(super) fn histogram(&self) -> Histogram<'_> {
        let types = NonNull::slice_from_raw_parts(self.types(), ROWS * self.arity());
        // SAFETY: `new` wrote that many, and they live as long as the header.
        Histogram::new(&self.header().counters, unsafe { types.as_ref() })
    }

    /// Its version, if it is assigned to `place`. This needs no lock.
    pub(super) fn version_for(self, (function, offset): Place) -> Option<u32> {
        let header = self.header();
        let version = header.version.load(Acquire);
        let is_here = header.function.load(Relaxed) == function.get()
            && header.offset.load(Relaxed) == offset;
        fence(Acquire);
        (is_here && version.is_multiple_of(2) && self.version() == version).then_some(version)
    }

    /// Assigns a free site to a place, with nothing counted.
    pub(super) fn assign(self, (function, offset): Place) {
        let header = self.header();
        self.histogram().clear();
        fence(Release);
        header.function.store(function.get(), Relaxed);
        header.offset.store(offset, Relaxed);
        header.version.store(self.version().wrapping_add(1), Release);
    }

    /// Makes the site free, and puts it before `next` on a free list.
    pub(super) fn unassign(self, next: Option<Self>) {
        self.header().version.store(self.version() | 1, Relaxed);
        Self::store(next, &self.header().next_free);
    }

    pub(super) fn next_free(self) -> Option<Self> {
        Self::load(&self.header().next_free)
    }

    #[inline]
    fn header(&self) -> &Header {
        // SAFETY: a site is freed only with its `Profiles`.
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
