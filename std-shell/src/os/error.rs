//! System errors as the core's.

use jitport_core::platform::PlatformError;
use rustix::io::Errno;

/// For `map_err`: the refusal of the system call named `call`.
pub(crate) fn refused(call: &'static str) -> impl Fn(Errno) -> PlatformError {
    move |errno| {
        let reason = match errno {
            Errno::NOMEM => "out of memory, address space or mappings",
            Errno::ACCESS | Errno::PERM => "not permitted on this host",
            Errno::FBIG => "over the file-size limit",
            Errno::NOSPC => "no space left",
            Errno::MFILE | Errno::NFILE => "too many open files",
            Errno::NOSYS => "not supported by this kernel",
            Errno::INVAL => "invalid argument",
            _ => "refused by the system",
        };
        PlatformError::new(call, errno.raw_os_error(), reason)
    }
}
