//! From an address to its function, file and line.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem;
use std::ptr::{NonNull, null_mut};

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
        let function = named(info.dli_sname, info.dli_saddr)
            .map(|(name, start): (String, _)| (demangled(name.as_bytes()), start));
        StackFrame { function, library: named(info.dli_fname, info.dli_fbase), ..frame }
    }
}

/// A process that runs C++ has loaded a demangler, so the executor need not carry one.
pub(super) fn demangled(symbol: &[u8]) -> String {
    type Demangle =
        unsafe extern "C" fn(*const c_char, *mut c_char, *mut usize, *mut c_int) -> *mut c_char;
    // Any other name would be read as a type: `f` as `float`.
    let mangled = CString::new(symbol).ok().filter(|_| symbol.starts_with(b"_Z"));
    // SAFETY: the C++ ABI gives the function this type. It returns null, or a string to free.
    let readable = mangled.and_then(|mangled| unsafe {
        let demangle = libc::dlsym(libc::RTLD_DEFAULT, c"__cxa_demangle".as_ptr());
        let demangle = mem::transmute::<*mut c_void, Option<Demangle>>(demangle)?;
        let text = NonNull::new(demangle(mangled.as_ptr(), null_mut(), null_mut(), null_mut()))?;
        let readable = CStr::from_ptr(text.as_ptr()).to_string_lossy().into_owned();
        libc::free(text.as_ptr().cast());
        Some(readable)
    });
    readable.unwrap_or_else(|| String::from_utf8_lossy(symbol).into())
}
