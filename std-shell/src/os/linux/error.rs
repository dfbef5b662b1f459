//! System errors as the core's.

use jitport_core::platform::PlatformError;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::proc;

/// The error of the C library's call that has just failed on this thread.
pub(crate) fn last_errno() -> Errno {
    Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)
}

/// For `map_err`: the refusal of the system call named `call`.
pub(crate) fn refused(call: &'static str) -> impl Fn(Errno) -> PlatformError {
    move |errno| {
        // After `mlockall`, even a reservation counts as locked memory.
        if (call, errno) == ("mmap", Errno::AGAIN) {
            let reason = "over the locked-memory limit (ulimit -l)";
            return PlatformError::out_of_memory(call, errno.raw_os_error(), reason);
        }
        let reason = match errno {
            Errno::NOMEM => {
                memory_limit(!matches!(call, "mprotect" | "mremap" | "munmap" | "madvise"))
                    .unwrap_or("out of memory or address space")
            }
            Errno::ACCESS | Errno::PERM => "not permitted on this host",
            Errno::FBIG => "over the file-size limit (ulimit -f)",
            Errno::NOSPC => "no space left",
            Errno::MFILE | Errno::NFILE => "too many open files",
            Errno::NOSYS => "not supported by this kernel",
            Errno::INVAL => "invalid argument",
            _ => "refused by the system",
        };
        PlatformError::new(call, errno.raw_os_error(), reason)
    }
}

pub(in crate::os) fn out_of_memory(call: &'static str) -> PlatformError {
    refused(call)(Errno::NOMEM)
}

/// The limit that has just refused memory, as far as that can be told: the kernel has one code for
/// all of them. `grows` is whether the request was for more address space. This allocates nothing.
pub(crate) fn memory_limit(grows: bool) -> Option<&'static str> {
    let is_set = |resource| getrlimit(resource).current.is_some();
    if mappings_are_used_up() == Some(true) {
        return Some("over the mapping-count limit (vm.max_map_count)");
    }
    match (grows && is_set(Resource::As), is_set(Resource::Data)) {
        (true, true) => Some("over the address-space or data-size limit (ulimit -v, ulimit -d)"),
        (true, false) => Some("over the address-space limit (ulimit -v)"),
        (false, true) => Some("over the data-size limit (ulimit -d)"),
        (false, false) => None,
    }
}

fn mappings_are_used_up() -> Option<bool> {
    /// One call may need a few, and undo what it had split. `mremap` wants six to spare.
    const SLACK: usize = 8;
    let mut count = 0;
    proc::each_mapping(|_, _| count += 1)?;
    Some(count + SLACK >= proc::max_map_count()?)
}
