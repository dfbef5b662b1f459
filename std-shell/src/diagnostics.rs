//! Messages about failures that have no caller to return an error to.

use std::fmt::Display;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::OnceLock;

use rustix::io::{Errno, fcntl_dupfd_cloexec, retry_on_intr, write};
use rustix::stdio::stderr;

use crate::os::Descriptor;
use crate::signals::without_sigpipe;

/// Standard error as it was at [`pin_stderr`], or `None` if it was closed.
static PINNED: OnceLock<Option<Descriptor>> = OnceLock::new();

/// Sends all later messages to the file that is standard error now. An executor does this before
/// its program runs, which may close number 2 and open a file of its own.
pub(crate) fn pin_stderr() -> io::Result<()> {
    let copy = match fcntl_dupfd_cloexec(stderr(), libc::STDERR_FILENO + 1) {
        Err(Errno::BADF) => None,
        copy => Some(Descriptor::shared(copy?)?),
    };
    let _ = PINNED.set(copy);
    Ok(())
}

/// Gives `message` to the [`log`] facade, or [prints](print) it if the program has no logger.
pub(crate) fn log_error(message: impl Display) {
    if log::max_level() == log::LevelFilter::Off {
        print(message);
    } else {
        log::error!(target: "jitport", "{message}");
    }
}

/// Prints `message` on standard error, in one write so that other threads cannot cut into it.
///
/// It bypasses the lock of `std`, whose holder may have crashed or be waiting for this thread.
pub(crate) fn print(message: impl Display) {
    let line = format!("jitport: {message}\n");
    write_all(line.as_bytes(), || destination(|pinned| pinned.get().ok()));
}

/// Prints `text` as it is. Async-signal-safe.
pub(crate) fn print_from_handler(text: &[u8]) {
    write_all(text, || destination(Descriptor::get_in_place));
}

fn destination(get: fn(&Descriptor) -> Option<BorrowedFd<'_>>) -> Option<BorrowedFd<'static>> {
    let Some(pinned) = PINNED.get() else { return Some(stderr()) };
    let copy = pinned.as_ref()?;
    // A forked child has closed the copy, and standard error may still be the same file.
    get(copy).or_else(|| copy.is_same_file(stderr()).then(stderr))
}

/// Errors are ignored: with standard error gone, there is nowhere to report them.
fn write_all<'a>(mut text: &[u8], file: impl Fn() -> Option<BorrowedFd<'a>>) {
    let _ = without_sigpipe(|| {
        while !text.is_empty() {
            let len = retry_on_intr(|| write(file().ok_or(Errno::BADF)?, text))?;
            text = text.get(len..).filter(|_| len > 0).ok_or(Errno::IO)?;
        }
        Ok::<_, Errno>(())
    });
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::fd::AsFd;
    use std::{fs, thread};

    use super::*;
    use crate::signals::with_signals_blocked;

    #[test]
    fn a_reader_that_leaves_in_the_middle_of_a_message_raises_no_signal() {
        let (mut reader, writer) = io::pipe().unwrap();
        thread::spawn(move || reader.read_exact(&mut [0]));
        let status = with_signals_blocked(|| {
            write_all(&vec![0; 4 << 20], || Some(writer.as_fd()));
            fs::read_to_string("/proc/thread-self/status").unwrap()
        });
        assert!(status.contains("SigPnd:\t0000000000000000"), "{status}");
    }
}
