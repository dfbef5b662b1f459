//! Copy-on-write for chunks in shared memory, which `fork` does not copy.
//!
//! The kernel's own copy-on-write is for private memory, and that cannot have two views. So the
//! heap does it by hand, a chunk at a time, and checks a flag before each write instead of taking a
//! fault.
//!
//! A fork costs a heap nothing until it is next used. Then each process, on its own, marks all the
//! chunks in its shared memory and drops its handle to that, so neither ever changes it again.
//! Before a process writes to a marked chunk it *unshares* it, by copying it to new shared memory.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::chunk_pool::ChunkPool;
use super::geometry::{LARGE_PAGE, Run};
use super::{Common, Section};
use crate::collections::List;
use crate::platform::{HeapPlatform, Platform, PlatformError};
use crate::sync::{AtomicBool, AtomicUsize};

/// Which chunks are marked copy-on-write. It changes under the pool's lock, and is read without it.
pub(super) struct CowFlags<P: Platform> {
    /// A flag is cleared with `Release`, so a writer that finds it clear sees the finished copy.
    chunks: List<AtomicBool, P>,
    /// The count of forks that `chunks` takes into account. Storing it publishes the flags.
    forks: AtomicUsize,
}

impl<P: Platform> CowFlags<P> {
    pub(super) fn none(platform: &P, chunks: usize, forks: usize) -> Result<Self, PlatformError> {
        let chunks = List::from_fn(platform, chunks, |_| AtomicBool::new(false))?;
        Ok(Self { chunks, forks: AtomicUsize::new(forks) })
    }

    pub(super) fn is_current(&self, forks: usize) -> bool {
        self.forks.load(Acquire) == forks
    }

    pub(super) fn any_of(&self, run: Run) -> bool {
        self.chunks[run].iter().any(|cow| cow.load(Acquire))
    }

    /// The longest end of `run` whose chunks are all marked or all not, and which of the two.
    pub(super) fn last_alike(&self, run: Run) -> (Run, bool) {
        let is_marked = self.chunks[run.end - 1].load(Acquire);
        let is_alike = |&chunk: &usize| self.chunks[chunk].load(Acquire) == is_marked;
        (run.end - run.clone().rev().take_while(is_alike).count()..run.end, is_marked)
    }
}

/// How much of the shared memory from before a fork this process still uses, in chunks.
#[derive(Default)]
pub(super) struct CowCounts {
    marked: usize,
    /// Copied or decommitted. The system frees their old memory only with the last view of it.
    dead: usize,
    /// What the sweep has yet to visit. It is empty while there is none.
    unswept: Run,
}

impl CowCounts {
    /// Clears the marks of `run`, which no longer maps memory from before a fork.
    pub(super) fn unmark<P: Platform>(&mut self, cow: &CowFlags<P>, run: Run) {
        let left = cow.chunks[run].iter().filter(|chunk| chunk.swap(false, Release)).count();
        self.marked -= left;
        self.dead = if self.marked == 0 { 0 } else { self.dead + left };
    }
}

impl<P: HeapPlatform> ChunkPool<P> {
    /// Marks every chunk in shared memory, unless that was done since the last of `forks`.
    pub(super) fn mark_after_fork(&mut self, common: &Common<P>, forks: usize) {
        if common.cow.is_current(forks) {
            return;
        }
        self.file = None;
        self.cow_counts.marked = 0;
        for section in Section::ALL.into_iter().filter(|&one| common.backing.is_in_file(one)) {
            let (committed, mut rest) =
                (&self.committed[section as usize], 0..common.geometry.chunks);
            while let Some(run) = committed.first_run(rest.clone()) {
                rest.start = run.end;
                common.cow.chunks[run].iter().for_each(|chunk| chunk.store(true, Relaxed));
            }
            self.cow_counts.marked += committed.len();
        }
        common.cow.forks.store(forks, Release);
    }

    /// Copies the marked chunks of `run`, so that they can be written.
    pub(super) fn unshare(&mut self, common: &Common<P>, run: Run) -> Result<(), PlatformError> {
        self.copy_marked(common, run.clone())?;
        self.sweep(common, run.len());
        Ok(())
    }

    /// Keeps a few marked chunks from pinning much old memory. Once more of that is dead than is
    /// still in use, a sweep over the range copies the rest, which at most doubles the copying.
    ///
    /// The sweep is incremental, so that no call stalls for a time that grows with the heap. It
    /// advances by one large page for each of the `changed` chunks that the caller has just dealt
    /// with, and so ends before much more memory has died.
    pub(super) fn sweep(&mut self, common: &Common<P>, changed: usize) {
        let counts = &mut self.cow_counts;
        if counts.unswept.is_empty() && counts.dead > counts.marked {
            (counts.unswept, counts.dead) = (0..common.geometry.chunks, 0);
        }
        let (dead, large) = (counts.dead, common.geometry.chunk_at(LARGE_PAGE).max(1));
        for _ in 0..changed {
            let unswept = &mut self.cow_counts.unswept;
            let Some(first) = unswept.find(|&chunk| common.cow.any_of(chunk..chunk + 1)) else {
                break;
            };
            unswept.start = unswept.end.min((first + 1).next_multiple_of(large));
            let step = first..unswept.start;
            if self.copy_marked(common, step).is_err() {
                // The sweep only saves memory, and the next change tries again.
                self.cow_counts.unswept.start = first;
                break;
            }
        }
        // What the sweep itself leaves behind must not start another.
        self.cow_counts.dead = self.cow_counts.dead.min(dead);
    }

    /// Neighbours move together, up to a large page, since each move may leave mappings of its own.
    fn copy_marked(&mut self, common: &Common<P>, mut rest: Run) -> Result<(), PlatformError> {
        let is_marked = |&chunk: &usize| common.cow.chunks[chunk].load(Relaxed);
        let large = common.geometry.chunk_at(LARGE_PAGE).max(1);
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
            self.cow_counts.unmark(&common.cow, run);
        }
        Ok(())
    }
}
