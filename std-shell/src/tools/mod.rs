//! Making JIT'd functions known to the unwinder, gdb and perf.
//!
//! A runtime that is given [`Tools`] registers each function as it is published, and undoes that
//! before the code is freed. Code that is kept in some other way is registered by hand:
//!
//! ```
//! use jitport::heap::CodeHeap;
//! use jitport::tools::{Listing, Observer, Tools};
//!
//! let (heap, tools) = (CodeHeap::new()?, Tools::new().gdb(true));
//! let block = heap.publish(&[0xb8, 42, 0, 0, 0, 0xc3])?;
//! // SAFETY: the registration is dropped before the block.
//! let registration = unsafe { tools.register(&Listing::new("answer", block.span(), &[])) }?;
//! drop(registration);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![allow(unsafe_code, reason = "unwinders and debuggers read raw memory")]

mod elf;
pub(crate) mod gdb;
pub(crate) mod jitdump;
mod log;
mod perf_map;
mod table;
pub(crate) mod unwinder;

use std::{fmt, slice};

use jitport_core::Escaped;
use jitport_core::platform::{PlatformError, Span};
pub use jitport_core::runtime::{Listing, Observer};

use table::UnwindTable;

/// Which tools hear of each function. All are off at first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Tools {
    unwinder: bool,
    gdb: bool,
    perf_map: bool,
    jitdump: bool,
}

impl Tools {
    /// Tells no one.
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
    /// perf reads that file only for anonymous memory, which a heap with two views is not. Use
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
        let image = self.gdb.then(|| elf::describing(&name, code, table.as_ref())).transpose()?;
        let table = table.filter(|_| self.unwinder);
        // SAFETY: the caller answers for the table.
        let table = table.map(|table| unsafe { unwinder::Owned::add(table, code) }).transpose()?;
        let known = (table, image.map(gdb::Owned::add));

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
pub struct Registration(Option<Box<(Option<unwinder::Owned>, Option<gdb::Owned>)>>);

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (table, image) = self.0.as_deref().unwrap_or(&(None, None));
        f.debug_struct("Registration")
            .field("unwinder", &table.is_some())
            .field("gdb", &image.is_some())
            .finish()
    }
}

/// # Safety
///
/// `span` is readable for as long as the bytes are used.
pub(crate) unsafe fn bytes_of<'a>(span: Span) -> &'a [u8] {
    match span.len() {
        0 => &[],
        // SAFETY: the caller's promise.
        len => unsafe { slice::from_raw_parts(span.start().as_ptr(), len) },
    }
}
