//! GDB's JIT interface, which LLDB reads too.
//!
//! The debugger finds a list of ELF images through `__jit_debug_descriptor`, and has a breakpoint
//! in `__jit_debug_register_code` to hear of each change.

use std::collections::BTreeMap;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU32};
use std::sync::{Arc, Mutex};

use jitport_core::platform::{Addr, RawResult, Span};

use super::code_pages::take_within;
use super::{readable_range, status_wrapper};
use crate::dispatch::lock;

const ADDED: u32 = 1;
const REMOVED: u32 = 2;

/// The atomics here are only for sharing with the debugger. Every change is made under `ENTRIES`.
#[repr(C)]
struct Descriptor {
    version: u32,
    action: AtomicU32,
    changed: AtomicPtr<Entry>,
    first: AtomicPtr<Entry>,
}

#[repr(C)]
struct Entry {
    next: AtomicPtr<Entry>,
    previous: AtomicPtr<Entry>,
    image: AtomicPtr<u8>,
    len: u64,
}

#[unsafe(export_name = "__jit_debug_descriptor")]
static DESCRIPTOR: Descriptor = Descriptor {
    version: 1,
    action: AtomicU32::new(0),
    changed: AtomicPtr::new(null_mut()),
    first: AtomicPtr::new(null_mut()),
};

#[unsafe(export_name = "__jit_debug_register_code")]
#[inline(never)]
extern "C" fn breakpoint() {
    // Keeps the call, and the stores before it, from being optimised away.
    std::hint::black_box(&DESCRIPTOR);
}

/// Owns the entries of the debugger's list, by the address of their image.
static ENTRIES: Mutex<BTreeMap<Addr, Arc<Entry>>> = Mutex::new(BTreeMap::new());

fn announce(action: u32, entry: &Entry) {
    DESCRIPTOR.changed.store(std::ptr::from_ref(entry).cast_mut(), Relaxed);
    DESCRIPTOR.action.store(action, Relaxed);
    breakpoint();
    DESCRIPTOR.action.store(0, Relaxed);
    DESCRIPTOR.changed.store(null_mut(), Relaxed);
}

/// Makes `next` follow `previous`. A null `previous` stands for the head of the list.
///
/// # Safety
///
/// `ENTRIES` is locked, and each pointer is null or one of its entries.
unsafe fn link(previous: *mut Entry, next: *mut Entry) {
    // SAFETY: the caller's promise.
    unsafe {
        previous.as_ref().map_or(&DESCRIPTOR.first, |entry| &entry.next).store(next, Relaxed);
        next.as_ref().inspect(|entry| entry.previous.store(previous, Relaxed));
    }
}

/// From a range to an `Error`. Released LLVMs add a bool that asks to keep the debugger waiting,
/// which only saves it work, so it is told at once either way.
pub(super) unsafe extern "C" fn register(args: *const u8, len: usize) -> RawResult {
    let body = |args: &[u8]| {
        let image = readable_range(args, "the debug object")?;
        let mut entries = lock(&ENTRIES);
        if image.is_empty() || entries.contains_key(&image.start()) {
            return Err(format!("the debug object at {image} is empty or already registered"));
        }
        let entry = entries.entry(image.start()).or_insert(Arc::new(Entry {
            next: AtomicPtr::default(),
            previous: AtomicPtr::default(),
            image: AtomicPtr::new(image.start().as_ptr()),
            len: image.len() as u64,
        }));
        let new = Arc::as_ptr(entry).cast_mut();
        // SAFETY: the lock is held, and the list has only its entries.
        unsafe {
            link(new, DESCRIPTOR.first.load(Relaxed));
            link(null_mut(), new);
        }
        announce(ADDED, entry);
        Ok(())
    };
    // SAFETY: a wrapper function's caller passes `len` bytes.
    unsafe { status_wrapper(args, len, body) }
}

/// From a range to an `Error`.
pub(super) unsafe extern "C" fn deregister(args: *const u8, len: usize) -> RawResult {
    let body = |args: &[u8]| {
        let image = readable_range(args, "the debug object")?;
        match forget(image.split_at(1).0) {
            0 => Err(format!("the debug object at {image} is not registered")),
            _ => Ok(()),
        }
    };
    // SAFETY: a wrapper function's caller passes `len` bytes.
    unsafe { status_wrapper(args, len, body) }
}

/// Removes the images that start in `span`, and counts them.
pub(super) fn forget(span: Span) -> usize {
    let remove = |(_, entry): &(Addr, Arc<Entry>)| {
        // SAFETY: the lock is held, and the neighbours have not been removed yet.
        unsafe { link(entry.previous.load(Relaxed), entry.next.load(Relaxed)) };
        announce(REMOVED, entry);
    };
    take_within(&mut lock(&ENTRIES), span).inspect(remove).count()
}

/// The first thing that `find` makes of a registered image.
#[cfg(feature = "symbolize")]
pub(in crate::executor) fn find_in_images<T>(
    mut find: impl FnMut(&[u8]) -> Option<T>,
) -> Option<T> {
    lock(&ENTRIES).iter().find_map(|(start, entry)| {
        // SAFETY: the image was readable, and its pages cannot go while the lock is held.
        find(unsafe { std::slice::from_raw_parts(start.as_ptr(), entry.len as usize) })
    })
}
