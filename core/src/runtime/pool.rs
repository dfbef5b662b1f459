//! The blocks that a thread keeps, so that making and ending a generator takes no lock.

use core::cell::Cell;
use core::ptr::NonNull;

use crate::platform::{PlatformError, RuntimePlatform, records};

const SMALLEST: usize = 64;
const LARGEST: usize = 4096;
const CLASSES: usize = (LARGEST / SMALLEST).ilog2() as usize + 1;
/// The most that is kept of each class.
const CLASS_BYTES: usize = 128 << 10;

pub(super) struct Pool<P: RuntimePlatform> {
    classes: [Class; CLASSES],
    platform: P,
}

/// A free block holds the link to the next one.
type Link = Option<NonNull<u8>>;

#[derive(Default)]
struct Class {
    free: Cell<Link>,
    bytes: Cell<usize>,
}

/// The length of the block for a frame of `len` bytes, which is at most half the address space.
pub(super) fn block_len(len: usize) -> usize {
    if len > LARGEST { len } else { len.max(SMALLEST).next_power_of_two() }
}

/// How many blocks of this [`block_len`] are worth keeping in one place.
pub(super) fn most_kept(len: usize) -> usize {
    if len > LARGEST { 0 } else { CLASS_BYTES / len }
}

impl<P: RuntimePlatform> Pool<P> {
    pub(super) fn new(platform: &P) -> Self {
        Self { classes: Default::default(), platform: platform.clone() }
    }

    pub(super) fn platform(&self) -> &P {
        &self.platform
    }

    /// A block of `len` bytes, which is a [`block_len`]. They are initialised, to anything.
    #[inline]
    pub(super) fn take(&self, len: usize) -> Result<NonNull<u8>, PlatformError> {
        if let Some(class) = self.class(len)
            && let Some(block) = class.free.get()
        {
            // SAFETY: `keep` stored a link at the start of the block.
            class.free.set(unsafe { block.cast::<Link>().read() });
            class.bytes.set(class.bytes.get() - len);
            return Ok(block);
        }
        self.allocate(len)
    }

    /// # Safety
    ///
    /// A pool on this platform gave `block` for `len`, and it is not used again.
    #[inline]
    pub(super) unsafe fn keep(&self, block: NonNull<u8>, len: usize) {
        match self.class(len).filter(|class| class.bytes.get() < CLASS_BYTES) {
            Some(class) => {
                // SAFETY: the block is ours, and larger than a link.
                unsafe { block.cast::<Link>().write(class.free.replace(Some(block))) };
                class.bytes.set(class.bytes.get() + len);
            }
            // SAFETY: the caller's promise.
            None => unsafe { self.free(block, len) },
        }
    }

    #[inline]
    fn class(&self, len: usize) -> Option<&Class> {
        (len <= LARGEST).then(|| self.classes.get((len / SMALLEST).trailing_zeros() as usize))?
    }

    #[cold]
    fn allocate(&self, len: usize) -> Result<NonNull<u8>, PlatformError> {
        records::allocate_zeroed(&self.platform, len)
    }

    /// # Safety
    ///
    /// As for [`keep`](Self::keep).
    #[cold]
    unsafe fn free(&self, block: NonNull<u8>, len: usize) {
        // SAFETY: the caller's promise.
        unsafe { records::free(&self.platform, block, len) }
    }
}

impl<P: RuntimePlatform> Drop for Pool<P> {
    fn drop(&mut self) {
        for (index, class) in self.classes.iter().enumerate() {
            while let Some(block) = class.free.get() {
                // SAFETY: `keep` was given the block for this length, and stored a link in it.
                unsafe {
                    class.free.set(block.cast::<Link>().read());
                    self.free(block, SMALLEST << index);
                }
            }
        }
    }
}
