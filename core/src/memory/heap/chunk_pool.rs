//! The chunk pool: the chunks that no arena owns, in bitmaps that are searched first-fit.
//!
//! ```text
//!           commit            take
//!  vacant ---------> spare ---------> owned by an arena
//!         <---------       <---------
//!          decommit           give
//! ```
//!
//! A vacant chunk is only address space. A spare one is committed for one section. A few of those
//! are kept, so that a heap that grows and shrinks a little makes no system calls.

use super::chunk_set::{ChunkSet, find_run};
use super::copy_on_write::CowCounts;
use super::geometry::{Alignment, LARGE_PAGE, Run};
use super::{Common, HeapError, Section};
use crate::platform::{HeapPlatform, PlatformError};

/// However small a section is, it may keep this many spare chunks.
const FEW_SPARES: usize = 2;

/// An arena preallocates at most the length of the range divided by this.
const PREALLOCATION_DIVISOR: usize = 512;

pub(super) struct ChunkPool<P: HeapPlatform> {
    vacant: ChunkSet<P>,
    spare: [ChunkSet<P>; Section::ALL.len()],
    /// Spare or owned, by section.
    pub(super) committed: [ChunkSet<P>; Section::ALL.len()],
    /// In bytes.
    budget: usize,
    /// The shared memory behind every chunk with two views that is not copy-on-write. It is made
    /// when first needed.
    pub(super) file: Option<P::File>,
    pub(super) cow_counts: CowCounts,
}

impl<P: HeapPlatform> ChunkPool<P> {
    pub(super) fn new(common: &Common<P>, budget: usize) -> Result<Self, PlatformError> {
        let chunks = common.geometry.chunks;
        let set = || ChunkSet::empty(common.backing.platform(), chunks);
        let (mut vacant, spare, committed) =
            (set()?, [set()?, set()?, set()?], [set()?, set()?, set()?]);
        vacant.insert(0..chunks);
        Ok(Self { vacant, spare, committed, budget, file: None, cow_counts: CowCounts::default() })
    }

    /// Finds out now, while another strategy can still be chosen, whether the host allows this one.
    pub(super) fn probe(&mut self, common: &Common<P>) -> Result<(), PlatformError> {
        self.commit(common, Section::Code, 0..1)?;
        self.trim(common);
        Ok(())
    }

    /// Takes enough chunks for a block of `len` bytes, the first of them aligned.
    pub(super) fn take(
        &mut self,
        common: &Common<P>,
        section: Section,
        len: usize,
        alignment: Alignment,
    ) -> Result<Run, HeapError> {
        match self.try_take(common, section, len, alignment) {
            // Spare chunks may be in the way, or hold the memory that is missing.
            Err(_) if self.trim(common) => self.try_take(common, section, len, alignment),
            outcome => outcome,
        }
    }

    /// Takes spare chunks that follow `run`, but too few to leave a large gap in the range.
    pub(super) fn take_after(&mut self, common: &Common<P>, section: Section, run: &Run) -> Run {
        let (spare, chunks) = (&mut self.spare[section as usize], common.geometry.chunks);
        let following = (run.end..chunks).take(chunks / PREALLOCATION_DIVISOR);
        let after = run.end..run.end + following.take_while(|&chunk| spare.contains(chunk)).count();
        spare.remove(after.clone());
        after
    }

    /// Takes back chunks that hold no block or tag, and that no core has run since the last
    /// barrier.
    pub(super) fn give(&mut self, common: &Common<P>, section: Section, run: Run) {
        self.spare[section as usize].insert(run);
        let most = common.geometry.chunk_at(LARGE_PAGE).max(FEW_SPARES);
        self.limit_spares(common, section, self.owned(section).clamp(FEW_SPARES, most));
    }

    /// Decommits every spare chunk, and tells whether there was one.
    pub(super) fn trim(&mut self, common: &Common<P>) -> bool {
        let any = self.spare.iter().any(|spare| spare.len() > 0);
        Section::ALL.into_iter().for_each(|section| self.limit_spares(common, section, 0));
        any
    }

    /// The error for a block of `len` bytes that finds no room.
    fn no_room(&self, common: &Common<P>, len: usize) -> HeapError {
        if len.div_ceil(common.geometry.chunk_len()) > self.allowance(common) {
            HeapError::OverBudget { len, chunk: common.geometry.chunk_len(), budget: self.budget }
        } else {
            HeapError::OutOfReach { len, range: common.geometry.len() }
        }
    }

    fn try_take(
        &mut self,
        common: &Common<P>,
        section: Section,
        len: usize,
        alignment: Alignment,
    ) -> Result<Run, HeapError> {
        let geometry = common.geometry;
        let (count, alignment) =
            (len.div_ceil(geometry.chunk_len()), alignment.in_units_of(geometry.chunk_len()));
        let (spare, vacant) = (&self.spare[section as usize], &self.vacant);
        let find = |word: &dyn Fn(usize) -> usize| {
            let from = |start| find_run(word, start..geometry.chunks, count, alignment);
            from(geometry.search_start(section)).or_else(|| from(0))
        };
        let run = (spare.len() >= count)
            .then(|| find(&|index| spare.word(index)))
            .flatten()
            .or_else(|| find(&|index| spare.word(index) | vacant.word(index)))
            .filter(|run| {
                run.clone().filter(|&n| vacant.contains(n)).count() <= self.allowance(common)
            })
            .ok_or_else(|| self.no_room(common, len))?;

        while let Some(missing) = self.vacant.first_run(run.clone()) {
            let ample = self.extended(common, section, &missing);
            match self.commit(common, section, ample.clone()) {
                Err(_) if ample != missing => self.commit(common, section, missing),
                outcome => outcome,
            }?;
        }
        self.spare[section as usize].remove(run.clone());
        Ok(run)
    }

    /// `run` with the vacant chunks after it that are worth committing in the same calls: enough to
    /// double the section, and no further than the end of a large page.
    fn extended(&self, common: &Common<P>, section: Section, run: &Run) -> Run {
        let large = common.geometry.chunk_at(LARGE_PAGE).max(1);
        let end = (run.start + self.owned(section))
            .max(run.end)
            .min(run.end.next_multiple_of(large))
            .min(run.start.saturating_add(self.allowance(common)))
            .min(common.geometry.chunks);
        self.vacant.first_run(run.start..end).expect("the run is vacant, and within budget")
    }

    fn commit(
        &mut self,
        common: &Common<P>,
        section: Section,
        run: Run,
    ) -> Result<(), PlatformError> {
        let (platform, extent) = (common.backing.platform(), common.geometry.extent_of(&run));
        let tags = common.table.pages_only_for(&run, |chunk| self.vacant.contains(chunk));
        // SAFETY: the chunks are vacant, so nothing uses them or these tags. No other process
        // maps `file`, since a fork makes us drop it.
        unsafe {
            tags.map_or(Ok(()), |tags| platform.commit(tags))?;
            if section == Section::Code && (run.start == 0 || self.vacant.contains(run.start - 1)) {
                common.backing.make_prefix_readable(&extent)?;
            }
            common.backing.commit(&mut self.file, section, extent)?;
        }
        self.vacant.remove(run.clone());
        self.spare[section as usize].insert(run.clone());
        self.committed[section as usize].insert(run);
        Ok(())
    }

    /// Decommits spare chunks of `section`, from the top, until at most `most` are left.
    fn limit_spares(&mut self, common: &Common<P>, section: Section, most: usize) {
        let index = section as usize;
        let excess = self.spare[index].len().saturating_sub(most);
        while let Some(run) =
            self.spare[index].last_run(self.spare[index].len().saturating_sub(most))
        {
            // The memory of a copy-on-write chunk may be in use in another process, and must stay.
            let (run, is_marked) = common.cow.last_alike(run);
            self.spare[index].remove(run.clone());
            self.committed[index].remove(run.clone());
            self.vacant.insert(run.clone());
            let extent = common.geometry.extent_of(&run);
            let tags = common.table.pages_only_for(&run, |chunk| self.vacant.contains(chunk));
            // SAFETY: spare chunks hold no block and no tag. Those not marked lie in
            // `file`, which no other process maps. Tags that are not discarded stay blank.
            unsafe {
                common.backing.decommit(self.file.as_mut().filter(|_| !is_marked), section, extent);
                let _ = tags.map(|tags| common.backing.platform().discard(tags));
            }
            self.cow_counts.unmark(&common.cow, run);
        }
        self.sweep(common, excess);
    }

    fn owned(&self, section: Section) -> usize {
        self.committed[section as usize].len() - self.spare[section as usize].len()
    }

    /// How many more chunks the budget allows.
    fn allowance(&self, common: &Common<P>) -> usize {
        common.geometry.chunk_at(self.budget) - (common.geometry.chunks - self.vacant.len())
    }
}
