//! Copy-on-write for memory files, which `fork` leaves shared.
//!
//! A fork costs a heap nothing until it is next used. Then each side, on its own, *freezes* the
//! chunks in the file and lets go of it, so that no process ever changes that file again. Before a
//! side writes to a frozen chunk it *thaws* it, by copying it to a new file of its own.

use core::sync::atomic::Ordering::{Relaxed, Release};

use super::geometry::{LARGE_PAGE, Run};
use super::supply::Supply;
use super::{Ground, Section};
use crate::platform::{HeapPlatform, PlatformError};

impl<P: HeapPlatform> Supply<P> {
    /// Freezes every chunk in the file, unless that was done since the last of `forks`.
    pub(super) fn freeze(&mut self, ground: &Ground<P>, forks: usize) {
        if ground.frozen.knows_of(forks) {
            return;
        }
        self.file = None;
        self.inheritance.frozen = 0;
        for section in Section::ALL.into_iter().filter(|&one| ground.backing.is_in_file(one)) {
            let (provided, mut rest) =
                (&self.provided[section as usize], 0..ground.geometry.chunks);
            while let Some(run) = provided.first_run(rest.clone()) {
                rest.start = run.end;
                ground.frozen.chunks[run].iter().for_each(|chunk| chunk.store(true, Relaxed));
            }
            self.inheritance.frozen += provided.len();
        }
        ground.frozen.forks.store(forks, Release);
    }

    /// Makes `run` fit to be written.
    pub(super) fn thaw(&mut self, ground: &Ground<P>, run: Run) -> Result<(), PlatformError> {
        self.move_out(ground, run)?;
        self.move_out_if_wasteful(ground);
        Ok(())
    }

    /// Keeps a few frozen chunks from pinning large files: once more has been left behind than is
    /// still frozen, the rest moves too. That at most doubles the copying.
    pub(super) fn move_out_if_wasteful(&mut self, ground: &Ground<P>) {
        if self.inheritance.left_behind > self.inheritance.frozen {
            // This only saves memory, and the next change tries again.
            let _ = self.move_out(ground, 0..ground.geometry.chunks);
        }
    }

    /// Neighbours move together, up to a large page, since each move may leave mappings of its own.
    fn move_out(&mut self, ground: &Ground<P>, mut rest: Run) -> Result<(), PlatformError> {
        let is_frozen = |&chunk: &usize| ground.frozen.chunks[chunk].load(Relaxed);
        let large = ground.geometry.chunk_at(LARGE_PAGE).max(1);
        while let Some(first) = rest.clone().find(is_frozen) {
            let holds = |section: Section, chunk| self.provided[section as usize].contains(chunk);
            let section = Section::ALL.into_iter().find(|&section| holds(section, first));
            let section = section.expect("a frozen chunk is provided");
            let most = first..rest.end.min((first + 1).next_multiple_of(large));
            let alike = most.take_while(|chunk| is_frozen(chunk) && holds(section, *chunk));
            let run = first..first + alike.count();
            let extent = ground.geometry.extent_of(&run);
            // SAFETY: the chunks are frozen, and hold `section`.
            unsafe { ground.backing.move_to(&mut self.file, section, extent) }?;
            rest.start = run.end;
            self.inheritance.leave(&ground.frozen, run);
        }
        Ok(())
    }
}
