//! Keeping clang-repl's session in order when a cell names a symbol that the process lacks.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use super::initializers::cancel_initializers;
use super::is_enabled;
use crate::diagnostics::print;
use crate::os::lock;

/// Until then the runtime is starting, and looks for symbols that it can do without.
static HAS_LINKED: AtomicBool = AtomicBool::new(false);

/// The controller has answered the runtime's request to link what is to be initialized. Before that
/// request, this many initializers had been `adopted`.
pub(in crate::executor) fn note_link(adopted: u64, has_failed: bool) {
    if is_enabled() {
        HAS_LINKED.store(true, Relaxed);
        if has_failed {
            cancel_initializers(adopted);
        }
    }
}

/// Delays the answer to a look-up that is about to fail a link.
///
/// LLVM 22 deadlocks if one of its threads learns of that before another has seen the answer for the
/// same object's debug information, which it asks to load just before.
pub(in crate::executor) fn note_missing_symbol() {
    const DELAY: Duration = Duration::from_millis(100);
    static LAST_DELAY: Mutex<Option<Instant>> = Mutex::new(None);
    // One look-up may miss many symbols.
    if HAS_LINKED.load(Relaxed)
        && lock(&LAST_DELAY).is_none_or(|ended| ended.elapsed() > DELAY / 20)
    {
        thread::sleep(DELAY);
        *lock(&LAST_DELAY) = Some(Instant::now());
    }
}

/// A cell that ends without a semicolon passes its value to a function of clang's, which is in the
/// other process. With this in its place the cell still runs.
pub(super) fn stand_in(name: &[u8]) -> Option<*const ()> {
    extern "C" fn set_value() {
        print("the cell has run, but clang-repl cannot show a value from another process");
    }
    (name == b"__clang_Interpreter_SetValueNoAlloc").then_some(set_value as _)
}
