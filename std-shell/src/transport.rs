//! What carries a connection's bytes.

use std::io;

use crate::ring::RingStream;

/// A byte stream in both directions.
///
/// One thread at a time reads and one at a time writes, but not always the same ones. A panic in
/// a method, or a count beyond the buffer, may abort the process.
pub trait Transport: Send + Sync + 'static {
    /// Waits for at least one byte, and returns how many it read. Zero is the end of the stream.
    ///
    /// # Errors
    ///
    /// Any error ends the connection, so retry an interrupted call here.
    fn read(&self, buffer: &mut [u8]) -> io::Result<usize>;

    /// Writes all of `bytes`.
    ///
    /// # Errors
    ///
    /// [`BrokenPipe`](io::ErrorKind::BrokenPipe) if the peer reads no more. Any other error ends
    /// the connection.
    fn write_all(&self, bytes: &[u8]) -> io::Result<()>;

    /// Makes a [`read`](Self::read) that waits, now or later, return with any result.
    ///
    /// Writes go on while the peer reads them, but should no longer wait for ever if it does not.
    fn interrupt(&self);

    /// Tells whether this end of the stream is still intact. A controller asks once the connection
    /// has ended, so that it does not blame the executor for a fault on its own side.
    ///
    /// # Errors
    ///
    /// If it is not, as when the program has closed one of its descriptors.
    fn check(&self) -> io::Result<()> {
        Ok(())
    }
}

impl Transport for RingStream {
    fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read(buffer)
    }

    fn write_all(&self, bytes: &[u8]) -> io::Result<()> {
        self.write_all(bytes)
    }

    fn interrupt(&self) {
        self.interrupt();
    }

    fn check(&self) -> io::Result<()> {
        self.check()
    }
}
