//! The C and C++ streams that a program leaves open.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use jitport_core::platform::{Addr, Span};
use libc::FILE;

use super::handlers::{self, Kind};
use super::session_of;
use crate::c_stdout::flush_unless_busy;
use crate::executor::loader::{dlopen, library_symbol};

unsafe extern "C" {
    fn _IO_list_lock();
    fn _IO_list_unlock();
    fn _IO_iter_begin() -> *mut FILE;
    fn _IO_iter_next(stream: *mut FILE) -> *mut FILE;
    fn fopencookie(cookie: *mut c_void, mode: *const c_char, functions: Functions) -> *mut FILE;
}

/// Whether some code has imported a function that can make a stream point into its memory.
static MAY_POINT_INTO_CODE: AtomicBool = AtomicBool::new(false);

const SYNC_WITH_STDIO: &CStr = c"_ZNSt8ios_base15sync_with_stdioEb";

pub(super) fn interposer(name: &[u8]) -> Option<*const ()> {
    if matches!(name, b"setvbuf" | b"setbuf" | b"setbuffer" | b"fmemopen" | b"fopencookie") {
        MAY_POINT_INTO_CODE.store(true, Ordering::Relaxed);
    }
    match name {
        b"fopencookie" => Some(open_with_cookie as _),
        _ => (name == SYNC_WITH_STDIO.to_bytes()).then_some(sync_with_stdio as _),
    }
}

/// Whether some stream may point into JIT'd memory, or has a buffer that `exit` does not flush.
pub(super) fn need_cleanup() -> bool {
    MAY_POINT_INTO_CODE.load(Ordering::Relaxed) || CXX_BUFFERS.get().is_some()
}

/// Flushes every stream. `fflush(NULL)` would wait for a thread that is blocked reading from one.
pub(super) fn flush() {
    flush_cxx();
    // SAFETY: the stream is open.
    for_each_stream(|stream| unsafe { flush_unless_busy(stream) });
}

/// Makes the streams whose buffers lie in `span` unbuffered.
pub(super) fn detach_buffers(span: Span) {
    /// The start of glibc's `FILE`, which is part of its ABI.
    #[repr(C)]
    struct Head {
        _flags: c_int,
        _positions: [*mut c_char; 6],
        buffer: *mut c_char,
    }
    if MAY_POINT_INTO_CODE.load(Ordering::Relaxed) {
        // SAFETY: the stream is open.
        for_each_stream(|stream| unsafe {
            if span.contains(Addr::from_ptr((*stream.cast::<Head>()).buffer)) {
                libc::setvbuf(stream, ptr::null_mut(), libc::_IONBF, 0);
            }
        });
    }
}

fn for_each_stream(visit: impl Fn(*mut FILE)) {
    if cfg!(target_env = "gnu") {
        // SAFETY: no stream is closed while the list is locked. Its iterator is the stream itself.
        unsafe {
            _IO_list_lock();
            let mut stream = _IO_iter_begin();
            while !stream.is_null() {
                visit(stream);
                stream = _IO_iter_next(stream);
            }
            _IO_list_unlock();
        }
    }
}

type Flush = unsafe extern "C" fn(*mut c_void) -> c_int;

/// The buffers that libstdc++ gave its standard streams in `sync_with_stdio(false)`, and how to
/// flush each.
/// A program may give a stream a buffer of its own, but these last as long as the process.
static CXX_BUFFERS: OnceLock<Vec<(Addr, Flush)>> = OnceLock::new();

/// Flushes C++'s standard streams. Natively the destructor of the program's `ios_base::Init` does
/// that, but without the ORC runtime a program's static objects are never constructed.
pub(super) fn flush_cxx() {
    for (buffer, sync) in CXX_BUFFERS.get().into_iter().flatten() {
        // SAFETY: the buffer is static, and this is its method.
        unsafe { sync(buffer.as_ptr()) };
    }
}

extern "C" fn sync_with_stdio(wanted: bool) -> bool {
    // The methods `rdbuf` and `pubsync`, and the streams.
    const NARROW: (&CStr, &CStr, [&CStr; 3]) = (
        c"_ZNKSt9basic_iosIcSt11char_traitsIcEE5rdbufEv",
        c"_ZNSt15basic_streambufIcSt11char_traitsIcEE7pubsyncEv",
        [c"_ZSt4cout", c"_ZSt4cerr", c"_ZSt4clog"],
    );
    const WIDE: (&CStr, &CStr, [&CStr; 3]) = (
        c"_ZNKSt9basic_iosIwSt11char_traitsIwEE5rdbufEv",
        c"_ZNSt15basic_streambufIwSt11char_traitsIwEE7pubsyncEv",
        [c"_ZSt5wcout", c"_ZSt5wcerr", c"_ZSt5wclog"],
    );
    // SAFETY: these are the symbols' types, and `sync_with_stdio` has constructed the streams. By
    // the C++ ABI, the offset of a first virtual base is three words before a class's functions.
    let buffer_of = |rdbuf, pubsync, stream| unsafe {
        let stream = library_symbol::<*mut *const isize>(stream)?;
        let rdbuf = library_symbol::<unsafe extern "C" fn(*mut c_void) -> *mut c_void>(rdbuf)?;
        let buffer = rdbuf(stream.byte_offset(*(*stream).sub(3)).cast());
        Some((Addr::from_ptr(buffer), library_symbol::<Flush>(pubsync)?))
    };
    // The look-up found this interposer without loading libstdc++.
    let _ = dlopen(Some(c"libstdc++.so.6"));
    // SAFETY: it is libstdc++'s function of this type.
    let was_synced = unsafe {
        library_symbol::<unsafe extern "C" fn(bool) -> bool>(SYNC_WITH_STDIO)
            .is_none_or(|real| real(wanted))
    };
    if was_synced && !wanted {
        let buffers = [NARROW, WIDE].into_iter().flat_map(|(rdbuf, pubsync, streams)| {
            streams.into_iter().filter_map(move |stream| buffer_of(rdbuf, pubsync, stream))
        });
        let _ = CXX_BUFFERS.set(buffers.collect());
        handlers::flush_at_exit();
    }
    was_synced
}

type Transfer = unsafe extern "C" fn(*mut c_void, *mut c_char, usize) -> isize;

/// `cookie_io_functions_t`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Functions {
    read: Option<Transfer>,
    write: Option<Transfer>,
    seek: Option<unsafe extern "C" fn(*mut c_void, *mut i64, c_int) -> c_int>,
    close: Option<unsafe extern "C" fn(*mut c_void) -> c_int>,
}

/// The cookie and functions of a program's stream, which the C library may use after they are freed.
struct Cookie {
    theirs: *mut c_void,
    functions: Functions,
    is_freed: Arc<AtomicBool>,
    handler: u64,
}

/// Calls one of a [`Cookie`]'s functions, or gives `$otherwise` if it has been freed.
macro_rules! forward {
    ($cookie:ident.$function:ident($($argument:ident),*) else $otherwise:expr) => {
        // SAFETY: the C library passes our cookie, and arguments that suit the function.
        unsafe {
            let cookie = &*$cookie.cast::<Cookie>();
            let function = cookie.functions.$function;
            let function = function.filter(|_| !cookie.is_freed.load(Ordering::Relaxed));
            function.map_or($otherwise, |function| function(cookie.theirs, $($argument),*))
        }
    };
}

unsafe extern "C" fn open_with_cookie(
    theirs: *mut c_void,
    mode: *const c_char,
    functions: Functions,
) -> *mut FILE {
    unsafe extern "C" fn read(cookie: *mut c_void, bytes: *mut c_char, len: usize) -> isize {
        forward!(cookie.read(bytes, len) else -1)
    }
    unsafe extern "C" fn write(cookie: *mut c_void, bytes: *mut c_char, len: usize) -> isize {
        forward!(cookie.write(bytes, len) else 0)
    }
    unsafe extern "C" fn seek(cookie: *mut c_void, offset: *mut i64, whence: c_int) -> c_int {
        forward!(cookie.seek(offset, whence) else -1)
    }
    unsafe extern "C" fn close(cookie: *mut c_void) -> c_int {
        let status = forward!(cookie.close() else 0);
        // SAFETY: this is the last use of the box made below.
        handlers::remove(unsafe { Box::from_raw(cookie.cast::<Cookie>()) }.handler);
        status
    }
    let address = |function: Option<Transfer>| function.map_or(ptr::null(), |it| it as *const ());
    let needs = [address(functions.read), address(functions.write), theirs.cast_const().cast()];
    let needs = needs.map(Addr::from_ptr);
    let Some(session) = session_of(&needs) else {
        // SAFETY: the caller's promise. None of it is JIT'd memory.
        return unsafe { fopencookie(theirs, mode, functions) };
    };
    let is_freed = Arc::new(AtomicBool::new(false));
    let flag = Arc::clone(&is_freed);
    let undo = move || flag.store(true, Ordering::Relaxed);
    let handler = handlers::add(session, Kind::Undo, Addr::NULL, needs, undo);
    let cookie = Box::into_raw(Box::new(Cookie { theirs, functions, is_freed, handler }));
    let ours =
        Functions { read: Some(read), write: Some(write), seek: Some(seek), close: Some(close) };
    // SAFETY: the caller's promise for `mode`. Without a stream, the box is still ours.
    unsafe {
        let stream = fopencookie(cookie.cast(), mode, ours);
        if stream.is_null() {
            handlers::remove(Box::from_raw(cookie).handler);
        }
        stream
    }
}
