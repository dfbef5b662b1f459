//! Buffers for code and for constants, which are filled, sealed once, and released whole.
//!
//! ```
//! use std::io::Write;
//!
//! use jitport::buffer::CodeBuffer;
//!
//! let mut buffer = CodeBuffer::new()?;
//! buffer.write_all(&[0xb8, 42, 0, 0, 0])?; // mov eax, 42
//! buffer.write_all(&[0xc3])?; // ret
//! let code = buffer.seal()?;
//! # #[cfg(target_arch = "x86_64")] {
//! // SAFETY: that is a function of this type, and the buffer outlives the call.
//! let answer = unsafe { code.entry::<extern "C" fn() -> u32>(0) };
//! assert_eq!(answer(), 42);
//! # }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Writing after sealing does not compile, to the buffer or to what it became:
//!
//! ```compile_fail,E0382
//! let mut buffer = jitport::buffer::DataBuffer::new().unwrap();
//! let weights = buffer.seal().unwrap();
//! buffer.append(b"more");
//! ```
//!
//! ```compile_fail,E0594
//! let mut weights = jitport::buffer::DataBuffer::new().unwrap().seal().unwrap();
//! weights[0] = 1;
//! ```

use std::ops::{Deref, DerefMut};
use std::{fmt, io};

use jitport_core::memory::buffer::{self, Sealed};
pub use jitport_core::memory::buffer::{BufferError, Code, Contents, Data};

use crate::{Addr, Os};

/// Machine code that is being written. It never moves.
pub type CodeBuffer = Buffer<Code>;

/// Constants that are being written. They move only if they outgrow their reservation.
pub type DataBuffer = Buffer<Data>;

/// Machine code that is readable and executable.
pub type SealedCode = Sealed<Code, Os>;

/// Constants that are read-only.
pub type SealedData = Sealed<Data, Os>;

/// A buffer that is being filled. It dereferences to the bytes so far, and growth copies nothing.
///
/// Growing fails with [`BufferError::Full`] if code would outgrow its reservation, or with the
/// system's refusal, and leaves the buffer as it was.
pub struct Buffer<C: Contents>(buffer::Buffer<C, Os>);

impl<C: Contents> Buffer<C> {
    /// An empty buffer with 1 GiB of address space, or less where that is short.
    pub fn new() -> Result<Self, BufferError> {
        buffer::Buffer::new(&Os).map(Self)
    }

    /// An empty buffer that stays where it is until it exceeds `len` bytes, rounded up to pages.
    pub fn with_reservation(len: usize) -> Result<Self, BufferError> {
        buffer::Buffer::with_reservation(&Os, len).map(Self)
    }

    /// Where the first byte is, or will be. Null if nothing is reserved.
    pub fn addr(&self) -> Addr {
        self.0.addr()
    }

    /// How long the buffer can grow at its present address.
    pub fn reservation(&self) -> usize {
        self.0.reservation()
    }

    /// Makes room, so that appending `additional` bytes can neither fail nor move the buffer.
    pub fn reserve(&mut self, additional: usize) -> Result<(), BufferError> {
        self.0.reserve(additional)
    }

    /// Adds `bytes` at the end: all of them, or none.
    pub fn append(&mut self, bytes: &[u8]) -> Result<(), BufferError> {
        self.0.append(bytes)
    }

    /// Adds `len` zero bytes at the end, and lends them out to be filled in place.
    pub fn append_zeroed(&mut self, len: usize) -> Result<&mut [u8], BufferError> {
        self.0.append_zeroed(len)
    }

    /// Gives back the unused pages and forbids writing. Every core can then run the code. A
    /// failure releases the buffer.
    ///
    /// This also works on an empty buffer, and under `PR_SET_MDWE`.
    pub fn seal(self) -> Result<Sealed<C, Os>, BufferError> {
        self.0.seal()
    }
}

/// An error holds the [`BufferError`].
impl<C: Contents> io::Write for Buffer<C> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.append(bytes).map(|()| bytes.len()).map_err(|error| {
            let kind = match error {
                BufferError::Platform(cause) if cause.is_out_of_memory() => {
                    io::ErrorKind::OutOfMemory
                }
                BufferError::Platform(cause) => io::Error::from_raw_os_error(cause.code()).kind(),
                _ => io::ErrorKind::StorageFull,
            };
            io::Error::new(kind, error)
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl<C: Contents> Deref for Buffer<C> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl<C: Contents> DerefMut for Buffer<C> {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl<C: Contents> fmt::Debug for Buffer<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
