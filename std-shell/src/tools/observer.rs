//! Registering a function with each tool that is switched on.

use std::fmt;

use jitport_core::Escaped;
use jitport_core::platform::{Addr, PlatformError, Span};
use jitport_core::runtime::{Listing, Observer};

use super::eh_frame::UnwindTable;
use super::{bytes_of, elf, gdb, jitdump, perf_map, unwinder};

/// Which tools each function is registered with. All are off at first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Tools {
    unwinder: bool,
    gdb: bool,
    perf_map: bool,
    jitdump: bool,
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

    /// Gives gdb each function's name and unwind table.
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
        let code = listing.code;
        let name = match listing.name {
            "" => format!("function_{}", code.start()),
            name => Escaped(name.as_bytes()).to_string(),
        };
        let table = match self.unwinder || self.gdb {
            true => UnwindTable::checked(listing.unwind_table, code)?,
            false => None,
        };
        let image = self
            .gdb
            .then(|| elf::describing(&name, code, table.as_ref().map_or(&[], UnwindTable::bytes)))
            .transpose()?;
        let table = table.filter(|_| self.unwinder);
        // SAFETY: the caller promises that the table is correct.
        let table = table.map(|table| unsafe { RegisteredTable::add(table, code) }).transpose()?;
        let known = (table, image.map(gdb::OwnedImage::add));

        // These come last, since they cannot be undone.
        if self.jitdump {
            // SAFETY: a listing's code is readable.
            jitdump::add(&name, code.start(), unsafe { bytes_of(code) })?;
        }
        if self.perf_map {
            perf_map::add(&name, code)?;
        }
        Ok(Registration((self.unwinder || self.gdb).then(|| Box::new(known))))
    }

    fn wants_unwind_tables(&self) -> bool {
        self.unwinder || self.gdb
    }
}

/// Keeps a function known to the unwinder and gdb until it is dropped.
#[must_use]
pub struct Registration(Option<Box<(Option<RegisteredTable>, Option<gdb::OwnedImage>)>>);

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (table, image) = self.0.as_deref().unwrap_or(&(None, None));
        f.debug_struct("Registration")
            .field("unwinder", &table.is_some())
            .field("gdb", &image.is_some())
            .finish()
    }
}

/// A table that the unwinders have until it is dropped.
struct RegisteredTable(UnwindTable);

impl RegisteredTable {
    /// # Safety
    ///
    /// `table` truly describes `code`.
    unsafe fn add(table: UnwindTable, code: Span) -> Result<Self, PlatformError> {
        // SAFETY: the caller's promise, and `drop` removes the table.
        unsafe { unwinder::add(Addr::from_ptr(table.bytes())) }?;
        unwinder::sort_new_tables(code.start());
        Ok(Self(table))
    }
}

impl Drop for RegisteredTable {
    fn drop(&mut self) {
        unwinder::remove_within(Span::of(self.0.bytes()));
    }
}
