//! `std::call_once`, and so `std::async`, for code whose thread-local variables are emulated.
//!
//! LLJIT and `jitport run` compile code that way. libstdc++'s header passes the function through two
//! thread-local variables of the library, which has no emulated ones. So they are defined here, with
//! the function that reads them.

use std::ffi::c_void;
use std::sync::atomic::AtomicUsize;

/// The record that libgcc keeps of a variable: its size, alignment, index and initial value.
type Variable = [AtomicUsize; 4];

const fn pointer() -> Variable {
    let len = size_of::<usize>();
    [AtomicUsize::new(len), AtomicUsize::new(len), AtomicUsize::new(0), AtomicUsize::new(0)]
}

static ONCE_CALLABLE: Variable = pointer();
static ONCE_CALL: Variable = pointer();

pub(super) fn interposer(name: &[u8]) -> Option<*const ()> {
    match name {
        b"__emutls_v._ZSt15__once_callable" => Some(ONCE_CALLABLE.as_ptr().cast()),
        b"__emutls_v._ZSt11__once_call" => Some(ONCE_CALL.as_ptr().cast()),
        b"__once_proxy" => Some(once_proxy as _),
        _ => None,
    }
}

unsafe extern "C-unwind" fn once_proxy() {
    unsafe extern "C" {
        fn __emutls_get_address(variable: *const Variable) -> *mut c_void;
    }
    // SAFETY: the header has just set this thread's variable to a function of this type.
    unsafe {
        __emutls_get_address(&raw const ONCE_CALL).cast::<unsafe extern "C-unwind" fn()>().read()();
    }
}
