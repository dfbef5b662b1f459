//! Why an operation on an executor failed.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;
use std::{fmt, io};

use jitport_core::connection::sps::DecodeError;
use jitport_core::platform::PlatformError;

use crate::{Cause, Report};

/// An error of a [`Controller`](super::Controller).
///
/// After the first three the executor is gone, and every later operation fails the same way.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ControllerError {
    /// The executor crashed, exited, ran into a limit or was killed.
    #[error("the executor died: {0}")]
    Died(Box<Death>),
    /// [`Remote::interrupt`](super::Remote::interrupt) was called.
    #[error("the executor was interrupted")]
    Interrupted,
    /// The connection ended for another reason, such as a broken message or a dropped controller.
    #[error("the executor is disconnected: {0}")]
    Disconnected(String),
    /// The executor ended this one call of an isolated module, and carries on.
    #[error("{0}")]
    Stopped(Box<Report>),
    /// This one request failed, for the reason given.
    #[error("{0}")]
    Failed(String),
    /// The result is not of the type asked for. LLVM's executor answers a failed call this way.
    #[error("cannot decode the executor's answer: {0}")]
    Decode(#[from] DecodeError),
    /// The executor does not offer what is named.
    #[error("the executor does not support {0}")]
    Unsupported(&'static str),
    /// The executor did not introduce itself in this time.
    #[error("the executor said nothing for {0:?}")]
    Silent(Duration),
    /// This process could not start the executor, or ran out of something.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl ControllerError {
    /// Whether the executor is gone.
    pub fn is_ending(&self) -> bool {
        matches!(self, Self::Died(_) | Self::Interrupted | Self::Disconnected(_))
    }
}

impl From<PlatformError> for ControllerError {
    fn from(error: PlatformError) -> Self {
        Self::Io(io::Error::new(io::Error::from_raw_os_error(error.code()).kind(), error))
    }
}

/// How an executor died.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Death {
    /// Its exit status, if this process spawned it.
    pub status: Option<ExitStatus>,
    /// Its crash report. LLVM's executor sends none, and neither does one that is killed.
    pub report: Option<Report>,
    /// The program's name, if it never sent a Setup and so may not have been an executor at all.
    pub(super) name_without_setup: Option<String>,
}

impl fmt::Display for Death {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(name) = &self.name_without_setup {
            write!(f, "{name} ended before it introduced itself as an executor")?;
            return self.status.map_or(Ok(()), |status| write!(f, " ({status})"));
        }
        match (&self.report, self.status) {
            (Some(report), _) => report.fmt(f),
            (None, Some(status)) => match status.signal() {
                Some(number) => Cause::signal(number, None).fmt(f),
                None => status.fmt(f),
            },
            (None, None) => f.write_str("it closed the connection"),
        }
    }
}
