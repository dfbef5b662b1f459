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
    write_all(format!("jitport: {message}\n").as_bytes(), |pinned| pinned.get().ok());
}

/// Prints `text` as it is. Async-signal-safe.
pub(crate) fn print_from_handler(text: &[u8]) {
    write_all(text, Descriptor::get_in_place);
}

fn write_all(mut text: &[u8], get: fn(&Descriptor) -> Option<BorrowedFd<'_>>) {
    let file = || match PINNED.get() {
        None => Some(stderr()),
        Some(None) => None,
        // A forked child has closed the copy, and standard error may still be the same file.
        Some(Some(copy)) => get(copy).or_else(|| copy.is_same_file(stderr()).then(stderr)),
    };
    // With standard error gone, there is no one left to tell.
    while !text.is_empty()
        && let Some(file) = file()
        && let Ok(len @ 1..) = without_sigpipe(|| retry_on_intr(|| write(file, text)))
    {
        text = &text[len..];
    }
}
