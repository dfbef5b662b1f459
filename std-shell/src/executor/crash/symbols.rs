//! Symbolization: from an address to its function, file and line.

use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr::{NonNull, null_mut};
use std::sync::Mutex;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use jitport_core::platform::{Addr, Span};

use crate::StackFrame;
use crate::deadline::Deadline;
use crate::dispatch::spawn;
use crate::executor::event_count::EventCount;
use crate::executor::isolation::code_block_at;
use crate::executor::loader::{dladdr, library_symbol};
use crate::executor::process::HELPER_STACK_LEN;
use crate::executor::services::code_pages::code_segment_at;
use crate::os::lock;

/// The result of the last [`check_loader`].
static LOADER_IS_FREE: Mutex<Option<bool>> = Mutex::new(None);

/// Finds out whether the loader's lock can be had within `timeout`. `dladdr` takes it, and a thread
/// that is stopped in a library's constructor holds it. So another thread tries it first.
pub(in crate::executor) fn check_loader(timeout: Duration) -> bool {
    static ANSWERED: EventCount = EventCount(AtomicU32::new(0));
    let try_lock = || {
        dladdr(Addr::NULL);
        ANSWERED.notify();
    };
    let seen = ANSWERED.count();
    let is_free = spawn(c"jitport-loader", HELPER_STACK_LEN, try_lock).is_err()
        || ANSWERED.wait(seen, Some(Deadline::after(timeout)));
    *lock(&LOADER_IS_FREE) = Some(is_free);
    is_free
}

/// A process that lives on after a report must call [`check_loader`] before the next.
pub(in crate::executor) fn loader_is_free() -> bool {
    let known = *lock(&LOADER_IS_FREE);
    known.unwrap_or_else(|| check_loader(Duration::from_millis(500)))
}

/// Describes the frame at `address`. For a return address, `inside` lies in the call before it.
pub(super) fn describe(address: Addr, inside: Addr) -> StackFrame {
    let allocation = code_segment_at(inside).or_else(|| code_block_at(inside)).map(Span::start);
    let frame = StackFrame::at(address, allocation);
    match allocation {
        #[cfg(feature = "symbolize")]
        Some(_) => super::debug_object::describe(frame, inside),
        #[cfg(not(feature = "symbolize"))]
        Some(_) => frame,
        None if loader_is_free() => in_library(frame, inside),
        None => frame,
    }
}

/// Whether the frame is in the program or library that holds this executor.
pub(in crate::executor) fn is_executors(frame: &StackFrame) -> bool {
    let ours = || Addr::from_ptr(dladdr(Addr::from_ptr(describe as *const ())).dli_fbase);
    frame.library.as_ref().is_some_and(|(_, base)| *base == ours())
}

fn in_library(mut frame: StackFrame, inside: Addr) -> StackFrame {
    let info = dladdr(inside);
    // SAFETY: `dladdr` leaves each string null, or valid while the library stays loaded.
    let text = |name: *const c_char| (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) });
    frame.function = text(info.dli_sname)
        .map(|name| (demangled(name.to_bytes()), Addr::from_ptr(info.dli_saddr)));
    frame.library = text(info.dli_fname)
        .map(|path| (path.to_string_lossy().into(), Addr::from_ptr(info.dli_fbase)));
    frame
}

/// A process that runs C++ has loaded a demangler, so the executor need not carry one.
pub(in crate::executor) fn demangled(symbol: &[u8]) -> String {
    type Demangle =
        unsafe extern "C" fn(*const c_char, *mut c_char, *mut usize, *mut c_int) -> *mut c_char;
    // A name without `_Z` would be demangled as a type: `f` as `float`.
    let mangled =
        CString::new(symbol).ok().filter(|_| symbol.starts_with(b"_Z") && loader_is_free());
    // SAFETY: the C++ ABI gives the function this type. It returns null, or a string to free.
    let readable = mangled.and_then(|mangled| unsafe {
        let demangle = library_symbol::<Demangle>(c"__cxa_demangle")?;
        let text = NonNull::new(demangle(mangled.as_ptr(), null_mut(), null_mut(), null_mut()))?;
        let readable = CStr::from_ptr(text.as_ptr()).to_string_lossy().into_owned();
        libc::free(text.as_ptr().cast());
        Some(readable)
    });
    readable.unwrap_or_else(|| String::from_utf8_lossy(symbol).into())
}
