//! Bytes that are written or read where they lie, which may be within the peer's reach.
//!
//! Safe code gets at them only through copies of the parts that it asks for.

#![allow(unsafe_code, reason = "lends memory that the peer can write")]

use core::fmt;

use crate::collections::List;
use crate::platform::{Platform, PlatformError};
use crate::ports::copy::{self, WORD};
use crate::sync::AtomicU32;

/// A message where it lies. A peer that breaks the protocol can change it between two reads, so
/// check the copy that you use, and never read it again in its place.
#[derive(Clone, Copy)]
pub struct InPlace<'a>(Place<'a, &'a [u8]>);

/// Room for a message, which its sender fills in place. It starts with bytes left from earlier
/// messages to the same peer, or with zeros.
pub struct Room<'a>(Place<'a, &'a mut [u8]>);

#[derive(Clone, Copy)]
enum Place<'a, B> {
    Private(B),
    /// The words hold at least that many bytes.
    Shared(&'a [AtomicU32], usize),
}

impl<'a, B: AsRef<[u8]>> Place<'a, B> {
    fn shared(words: &'a [AtomicU32], len: usize) -> Self {
        Self::Shared(&words[..len.div_ceil(WORD)], len)
    }

    fn len(&self) -> usize {
        match self {
            Self::Private(bytes) => bytes.as_ref().len(),
            Self::Shared(_, len) => *len,
        }
    }

    #[track_caller]
    fn check_range(&self, offset: usize, count: usize) {
        let len = self.len();
        assert!(
            offset <= len && count <= len - offset,
            "{count} bytes at offset {offset} are outside a message of {len}"
        );
    }
}

impl<'a> InPlace<'a> {
    pub(super) fn private(bytes: &'a [u8]) -> Self {
        Self(Place::Private(bytes))
    }

    pub(super) fn shared(words: &'a [AtomicU32], len: usize) -> Self {
        Self(Place::shared(words, len))
    }

    /// The message's length in bytes.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether the message has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Fills `buffer` with the bytes from `offset` on.
    ///
    /// # Panics
    ///
    /// If the message ends first.
    #[inline]
    #[track_caller]
    pub fn read(&self, offset: usize, buffer: &mut [u8]) {
        self.0.check_range(offset, buffer.len());
        match self.0 {
            Place::Private(bytes) => buffer.copy_from_slice(&bytes[offset..][..buffer.len()]),
            Place::Shared(words, _) => copy::load(words, offset, buffer),
        }
    }

    /// The first byte, as for a system call.
    pub fn as_ptr(&self) -> *const u8 {
        match self.0 {
            Place::Private(bytes) => bytes.as_ptr(),
            Place::Shared(words, _) => words.as_ptr().cast(),
        }
    }

    /// The bytes themselves.
    ///
    /// # Safety
    ///
    /// While the result is in use, the peer must follow the protocol, and this process must not
    /// be the child of a `_Fork` or `clone` that came after this call.
    pub unsafe fn as_bytes(&self) -> &'a [u8] {
        // SAFETY: they are borrowed for `'a`, and by the caller's promise nothing writes them.
        unsafe { core::slice::from_raw_parts(self.as_ptr(), self.len()) }
    }
}

impl<'a> Room<'a> {
    /// Lets `fill` write a message that cannot be a loan, and returns it.
    pub(super) fn fill_private<P: Platform>(
        platform: &P,
        len: usize,
        fill: impl FnOnce(&mut Room<'_>),
    ) -> Result<List<u8, P>, PlatformError> {
        // Zeros, since whatever `fill` leaves alone goes to the peer.
        let mut bytes = List::to_fill(platform, len)?;
        fill(&mut Room(Place::Private(&mut bytes)));
        Ok(bytes)
    }

    pub(super) fn shared(words: &'a [AtomicU32], len: usize) -> Self {
        Self(Place::shared(words, len))
    }

    /// The message's length in bytes.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether the message has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Writes `bytes` from `offset` on.
    ///
    /// # Panics
    ///
    /// If the room ends first.
    #[inline]
    #[track_caller]
    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        self.0.check_range(offset, bytes.len());
        match &mut self.0 {
            Place::Private(room) => room[offset..][..bytes.len()].copy_from_slice(bytes),
            Place::Shared(words, _) => copy::store_at(words, offset, bytes),
        }
    }

    /// The first byte, as for a system call.
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        match &mut self.0 {
            Place::Private(bytes) => bytes.as_mut_ptr(),
            Place::Shared(words, _) => words.as_ptr().cast_mut().cast(),
        }
    }

    /// The bytes themselves.
    ///
    /// # Safety
    ///
    /// As for [`InPlace::as_bytes`].
    pub unsafe fn as_mut_bytes(&mut self) -> &mut [u8] {
        // SAFETY: atomics may be written through a shared borrow. This is the only `Room` for them,
        // and by the caller's promise the peer leaves them alone.
        unsafe { core::slice::from_raw_parts_mut(self.as_mut_ptr(), self.len()) }
    }
}

impl fmt::Debug for InPlace<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InPlace").field("len", &self.len()).finish_non_exhaustive()
    }
}

impl fmt::Debug for Room<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Room").field("len", &self.len()).finish_non_exhaustive()
    }
}
