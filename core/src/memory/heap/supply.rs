//! The chunks that no arena has.
//!
//! ```text
//!          provide            take
//!  vacant ---------> spare ---------> an arena's
//!         <---------       <---------
//!          withdraw           give
//! ```
//!
//! A spare chunk is ready for one section. A few are kept, so that a heap whose size hovers makes
//! no system calls.

use super::chunk_set::{ChunkSet, find_run};
use super::frozen::Inheritance;
use super::geometry::{Alignment, LARGE_PAGE, Run};
use super::{Ground, HeapError, Section};
use crate::platform::{HeapPlatform, PlatformError};

/// However small a section is, it may keep this many spare chunks.
const FEW_SPARES: usize = 2;

/// An arena takes no more than one part in this many of the range ahead of need.
const SHARE_AHEAD: usize = 512;

pub(super) struct Supply<P: HeapPlatform> {
    vacant: ChunkSet<P>,
    spare: [ChunkSet<P>; Section::ALL.len()],
    /// Spare or owned, by section.
    pub(super) provided: [ChunkSet<P>; Section::ALL.len()],
    /// In bytes.
    budget: usize,
    /// Holds every chunk with views that is not frozen. It is made when first needed.
    pub(super) file: Option<P::File>,
    pub(super) inheritance: Inheritance,
}

impl<P: HeapPlatform> Supply<P> {
    pub(super) fn new(ground: &Ground<P>, budget: usize) -> Result<Self, PlatformError> {
        let chunks = ground.geometry.chunks;
        let set = || ChunkSet::empty(ground.backing.platform(), chunks);
        let (mut vacant, spare, provided) =
            (set()?, [set()?, set()?, set()?], [set()?, set()?, set()?]);
        vacant.insert(0..chunks);
        Ok(Self {
            vacant,
            spare,
            provided,
            budget,
            file: None,
            inheritance: Inheritance::default(),
        })
    }

    /// Finds out now, while another strategy can still be chosen, whether the host allows this one.
    pub(super) fn probe(&mut self, ground: &Ground<P>) -> Result<(), PlatformError> {
        self.provide(ground, Section::Code, 0..1)?;
        self.trim(ground);
        Ok(())
    }

    /// Takes enough chunks for a block of `len` bytes, the first of them aligned.
    pub(super) fn take(
        &mut self,
        ground: &Ground<P>,
        section: Section,
        len: usize,
        alignment: Alignment,
    ) -> Result<Run, HeapError> {
        self.try_take(ground, section, len, alignment).or_else(|error| {
            // Spare chunks may be in the way, or hold the memory that is missing.
            if self.trim(ground) {
                self.try_take(ground, section, len, alignment)
            } else {
                Err(error)
            }
        })
    }

    /// Takes spare chunks that follow `run`, but too few to leave a large gap in the range.
    pub(super) fn take_after(&mut self, ground: &Ground<P>, section: Section, run: &Run) -> Run {
        let (spare, chunks) = (&mut self.spare[section as usize], ground.geometry.chunks);
        let following = (run.end..chunks).take(chunks / SHARE_AHEAD);
        let after = run.end..run.end + following.take_while(|&chunk| spare.contains(chunk)).count();
        spare.remove(after.clone());
        after
    }

    /// Takes back chunks that hold no block and no tag, and that no core has run since a barrier.
    pub(super) fn give(&mut self, ground: &Ground<P>, section: Section, run: Run) {
        self.spare[section as usize].insert(run);
        let most = ground.geometry.chunk_at(LARGE_PAGE).max(FEW_SPARES);
        self.keep_spare(ground, section, self.owned(section).clamp(FEW_SPARES, most));
    }

    /// Withdraws every spare chunk, and tells whether there was one.
    pub(super) fn trim(&mut self, ground: &Ground<P>) -> bool {
        let any = self.spare.iter().any(|spare| spare.len() > 0);
        Section::ALL.into_iter().for_each(|section| self.keep_spare(ground, section, 0));
        any
    }

    /// The error for a block of `len` bytes that finds no room.
    fn no_room(&self, ground: &Ground<P>, len: usize) -> HeapError {
        if len.div_ceil(ground.geometry.chunk_len()) > self.allowance(ground) {
            HeapError::OverBudget { len, chunk: ground.geometry.chunk_len(), budget: self.budget }
        } else {
            HeapError::OutOfReach { len, range: ground.geometry.len() }
        }
    }

    fn try_take(
        &mut self,
        ground: &Ground<P>,
        section: Section,
        len: usize,
        alignment: Alignment,
    ) -> Result<Run, HeapError> {
        let geometry = ground.geometry;
        let (count, alignment) =
            (len.div_ceil(geometry.chunk_len()), alignment.in_units_of(geometry.chunk_len()));
        let (spare, vacant) = (&self.spare[section as usize], &self.vacant);
        let find = |word: &dyn Fn(usize) -> usize| {
            let from = |start| find_run(word, start..geometry.chunks, count, alignment);
            from(geometry.home_of(section)).or_else(|| from(0))
        };
        let run = (spare.len() >= count)
            .then(|| find(&|index| spare.word(index)))
            .flatten()
            .or_else(|| find(&|index| spare.word(index) | vacant.word(index)))
            .filter(|run| {
                run.clone().filter(|&n| vacant.contains(n)).count() <= self.allowance(ground)
            })
            .ok_or_else(|| self.no_room(ground, len))?;

        while let Some(missing) = self.vacant.first_run(run.clone()) {
            let ample = self.extended(ground, section, &missing);
            match self.provide(ground, section, ample.clone()) {
                Err(_) if ample != missing => self.provide(ground, section, missing),
                outcome => outcome,
            }?;
        }
        self.spare[section as usize].remove(run.clone());
        Ok(run)
    }

    /// `run` with the vacant chunks after it that are worth providing in the same calls: enough to
    /// double the section, and no further than the end of a large page.
    fn extended(&self, ground: &Ground<P>, section: Section, run: &Run) -> Run {
        let large = ground.geometry.chunk_at(LARGE_PAGE).max(1);
        let end = (run.start + self.owned(section))
            .max(run.end)
            .min(run.end.next_multiple_of(large))
            .min(run.start.saturating_add(self.allowance(ground)))
            .min(ground.geometry.chunks);
        self.vacant.first_run(run.start..end).expect("the run is vacant, and within budget")
    }

    fn provide(
        &mut self,
        ground: &Ground<P>,
        section: Section,
        run: Run,
    ) -> Result<(), PlatformError> {
        let (platform, extent) = (ground.backing.platform(), ground.geometry.extent_of(&run));
        let tags = ground.ledger.pages_only_for(&run, |chunk| self.vacant.contains(chunk));
        // SAFETY: the chunks are vacant, so nothing uses them or these tags. `file` is ours (H4).
        unsafe {
            tags.map_or(Ok(()), |tags| platform.commit(tags))?;
            if section == Section::Code && (run.start == 0 || self.vacant.contains(run.start - 1)) {
                ground.backing.provide_prefix(&extent)?;
            }
            ground.backing.provide(&mut self.file, section, extent)?;
        }
        self.vacant.remove(run.clone());
        self.spare[section as usize].insert(run.clone());
        self.provided[section as usize].insert(run);
        Ok(())
    }

    fn keep_spare(&mut self, ground: &Ground<P>, section: Section, most: usize) {
        let index = section as usize;
        while let Some(run) =
            self.spare[index].last_run(self.spare[index].len().saturating_sub(most))
        {
            // The memory of a frozen chunk may be in use in another process, and must stay.
            let (run, is_frozen) = ground.frozen.last_alike(run);
            self.spare[index].remove(run.clone());
            self.provided[index].remove(run.clone());
            self.vacant.insert(run.clone());
            let extent = ground.geometry.extent_of(&run);
            let tags = ground.ledger.pages_only_for(&run, |chunk| self.vacant.contains(chunk));
            // SAFETY: spare chunks hold no block and no tag. Those that are not frozen lie in
            // `file`, which is ours (H4). Tags that the platform will not discard stay blank.
            unsafe {
                ground.backing.withdraw(self.file.as_mut().filter(|_| !is_frozen), section, extent);
                let _ = tags.map(|tags| ground.backing.platform().discard(tags));
            }
            self.inheritance.leave(&ground.frozen, run);
        }
        self.move_out_if_wasteful(ground);
    }

    fn owned(&self, section: Section) -> usize {
        self.provided[section as usize].len() - self.spare[section as usize].len()
    }

    /// How many more chunks the budget allows.
    fn allowance(&self, ground: &Ground<P>) -> usize {
        ground.geometry.chunk_at(self.budget) - (ground.geometry.chunks - self.vacant.len())
    }
}
