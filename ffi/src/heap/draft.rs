//! Blocks of the heap that know their address before their bytes.

use core::ffi::c_void;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Relaxed, Release};

use jitport_core::memory::heap::{Draft, Section};

use super::jitport_heap;
use crate::arguments::{array, output, required};
use crate::host::Host;
use crate::owned::{free_handle, into_handle};
use crate::status::*;

/// What memory is for: one of the `JITPORT_SECTION_` values.
pub type jitport_section = u32;

/// Machine code.
pub const JITPORT_SECTION_CODE: jitport_section = 0;
/// Constants.
pub const JITPORT_SECTION_READ_ONLY: jitport_section = 1;
/// Data that changes.
pub const JITPORT_SECTION_WRITABLE: jitport_section = 2;
/// Machine code on whole pages of its own, which are written at the address that they run at under
/// every strategy. They cannot be run while they are open, or part of a draft.
pub const JITPORT_SECTION_CODE_IN_PLACE: jitport_section = 3;
/// Constants on such pages.
pub const JITPORT_SECTION_READ_ONLY_IN_PLACE: jitport_section = 4;

pub(crate) fn section_from(section: jitport_section) -> Result<Section> {
    Ok(match section {
        JITPORT_SECTION_CODE => Section::Code,
        JITPORT_SECTION_READ_ONLY => Section::ReadOnly,
        JITPORT_SECTION_WRITABLE => Section::Writable,
        JITPORT_SECTION_CODE_IN_PLACE => Section::CodeInPlace,
        JITPORT_SECTION_READ_ONLY_IN_PLACE => Section::ReadOnlyInPlace,
        _ => return Err(Failure::invalid(format_args!("{section} is not a section"))),
    })
}

/// A block of a heap that has its final address and is being written.
pub struct jitport_draft(Option<Open>);

/// The draft is dropped first, while the heap still counts as borrowed.
struct Open {
    draft: Draft<'static, Host>,
    _borrow: HeapBorrow,
}

/// Keeps [`jitport_heap_free`](crate::heap::jitport_heap_free) from freeing a heap.
struct HeapBorrow(*const AtomicUsize);

// SAFETY: it only points to an atomic.
unsafe impl Send for HeapBorrow {}

impl HeapBorrow {
    fn on(heap: &jitport_heap) -> Self {
        heap.open_drafts.fetch_add(1, Relaxed);
        Self(&heap.open_drafts)
    }
}

impl Drop for HeapBorrow {
    fn drop(&mut self) {
        // SAFETY: the heap stays until this has been counted.
        unsafe { (*self.0).fetch_sub(1, Release) };
    }
}

fn published() -> Failure {
    Failure::new(JITPORT_ERROR_SEALED, "the draft has been published")
}

fn opened(draft: Option<&mut jitport_draft>) -> Result<&mut Draft<'static, Host>> {
    Ok(&mut required(draft, "draft")?.0.as_mut().ok_or_else(published)?.draft)
}

/// Starts a block of `len` bytes at `*address`, which is aligned to 64 and to `align`: zero or a
/// power of two. Data starts as zeros, and code as zeros or traps.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_draft_new(
    heap: *const jitport_heap,
    section: jitport_section,
    len: usize,
    align: usize,
    draft: Option<&mut *mut jitport_draft>,
    address: Option<&mut *const c_void>,
) -> jitport_status {
    guard(|| {
        let (handle, address) = (output(draft, "draft"), output(address, "address"));
        let (handle, address) = (handle?, address?);
        // SAFETY: C1, and `HeapBorrow` keeps the heap for as long as the draft borrows it.
        let heap: &'static jitport_heap = required(unsafe { heap.as_ref() }, "heap")?;
        let draft = heap.heap.draft_aligned(section_from(section)?, len, align.max(1))?;
        let start = draft.addr();
        *handle = into_handle(jitport_draft(Some(Open { draft, _borrow: HeapBorrow::on(heap) })))?;
        *address = start.as_ptr();
        Ok(())
    })
}

/// Copies bytes to `offset`: all of them, or none. They must not lie in the draft itself.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_draft_write(
    draft: Option<&mut jitport_draft>,
    offset: usize,
    bytes: *const c_void,
    len: usize,
) -> jitport_status {
    // SAFETY: C1.
    guard(|| Ok(opened(draft)?.write_at(offset, unsafe { array(bytes.cast(), len, "bytes") }?)?))
}

/// Lets this thread write all of the draft through `*writable`, which is the same each time.
/// Shrinking, publishing or freeing the draft ends the write.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_draft_begin_write(
    draft: Option<&mut jitport_draft>,
    writable: Option<&mut *mut c_void>,
) -> jitport_status {
    guard(|| {
        let writable = output(writable, "writable")?;
        // SAFETY: `HeapBorrow` keeps the heap until the draft is dropped, so no leak outlives it.
        *writable = unsafe { opened(draft)?.begin_write() }?.cast();
        Ok(())
    })
}

/// Ends the open write, if there is one.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_draft_end_write(draft: Option<&mut jitport_draft>) -> jitport_status {
    guard(|| opened(draft).map(Draft::end_write))
}

/// Keeps the first `len` bytes, and gives the rest back to the heap.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_draft_shrink(
    draft: Option<&mut jitport_draft>,
    len: usize,
) -> jitport_status {
    guard(|| Ok(opened(draft)?.shrink(len)?))
}

/// Makes the block fit to be used until `jitport_heap_release`. A failure frees the block. Either
/// way the draft takes no more writes, and is still to be freed.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_draft_publish(draft: Option<&mut jitport_draft>) -> jitport_status {
    guard(|| {
        let open = required(draft, "draft")?.0.take().ok_or_else(published)?;
        open.draft.publish()?.into_addr();
        Ok(())
    })
}

/// Frees the draft, and its block unless that was published.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_draft_free(draft: *mut jitport_draft) -> jitport_status {
    // SAFETY: C2.
    guard(|| unsafe { free_handle(draft) })
}
