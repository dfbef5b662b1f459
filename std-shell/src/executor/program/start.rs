//! What the C library's start-up code does around `main`.

use std::ffi::{CStr, c_char, c_int};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use jitport_core::internal::executor::{Main, Start};
use jitport_core::platform::Addr;

use super::handlers::{self, Handler, Kind, STATUS};
use super::{
    CurrentCall, environ, segment_at, segments_of_region, streams, threads, with_current_call,
};
use crate::executor::barrier::stop_cpp_exceptions;
use crate::executor::services::postponed::MAIN_HAS_RETURNED;

/// Gives `main` the process's environment, and ends its program when it returns.
pub(in crate::executor) struct HostedMain;

impl Start for HostedMain {
    unsafe fn run(main: Main, argc: c_int, argv: *mut *mut c_char) -> c_int {
        // SAFETY: the caller's promise. There is no current call if the user dispatches calls.
        with_current_call(|running| unsafe { run_program(running, Addr::NULL, main, argc, argv) })
            .unwrap_or_else(|| unsafe { main(argc, argv, environ) })
    }
}

/// What the ORC runtime calls in place of the `main` that it has looked up on this thread.
pub(super) unsafe extern "C" fn main_wrapper(argc: c_int, argv: *mut *mut c_char) -> c_int {
    let status = with_current_call(|running| {
        let (library, main) = running.entry.get()?;
        // SAFETY: the controller is trusted to name a `main`, and the runtime to pass its `argv`.
        unsafe {
            let main = std::mem::transmute::<*mut u8, Main>(main.as_ptr());
            Some(run_program(running, library, main, argc, argv))
        }
    });
    status.flatten().expect("only the thread that looked `main` up has this address")
}

/// Calls `main`, and then runs its program's exit handlers and flushes the streams.
///
/// # Safety
///
/// As for [`Start::run`]. `library` is the runtime's handle of the code that has `main`, or null.
unsafe fn run_program(
    running: &CurrentCall<'_>,
    library: Addr,
    main: Main,
    argc: c_int,
    argv: *mut *mut c_char,
) -> c_int {
    let (session, first_thread) = (running.session, threads::started());
    // SAFETY: the caller's promise.
    let mut arguments = unsafe { copy_args(argc, argv) };
    session.running_mains.fetch_add(1, Ordering::Relaxed);
    // SAFETY: the caller's promise.
    let call = || unsafe { main(argc, arguments.0.as_mut_ptr().cast(), environ) };
    let status = stop_cpp_exceptions(call);

    // A session may hold other programs and libraries, whose handlers are not due yet.
    let is_alone = session.running_mains.load(Ordering::Relaxed) == 1;
    let region = segment_at(Addr::from_ptr(main as *const ()));
    let region = region.map(|segment| segments_of_region(segment.key)).unwrap_or_default();
    let is_this_programs = |handler: &Handler| {
        if !library.is_null() && !handler.library.is_null() {
            return handler.library == library;
        }
        handler.id >= running.first_handler && is_alone
            || handler.addresses().any(|addr| region.iter().any(|it| it.span.contains(addr)))
    };
    STATUS.set(status);
    handlers::run(|handler| {
        handler.session == session.id
            && handler.kind != Kind::ForeignThreadLocal
            && is_this_programs(handler)
    });
    STATUS.set(0);
    MAIN_HAS_RETURNED.store(true, Ordering::Relaxed);
    streams::flush();

    session.running_mains.fetch_sub(1, Ordering::Relaxed);
    if threads::started() > first_thread {
        threads::note_end_of_main(session.id, first_thread);
        threads::drop_after_threads(session.id, arguments);
    }
    status
}

/// Copies `argv`, for threads that outlive `main`. Returns the pointers and the text that they lead
/// to. An `AtomicPtr` is a pointer that may be sent to another thread.
///
/// # Safety
///
/// `argv` has `argc` strings.
unsafe fn copy_args(argc: c_int, argv: *mut *mut c_char) -> (Vec<AtomicPtr<u8>>, Vec<Vec<u8>>) {
    // SAFETY: the caller's promise.
    let copy = |index| unsafe { CStr::from_ptr(*argv.offset(index)) }.to_bytes_with_nul().to_vec();
    let mut text: Vec<_> = (0..argc as isize).map(copy).collect();
    let pointers = text.iter_mut().map(|arg| arg.as_mut_ptr()).chain([ptr::null_mut()]);
    (pointers.map(AtomicPtr::new).collect(), text)
}
