//! A record in libgcc's list whose sorted array of entries is ours to change.
//!
//! libgcc has no call that adds to a registered section. Nor can a section be replaced by a larger
//! one while other threads throw, since libgcc reads its record after it has dropped its lock.
//! But the caller of `__register_frame_info` supplies that record, and all that a search uses of it
//! is the lowest address and a pointer to a sorted array. So the record stays, and the array changes.
//!
//! The layout here is libgcc 12's. Nothing is written to a record before libgcc has been seen to
//! fill it in that way. Later versions have a B-tree, and need no help.

use std::collections::BTreeSet;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, Release};

use jitport_core::platform::Addr;

use super::entries::Entry;
use super::loaded::{DeregisterObject, Exports, RegisterObject, Unwinder};

/// libgcc's `struct object`. Other threads read it, and write `next`, under libgcc's lock.
#[derive(Default)]
#[repr(C)]
struct Object {
    lowest: AtomicUsize,
    _bases: [AtomicUsize; 2],
    /// The section, until it has been sorted. Then the array.
    array: AtomicUsize,
    flags: AtomicUsize,
    next: AtomicUsize,
    /// For a version whose record is longer.
    _spare: [AtomicUsize; 10],
}

/// In `flags`: the array is sorted, and each entry's encoding is to be looked up in its own CIE.
const SORTED_AND_MIXED: usize = 0b101;

/// An array starts with the address of its section and the number of entries.
const HEADER_LEN: usize = 2;

/// A libgcc that links its records in a list, by falling address.
#[derive(Clone, Copy)]
pub(super) struct Libgcc {
    pub(super) exports: Exports,
    register: RegisterObject,
    deregister: DeregisterObject,
}

impl Libgcc {
    pub(super) fn if_list_based(unwinder: &Unwinder) -> Option<Self> {
        let exports = unwinder.exports;
        let (register, deregister) = exports.with_object.filter(|_| unwinder.takes_sections)?;
        let this = Self { exports, register, deregister };
        // No code lies at these addresses, so nothing comes between them.
        let [low, high] = [16, 32].map(|at| Placeholder::new(this, Addr::new(at)));
        (high.listed.object.next.load(Relaxed) == low.listed.address()).then_some(this)
    }

    /// # Safety
    ///
    /// A valid section that is not empty starts there, is not registered, and outlives the result.
    pub(super) unsafe fn list(self, section: Addr) -> Listed {
        let object = Box::<Object>::default();
        // SAFETY: the caller's promise, and the section is removed before the record is freed.
        unsafe { (self.register)(section.as_ptr(), ptr::from_ref(&*object).cast_mut().cast()) };
        Listed { _in_list: InList(self.deregister, section), object }
    }

    /// Sorts new sections into the list. This takes libgcc's lock, so on return every search that
    /// began earlier has ended.
    fn sort_and_wait(self) {
        // Only a search that fails is sure to visit them all.
        self.exports.knows(Addr::new(1));
    }
}

/// A section that libgcc has until this is dropped, with a record of ours.
pub(super) struct Listed {
    // Fields are dropped in this order.
    _in_list: InList,
    object: Box<Object>,
}

struct InList(DeregisterObject, Addr);

/// The memory of a record that libgcc no longer finds.
pub(super) struct Unlisted {
    _object: Box<Object>,
}

impl Listed {
    pub(super) fn unlist(self) -> Unlisted {
        Unlisted { _object: self.object }
    }

    fn address(&self) -> usize {
        ptr::from_ref(&*self.object).addr()
    }
}

impl Drop for InList {
    fn drop(&mut self) {
        // SAFETY: the section is registered.
        unsafe { self.0(self.1.as_ptr()) };
    }
}

/// A section that libgcc has sorted into its list. It describes one byte twice, with different
/// encodings.
struct Placeholder {
    // Fields are dropped in this order.
    listed: Listed,
    section: Vec<usize>,
}

impl Placeholder {
    fn new(libgcc: Libgcc, at: Addr) -> Self {
        let word =
            if size_of::<usize>() == 8 { gimli::DW_EH_PE_udata8 } else { gimli::DW_EH_PE_udata4 };
        let mut bytes = Vec::new();
        for encoding in [gimli::DW_EH_PE_absptr, word] {
            let mut record = |id: u32, body: &[u8]| {
                bytes.extend([4 + body.len() as u32, id].map(u32::to_ne_bytes).as_flattened());
                bytes.extend(body);
            };
            // Version 1, the encoding, and no instructions.
            record(0, &[1, b'z', b'R', 0, 1, 0x78, 16, 1, encoding.0, 0, 0, 0, 0, 0, 0, 0]);
            let (distance_to_cie, start_len_padding) = (28, [at.get() as usize, 1, 0]);
            record(distance_to_cie, start_len_padding.map(usize::to_ne_bytes).as_flattened());
        }
        let words = bytes.as_chunks().0.iter().map(|&word| usize::from_ne_bytes(word));
        let section: Vec<_> = words.chain([0]).collect();
        // SAFETY: the section is well formed, and is dropped last.
        let listed = unsafe { libgcc.list(Addr::from_ptr(section.as_ptr())) };
        libgcc.sort_and_wait();
        Self { listed, section }
    }
}

/// A record for all functions from some address up to that of the next record in the list.
pub(super) struct Record {
    libgcc: Libgcc,
    placeholder: Placeholder,
    /// The array that libgcc made, and will free.
    original: usize,
    /// libgcc searches the first, while the second is changed.
    arrays: [Vec<usize>; 2],
}

impl Record {
    /// A record with no entries.
    pub(super) fn new(libgcc: Libgcc, lowest: Addr) -> Option<Self> {
        let placeholder = Placeholder::new(libgcc, lowest);
        let (object, section) = (&placeholder.listed.object, placeholder.section.as_ptr().addr());
        let original = object.array.load(Relaxed);
        let is_as_expected = object.lowest.load(Relaxed) == lowest.get() as usize
            && object.flags.load(Relaxed) & SORTED_AND_MIXED == SORTED_AND_MIXED
            // SAFETY: a sorted record points to its array.
            && unsafe { *(original as *const [usize; HEADER_LEN]) } == [section, 2];
        let arrays = [vec![section, 0], vec![section, 0]];
        let mut this = is_as_expected.then(|| Self { libgcc, placeholder, original, arrays })?;
        // SAFETY: there are no entries.
        unsafe { this.update(&[], &[]) };
        Some(this)
    }

    /// Whether the list runs through `others` and on to this record, with no more among them.
    pub(super) fn directly_follows<'a>(
        &self,
        mut others: impl Iterator<Item = &'a Listed> + Clone,
    ) -> bool {
        let mut ours: BTreeSet<_> = others.clone().map(Listed::address).collect();
        ours.insert(self.placeholder.listed.address());
        others.all(|listed| ours.contains(&listed.object.next.load(Relaxed)))
    }

    /// Has libgcc search `slots`, which differ from those of the last call only in their number and
    /// in `changed`. On return it reads no other entry, except to unwind that entry's function.
    ///
    /// # Safety
    ///
    /// The slots are sorted, and each is a valid entry that stays until a later call leaves it out.
    pub(super) unsafe fn update(&mut self, slots: &[Entry], changed: &[Range<usize>]) {
        let bring_up_to_date = |array: &mut Vec<usize>| {
            array.resize(HEADER_LEN + slots.len(), 0);
            if array.capacity() > 4 * array.len() {
                array.shrink_to(2 * array.len());
            }
            array[1] = slots.len();
            for range in changed {
                for index in range.start..range.end.min(slots.len()) {
                    array[HEADER_LEN + index] = slots[index].address.get() as usize;
                }
            }
        };
        bring_up_to_date(&mut self.arrays[1]);
        self.arrays.swap(0, 1);
        self.publish(self.arrays[0].as_ptr().expose_provenance());
        bring_up_to_date(&mut self.arrays[1]);
    }

    /// Replaces the array, and waits until no search uses the old one.
    fn publish(&self, array: usize) {
        // A search loads this once, under libgcc's lock, and reaches the entries only through it.
        self.placeholder.listed.object.array.store(array, Release);
        self.libgcc.sort_and_wait();
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        self.publish(self.original);
    }
}
