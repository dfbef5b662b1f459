//! The chunks that lie in a file from before a fork.

use core::sync::atomic::Ordering::{Acquire, Release};
use core::sync::atomic::{AtomicBool, AtomicUsize};

use super::geometry::Run;
use crate::collections::List;
use crate::platform::{Platform, PlatformError};

/// Which chunks are frozen. It changes under the supply's lock, and is read without.
pub(super) struct Frozen<P: Platform> {
    pub(super) chunks: List<AtomicBool, P>,
    /// The count of forks that `chunks` takes into account.
    pub(super) forks: AtomicUsize,
}

impl<P: Platform> Frozen<P> {
    pub(super) fn none(platform: &P, chunks: usize, forks: usize) -> Result<Self, PlatformError> {
        let chunks = List::from_fn(platform, chunks, |_| AtomicBool::new(false))?;
        Ok(Self { chunks, forks: AtomicUsize::new(forks) })
    }

    pub(super) fn knows_of(&self, forks: usize) -> bool {
        self.forks.load(Acquire) == forks
    }

    pub(super) fn any_of(&self, run: Run) -> bool {
        self.chunks[run].iter().any(|frozen| frozen.load(Acquire))
    }

    /// The longest end of `run` whose chunks are all frozen or all not, and which of the two.
    pub(super) fn last_alike(&self, run: Run) -> (Run, bool) {
        let is_frozen = self.chunks[run.end - 1].load(Acquire);
        let is_alike = |&chunk: &usize| self.chunks[chunk].load(Acquire) == is_frozen;
        (run.end - run.clone().rev().take_while(is_alike).count()..run.end, is_frozen)
    }
}

/// How much of the files from before a fork is still of use, in chunks.
#[derive(Default)]
pub(super) struct Inheritance {
    pub(super) frozen: usize,
    /// Thawed or withdrawn. Their old memory is freed only with the last view of its file.
    pub(super) left_behind: usize,
}

impl Inheritance {
    /// Notes that `run` no longer shows an inherited file.
    pub(super) fn leave<P: Platform>(&mut self, frozen: &Frozen<P>, run: Run) {
        let left = frozen.chunks[run].iter().filter(|chunk| chunk.swap(false, Release)).count();
        self.frozen -= left;
        self.left_behind = if self.frozen == 0 { 0 } else { self.left_behind + left };
    }
}
