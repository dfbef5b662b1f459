//! System errors as the core's.

use jitport_core::platform::PlatformError;
use rustix::io::Errno;

/// For `map_err`: the refusal of the system call named `call`.
pub(in crate::os) fn refused(call: &'static str) -> impl Fn(Errno) -> PlatformError {
    move |errno| {
        let reason = match errno {
            Errno::NOMEM => "out of memory or address space",
            Errno::ACCESS | Errno::PERM => {
                "not permitted; a hardened program needs the entitlement \
                 com.apple.security.cs.allow-unsigned-executable-memory"
            }
            Errno::INVAL => "invalid argument",
            _ => "refused by the system",
        };
        PlatformError::new(call, errno.raw_os_error(), reason)
    }
}

pub(in crate::os) fn out_of_memory(call: &'static str) -> PlatformError {
    refused(call)(Errno::NOMEM)
}
