//! The heap that holds the controller's code and data.

use std::collections::BTreeMap;
use std::sync::{Mutex, OnceLock};

use jitport_core::connection::sps::Seq;
use jitport_core::platform::{Addr, Span};

use super::protocol::{HEAP_SIZE, SECTIONS, len_with_traps};
use crate::heap::{CodeHeap, Draft, HeapError, HeapOptions, Section};
use crate::os::lock;
use crate::traps::Code;

/// It is made by the first allocation, so that other controllers do not pay for it.
static HEAP: OnceLock<CodeHeap> = OnceLock::new();

/// The blocks that the controller is linking against.
static DRAFTS: Mutex<BTreeMap<Addr, (Section, Draft<'static>)>> = Mutex::new(BTreeMap::new());

#[derive(Debug, thiserror::Error)]
pub(super) enum BlockError {
    #[error("the executor's heap: {0}")]
    Heap(#[from] HeapError),
    #[error("there is no section {0}")]
    NoSection(u8),
    #[error("{0} is not an allocated block")]
    NoBlock(Addr),
}

/// Whether the controller has allocated anything.
pub(in crate::executor) fn is_in_use() -> bool {
    HEAP.get().is_some()
}

fn heap() -> Result<&'static CodeHeap, HeapError> {
    if let Some(heap) = HEAP.get() {
        return Ok(heap);
    }
    let heap = CodeHeap::with_options(HeapOptions::new().size(HEAP_SIZE))?;
    Ok(HEAP.get_or_init(|| heap))
}

fn size(value: u64) -> usize {
    usize::try_from(value).unwrap_or(usize::MAX)
}

pub(super) fn allocate(requests: Seq<'_, (u8, u64, u64)>) -> Result<Vec<Addr>, BlockError> {
    let heap = heap()?;
    let draft = |(number, len, align): (u8, u64, u64)| {
        let section = *SECTIONS.get(usize::from(number)).ok_or(BlockError::NoSection(number))?;
        let draft = heap.draft_aligned(section, size(len), size(align))?;
        Ok((draft.addr(), (section, draft)))
    };
    let drafts: Vec<_> = requests.map(draft).collect::<Result<_, BlockError>>()?;
    let addrs = drafts.iter().map(|(addr, _)| *addr).collect();
    lock(&DRAFTS).extend(drafts);
    Ok(addrs)
}

/// After a failure every block is still allocated, published or not, for the controller to free.
pub(super) fn publish(blocks: Seq<'_, (Addr, u64, &[u8], Seq<'_, u32>)>) -> Result<(), BlockError> {
    for (addr, len, bytes, traps) in blocks {
        let (section, mut draft) = lock(&DRAFTS).remove(&addr).ok_or(BlockError::NoBlock(addr))?;
        let mut trailer = Vec::new();
        let mut len = size(len);
        if section == Section::Code {
            let count = traps.len();
            trailer.extend(traps.chain([count as u32]).flat_map(u32::to_ne_bytes));
            len = len_with_traps(len, count);
        }
        let filled = draft.shrink(len).and_then(|()| draft.write_at(0, bytes));
        if let Err(error) = filled.and_then(|()| draft.write_at(len - trailer.len(), &trailer)) {
            lock(&DRAFTS).insert(addr, (section, draft));
            return Err(error.into());
        }
        // A failure here frees the block, and the controller would then free whatever came next there.
        // Only a refusal to synchronise the cores or to protect a page leads here.
        let block = draft.publish().unwrap_or_else(|error| {
            crate::diagnostics::print(format_args!("cannot publish code: {error}"));
            std::process::abort()
        });
        block.into_addr();
    }
    Ok(())
}

pub(super) fn free(blocks: Seq<'_, Addr>) -> Result<(), BlockError> {
    let heap = heap()?;
    for addr in blocks {
        let draft = lock(&DRAFTS).remove(&addr);
        if draft.is_none() {
            // SAFETY: no block has a handle, and the controller is trusted to free what is unused.
            unsafe { heap.release(addr) }?;
        }
    }
    Ok(())
}

/// The block of code that holds `addr`. Async-signal-safe.
pub(in crate::executor) fn code_block_at(addr: Addr) -> Option<Span> {
    let found = HEAP.get()?.find(addr)?;
    (found.section == Section::Code).then_some(found.span)
}

/// The code on the heap. It may fault only where its compiler said so.
pub(super) struct HeapCode;

// SAFETY: `find` is async-signal-safe, and the rest only reads.
unsafe impl Code for HeapCode {
    fn contains(&self, pc: Addr) -> bool {
        code_block_at(pc).is_some()
    }

    fn may_trap(&self, pc: Addr) -> bool {
        code_block_at(pc).is_some_and(|block| {
            // SAFETY: `publish` has ended the block with that many aligned offsets and their count.
            // This thread is running it, so it is not freed.
            let traps = unsafe {
                let count = block.end().as_ptr::<u32>().sub(1);
                std::slice::from_raw_parts(count.sub(*count as usize), *count as usize)
            };
            traps.binary_search(&((pc.get() - block.start().get()) as u32)).is_ok()
        })
    }

    fn function_at(&self, pc: Addr) -> Option<Span> {
        code_block_at(pc)
    }
}
