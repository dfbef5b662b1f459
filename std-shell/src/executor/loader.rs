//! The C library's dynamic loader.

#![allow(unsafe_code, reason = "only libc has the loader")]

use std::ffi::CStr;
use std::{mem, ptr};

use jitport_core::internal::Escaped;
use jitport_core::platform::Addr;

/// The handle that finds the process's first definition of a name.
pub(super) const RTLD_DEFAULT: Addr = Addr::NULL;

/// Opens a library, or without a path the process itself. No handle is ever closed.
pub(super) fn dlopen(path: Option<&CStr>) -> Result<Addr, String> {
    // SAFETY: the controller is trusted with what the library runs as it loads. After a failure,
    // `dlerror` has a message for this thread.
    unsafe {
        let flags = libc::RTLD_LAZY | libc::RTLD_GLOBAL;
        match Addr::from_ptr(libc::dlopen(path.map_or(ptr::null(), CStr::as_ptr), flags)) {
            Addr::NULL => Err(Escaped(CStr::from_ptr(libc::dlerror()).to_bytes()).to_string()),
            handle => Ok(handle),
        }
    }
}

/// `handle` came from [`dlopen`], or is [`RTLD_DEFAULT`].
pub(super) fn dlsym(handle: Addr, name: &CStr) -> Option<Addr> {
    // SAFETY: handles are never closed.
    let addr = Addr::from_ptr(unsafe { libc::dlsym(handle.as_ptr(), name.as_ptr()) });
    (!addr.is_null()).then_some(addr)
}

/// The first definition of a function or variable, if a library that has it is loaded.
///
/// # Safety
///
/// `T` is a pointer to it.
pub(super) unsafe fn library_symbol<T>(name: &CStr) -> Option<T> {
    // SAFETY: the caller's promise.
    dlsym(RTLD_DEFAULT, name).map(|addr| unsafe { mem::transmute_copy(&addr.as_ptr::<u8>()) })
}

/// The library and the symbol that hold `addr`. What is unknown is null.
pub(super) fn dladdr(addr: Addr) -> libc::Dl_info {
    // SAFETY: zeros are a valid record, and `dladdr` takes any address.
    unsafe {
        let mut info = mem::zeroed();
        libc::dladdr(addr.as_ptr(), &raw mut info);
        info
    }
}
