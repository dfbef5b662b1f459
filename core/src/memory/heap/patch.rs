//! Changing an instruction of published code.

#![allow(clippy::disallowed_types, reason = "the atomic is a word of machine code")]

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Relaxed, Release};

use super::{Heap, Section, Strategy};
use crate::platform::{HeapPlatform, PlatformError, Span};

const WORD: usize = size_of::<usize>();

impl<P: HeapPlatform> Heap<P> {
    /// Whether code can be written while it runs.
    pub(crate) fn can_patch(&self) -> bool {
        self.strategy() != Strategy::FlippedPages
    }

    /// Replaces the bytes of `site` with one aligned store.
    ///
    /// # Safety
    ///
    /// The heap [can patch](Self::can_patch), `site` lies in one aligned word of published code,
    /// which stays published meanwhile, and `bytes` are as many as it has.
    pub(crate) unsafe fn patch(&self, site: Span, bytes: &[u8]) -> Result<(), PlatformError> {
        let offset = (site.start().get() - self.range().start().get()) as usize;
        let (start, within) = (offset - offset % WORD, offset % WORD);
        let merge = |word: usize| {
            let mut word = word.to_ne_bytes();
            word[within..within + bytes.len()].copy_from_slice(bytes);
            Some(usize::from_ne_bytes(word))
        };
        self.enter(|_| {
            self.unshare(&(start..start + WORD))?;
            // SAFETY: the word is in a live block, which no other process shares now. Only this
            // compare-and-swap stores to it, so a concurrent patch of the same word is not lost.
            unsafe {
                self.common.backing.store(Section::Code, &(start..start + WORD), |word| {
                    let _ = AtomicUsize::from_ptr(word.cast()).try_update(Release, Relaxed, merge);
                });
                self.common.backing.sync_code(site)
            }
        })
    }
}
