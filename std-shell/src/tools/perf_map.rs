//! `/tmp/perf-PID.map`: a line for each function, with its address, size and name.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::process;
use std::sync::Mutex;

use jitport_core::platform::{PlatformError, Span};
use rustix::process::geteuid;

use super::append_file::{AppendFile, failed};
use crate::fork_locks::locked;

static MAP: Mutex<Option<AppendFile>> = Mutex::new(None);

/// `name` holds no control characters.
pub(super) fn add(name: &str, code: Span) -> Result<(), PlatformError> {
    let line = format!("{:x} {:x} {name}\n", code.start().get(), code.len());
    let append = |map: &mut Option<AppendFile>| match map {
        Some(map) if !map.is_inherited() && map.descriptor().is_ok() => map.append(line.as_bytes()),
        _ => {
            let own = start(map.as_ref().filter(|map| map.is_inherited()))?;
            map.insert(own).append(line.as_bytes())
        }
    };
    locked(&MAP, append).map_err(failed("writing /tmp/perf-PID.map"))
}

/// A child's map starts with the functions that it inherited, if the parent's is still there.
fn start(parents: Option<&AppendFile>) -> io::Result<AppendFile> {
    let mut map = AppendFile::new(open(process::id(), true)?)?;
    if let Some(parents) = parents
        && let Ok(file) = open(parents.writer(), false)
    {
        let mut lines = Vec::new();
        file.take(parents.len() as u64).read_to_end(&mut lines)?;
        map.append(&lines)?;
    }
    Ok(map)
}

/// Anyone can guess the path, so what is already there must be a plain file of our own.
fn open(pid: u32, create: bool) -> io::Result<File> {
    let mut options = File::options();
    options.read(true).append(true).create(create).mode(0o600);
    options.custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    let file = options.open(format!("/tmp/perf-{pid}.map"))?;
    let status = file.metadata()?;
    if !status.is_file() || status.nlink() != 1 || status.uid() != geteuid().as_raw() {
        return Err(io::Error::from_raw_os_error(libc::EPERM));
    }
    Ok(file)
}
