//! Messages about failures that have no caller to return an error to.

use std::fmt::Display;

use rustix::io::{retry_on_intr, write};

use crate::signals::without_sigpipe;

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
    let mut rest = line.as_bytes();
    // With standard error gone, there is no one left to tell.
    while !rest.is_empty()
        && let Ok(len @ 1..) =
            without_sigpipe(|| retry_on_intr(|| write(rustix::stdio::stderr(), rest)))
    {
        rest = &rest[len..];
    }
}
