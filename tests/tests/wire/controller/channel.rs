//! The descriptors that join a controller to its executor.

use std::{
    fmt,
    fs::File,
    io,
    os::{
        fd::{AsRawFd, OwnedFd, RawFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    process::Command,
};

use rustix::io::{FdFlags, fcntl_setfd};

#[derive(Clone, Copy)]
pub(crate) enum Channel {
    Pipes,
    Socket,
}

/// The controller's ends of a channel, and the numbers of the executor's.
pub(super) struct Ends {
    pub(super) to_executor: File,
    pub(super) from_executor: File,
    pub(super) inherited: [RawFd; 2],
}

impl Channel {
    pub(crate) const ALL: [Self; 2] = [Self::Pipes, Self::Socket];

    /// Opens a channel. The executor's ends belong to `command`, and close when it is dropped.
    pub(super) fn open(self, command: &mut Command) -> io::Result<Ends> {
        let file = |end: OwnedFd| File::from(end);
        Ok(match self {
            Self::Pipes => {
                let (input, to_executor) = io::pipe()?;
                let (from_executor, output) = io::pipe()?;
                Ends {
                    to_executor: file(to_executor.into()),
                    from_executor: file(from_executor.into()),
                    inherited: [input.into(), output.into()].map(|end| bequeath(command, end)),
                }
            }
            Self::Socket => {
                let (ours, theirs) = UnixStream::pair()?;
                Ends {
                    to_executor: file(ours.try_clone()?.into()),
                    from_executor: file(ours.into()),
                    inherited: [bequeath(command, theirs.into()); 2],
                }
            }
        })
    }
}

impl fmt::Display for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Pipes => "pipes",
            Self::Socket => "socket",
        })
    }
}

/// Has this one child inherit `end`. Other tests' children must not, or it would never close.
#[expect(unsafe_code, reason = "std has no safe way to pass a fourth descriptor")]
fn bequeath(command: &mut Command, end: OwnedFd) -> RawFd {
    let number = end.as_raw_fd();
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(move || Ok(fcntl_setfd(&end, FdFlags::empty())?)) };
    number
}
