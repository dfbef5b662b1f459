//! From an address to its function, file and line.

use std::ffi::{CStr, c_char};
use std::mem;

use jitport_core::platform::Addr;

use crate::StackFrame;
use crate::executor::services::code_pages::segment_at;

/// What is known of the instruction at `inside`, as the frame at `address`.
pub(super) fn describe(address: Addr, inside: Addr) -> StackFrame {
    let allocation = segment_at(inside).map(|segment| segment.start());
    let frame = StackFrame { address, allocation, ..StackFrame::default() };
    match allocation {
        #[cfg(feature = "symbolize")]
        Some(_) => super::debug_object::describe(frame, inside),
        #[cfg(not(feature = "symbolize"))]
        Some(_) => frame,
        None => in_library(frame, inside),
    }
}

fn in_library(frame: StackFrame, inside: Addr) -> StackFrame {
    // SAFETY: `dladdr` takes any address. It leaves each string null, or valid while the library
    // stays loaded.
    unsafe {
        let mut info: libc::Dl_info = mem::zeroed();
        libc::dladdr(inside.as_ptr(), &raw mut info);
        let named = |name: *const c_char, at| {
            (!name.is_null())
                .then(|| (CStr::from_ptr(name).to_string_lossy().into(), Addr::from_ptr(at)))
        };
        let function = named(info.dli_sname, info.dli_saddr);
        StackFrame { function, library: named(info.dli_fname, info.dli_fbase), ..frame }
    }
}
