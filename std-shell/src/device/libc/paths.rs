//! Which files a device may name.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{self, AtFlags, CWD, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::error::CallError;
use crate::os::Descriptor;

const DIRECTORY: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);
const CONFINED: ResolveFlags = ResolveFlags::BENEATH.union(ResolveFlags::NO_MAGICLINKS);

/// The files that device code may open, remove and rename. See [`Libc::allow`](super::Libc::allow).
#[derive(Debug)]
pub struct Paths {
    root: Option<Descriptor>,
    is_read_only: bool,
}

impl Paths {
    /// Whatever this process may, with relative paths from its working directory.
    pub fn anywhere() -> Self {
        Self { root: None, is_read_only: false }
    }

    /// What lies beneath `directory`, by relative paths from it. The kernel refuses absolute paths,
    /// and any `..` or symbolic link that leads out.
    ///
    /// # Errors
    ///
    /// If the directory cannot be opened, or the kernel lacks `openat2`, which came in Linux 5.6.
    pub fn beneath(directory: impl AsRef<Path>) -> io::Result<Self> {
        let root = fs::open(directory.as_ref(), DIRECTORY, Mode::empty())?;
        fs::openat2(&root, ".", DIRECTORY, Mode::empty(), CONFINED).map_err(|errno| {
            io::Error::new(errno.kind(), format!("openat2, which confines paths, failed: {errno}"))
        })?;
        Ok(Self { root: Some(Descriptor::new(root)?), is_read_only: false })
    }

    /// Allows only opening for reading.
    #[must_use]
    pub fn read_only(self) -> Self {
        Self { is_read_only: true, ..self }
    }

    pub(super) fn open(&self, path: &[u8], flags: OFlags) -> Result<Descriptor, CallError> {
        if flags.intersects(OFlags::WRONLY | OFlags::RDWR) {
            self.check_writable(path)?;
        }
        // Without `NONBLOCK`, a FIFO or a terminal would stop the server for every wave.
        let flags = flags | OFlags::CLOEXEC | OFlags::NOCTTY | OFlags::NONBLOCK;
        Ok(Descriptor::new(self.resolve(path, flags, path)?)?)
    }

    /// Removes a file or an empty directory.
    pub(super) fn remove(&self, path: &[u8]) -> Result<(), CallError> {
        let (directory, name) = self.entry(path)?;
        match fs::unlinkat(&directory, name, AtFlags::empty()) {
            Err(Errno::ISDIR) => Ok(fs::unlinkat(&directory, name, AtFlags::REMOVEDIR)?),
            outcome => Ok(outcome?),
        }
    }

    pub(super) fn rename(&self, old: &[u8], new: &[u8]) -> Result<(), CallError> {
        let ((from, old), (to, new)) = (self.entry(old)?, self.entry(new)?);
        Ok(fs::renameat(from, old, to, new)?)
    }

    /// The directory that holds `path`, and its name there. The calls that change a directory never
    /// follow a link in that last name, so confining the directory confines them.
    fn entry<'a>(&self, path: &'a [u8]) -> Result<(OwnedFd, &'a [u8]), CallError> {
        self.check_writable(path)?;
        let last = path.iter().rposition(|&byte| byte != b'/').ok_or(CallError::Expected)?;
        let (directory, name) = match path[..last].iter().rposition(|&byte| byte == b'/') {
            Some(slash) => path.split_at(slash + 1),
            None => (&b"."[..], path),
        };
        Ok((self.resolve(directory, DIRECTORY, path)?, name))
    }

    /// Opens `path`, which is all or part of the device's `whole_path`.
    fn resolve(&self, path: &[u8], flags: OFlags, whole_path: &[u8]) -> Result<OwnedFd, CallError> {
        let mode = Mode::from_raw_mode(if flags.contains(OFlags::CREATE) { 0o666 } else { 0 });
        let Some(root) = &self.root else {
            return Ok(fs::openat(CWD, path, flags, mode)?);
        };
        let root = root.get().map_err(|_| CallError::DirectoryClosed(whole_path.into()))?;
        // `openat2` fails with `EAGAIN` if a rename anywhere on the machine raced with its check of
        // a `..`, and is then meant to be retried.
        let mut attempts = (0..100).map(|_| fs::openat2(root, path, flags, mode, CONFINED));
        match attempts.find(|attempt| !matches!(attempt, Err(Errno::AGAIN))) {
            Some(Err(Errno::XDEV)) => Err(CallError::Outside(whole_path.into())),
            outcome => Ok(outcome.ok_or(CallError::Expected)??),
        }
    }

    fn check_writable(&self, path: &[u8]) -> Result<(), CallError> {
        if self.is_read_only { Err(CallError::ReadOnly(path.into())) } else { Ok(()) }
    }
}

/// What a mode of `fopen` asks of `open`. As in glibc, letters without a meaning are passed over.
pub(super) fn flags_of(mode: &[u8]) -> Result<OFlags, CallError> {
    let (access, mut flags) = match mode.first() {
        Some(b'r') => (OFlags::RDONLY, OFlags::empty()),
        Some(b'w') => (OFlags::WRONLY, OFlags::CREATE | OFlags::TRUNC),
        Some(b'a') => (OFlags::WRONLY, OFlags::CREATE | OFlags::APPEND),
        _ => return Err(CallError::BadMode(mode.into())),
    };
    if mode.contains(&b'x') && flags.contains(OFlags::CREATE) {
        flags |= OFlags::EXCL;
    }
    Ok(flags | if mode.contains(&b'+') { OFlags::RDWR } else { access })
}
