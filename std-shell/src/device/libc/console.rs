//! This process's standard output and error.

use std::io::{self, Write};

use crate::c_stdout::flush_stdout;

/// Writes straight to the descriptor. A thread that is waiting for the kernel may hold the lock of
/// `std`'s stream, so taking that lock could deadlock.
pub(super) enum HostOutput {
    Stdout,
    Stderr,
}

impl Write for HostOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let descriptor = match self {
            Self::Stdout => {
                // What host code printed before it started the kernel comes first.
                flush_stdout();
                rustix::stdio::stdout()
            }
            Self::Stderr => rustix::stdio::stderr(),
        };
        Ok(rustix::io::write(descriptor, bytes)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
