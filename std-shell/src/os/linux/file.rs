//! Anonymous files from `memfd_create`.

use std::fs::File;
use std::io::Write;

use jitport_core::platform::PlatformError;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::{above_standard_streams, refused};

/// Refuses a file of `len` bytes if the kernel would answer it with `SIGXFSZ`.
pub(crate) fn check_file_size(len: usize) -> Result<(), PlatformError> {
    match getrlimit(Resource::Fsize).current {
        Some(limit) if len as u64 > limit => Err(refused("ftruncate")(Errno::FBIG)),
        _ => Ok(()),
    }
}

/// An anonymous file that holds `contents`.
pub(super) fn memory_file(contents: &[u8]) -> Result<File, PlatformError> {
    check_file_size(contents.len())?;
    // Hardened hosts insist on the seal, which forbids `execve` but not executable mappings.
    // Kernels before 6.3 do not know it.
    let file = memfd_create(c"jitport", MemfdFlags::CLOEXEC | MemfdFlags::NOEXEC_SEAL)
        .or_else(|_| memfd_create(c"jitport", MemfdFlags::CLOEXEC));
    let file = above_standard_streams(file.map_err(refused("memfd_create"))?);
    let mut file = File::from(file.map_err(refused("fcntl"))?);
    file.write_all(contents)
        .map_err(|error| refused("write")(Errno::from_io_error(&error).unwrap_or(Errno::IO)))?;
    Ok(file)
}
