//! One block, from its allocation to its freeing. Everything here runs inside [`Heap::enter`].
//!
//! ```text
//!  allocate ---> write, shrink ---> seal ---> free               (by its handle)
//!                      |              '---> claim ---> free      (by its address)
//!                      '---> abandon
//! ```
//!
//! The steps of publishing are inlined, so that the choices that depend on the section fold away.

use super::arena::Request;
use super::chunk_table::ArenaId;
use super::geometry::{Alignment, Extent, GRANULE};
use super::shards::{owner_of, section_of};
use super::{Heap, HeapError, Section};
use crate::platform::{HeapPlatform, Lock, PlatformError};

/// A byte that traps when repeated: `int3`, Thumb's `udf`, or the zeros that AArch64 and RISC-V
/// keep undefined.
pub(super) const TRAP: u8 = cfg_select! {
    any(target_arch = "x86", target_arch = "x86_64") => 0xcc,
    target_arch = "arm" => 0xde,
    _ => 0,
};

/// A block that is being written or freed. Only the holder of this value may write to it, so the
/// original of a clone is never used again.
#[derive(Clone)]
pub(super) struct RawDraft {
    owner: ArenaId,
    section: Section,
    start: usize,
    len: usize,
    /// `len` in whole units of the section.
    padded_len: usize,
    /// No byte beyond this many has been written.
    written: usize,
}

impl RawDraft {
    #[inline]
    pub(super) fn extent(&self) -> Extent {
        self.start..self.start + self.len
    }

    /// The bytes that it takes up, with its padding.
    #[inline]
    fn footprint(&self) -> Extent {
        self.start..self.start + self.padded_len
    }

    #[inline]
    pub(super) fn section(&self) -> Section {
        self.section
    }

    /// Notes that any of its bytes may be written by someone else.
    pub(super) fn note_all_written(&mut self) {
        self.written = self.len;
    }
}

/// A published block. It is small because users keep millions.
#[derive(Clone, Copy)]
pub(super) struct RawBlock {
    start: u32,
    len: u32,
}

impl RawBlock {
    pub(super) fn new(extent: &Extent) -> Self {
        Self { start: extent.start as u32, len: extent.len() as u32 }
    }

    pub(super) fn extent(self) -> Extent {
        self.start as usize..self.start as usize + self.len as usize
    }
}

impl<P: HeapPlatform> Heap<P> {
    #[inline(always)]
    pub(super) fn allocate(
        &self,
        shard: usize,
        section: Section,
        len: usize,
        align: usize,
    ) -> Result<RawDraft, HeapError> {
        let request = self.request(section, len, align)?;
        let owner = owner_of(shard, section);
        let (owner, start) = self.set_aside(owner, request)?;
        let raw =
            RawDraft { owner, section, start, len, padded_len: request.footprint, written: 0 };
        self.initialize(&raw).inspect_err(|_| self.abandon(raw.clone()))?;
        Ok(raw)
    }

    #[inline(always)]
    pub(super) fn write(
        &self,
        raw: &mut RawDraft,
        offset: usize,
        bytes: &[u8],
    ) -> Result<(), PlatformError> {
        let end = offset + bytes.len();
        // SAFETY: `store` lends room for `bytes`, and they are no part of this draft.
        self.store(raw, offset..end, |to| unsafe {
            to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        })?;
        raw.written = raw.written.max(end);
        Ok(())
    }

    pub(super) fn shrink(&self, raw: &mut RawDraft, len: usize) -> Result<(), PlatformError> {
        self.erase_from(raw, len)?;
        let padded_len = round_up(len, self.common.backing.unit(raw.section));
        let shrunk = RawDraft { len, padded_len, written: raw.written.min(len), ..*raw };
        let tail = shrunk.footprint().end..raw.footprint().end;
        if !tail.is_empty() {
            // SAFETY: the tail is whole units of the block, which no longer counts it.
            unsafe { self.common.backing.close(raw.section, &tail) };
        }
        self.with_arena(raw.owner, |arena| arena.shrink(tail, raw.len - len));
        *raw = shrunk;
        Ok(())
    }

    /// Publishes the block, or frees it.
    #[inline(always)]
    pub(super) fn seal(&self, raw: RawDraft) -> Result<RawBlock, PlatformError> {
        let footprint = raw.footprint();
        // SAFETY: the block is ours to write, and `raw` is not used again.
        if let Err(error) = unsafe { self.common.backing.seal(raw.section, &footprint) } {
            self.abandon_half_sealed(raw);
            return Err(error);
        }
        self.common.did_write_alias(&footprint);
        // SAFETY: `raw` makes the block ours.
        unsafe { self.common.table.mark_live(raw.start, raw.len) };
        Ok(RawBlock::new(&raw.extent()))
    }

    #[cold]
    fn abandon_half_sealed(&self, raw: RawDraft) {
        self.erase_sealed(&raw);
        self.abandon(RawDraft { written: 0, ..raw });
    }

    #[inline(never)]
    pub(super) fn abandon(&self, raw: RawDraft) {
        // Traps only help to catch stale calls, so freeing goes on without them.
        let _ = self.erase_from(&raw, 0);
        let footprint = raw.footprint();
        // SAFETY: the block is ours to write, and `raw` is not used again.
        unsafe { self.common.backing.close(raw.section, &footprint) };
        self.with_arena(raw.owner, |arena| arena.free(footprint, raw.len));
    }

    /// Takes the right to free the published block at `start`. Of several callers, one gets it.
    pub(super) fn claim(&self, start: usize) -> Option<RawBlock> {
        let owner = self.common.table.owner_at(start)?;
        // Both the tag and the code are likely to miss the cache. Without a prefetch the misses
        // would be serial, since filling the code with traps needs the length from the tag.
        self.common.table.prefetch(start);
        if section_of(owner) == Section::Code {
            self.common.backing.prefetch(start);
        }
        let len = self.with_arena(owner, |arena| arena.claim(start))?;
        Some(RawBlock { start: start as u32, len: len as u32 })
    }

    /// # Safety
    ///
    /// The caller has the right to free `block`, and nothing uses it any more.
    pub(super) unsafe fn free(&self, block: RawBlock) {
        let Extent { start, end } = block.extent();
        let owner = self.common.table.owner_at(start).expect("a chunk with a block is owned");
        let (section, len) = (section_of(owner), end - start);
        let padded_len = round_up(len, self.common.backing.unit(section));
        let raw = RawDraft { owner, section, start, len, padded_len, written: len };
        // The tag is likely to miss the cache, so it is fetched while the traps are written.
        self.common.table.prefetch(start);
        self.forget_writes(start);
        if self.is_reserved(&raw.extent()) {
            // SAFETY: the caller's promise.
            return unsafe { self.free_reserved(owner, &raw.extent()) };
        }
        let footprint = raw.footprint();
        self.erase_sealed(&raw);
        // SAFETY: the caller's promise.
        unsafe {
            self.common.backing.close(raw.section, &footprint);
            self.common.table.unmark_live(start);
        }
        self.with_arena(owner, |arena| {
            if raw.section.is_code() && self.platform().fetch_is_coherent() {
                arena.free_after_barrier(footprint, raw.len);
            } else {
                arena.free(footprint, raw.len);
            }
        });
    }

    #[inline(always)]
    pub(super) fn request(
        &self,
        section: Section,
        len: usize,
        align: usize,
    ) -> Result<Request, HeapError> {
        if !align.is_power_of_two() {
            return Err(HeapError::BadAlignment(align));
        }
        let (unit, range) = (self.common.backing.unit(section), self.range());
        // A tag holds 31 bits of length.
        if len > range.len().min(i32::MAX as usize) {
            return Err(HeapError::OutOfReach { len, range: range.len() });
        }
        let alignment = Alignment { unit: align.max(unit), origin: range.start().get() as usize };
        Ok(Request { len, footprint: round_up(len, unit), alignment, slack: alignment.unit - unit })
    }

    /// Replaces with traps what was written of code from `offset` on.
    fn erase_from(&self, raw: &RawDraft, offset: usize) -> Result<(), PlatformError> {
        if raw.section.is_code() { self.fill(raw, offset..raw.written, TRAP) } else { Ok(()) }
    }

    /// Opens a new block, and gives it the contents that its section starts with.
    #[inline(always)]
    fn initialize(&self, raw: &RawDraft) -> Result<(), PlatformError> {
        // SAFETY: the block is new.
        unsafe { self.common.backing.open(raw.section, &raw.footprint()) }?;
        match raw.section {
            Section::Code if self.common.is_untrapped(&raw.footprint()) => {
                self.fill(raw, 0..round_up(raw.len, GRANULE), TRAP)
            }
            Section::Code | Section::CodeInPlace | Section::ReadOnlyInPlace => Ok(()),
            Section::ReadOnly | Section::Writable => self.fill(raw, 0..raw.len, 0),
        }
    }

    /// Replaces sealed code with traps, if the platform allows: freeing cannot fail.
    #[inline(always)]
    fn erase_sealed(&self, raw: &RawDraft) {
        let footprint = raw.footprint();
        if raw.section == Section::Code && self.common.is_marked(&footprint) {
            // Traps are not worth a copy of the chunks.
            self.common.cow.untrapped.insert(self.common.geometry.touched_by(&footprint));
        } else if raw.section.is_code() {
            // SAFETY: `raw` makes the block ours.
            let unsealed = unsafe { self.common.backing.unseal(raw.section, &footprint) };
            // Whole cache lines are quicker to fill than parts.
            let _ = unsealed.and_then(|()| self.fill(raw, 0..round_up(raw.len, GRANULE), TRAP));
        }
    }

    #[inline]
    fn fill(&self, raw: &RawDraft, offsets: Extent, byte: u8) -> Result<(), PlatformError> {
        let len = offsets.len();
        // SAFETY: `store` lends room for that many bytes.
        self.store(raw, offsets, |to| unsafe { to.write_bytes(byte, len) })
    }

    /// Lends `store` a pointer through which to write these bytes of an unsealed block.
    #[inline(always)]
    fn store(
        &self,
        raw: &RawDraft,
        offsets: Extent,
        store: impl FnOnce(*mut u8),
    ) -> Result<(), PlatformError> {
        if offsets.is_empty() {
            return Ok(());
        }
        assert!(offsets.end <= raw.padded_len);
        let bytes = raw.start + offsets.start..raw.start + offsets.end;
        self.prepare_store(raw.section, &bytes)?;
        // SAFETY: `raw` makes the block ours, and no fork can share it again inside `enter`.
        unsafe { self.common.backing.store(raw.section, &bytes, store) };
        Ok(())
    }

    /// Must come before any write to `bytes`.
    #[inline(always)]
    pub(super) fn prepare_store(
        &self,
        section: Section,
        bytes: &Extent,
    ) -> Result<(), PlatformError> {
        if self.common.backing.is_in_file(section) {
            if self.common.is_marked(bytes) {
                self.unshare(bytes)?;
            }
            self.common.will_write_alias(bytes);
        }
        Ok(())
    }

    #[cold]
    fn unshare(&self, bytes: &Extent) -> Result<(), PlatformError> {
        self.pool.with(|pool| pool.unshare(&self.common, self.common.geometry.touched_by(bytes)))
    }
}

/// `len` in whole units, which are a power of two. Even an empty block has an address of its own.
#[inline]
fn round_up(len: usize, unit: usize) -> usize {
    debug_assert!(unit.is_power_of_two() && unit >= GRANULE);
    (len.saturating_sub(1) | (unit - 1)) + 1
}
