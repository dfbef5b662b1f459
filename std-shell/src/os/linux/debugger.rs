//! Noticing a debugger, and the function that its user can call after attaching.

use std::ffi::{CStr, c_int};
use std::io::Write;

use super::proc::{each_line, each_mapping};
use super::{breakpoints, code_ranges};
use crate::os::unix::exclude_all;

/// Makes the code of every heap take breakpoints. It returns 0, or -1 if some thread stays inside a
/// heap, as the one does that a debugger has stopped there and then makes call this.
#[inline(never)]
pub(super) extern "C" fn allow_breakpoints() -> c_int {
    let outcome = exclude_all(|| {
        code_ranges::for_each(breakpoints::enable);
        each_mapping(|view, permissions| {
            if permissions == b"r-xs" {
                // SAFETY: it is mapped, and no thread is inside a heap.
                unsafe { breakpoints::detach(view) };
            }
        })
    });
    outcome.flatten().map_or(-1, |()| 0)
}

// It is weak so that a program may hold two versions of jitport.
std::arch::global_asm!(
    ".weak jitport_allow_breakpoints",
    ".set jitport_allow_breakpoints, {}",
    sym allow_breakpoints,
);

/// Notices a debugger that has attached, by the breakpoint that it keeps at `function`.
#[cfg(feature = "tools")]
pub(crate) fn allow_breakpoints_if_set_at(function: extern "C" fn()) {
    if !breakpoints::are_in_use() && breakpoints::is_set_at(function) {
        allow_breakpoints();
    }
}

/// Whether gdb or LLDB traces this process. Under strace and its like, nothing should change.
pub(super) fn is_attached() -> bool {
    let mut path = [0; 32];
    each_line(c"/proc/self/status", |line| {
        if let Some(tracer) = line.strip_prefix(b"TracerPid:\t").filter(|&tracer| tracer != b"0") {
            let mut rest = &mut path[..];
            let _ = [b"/proc/", tracer, b"/comm"].into_iter().try_for_each(|it| rest.write_all(it));
        }
    });
    let mut is_debugger = false;
    if let Some(path) = CStr::from_bytes_until_nul(&path).ok().filter(|path| !path.is_empty()) {
        each_line(path, |name| {
            let has = |part: &[u8]| name.windows(part.len()).any(|window| window == part);
            is_debugger = has(b"gdb") || has(b"lldb");
        });
    }
    is_debugger
}
