//! Catching a C++ exception that leaves a cell, by the Itanium C++ ABI.
//!
//! The cell's destructors run, as they would under `catch (...)`.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::{mem, ptr};

use jitport_core::internal::Escaped;

use super::{cell, hazards};
use crate::StackFrame;
use crate::c_stdout::flush_stdout;
use crate::diagnostics::print;
use crate::executor::barrier::{SEARCH_PHASE, is_cpp};
use crate::executor::crash::{Registers, demangled};
use crate::executor::loader::library_symbol;

thread_local! {
    /// The exception that is leaving this thread's cell, and where it was thrown.
    static THROWN: RefCell<(*mut c_void, mem::ManuallyDrop<Vec<StackFrame>>)> =
        const { RefCell::new((ptr::null_mut(), mem::ManuallyDrop::new(Vec::new()))) };
}

/// The unwinder asks this what the frame that called the cell does with an exception.
pub(super) extern "C" fn personality(
    _version: c_int,
    actions: c_int,
    class: u64,
    exception: *mut c_void,
) -> c_int {
    const HANDLER_FOUND: c_int = 6;
    if !is_cpp(class) {
        // This is `pthread_exit`, which would take the controller's call with it.
        std::process::abort();
    }
    if actions & SEARCH_PHASE == 0 {
        // SAFETY: the unwinder has run every clean-up, and has come to the cell's caller.
        unsafe { cell::leave_unwound() }
    }
    // The search leaves the stack as it was at the throw.
    // SAFETY: zeros are a context, and the call fills it in.
    let registers = unsafe {
        let mut context: libc::ucontext_t = mem::zeroed();
        libc::getcontext(&raw mut context);
        Registers::of((&raw const context).cast())
    };
    let mut frames = registers.map(hazards::cells_frames).unwrap_or_default();
    let in_unwinder = frames.iter().rposition(hazards::is_in_unwinder).map_or(0, |last| last + 1);
    frames.drain(..in_unwinder);
    THROWN.with_borrow_mut(|thrown| (thrown.0, *thrown.1) = (exception, frames));
    HANDLER_FOUND
}

/// The start of a `std::type_info`.
#[repr(C)]
struct TypeInfo {
    /// In libstdc++ the fifth of these is `__do_catch`.
    methods: *const *const (),
    name: *const c_char,
}

/// A thread's record of its exceptions.
#[repr(C)]
struct Globals {
    /// The header of the one that was caught last.
    caught: *mut c_void,
    uncaught: u32,
}

fn globals() -> Option<*mut Globals> {
    // SAFETY: the ABI gives the function this type.
    unsafe { library_symbol::<extern "C" fn() -> *mut Globals>(c"__cxa_get_globals") }
        .map(|it| it())
}

/// Says what the cell threw and where, and destroys it.
pub(super) fn report() {
    let (exception, frames) = THROWN.with_borrow_mut(|it| (it.0, mem::take(&mut *it.1)));
    // SAFETY: the ABI gives the functions these types, and the cell has thrown the exception.
    let catch = || unsafe {
        let begin = library_symbol::<extern "C" fn(*mut c_void)>(c"__cxa_begin_catch")?;
        let end = library_symbol::<extern "C" fn()>(c"__cxa_end_catch")?;
        begin(exception);
        let text = describe_caught(exception);
        end();
        text
    };
    let text = catch().unwrap_or_else(|| "exception".into());
    let lines = frames.iter().enumerate().map(|(depth, it)| it.in_backtrace(depth).to_string());
    flush_stdout();
    print(format_args!("uncaught {text}\nbacktrace:{}", lines.collect::<String>()));
}

/// The name of the exception's type, and `what()` if libstdc++ finds it to be a `std::exception`.
///
/// # Safety
///
/// This thread has just caught it.
unsafe fn describe_caught(exception: *mut c_void) -> Option<String> {
    type TypeOf = extern "C" fn() -> *const TypeInfo;
    type DoCatch = extern "C" fn(*const TypeInfo, *const TypeInfo, *mut *mut c_void, u32) -> bool;
    type What = extern "C" fn(*mut c_void) -> *const c_char;
    const DO_CATCH: &CStr = c"_ZNK10__cxxabiv117__class_type_info10__do_catchEPKSt9type_infoPPvj";
    const UNWINDERS_HEADER_LEN: usize = 32;
    // SAFETY: the caller's promise, and the layouts are the ABI's.
    unsafe {
        let thrown = library_symbol::<TypeOf>(c"__cxa_current_exception_type")?();
        // GCC marks a local type's name with a star. `_ZTS` makes a symbol of it.
        let name = CStr::from_ptr((*thrown).name).to_bytes();
        let name = demangled(&[b"_ZTS", name.strip_prefix(b"*").unwrap_or(name)].concat());
        let name = Escaped(name.trim_start_matches("typeinfo name for ").as_bytes());

        // What `std::rethrow_exception` throws has a variant of 1, and starts with the object's address.
        let mut object = match exception.cast::<u64>().read() & 0xff {
            0 => exception.byte_add(UNWINDERS_HEADER_LEN),
            _ => (*globals()?).caught.cast::<*mut c_void>().read(),
        };
        // `__do_catch` moves `object` to its `std::exception`, whose third virtual function is `what`.
        let base = library_symbol::<*const TypeInfo>(c"_ZTISt9exception")?;
        let do_catch = library_symbol::<DoCatch>(DO_CATCH)
            .filter(|&do_catch| *(*base).methods.add(4) == do_catch as *const ());
        let is_standard = do_catch.is_some_and(|it| it(base, thrown, &raw mut object, 1));
        let what = is_standard.then(|| (*object.cast::<*const What>().read().add(2))(object));
        Some(match what.filter(|what| !what.is_null()) {
            Some(what) => format!("{name}: {}", Escaped(CStr::from_ptr(what).to_bytes())),
            None => format!("exception of type {name}"),
        })
    }
}

/// A cell that is abandoned in a handler, or by `std::terminate`, leaves its exception current.
pub(super) fn clear_current_exceptions() {
    if let Some(globals) = globals() {
        // SAFETY: the record is this thread's.
        unsafe { globals.write(Globals { caught: ptr::null_mut(), uncaught: 0 }) };
    }
}
