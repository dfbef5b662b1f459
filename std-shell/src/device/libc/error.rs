//! Why a lane's call failed.

use std::io;

use jitport_core::internal::Escaped;
use jitport_core::internal::mailbox::printf::PrintfError;
use jitport_core::platform::PlatformError;
use rustix::io::Errno;

use crate::device::TooLongError;

/// The device sees only its function's failure value, so the cause goes to the host's log.
#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum CallError {
    /// A failure that any C program expects, such as a missing file. It is not logged.
    #[error("the operation failed")]
    Expected,
    #[error("more than {0} bytes at once, the limit that Options::max_stream sets")]
    TooLong(usize),
    #[error(
        "the open calls would hold more than {0} bytes, the limit that Options::max_buffered sets"
    )]
    OverBudget(usize),
    #[error("{0:#x} is not an open file")]
    NotOpen(u64),
    #[error("{0} files are open, the limit that Libc::max_open_files sets")]
    TooManyFiles(usize),
    #[error("{0} is not a mode")]
    BadMode(Quoted),
    #[error("{0} is refused, since Libc::allow has allowed no paths")]
    PathsAreOff(Quoted),
    #[error("{0} is refused, since paths are allowed for reading only")]
    ReadOnly(Quoted),
    #[error("{0} is absolute or leads out of the allowed directory")]
    Outside(Quoted),
    #[error("{0} is refused, since the program has closed the allowed directory's descriptor")]
    DirectoryClosed(Quoted),
    #[error("the stream was in use when this process was forked")]
    InUseAtFork,
    #[error("the stream's writer panicked")]
    WriterPanicked,
    #[error("{0} is not run, since Libc::on_system has set no handler")]
    NoShell(Quoted),
    #[error("{0:#x} is not called, since Libc::on_host_call has set no handler")]
    NoHostCalls(u64),
    #[error("{0}, in {1}")]
    Format(PrintfError, Quoted),
    #[error("{0:#x} is not a live allocation of this image")]
    NotAllocated(u64),
    #[error(transparent)]
    Device(#[from] PlatformError),
}

impl From<TooLongError> for CallError {
    fn from(TooLongError { limit, is_shared, .. }: TooLongError) -> Self {
        if is_shared { Self::OverBudget(limit) } else { Self::TooLong(limit) }
    }
}

impl From<io::Error> for CallError {
    fn from(_: io::Error) -> Self {
        Self::Expected
    }
}

impl From<Errno> for CallError {
    fn from(_: Errno) -> Self {
        Self::Expected
    }
}

/// The start of some text from the device, safe to log.
#[derive(Clone, Debug, thiserror::Error)]
#[error("\"{}\"{}", Escaped(.start), if *.is_cut { "..." } else { "" })]
pub(super) struct Quoted {
    start: Box<[u8]>,
    is_cut: bool,
}

impl From<&[u8]> for Quoted {
    fn from(text: &[u8]) -> Self {
        const LONGEST: usize = 200;
        Self { start: text[..text.len().min(LONGEST)].into(), is_cut: text.len() > LONGEST }
    }
}
