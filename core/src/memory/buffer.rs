//! Buffers that are filled, sealed once, and released whole.
//!
//! A buffer reserves address space and commits it as it grows, so growth copies nothing.
//!
//! ```text
//! | prefix | len ............ | committed ...... | reserved .......................... |
//! ```
//!
//! Only code has a prefix, and only where the platform needs the bytes before a function readable.

#![allow(unsafe_code, reason = "owns raw memory")]

use core::fmt;
use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;

use super::reservation::{Reservation, as_large_as_fits, code_prefix_len, part};
use crate::platform::{Access, Addr, Platform, PlatformError};

const DEFAULT_RESERVATION: usize = if usize::BITS < 64 { 16 << 20 } else { 1 << 30 };

/// A large buffer is committed up to addresses that are multiples of this.
const LARGE_PAGE: usize = 2 << 20;

/// What a buffer holds: [`Code`] or [`Data`].
pub trait Contents: private::Sealed {}

/// Machine code. It is sealed readable and executable, and never moves.
#[derive(Debug)]
pub enum Code {}

/// Constants, such as weights. They are sealed read-only, and move if they outgrow their
/// reservation.
#[derive(Debug)]
pub enum Data {}

impl Contents for Code {}
impl Contents for Data {}

mod private {
    #[allow(unreachable_pub, reason = "bounds a public trait")]
    pub trait Sealed {
        const IS_CODE: bool;
    }

    impl Sealed for super::Code {
        const IS_CODE: bool = true;
    }

    impl Sealed for super::Data {
        const IS_CODE: bool = false;
    }
}

/// Why a buffer could not do what was asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BufferError {
    /// Code would outgrow its reservation, and code cannot move.
    #[error("{needed} bytes of code do not fit the buffer's reservation of {reserved}")]
    #[non_exhaustive]
    Full {
        /// The length that was asked for.
        needed: usize,
        /// The length of the reservation.
        reserved: usize,
    },
    /// The platform said no.
    #[error(transparent)]
    Platform(#[from] PlatformError),
}

/// A buffer that is being filled. It dereferences to the bytes so far.
pub struct Buffer<C: Contents, P: Platform> {
    pages: Reservation<P>,
    /// How far into `pages` the buffer starts. These bytes are committed and sealed with the first
    /// of its own, so they take no mapping, and are never written, so they take no memory.
    prefix: usize,
    /// Counted from the end of the prefix.
    committed: usize,
    len: usize,
    contents: PhantomData<C>,
}

impl<C: Contents, P: Platform> Buffer<C, P> {
    /// An empty buffer with 1 GiB of address space: less where that is short, and 16 MiB on a
    /// 32-bit host.
    pub fn new(platform: &P) -> Result<Self, BufferError> {
        let is_shortage = PlatformError::is_out_of_memory;
        let reserve = |len| Self::reserving(platform, len);
        Ok(as_large_as_fits(DEFAULT_RESERVATION, platform.page_size(), is_shortage, reserve)?)
    }

    /// An empty buffer that stays where it is until it exceeds `len` bytes, rounded up to pages.
    pub fn with_reservation(platform: &P, len: usize) -> Result<Self, BufferError> {
        Ok(Self::reserving(platform, len)?)
    }

    fn reserving(platform: &P, len: usize) -> Result<Self, PlatformError> {
        let prefix = if C::IS_CODE && len > 0 { code_prefix_len(platform) } else { 0 };
        let pages = Reservation::new(platform, len.saturating_add(prefix))?;
        Ok(Self { pages, prefix, committed: 0, len: 0, contents: PhantomData })
    }

    /// Where the first byte is, or will be. Null if nothing is reserved.
    pub fn addr(&self) -> Addr {
        Addr::new(self.pages.span().start().get() + self.prefix as u64)
    }

    /// How long the buffer can grow at its present address.
    pub fn reservation(&self) -> usize {
        self.pages.span().len() - self.prefix
    }

    /// Makes room, so that appending `additional` bytes can neither fail nor move the buffer.
    ///
    /// # Errors
    ///
    /// [`BufferError::Full`] if code would outgrow its reservation, or the platform's refusal. The
    /// buffer is then as it was.
    pub fn reserve(&mut self, additional: usize) -> Result<(), BufferError> {
        let (needed, reserved) = (self.len.saturating_add(additional), self.reservation());
        if needed <= self.committed {
            Ok(())
        } else if needed <= reserved {
            Ok(self.commit(needed)?)
        } else if C::IS_CODE {
            Err(BufferError::Full { needed, reserved })
        } else {
            Ok(self.relocate(needed)?)
        }
    }

    /// Adds `bytes` at the end: all of them, or none.
    ///
    /// # Errors
    ///
    /// As for [`reserve`](Self::reserve).
    pub fn append(&mut self, bytes: &[u8]) -> Result<(), BufferError> {
        self.append_zeroed(bytes.len())?.copy_from_slice(bytes);
        Ok(())
    }

    /// Adds `len` zero bytes at the end, and lends them out to be filled in place.
    ///
    /// # Errors
    ///
    /// As for [`reserve`](Self::reserve).
    pub fn append_zeroed(&mut self, len: usize) -> Result<&mut [u8], BufferError> {
        self.reserve(len)?;
        let start = self.len;
        self.len += len;
        Ok(&mut self[start..])
    }

    /// Gives back the unused pages and forbids writing. Every core can then run the code.
    ///
    /// # Errors
    ///
    /// The platform's refusal. That may leave the pages with any access, so it releases the buffer.
    pub fn seal(mut self) -> Result<Sealed<C, P>, BufferError> {
        if self.len == 0 {
            self.prefix = 0;
        }
        let used = self.prefix + self.len.next_multiple_of(self.pages.platform().page_size());
        // SAFETY: only the first `len` bytes were ever lent out.
        unsafe { self.pages.truncate(used) }?;
        if used > 0 {
            let (platform, used) = (self.pages.platform(), part(self.pages.span(), 0..used));
            let access = if C::IS_CODE { Access::READ_EXECUTE } else { Access::READ };
            // SAFETY: the pages are committed and readable, and `Sealed` never writes.
            unsafe { platform.protect(used, access) }?;
            if C::IS_CODE {
                // SAFETY: the pages have just become executable.
                unsafe { platform.sync_instruction_cache(used) };
                if !platform.fetch_is_coherent() {
                    platform.sync_cores()?;
                }
            }
        }
        Ok(Sealed(self))
    }

    /// Commits at least `needed` bytes of the reservation.
    fn commit(&mut self, needed: usize) -> Result<(), PlatformError> {
        let platform = self.pages.platform();
        let start = if self.committed == 0 { 0 } else { self.prefix + self.committed };
        let commit_up_to = |end| {
            let more = part(self.pages.span(), start..self.prefix + end);
            // SAFETY: these pages lie beyond all that is in use.
            unsafe {
                platform.commit(more)?;
                platform.will_fill(more);
            }
            Ok::<_, PlatformError>(end)
        };
        // Doubling keeps the calls few.
        let least = needed.next_multiple_of(platform.page_size());
        let mut ample = least.next_power_of_two();
        if ample >= LARGE_PAGE {
            // So that no large page is split between two calls.
            ample += (self.addr().get() as usize).wrapping_neg() % LARGE_PAGE;
        }
        let ample = ample.min(self.reservation());
        self.committed = match commit_up_to(ample) {
            Err(_) if least < ample => commit_up_to(least),
            outcome => outcome,
        }?;
        Ok(())
    }

    /// Moves to a reservation of at least `needed` bytes. It copies only if the pages cannot move.
    fn relocate(&mut self, needed: usize) -> Result<(), PlatformError> {
        let reserved = self.reservation();
        let ample = needed.max(reserved.saturating_mul(2));
        let is_all_committed = self.committed == reserved || self.commit(reserved).is_ok();
        // SAFETY: every page is committed and writable, and none is lent out.
        if is_all_committed && unsafe { self.pages.enlarge(ample) || self.pages.enlarge(needed) } {
            self.committed = self.reservation();
            return Ok(());
        }

        let reserve = |len| Self::reserving(self.pages.platform(), len);
        let mut moved = reserve(ample).or_else(|_| reserve(needed))?;
        moved.commit(needed)?;
        moved.len = self.len;
        moved.copy_from_slice(self);
        *self = moved;
        Ok(())
    }

    fn bytes(&self) -> NonNull<[u8]> {
        let start = NonNull::new(self.addr().as_ptr()).unwrap_or(NonNull::dangling());
        NonNull::slice_from_raw_parts(start, self.len)
    }
}

impl<C: Contents, P: Platform> Deref for Buffer<C, P> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the first `len` bytes are committed, and readable before and after sealing.
        unsafe { self.bytes().as_ref() }
    }
}

impl<C: Contents, P: Platform> DerefMut for Buffer<C, P> {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the first `len` bytes are writable until sealed, and `Sealed` lends no `&mut`.
        unsafe { self.bytes().as_mut() }
    }
}

impl<C: Contents, P: Platform> fmt::Debug for Buffer<C, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes in {})", self.len, self.pages.span())
    }
}

/// A buffer that can no longer change. It dereferences to its bytes, and releases them on drop.
pub struct Sealed<C: Contents, P: Platform>(Buffer<C, P>);

impl<P: Platform> Sealed<Code, P> {
    /// The code at `offset` as a function pointer of type `F`.
    ///
    /// # Panics
    ///
    /// If `offset` is not inside the buffer.
    ///
    /// # Safety
    ///
    /// A function of type `F` starts there, and it only runs while the buffer lives.
    pub unsafe fn entry<F: Copy>(&self, offset: usize) -> F {
        assert!(offset < self.len(), "no code at offset {offset}");
        // SAFETY: the caller's promise.
        unsafe { Addr::from_ptr(&self[offset..]).as_entry() }
    }
}

impl<C: Contents, P: Platform> Deref for Sealed<C, P> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl<C: Contents, P: Platform> fmt::Debug for Sealed<C, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sealed").field(&self.0).finish()
    }
}

#[cfg(test)]
mod tests;
