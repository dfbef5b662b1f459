//! From an address to its function, file and line.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{mem, thread};

use jitport_core::platform::Addr;

use super::HELPER_STACK_LEN;
use crate::StackFrame;
use crate::dispatch::spawn;
use crate::executor::services::code_pages::segment_at;

/// Asking the loader takes its lock, which a thread that stopped in a constructor holds for good.
static LOADER_IS_FREE: LazyLock<bool> = LazyLock::new(|| {
    static ANSWERED: AtomicBool = AtomicBool::new(false);
    let ask = || {
        in_library(StackFrame::default(), Addr::NULL);
        ANSWERED.store(true, Ordering::Relaxed);
    };
    let answers_soon = || {
        (0..500).any(|_| {
            thread::sleep(Duration::from_millis(1));
            ANSWERED.load(Ordering::Relaxed)
        })
    };
    spawn(c"jitport-loader", HELPER_STACK_LEN, ask).is_err() || answers_soon()
});

/// What is known of the instruction at `inside`, as the frame at `address`.
pub(super) fn describe(address: Addr, inside: Addr) -> StackFrame {
    let allocation = segment_at(inside).map(|segment| segment.start());
    let mut frame = StackFrame::default();
    (frame.address, frame.allocation) = (address, allocation);
    match allocation {
        #[cfg(feature = "symbolize")]
        Some(_) => super::debug_object::describe(frame, inside, demangled),
        #[cfg(not(feature = "symbolize"))]
        Some(_) => frame,
        None if *LOADER_IS_FREE => in_library(frame, inside),
        None => frame,
    }
}

fn in_library(mut frame: StackFrame, inside: Addr) -> StackFrame {
    // SAFETY: `dladdr` takes any address. It leaves each string null, or valid while the library
    // stays loaded.
    unsafe {
        let mut info: libc::Dl_info = mem::zeroed();
        libc::dladdr(inside.as_ptr(), &raw mut info);
        let named = |name: *const c_char, at| {
            (!name.is_null())
                .then(|| (CStr::from_ptr(name).to_string_lossy().into(), Addr::from_ptr(at)))
        };
        frame.function = named(info.dli_sname, info.dli_saddr)
            .map(|(name, start): (String, _)| (demangled(name.as_bytes()), start));
        frame.library = named(info.dli_fname, info.dli_fbase);
    }
    frame
}

/// A process that runs C++ has loaded a demangler, so the executor need not carry one.
fn demangled(symbol: &[u8]) -> String {
    type Demangle =
        unsafe extern "C" fn(*const c_char, *mut c_char, *mut usize, *mut c_int) -> *mut c_char;
    // Any other name would be read as a type: `f` as `float`.
    let mangled =
        CString::new(symbol).ok().filter(|_| symbol.starts_with(b"_Z") && *LOADER_IS_FREE);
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
