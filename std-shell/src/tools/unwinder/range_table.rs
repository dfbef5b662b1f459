//! One table in libgcc's list for all the functions in a heap's range, or a slab map's.
//!
//! libgcc searches only the table with the highest start that is not above the address. So a table
//! must not span one that someone else has registered. That is why sections are *joined* only within
//! addresses that jitport has reserved, only once they are many, and only if no other table lies
//! among them. If one turns up later, the next change splits them again.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::mem;

use jitport_core::platform::{Addr, Span};

use super::Sections;
use super::entries::Entry;
use super::libgcc::{Libgcc, Listed, Record, Unlisted};
use super::loaded::Unwinder;
use super::packed_array::PackedArray;
use crate::os::code_ranges;

/// A walk over this many records takes about as long as unwinding one frame.
const JOIN_THRESHOLD: usize = 512;

/// An unwinder, and its tables if it needs any. It gets all other sections one by one.
pub(super) struct RangeTables {
    unwinder: Unwinder,
    libgcc: Option<Libgcc>,
    /// By the start of the range. A table goes with its last section.
    tables: BTreeMap<Addr, RangeTable>,
    last_added: Addr,
}

/// A thread that has found an entry through a record reads the record once more, without a lock. So
/// records that are no longer in use stay for as long as the table does.
struct RangeTable {
    libgcc: Libgcc,
    range: Span,
    /// Each has a record of its own, unless they are joined.
    sections: BTreeMap<Addr, Option<Listed>>,
    /// The entries, while the sections are joined.
    slots: Option<PackedArray<Entry>>,
    /// Set once they have been joined.
    record: Option<Record>,
    unlisted: Vec<Unlisted>,
}

impl RangeTables {
    pub(super) fn new(unwinder: Unwinder) -> Self {
        let libgcc = Libgcc::if_list_based(&unwinder);
        Self { unwinder, libgcc, tables: BTreeMap::new(), last_added: Addr::NULL }
    }

    pub(super) fn unwinder(&self) -> &Unwinder {
        &self.unwinder
    }

    /// # Safety
    ///
    /// `sections` are valid, stay until they are removed, and hold `section` and all that have been
    /// added. `section` has not been.
    pub(super) unsafe fn add(&mut self, section: Addr, sections: &Sections, may_join: bool) {
        let entries = &sections[&section];
        self.make_table_for(entries);
        // SAFETY: the caller's promise.
        unsafe {
            match self.table_for(entries) {
                Some(table) => table.add(section, sections, may_join),
                None => {
                    // It would hide joined functions above its own. If those are not known, they
                    // lie in the same range as the section.
                    let functions = entries.iter().map(|entry| entry.function);
                    for addr in functions.chain(entries.is_empty().then_some(section)) {
                        self.table_at(addr).into_iter().for_each(|it| it.split(sections));
                    }
                    self.unwinder.add(section);
                }
            }
        }
        // Left to the next throw, new sections would be sorted newest first, which is quadratic for
        // rising addresses. For falling ones, it is this look-up that would be.
        if let (Some(_), Some(entry)) = (self.libgcc, entries.first())
            && mem::replace(&mut self.last_added, entry.function) < entry.function
        {
            self.unwinder.exports.knows(entry.function);
        }
    }

    /// # Safety
    ///
    /// `section` has been added with these `entries`, and `others` are the rest of those that have.
    pub(super) unsafe fn remove(&mut self, section: Addr, entries: &[Entry], others: &Sections) {
        let table = self.table_for(entries).filter(|table| table.sections.contains_key(&section));
        let Some(table) = table else {
            // SAFETY: the caller's promise.
            return unsafe { self.unwinder.remove(section) };
        };
        // SAFETY: the caller's promise.
        unsafe { table.remove(section, entries, others) };
        if table.sections.is_empty() {
            let start = table.range.start();
            self.tables.remove(&start);
        }
    }

    /// # Safety
    ///
    /// `sections` hold all that have been added.
    #[cfg(feature = "executor")]
    pub(super) unsafe fn split_all(&mut self, sections: &Sections) {
        // SAFETY: the caller's promise.
        self.tables.values_mut().for_each(|table| unsafe { table.split(sections) });
    }

    fn table_at(&mut self, addr: Addr) -> Option<&mut RangeTable> {
        let (_, table) = self.tables.range_mut(..=addr).next_back()?;
        table.range.contains(addr).then_some(table)
    }

    fn table_for(&mut self, entries: &[Entry]) -> Option<&mut RangeTable> {
        self.table_at(entries.first()?.function).filter(|table| holds(table.range, entries))
    }

    /// Makes one, if the entries lie in a range that has none.
    fn make_table_for(&mut self, entries: &[Entry]) -> Option<()> {
        let libgcc = self.libgcc.filter(|_| self.table_for(entries).is_none())?;
        let range = code_ranges::holding(entries.first()?.function)?;
        // A leaked registration keeps the table of a range that has gone.
        let below = self.tables.range(..range.end()).next_back();
        if holds(range, entries) && below.is_none_or(|(_, table)| !table.range.overlaps(range)) {
            let (sections, unlisted) = Default::default();
            let table = RangeTable { libgcc, range, sections, slots: None, record: None, unlisted };
            self.tables.insert(range.start(), table);
        }
        Some(())
    }
}

fn holds(range: Span, entries: &[Entry]) -> bool {
    entries.iter().all(|entry| range.contains(entry.function))
}

/// The contracts of these methods are those of [`RangeTables`].
impl RangeTable {
    unsafe fn add(&mut self, section: Addr, sections: &Sections, may_join: bool) {
        // SAFETY: the caller's promise.
        unsafe {
            if let (Some(slots), Some(record)) = (&mut self.slots, &mut self.record) {
                self.sections.insert(section, None);
                let changed: Vec<_> =
                    sections[&section].iter().map(|&it| slots.insert(it)).collect();
                record.update(slots.as_slice(), &changed);
                return self.split_if_hidden(sections);
            }
            self.sections.insert(section, Some(self.libgcc.list(section)));
            if may_join && self.sections.len() == JOIN_THRESHOLD && self.record.is_none() {
                self.join(sections);
            }
        }
    }

    unsafe fn remove(&mut self, section: Addr, entries: &[Entry], others: &Sections) {
        self.sections.remove(&section);
        if let (Some(slots), Some(record)) = (&mut self.slots, &mut self.record) {
            let changed: Vec<_> = entries.iter().map(|&entry| slots.remove(entry)).collect();
            // SAFETY: the caller's promise.
            unsafe {
                record.update(slots.as_slice(), &changed);
                self.split_if_hidden(others);
            }
        }
    }

    unsafe fn join(&mut self, sections: &Sections) {
        // It starts just below the range, or it would hide someone else's table at the very start.
        let record = Record::new(self.libgcc, Addr::new(self.range.start().get() - 1));
        let Some(mut record) =
            record.filter(|it| it.directly_follows(self.sections.values().flatten()))
        else {
            return;
        };
        let mut entries: Vec<_> =
            self.sections.keys().flat_map(|it| &sections[it]).copied().collect();
        entries.sort_unstable();
        let mut slots = PackedArray::new();
        let changed: Vec<_> = entries.into_iter().map(|entry| slots.insert(entry)).collect();
        // SAFETY: the caller's promise.
        unsafe { record.update(slots.as_slice(), &changed) };
        for section in self.highest_first(sections).iter().rev() {
            let listed = self.sections.get_mut(section).and_then(Option::take);
            self.unlisted.extend(listed.map(Listed::unlist));
        }
        (self.slots, self.record) = (Some(slots), Some(record));
    }

    /// Splits the sections if someone else's table hides the highest function.
    unsafe fn split_if_hidden(&mut self, sections: &Sections) {
        let highest = self.slots.as_ref().and_then(|slots| slots.as_slice().last());
        if highest.is_some_and(|entry| !self.libgcc.exports.knows(entry.function)) {
            // SAFETY: the caller's promise.
            unsafe { self.split(sections) };
        }
    }

    /// Gives each section a record again, if they are joined.
    unsafe fn split(&mut self, sections: &Sections) {
        if self.slots.take().is_none() {
            return;
        }
        // SAFETY: the caller's promise, and libgcc has the sections only through the record.
        unsafe {
            for section in self.highest_first(sections) {
                self.sections.insert(section, Some(self.libgcc.list(section)));
            }
            self.record.iter_mut().for_each(|record| record.update(&[], &[]));
        }
    }

    /// A section's own record hides the joined entries above it. So while other threads throw, the
    /// sections get their records in this order, and lose them in the opposite one.
    fn highest_first(&self, sections: &Sections) -> Vec<Addr> {
        let mut own: Vec<_> = self.sections.keys().copied().collect();
        own.sort_by_cached_key(|section| Reverse(sections[section].iter().min().copied()));
        own
    }
}
