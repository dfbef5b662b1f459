//! Changing bytes of a published block.

#![allow(clippy::disallowed_types, reason = "the atomic is a word of machine code")]

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Relaxed, Release};

use super::find::Place;
use super::geometry::Extent;
use super::{Heap, HeapError, Section};
use crate::platform::{Addr, HeapPlatform, PlatformError, Span};

const WORD: usize = size_of::<usize>();

impl<P: HeapPlatform> Heap<P> {
    /// Copies `bytes` to `addr`, anywhere in a published block. Bytes that lie within one aligned
    /// machine word are stored at once, so a thread that runs them sees all the old or all the new.
    ///
    /// This thread sees the change at once, and all do after [`sync_cores`](Self::sync_cores).
    ///
    /// # Errors
    ///
    /// [`HeapError::PastTheEnd`], [`HeapError::WritableAddress`], or as for
    /// [`begin_write`](Self::begin_write). If the platform refuses to close pages that flip, they
    /// stay open until the call is repeated with success.
    ///
    /// # Safety
    ///
    /// The block stays meanwhile, and whatever uses it can bear the change. Where pages flip, no
    /// other thread is running those that change. `bytes` lie elsewhere than their destination.
    pub unsafe fn patch(&self, addr: Addr, bytes: &[u8]) -> Result<(), HeapError> {
        let place = self.offset_of(addr).and_then(|offset| self.place_at(offset));
        let Place { offset, block, section } =
            place.ok_or_else(|| self.explain_miss(addr, HeapError::NotInBlock(addr)))?;
        let site = offset..offset.saturating_add(bytes.len());
        if site.end > block.end {
            return Err(HeapError::PastTheEnd { end: site.end - block.start, len: block.len() });
        }
        if site.is_empty() {
            return Ok(());
        }
        self.enter(|_| {
            self.commit_if_reserved(section, &block, &site)?;
            // SAFETY: the caller's promise, and the site is committed.
            Ok(unsafe {
                if self.common.backing.flips(section) {
                    let store = || self.store_patch(section, &site, bytes);
                    self.with_pages_open(section, block.start, &site, store)
                } else {
                    self.patch_running(section, &site, bytes)
                }
            }?)
        })
    }

    /// Makes every thread of the process run code as it was last patched or written.
    ///
    /// # Errors
    ///
    /// If the platform refuses the barrier.
    pub fn sync_cores(&self) -> Result<(), HeapError> {
        Ok(self.platform().sync_cores()?)
    }

    /// Whether code can be written while it runs.
    pub(crate) fn can_patch(&self) -> bool {
        !self.common.backing.flips(Section::Code)
    }

    /// [`patch`](Self::patch) without the search for the block.
    ///
    /// # Safety
    ///
    /// The heap [can patch](Self::can_patch), and `site` lies in one aligned word of a committed
    /// part of a block of [`Section::Code`], which stays meanwhile. `bytes` are as many as it has.
    pub(crate) unsafe fn patch_word(&self, site: Span, bytes: &[u8]) -> Result<(), PlatformError> {
        let offset = (site.start().get() - self.range().start().get()) as usize;
        let site = offset..offset + site.len();
        // SAFETY: the caller's promise.
        self.enter(|_| unsafe { self.patch_running(Section::Code, &site, bytes) })
    }

    /// # Safety
    ///
    /// `site` is as long as `bytes`, in committed pages that do not flip, of a block that stays.
    unsafe fn patch_running(
        &self,
        section: Section,
        site: &Extent,
        bytes: &[u8],
    ) -> Result<(), PlatformError> {
        let backing = &self.common.backing;
        self.prepare_store(section, site)?;
        // SAFETY: the caller's promise, and no other process shares the site now.
        unsafe {
            self.store_patch(section, site, bytes);
            if section.is_code() { backing.sync_code(section, backing.span(site)) } else { Ok(()) }
        }
    }

    /// # Safety
    ///
    /// `site` is as long as `bytes`, and fit for the backing's `store`.
    unsafe fn store_patch(&self, section: Section, site: &Extent, bytes: &[u8]) {
        let (backing, within) = (&self.common.backing, site.start % WORD);
        let word = site.start - within..site.start - within + WORD;
        let merge = |word: usize| {
            let mut word = word.to_ne_bytes();
            word[within..within + bytes.len()].copy_from_slice(bytes);
            Some(usize::from_ne_bytes(word))
        };
        // SAFETY: the caller's promise, and the whole word lies in the block's granule. With a
        // compare-and-swap, a concurrent patch of the word's other bytes is not lost.
        unsafe {
            if site.end <= word.end {
                backing.store(section, &word, |to| {
                    let _ = AtomicUsize::from_ptr(to.cast()).try_update(Release, Relaxed, merge);
                });
            } else {
                backing.store(section, site, |to| {
                    to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
                });
            }
        }
    }
}
