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

use super::chunk_set::{ChunkSet, find_run, first_run};
use super::copy_on_write::CowCounts;
use super::geometry::{Alignment, Geometry, LONGEST_SMALL_STEP, Run};
use super::reserve::Reserved;
use super::{Common, HeapError, HeapOptions, Section};
use crate::platform::{HeapPlatform, PlatformError};

/// However small a section is, it may keep this many spare chunks.
const FEW_SPARES: usize = 2;

/// A small section grows by its length divided by this.
const GROWTH_DIVISOR: usize = 4;

/// An arena preallocates at most the length of the range divided by this.
const PREALLOCATION_DIVISOR: usize = 512;

pub(super) struct ChunkPool<P: HeapPlatform> {
    pub(super) spare: [ChunkSet<P>; Section::ALL.len()],
    /// Spare or owned, by section.
    pub(super) committed: [ChunkSet<P>; Section::ALL.len()],
    pub(super) reserved: Reserved<P>,
    /// In bytes.
    budget: usize,
    /// How many chunks a section owns before it grows by large pages.
    small_limit: usize,
    /// The shared memory behind every chunk with two views that is not copy-on-write. It is made
    /// when first needed.
    pub(super) file: Option<P::File>,
    pub(super) cow_counts: CowCounts,
}

impl<P: HeapPlatform> ChunkPool<P> {
    pub(super) fn new(common: &Common<P>, options: HeapOptions) -> Result<Self, PlatformError> {
        let sets = || Section::ALL.map(|_| ChunkSet::empty(common.backing.platform()));
        let (spare, committed, cow_counts) = (sets(), sets(), CowCounts::default());
        let reserved = Reserved::none(common.backing.platform());
        let (budget, small_limit) =
            (options.budget, common.geometry.chunk_at(options.huge_pages_from));
        Ok(Self { spare, committed, reserved, budget, small_limit, file: None, cow_counts })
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
        self.drop_marked_spares(common, section);
        match self.try_take(common, section, len, alignment) {
            // Spare chunks may be in the way, or hold the memory that is missing.
            Err(_) if self.trim(common) => self.try_take(common, section, len, alignment),
            outcome => outcome,
        }
    }

    /// Commits spare chunks for `len` bytes of blocks, and the usual growth on top, in one step. If
    /// that comes to the section's first large page, the host can back it with one. Beyond that page
    /// the steps are large anyway.
    pub(super) fn commit_ahead(&mut self, common: &Common<P>, section: Section, len: usize) {
        let geometry = common.geometry;
        let rest = geometry.large_page().saturating_sub(self.owned(section)) * geometry.chunk_len();
        let len = len.saturating_add(len / GROWTH_DIVISOR).min(rest);
        // After a refusal the blocks commit what they need, and report any error.
        if len > 0
            && let Ok(run) = self.take(common, section, len, Alignment { unit: 1, origin: 0 })
        {
            self.spare[section as usize].insert(run);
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
        let (index, large) = (section as usize, common.geometry.large_page());
        let most = self.owned(section).clamp(FEW_SPARES, 2 * large);
        if self.spare[index].len() <= most {
            return;
        }
        // Whole large pages go first, since giving back a part of one makes the host split it.
        let (all, aligned) = (0..common.geometry.chunks, Alignment { unit: large, origin: 0 });
        while self.spare[index].len() > most
            && let Some(page) = find_run(|n| self.spare[index].word(n), all.clone(), large, aligned)
        {
            self.decommit(common, section, page);
        }
        // A section that is being emptied should not split the pages that it is about to give whole.
        let may_have_large_pages = self.committed[index].len() >= large;
        if self.spare[index].len() > if may_have_large_pages { 2 * large } else { most } {
            // Enough goes that the next calls are some way off.
            self.limit_spares(
                common,
                section,
                if may_have_large_pages { large } else { FEW_SPARES },
            );
        }
    }

    /// Decommits every spare chunk, and tells whether there was one.
    pub(super) fn trim(&mut self, common: &Common<P>) -> bool {
        let any = self.spare.iter().any(|spare| spare.len() > 0);
        Section::ALL.into_iter().for_each(|section| self.limit_spares(common, section, 0));
        any
    }

    /// Makes spare chunks vacant.
    pub(super) fn decommit(&mut self, common: &Common<P>, section: Section, mut rest: Run) {
        while !rest.is_empty() {
            // The memory of a copy-on-write chunk may be in use in another process, and must stay.
            let (run, is_marked) = common.cow.last_alike(rest.clone());
            rest.end = run.start;
            self.spare[section as usize].remove(run.clone());
            self.committed[section as usize].remove(run.clone());
            let extent = common.geometry.extent_of(&run);
            // SAFETY: spare chunks hold no block and no tag. Those not marked lie in
            // `file`, which no other process maps. Tags that are not discarded stay blank.
            unsafe {
                common.backing.decommit(self.file.as_mut().filter(|_| !is_marked), section, extent);
                common.table.discard_tags(&run, |chunk| self.is_vacant(chunk));
            }
            common.aliases.forget(run.clone());
            common.cow.untrapped.remove(run.clone());
            self.cow_counts.unmark(&common.cow, section, run);
        }
    }

    /// The error for a block of `len` bytes that finds no room.
    pub(super) fn no_room(&self, common: &Common<P>, len: usize) -> HeapError {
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
        let spare = &self.spare[section as usize];
        let find =
            |word: &dyn Fn(usize) -> usize| find_room(geometry, section, len, alignment, word);
        let run = (spare.len() >= len.div_ceil(geometry.chunk_len()))
            .then(|| find(&|index| spare.word(index)))
            .flatten()
            .or_else(|| find(&|index| spare.word(index) | self.vacant_word(index)))
            .filter(|run| {
                run.clone().filter(|&n| self.is_vacant(n)).count() <= self.allowance(common)
            })
            .ok_or_else(|| self.no_room(common, len))?;

        while let Some(missing) = self.first_vacant(run.clone()) {
            let ample = self.extended(common, section, &missing);
            match self.commit(common, section, ample.clone()) {
                Err(_) if ample != missing => self.commit(common, section, missing),
                outcome => outcome,
            }?;
        }
        self.spare[section as usize].remove(run.clone());
        Ok(run)
    }

    /// `run` with the vacant chunks after it that are worth committing in the same calls. A small
    /// section takes a few, and a large one the rest of a large page. After a fork it counts as small
    /// until it has added half of what it inherited, so that replacing code takes small steps.
    fn extended(&self, common: &Common<P>, section: Section, run: &Run) -> Run {
        let (large, inherited) = (common.geometry.large_page(), self.cow_counts.marked(section));
        let own = self.owned(section).saturating_sub(inherited);
        let few = (own / GROWTH_DIVISOR).min(common.geometry.chunk_at(LONGEST_SMALL_STEP));
        let end = (run.start + if own < self.small_limit.max(inherited / 2) { few } else { large })
            .max(run.end)
            .min(run.end.next_multiple_of(large))
            .min(run.start.saturating_add(self.allowance(common)))
            .min(common.geometry.chunks);
        self.first_vacant(run.start..end).expect("the run is vacant, and within budget")
    }

    fn commit(
        &mut self,
        common: &Common<P>,
        section: Section,
        run: Run,
    ) -> Result<(), PlatformError> {
        let extent = common.geometry.extent_of(&run);
        self.spare[section as usize].reserve(run.end)?;
        self.committed[section as usize].reserve(run.end)?;
        // SAFETY: the chunks are vacant, so nothing uses them or these tags. No other process
        // maps `file`, since a fork makes us drop it.
        unsafe {
            common.table.commit_tags(&run, |chunk| self.is_vacant(chunk))?;
            if section.is_code() && (run.start == 0 || self.is_vacant(run.start - 1)) {
                common.backing.make_prefix_readable(&extent)?;
            }
            common.backing.commit(&mut self.file, section, extent)?;
        }
        self.spare[section as usize].insert(run.clone());
        self.committed[section as usize].insert(run);
        Ok(())
    }

    /// Decommits spare chunks of `section`, from the top, until at most `most` are left.
    fn limit_spares(&mut self, common: &Common<P>, section: Section, most: usize) {
        let index = section as usize;
        while let Some(run) =
            self.spare[index].last_run(self.spare[index].len().saturating_sub(most))
        {
            self.decommit(common, section, run);
        }
    }

    pub(super) fn vacant_word(&self, index: usize) -> usize {
        let unreserved = !self.reserved.uncommitted.word(index);
        self.committed.iter().fold(unreserved, |vacant, committed| vacant & !committed.word(index))
    }

    pub(super) fn is_vacant(&self, chunk: usize) -> bool {
        !self.committed.iter().chain([&self.reserved.uncommitted]).any(|set| set.contains(chunk))
    }

    fn first_vacant(&self, within: Run) -> Option<Run> {
        first_run(|index| self.vacant_word(index), within)
    }

    fn owned(&self, section: Section) -> usize {
        self.committed[section as usize].len() - self.spare[section as usize].len()
    }

    /// How many more chunks the budget allows.
    pub(super) fn allowance(&self, common: &Common<P>) -> usize {
        common.geometry.chunk_at(self.budget)
            - self.committed.iter().map(ChunkSet::len).sum::<usize>()
    }
}

/// The first aligned run that holds `len` bytes of `section`, in the bitmap that `word` reads.
pub(super) fn find_room(
    geometry: Geometry,
    section: Section,
    len: usize,
    alignment: Alignment,
    word: &dyn Fn(usize) -> usize,
) -> Option<Run> {
    let (count, alignment) =
        (len.div_ceil(geometry.chunk_len()), alignment.in_units_of(geometry.chunk_len()));
    let from = |start| find_run(word, start..geometry.chunks, count, alignment);
    from(geometry.search_start(section)).or_else(|| from(0))
}
