//! Messages and the power switch. The only UART carries the protocol, so these use semihosting.

use core::arch::asm;
use core::ffi::{CStr, c_char};
use core::fmt::{self, Display, Write};

const WRITE_BYTE: usize = 0x03;
const EXIT: usize = 0x18;
const APPLICATION_EXIT: usize = 0x20026;

fn ask_host<T>(operation: usize, argument: &T) {
    // SAFETY: both operations only read their argument.
    unsafe { asm!("hlt #0xf000", inout("x0") operation => _, in("x1") argument) };
}

struct Console;

impl Write for Console {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.bytes().for_each(|byte| ask_host(WRITE_BYTE, &byte));
        Ok(())
    }
}

/// Prints JIT'd code's `text`.
///
/// # Safety
///
/// It is a C string.
pub unsafe extern "C" fn print(text: *const c_char) {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_bytes().iter().for_each(|byte| ask_host(WRITE_BYTE, byte));
}

pub fn say(message: &dyn Display) {
    // There is nowhere else to tell of a failure.
    let _ = writeln!(Console, "board: {message}");
}

pub fn power_off(all_went_well: bool) -> ! {
    loop {
        ask_host(EXIT, &[APPLICATION_EXIT, usize::from(!all_went_well)]);
    }
}

pub fn fail(message: &dyn Display) -> ! {
    say(message);
    power_off(false)
}

/// Unlike `unwrap`, this brings no `Debug` code into the image.
pub fn or_fail<T>(result: Result<T, impl Display>) -> T {
    result.unwrap_or_else(|error| fail(&error))
}

#[panic_handler]
fn panic(panic: &core::panic::PanicInfo) -> ! {
    // The messages of all panics would take too much code.
    panic.location().inspect(|place| say(&format_args!("a panic at {place}")));
    power_off(false)
}
