//! Copy-on-write for chunks in shared memory, which `fork` does not copy.
//!
//! The kernel's own copy-on-write is for private memory, and that cannot have two views. So the
//! heap does it by hand, a chunk at a time, and checks a flag before each write instead of taking a
//! fault.
//!
//! A fork costs a heap nothing until it is next used. Then each process, on its own, marks all the
//! chunks in its shared memory and drops its handle to that, so neither ever changes it again.
//! Before a process writes to a marked chunk it *unshares* it, by copying it to new shared memory.
//!
//! The heap avoids such writes where it can. Code that is freed in a marked chunk is not filled with
//! traps, and an arena puts new blocks elsewhere while its inherited holes are few.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::chunk_pool::ChunkPool;
use super::chunk_set::{Flags, first_run};
use super::geometry::{Extent, LONGEST_SMALL_STEP, Run};
use super::{Common, Section};
use crate::platform::{HeapPlatform, Platform, PlatformError};
use crate::sync::{AtomicBool, AtomicUsize};

/// Which chunks are marked copy-on-write. It changes under the pool's lock, and is read without it.
pub(super) struct CowFlags<P: Platform> {
    /// A writer that finds a flag clear sees the finished copy.
    chunks: Flags<P>,
    /// The count of forks that `chunks` takes into account. Storing it publishes the flags.
    forks: AtomicUsize,
    /// Whether the heap has been through a fork. It is published with the flags.
    has_marked: AtomicBool,
    /// Whether each call is to take a step of the [sweep](ChunkPool::sweep).
    is_sweeping: AtomicBool,
    /// Chunks whose holes may hold old code, because it was freed while they were marked.
    pub(super) untrapped: Flags<P>,
}

impl<P: Platform> CowFlags<P> {
    pub(super) fn none(platform: &P, chunks: usize, forks: usize) -> Result<Self, PlatformError> {
        let flags = || Flags::clear(platform, chunks);
        Ok(Self {
            chunks: flags()?,
            forks: AtomicUsize::new(forks),
            has_marked: AtomicBool::new(false),
            is_sweeping: AtomicBool::new(false),
            untrapped: flags()?,
        })
    }

    #[inline]
    pub(super) fn forks(&self) -> usize {
        self.forks.load(Acquire)
    }

    #[inline]
    pub(super) fn is_current(&self, forks: usize) -> bool {
        self.forks() == forks
    }

    #[inline]
    pub(super) fn is_sweeping(&self) -> bool {
        self.is_sweeping.load(Relaxed)
    }

    /// The longest end of `run` whose chunks are all marked or all not, and which of the two.
    pub(super) fn last_alike(&self, run: Run) -> (Run, bool) {
        let is_marked = self.chunks.contains(run.end - 1);
        let is_alike = |&chunk: &usize| self.chunks.contains(chunk) == is_marked;
        (run.end - run.clone().rev().take_while(is_alike).count()..run.end, is_marked)
    }
}

impl<P: HeapPlatform> Common<P> {
    /// False if the platform has no memory files, so that its programs leave out the copying.
    pub(super) const CAN_SHARE: bool = size_of::<Option<P::File>>() > 0;

    /// Whether another process may share any of `bytes`.
    #[inline(always)]
    pub(super) fn is_marked(&self, bytes: &Extent) -> bool {
        self.has_marked() && self.cow.chunks.any_of(self.geometry.touched_by(bytes))
    }

    /// Whether `bytes` may hold code that was freed without traps.
    #[inline(always)]
    pub(super) fn is_untrapped(&self, bytes: &Extent) -> bool {
        self.has_marked() && self.cow.untrapped.any_of(self.geometry.touched_by(bytes))
    }

    #[inline(always)]
    fn has_marked(&self) -> bool {
        Self::CAN_SHARE && self.cow.has_marked.load(Relaxed)
    }
}

/// How much of the shared memory from before a fork this process still uses, in chunks.
#[derive(Default)]
pub(super) struct CowCounts {
    /// By section.
    marked: [usize; Section::ALL.len()],
    /// Copied or decommitted. The system frees their old memory only with the last view of it.
    dead: usize,
    /// Where the sweep goes on.
    swept: usize,
}

impl CowCounts {
    pub(super) fn marked(&self, section: Section) -> usize {
        self.marked[section as usize]
    }

    /// Clears the marks of `run`, which no longer maps memory from before a fork.
    pub(super) fn unmark<P: Platform>(&mut self, cow: &CowFlags<P>, section: Section, run: Run) {
        let left = cow.chunks.remove(run);
        self.marked[section as usize] -= left;
        self.dead = if self.all_marked() == 0 { 0 } else { self.dead + left };
        if self.dead > self.all_marked() {
            cow.is_sweeping.store(true, Relaxed);
        }
    }

    fn all_marked(&self) -> usize {
        self.marked.iter().sum()
    }
}

impl<P: HeapPlatform> ChunkPool<P> {
    /// Marks every chunk in shared memory, unless that was done since the last of `forks`.
    pub(super) fn mark_after_fork(&mut self, common: &Common<P>, forks: usize) {
        if common.cow.is_current(forks) {
            return;
        }
        self.file = None;
        for section in Section::ALL.into_iter().filter(|&one| common.backing.is_in_file(one)) {
            let (committed, mut rest) =
                (&self.committed[section as usize], 0..common.geometry.chunks);
            while let Some(run) = committed.first_run(rest.clone()) {
                rest.start = run.end;
                common.cow.chunks.insert(run);
            }
            self.cow_counts.marked[section as usize] = committed.len();
        }
        common.cow.has_marked.store(true, Relaxed);
        common.cow.forks.store(forks, Release);
    }

    /// Decommits the spare chunks that are marked. New memory costs less than copying them would.
    pub(super) fn drop_marked_spares(&mut self, common: &Common<P>, section: Section) {
        while self.cow_counts.marked(section) > 0
            && let Some(run) = first_run(
                |index| self.spare[section as usize].word(index) & common.cow.chunks.word(index),
                0..common.geometry.chunks,
            )
        {
            self.decommit(common, section, run);
        }
    }

    /// Keeps a few marked chunks from pinning much old memory. Once more of that is dead than is
    /// still in use, a sweep over the range copies the rest, which at most doubles the copying.
    ///
    /// This takes one short step of it, so that no call stalls for a time that grows with the heap.
    pub(super) fn sweep(&mut self, common: &Common<P>) {
        let (cow, geometry) = (&common.cow, common.geometry);
        if !cow.is_sweeping() {
            return;
        }
        if let Some(first) = cow.chunks.first_in(self.cow_counts.swept..geometry.chunks) {
            let step = geometry.chunk_at(LONGEST_SMALL_STEP).max(1);
            let end = (first + 1).next_multiple_of(step).min(geometry.chunks);
            // The sweep only saves memory, so after a failure it waits for the next change.
            match self.unshare(common, first..end) {
                Ok(()) => self.cow_counts.swept = end,
                Err(_) => cow.is_sweeping.store(false, Relaxed),
            }
        } else {
            (self.cow_counts.swept, self.cow_counts.dead) = (0, 0);
            cow.is_sweeping.store(false, Relaxed);
        }
    }

    /// Copies the marked chunks of `rest`, so that they can be written. Neighbours move together, up
    /// to a large page, since each move may leave mappings of its own.
    pub(super) fn unshare(
        &mut self,
        common: &Common<P>,
        mut rest: Run,
    ) -> Result<(), PlatformError> {
        let is_marked = |&chunk: &usize| common.cow.chunks.contains(chunk);
        let large = common.geometry.large_page();
        while let Some(first) = rest.clone().find(is_marked) {
            let holds = |section: Section, chunk| self.committed[section as usize].contains(chunk);
            let section = Section::ALL.into_iter().find(|&section| holds(section, first));
            let section = section.expect("a marked chunk is committed");
            let most = first..rest.end.min((first + 1).next_multiple_of(large));
            let alike = most.take_while(|chunk| is_marked(chunk) && holds(section, *chunk));
            let run = first..first + alike.count();
            let extent = common.geometry.extent_of(&run);
            // SAFETY: the chunks are copy-on-write, and hold `section`.
            unsafe { common.backing.move_to(&mut self.file, section, extent) }?;
            rest.start = run.end;
            common.aliases.forget(run.clone());
            self.cow_counts.unmark(&common.cow, section, run);
        }
        Ok(())
    }
}
