//! Registering a listing with each of Linux's tools.

use jitport_core::internal::Escaped;
use jitport_core::platform::{Addr, PlatformError, Span};

use super::eh_frame::UnwindTable;
use super::unwinder::entries::first_section;
use super::{Listing, Registration, Tools, bytes_of, dwarf, elf, gdb, jitdump, perf_map, unwinder};

/// What is undone when it is dropped.
pub(super) struct Known {
    table: Option<RegisteredTable>,
    image: Option<gdb::OwnedImage>,
}

impl Known {
    /// # Safety
    ///
    /// As for [`Observer::register`](super::Observer::register).
    pub(super) unsafe fn add(
        tools: Tools,
        listing: &Listing<'_>,
    ) -> Result<Option<Self>, PlatformError> {
        let code = listing.code;
        let name = match listing.name {
            _ if !(tools.gdb || tools.jitdump || tools.perf_map) => String::new(),
            "" => format!("function_{}", code.start()),
            name => Escaped(name.as_bytes()).to_string(),
        };
        let table = match tools.unwinder || tools.gdb {
            true => UnwindTable::checked(listing.unwind_table, code)?,
            false => None,
        };
        let for_gdb = table.as_ref().map_or(&[][..], UnwindTable::bytes);
        let describe = || elf::describing(&name, code, for_gdb, &dwarf::sections(&name, listing));
        let image = tools.gdb.then(describe).transpose()?;
        let table = table.filter(|_| tools.unwinder).map(|copy| {
            // SAFETY: the caller promises that the table is correct, and the copy does not move.
            unsafe { RegisteredTable::add(Span::of(copy.bytes()), Some(copy)) }
        });
        let known = Self { table: table.transpose()?, image: image.map(gdb::OwnedImage::add) };

        // These come last, since they cannot be undone.
        if tools.jitdump {
            // SAFETY: a listing's code is readable.
            jitdump::add(&name, code.start(), unsafe { bytes_of(code) })?;
        }
        if tools.perf_map {
            perf_map::add(&name, code)?;
        }
        Ok((known.tools() != Tools::new()).then_some(known))
    }

    pub(super) fn tools(&self) -> Tools {
        Tools::new().unwinder(self.table.is_some()).gdb(self.image.is_some())
    }
}

impl Registration {
    /// Gives the unwinders an `.eh_frame` section as a linker has laid it out. It is not copied, so
    /// its addresses may be relative. It starts where `memory` does, and the four zero bytes that
    /// end it lie within that.
    ///
    /// # Errors
    ///
    /// If it is malformed, describes anything outside `code`, or is registered already.
    ///
    /// # Safety
    ///
    /// `memory` is readable. The section truly describes its functions, and stays unchanged until
    /// the result is dropped.
    pub unsafe fn of_linked_table(memory: Span, code: Span) -> Result<Self, PlatformError> {
        let refusal =
            |reason| PlatformError::new("registering an unwind table", libc::EINVAL, reason);
        // SAFETY: the caller's promise.
        let (section, functions) = first_section(unsafe { bytes_of(memory) }).map_err(refusal)?;
        if !functions.iter().all(|&function| code.covers(function)) {
            return Err(refusal("it describes addresses outside the code"));
        }
        if functions.is_empty() {
            return Ok(Self(None));
        }
        // SAFETY: the caller's promise.
        let table = Some(unsafe { RegisteredTable::add(Span::of(section), None) }?);
        Ok(Self(Some(Box::new(Known { table, image: None }))))
    }
}

/// A table that the unwinders have until it is dropped.
struct RegisteredTable {
    start: Addr,
    _copy: Option<UnwindTable>,
}

impl RegisteredTable {
    /// # Safety
    ///
    /// `section` is correct and terminated, and lies in `copy` or outlives the result.
    unsafe fn add(section: Span, copy: Option<UnwindTable>) -> Result<Self, PlatformError> {
        // SAFETY: the caller's promise, and `drop` removes the table.
        unsafe { unwinder::add(section) }?;
        Ok(Self { start: section.start(), _copy: copy })
    }
}

impl Drop for RegisteredTable {
    fn drop(&mut self) {
        unwinder::remove_within(Span::new(self.start, 1).unwrap_or_default());
    }
}
