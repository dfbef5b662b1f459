//! The choice of tools, and a registration with them.

use std::fmt;

use jitport_core::platform::PlatformError;
use jitport_core::runtime::{Listing, Observer};

use super::host::Known;

/// Which tools each function is registered with. All are off at first. On Windows, only
/// [`unwinder`](Self::unwinder) has an effect.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Tools {
    pub(super) unwinder: bool,
    pub(super) gdb: bool,
    pub(super) perf_map: bool,
    pub(super) jitdump: bool,
}

impl Tools {
    /// Registers with no tool.
    pub const fn new() -> Self {
        Self { unwinder: false, gdb: false, perf_map: false, jitdump: false }
    }

    /// Lets panics, C++ exceptions and backtraces pass functions that have an unwind table.
    pub const fn unwinder(self, unwinder: bool) -> Self {
        Self { unwinder, ..self }
    }

    /// Gives gdb each function's name and unwind table, and its [lines](Listing::with_lines) if it
    /// has any.
    pub const fn gdb(self, gdb: bool) -> Self {
        Self { gdb, ..self }
    }

    /// Adds each function to `/tmp/perf-PID.map`, where it stays.
    ///
    /// Under Valgrind or QEMU the heap maps a file, for which perf reads no map. Use
    /// [`jitdump`](Self::jitdump) there.
    pub const fn perf_map(self, perf_map: bool) -> Self {
        Self { perf_map, ..self }
    }

    /// Adds each function's name and code, with the time, to a file for `perf inject --jit`. The
    /// file is under `.debug/jit` in `$JITDUMPDIR` or the home folder.
    pub const fn jitdump(self, jitdump: bool) -> Self {
        Self { jitdump, ..self }
    }
}

impl Observer for Tools {
    type Registration = Registration;

    unsafe fn register(&self, listing: &Listing<'_>) -> Result<Registration, PlatformError> {
        if *self == Self::new() {
            return Ok(Registration(None));
        }
        // SAFETY: the caller's promise.
        Ok(Registration(unsafe { Known::add(*self, listing) }?.map(Box::new)))
    }

    fn wants_unwind_tables(&self) -> bool {
        self.unwinder || (self.gdb && cfg!(target_os = "linux"))
    }
}

/// Keeps a function known to the unwinder and gdb until it is dropped.
#[must_use]
pub struct Registration(pub(super) Option<Box<Known>>);

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tools = self.0.as_deref().map(Known::tools).unwrap_or_default();
        f.debug_struct("Registration")
            .field("unwinder", &tools.unwinder)
            .field("gdb", &tools.gdb)
            .finish()
    }
}
