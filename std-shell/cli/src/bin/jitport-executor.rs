//! Holds and runs the code that a controller links.
//!
//! It defines C's `main`. Rust's would read `/proc/self/maps`, which takes a tenth of the whole
//! start-up, for a stack overflow handler that the executor replaces anyway.

#![no_main]
#![allow(unsafe_code, reason = "running a controller's code is this program's purpose")]

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;

use jitport::internal::executor_main;

#[unsafe(no_mangle)]
unsafe extern "C" fn main(argc: c_int, argv: *const *const c_char) -> c_int {
    // SAFETY: `argv` is as C has it. The process is new, and whoever starts it chooses its
    // controller.
    unsafe {
        let arg = |index| OsStr::from_bytes(CStr::from_ptr(*argv.offset(index)).to_bytes()).into();
        c_int::from(executor_main((1..argc as isize).map(arg), |_| Ok(())) != ExitCode::SUCCESS)
    }
}
