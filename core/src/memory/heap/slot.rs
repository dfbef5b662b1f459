//! The life of one block. Everything here runs inside [`Heap::enter`].
//!
//! ```text
//!  allocate ---> write, shrink ---> seal ---> free
//!                      |              '---> claim ---> free
//!                      '---> abandon
//! ```

use super::arena::{Request, owner_of, section_of};
use super::geometry::{Alignment, Extent, GRANULE};
use super::ledger::Owner;
use super::{Heap, HeapError, Section};
use crate::platform::{HeapPlatform, Lock, PlatformError};

/// A byte that traps when repeated: `int3`, Thumb's `udf`, or the zeros that AArch64 and RISC-V
/// keep undefined.
pub(super) const TRAP: u8 = cfg_select! {
    any(target_arch = "x86", target_arch = "x86_64") => 0xcc,
    target_arch = "arm" => 0xde,
    _ => 0,
};

/// The sole right to write a block that is not published (H3). A clone only ever replaces it.
#[derive(Clone)]
pub(super) struct Slot {
    owner: Owner,
    start: usize,
    len: usize,
    /// No byte beyond this many has been written.
    written: usize,
}

impl Slot {
    pub(super) fn extent(&self) -> Extent {
        self.start..self.start + self.len
    }

    fn section(&self) -> Section {
        section_of(self.owner)
    }
}

/// A published block. It is small because users keep millions.
#[derive(Clone, Copy)]
pub(super) struct Live {
    start: u32,
    len: u32,
}

impl Live {
    pub(super) fn extent(self) -> Extent {
        self.start as usize..self.start as usize + self.len as usize
    }
}

impl<P: HeapPlatform> Heap<P> {
    pub(super) fn allocate(
        &self,
        lane: usize,
        section: Section,
        len: usize,
        align: usize,
    ) -> Result<Slot, HeapError> {
        let request = self.request(section, len, align)?;
        let owner = owner_of(lane, section);
        let (owner, start) = match self.with_arena(owner, |arena| arena.allocate(request)) {
            Ok(start) => (owner, start),
            Err(error) => self.allocate_anywhere(section, request, error)?,
        };
        let slot = Slot { owner, start, len, written: 0 };
        // SAFETY: the block is new (H3).
        let opened = unsafe { self.ground.backing.open(section, &self.footprint(&slot)) };
        let ready = opened.and_then(|()| match section {
            Section::Code => Ok(()),
            Section::ReadOnly | Section::Writable => self.fill(&slot, 0..len, 0),
        });
        ready.inspect_err(|_| self.abandon(slot.clone()))?;
        Ok(slot)
    }

    pub(super) fn write(
        &self,
        slot: &mut Slot,
        offset: usize,
        bytes: &[u8],
    ) -> Result<(), PlatformError> {
        let end = offset + bytes.len();
        // SAFETY: `store` lends room for `bytes`, and no slice is ever lent of a draft.
        self.store(slot, offset..end, |to| unsafe {
            to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        })?;
        slot.written = slot.written.max(end);
        Ok(())
    }

    pub(super) fn shrink(&self, slot: &mut Slot, len: usize) -> Result<(), PlatformError> {
        self.erase_from(slot, len)?;
        let shrunk = Slot { len, written: slot.written.min(len), ..*slot };
        let tail = self.footprint(&shrunk).end..self.footprint(slot).end;
        if !tail.is_empty() {
            // SAFETY: the tail is whole units of the block (H3), which no longer counts it.
            unsafe { self.ground.backing.close(slot.section(), &tail) };
        }
        self.with_arena(slot.owner, |arena| arena.shrink(tail, slot.len - len));
        *slot = shrunk;
        Ok(())
    }

    /// Publishes the block, or frees it.
    #[inline]
    pub(super) fn seal(&self, slot: Slot) -> Result<Live, PlatformError> {
        let footprint = self.footprint(&slot);
        // SAFETY: the slot is the right to the block (H3), and it ends here.
        if let Err(error) = unsafe { self.ground.backing.seal(slot.section(), &footprint) } {
            self.erase_sealed(&slot);
            self.abandon(Slot { written: 0, ..slot });
            return Err(error);
        }
        // SAFETY: the block is the slot's (H3).
        unsafe { self.ground.ledger.mark_live(slot.start, slot.len) };
        Ok(Live { start: slot.start as u32, len: slot.len as u32 })
    }

    pub(super) fn abandon(&self, slot: Slot) {
        // Traps are a courtesy, and freeing cannot fail for want of them.
        let _ = self.erase_from(&slot, 0);
        let footprint = self.footprint(&slot);
        // SAFETY: the slot is the right to the block (H3), and it ends here.
        unsafe { self.ground.backing.close(slot.section(), &footprint) };
        self.with_arena(slot.owner, |arena| arena.free(footprint, slot.len));
    }

    /// Takes the right to free the published block at `start`. Of several callers, one gets it.
    pub(super) fn claim(&self, start: usize) -> Option<Live> {
        let owner = self.ground.ledger.owner_at(start)?;
        // Neither is likely to be in the cache, and the traps must wait for the length in the tag.
        self.ground.ledger.prefetch(start);
        if section_of(owner) == Section::Code {
            self.ground.backing.prefetch(start);
        }
        let len = self.with_arena(owner, |arena| arena.claim(start))?;
        Some(Live { start: start as u32, len: len as u32 })
    }

    /// # Safety
    ///
    /// The caller has the right to free `block` (H3), and nothing uses it any more.
    pub(super) unsafe fn free(&self, block: Live) {
        let Extent { start, end } = block.extent();
        let owner = self.ground.ledger.owner_at(start).expect("a chunk with a block is owned");
        let slot = Slot { owner, start, len: end - start, written: end - start };
        let footprint = self.footprint(&slot);
        self.erase_sealed(&slot);
        // SAFETY: the caller's promise.
        unsafe { self.ground.backing.close(slot.section(), &footprint) };
        self.with_arena(owner, |arena| {
            if slot.section() == Section::Code && self.platform().fetch_is_coherent() {
                arena.free_after_barrier(footprint, slot.len);
            } else {
                arena.free(footprint, slot.len);
            }
        });
    }

    fn request(&self, section: Section, len: usize, align: usize) -> Result<Request, HeapError> {
        if !align.is_power_of_two() {
            return Err(HeapError::BadAlignment(align));
        }
        let (unit, range) = (self.ground.backing.unit(section), self.range());
        // A tag holds 31 bits of length.
        if len > range.len().min(i32::MAX as usize) {
            return Err(HeapError::OutOfReach { len, range: range.len() });
        }
        let alignment = Alignment { unit: align.max(unit), origin: range.start().get() as usize };
        Ok(Request { len, footprint: round_up(len, unit), alignment, slack: alignment.unit - unit })
    }

    /// The last resort: what arenas hold back, and then the holes of every lane.
    #[cold]
    fn allocate_anywhere(
        &self,
        section: Section,
        request: Request,
        error: HeapError,
    ) -> Result<(Owner, usize), HeapError> {
        let barrier = self.let_go();
        (0..P::LANES)
            .map(|lane| owner_of(lane, section))
            .find_map(|owner| {
                Some((owner, self.with_arena(owner, |arena| arena.allocate(request)).ok()?))
            })
            .ok_or_else(|| barrier.err().map_or(error, HeapError::from))
    }

    fn footprint(&self, slot: &Slot) -> Extent {
        slot.start..slot.start + round_up(slot.len, self.ground.backing.unit(slot.section()))
    }

    /// Replaces with traps what was written of code from `offset` on.
    fn erase_from(&self, slot: &Slot, offset: usize) -> Result<(), PlatformError> {
        match slot.section() {
            Section::Code => self.fill(slot, offset..slot.written, TRAP),
            Section::ReadOnly | Section::Writable => Ok(()),
        }
    }

    /// Replaces sealed code with traps, if the platform allows: freeing cannot fail.
    #[inline]
    fn erase_sealed(&self, slot: &Slot) {
        if slot.section() == Section::Code {
            // SAFETY: the slot is the right to the block (H3).
            let unsealed =
                unsafe { self.ground.backing.unseal(Section::Code, &self.footprint(slot)) };
            // Whole cache lines are quicker to fill than parts.
            let _ = unsealed.and_then(|()| self.fill(slot, 0..round_up(slot.len, GRANULE), TRAP));
        }
    }

    #[inline]
    fn fill(&self, slot: &Slot, offsets: Extent, byte: u8) -> Result<(), PlatformError> {
        let len = offsets.len();
        // SAFETY: `store` lends room for that many bytes.
        self.store(slot, offsets, |to| unsafe { to.write_bytes(byte, len) })
    }

    /// Lends `store` a pointer through which to write these bytes of an unsealed block.
    #[inline]
    fn store(
        &self,
        slot: &Slot,
        offsets: Extent,
        store: impl FnOnce(*mut u8),
    ) -> Result<(), PlatformError> {
        if offsets.is_empty() {
            return Ok(());
        }
        assert!(offsets.end <= round_up(slot.len, GRANULE));
        let bytes = slot.start + offsets.start..slot.start + offsets.end;
        self.thaw(&bytes)?;
        // SAFETY: the slot is the right to the block (H3), and nothing freezes inside `enter` (H4).
        unsafe { self.ground.backing.store(slot.section(), &bytes, store) };
        Ok(())
    }

    /// Makes sure that no other process shares `bytes`.
    #[inline]
    pub(super) fn thaw(&self, bytes: &Extent) -> Result<(), PlatformError> {
        let run = self.ground.geometry.touched_by(bytes);
        if self.ground.frozen.any_of(run.clone()) {
            self.supply.with(|supply| supply.thaw(&self.ground, run))?;
        }
        Ok(())
    }
}

/// `len` in whole units, which are a power of two. Even an empty block has an address of its own.
#[inline]
fn round_up(len: usize, unit: usize) -> usize {
    debug_assert!(unit.is_power_of_two() && unit >= GRANULE);
    (len.saturating_sub(1) | (unit - 1)) + 1
}
