//! What a code heap must know of the host's threads and processes.

use super::{Platform, SecondView, WriteSwitch};

/// The thread that calls into a heap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Caller {
    /// Which of the host's [`Lanes::LANES`] it keeps to.
    pub lane: usize,
    /// How many forks its process has been through, as the parent or as the child.
    pub forks: usize,
}

impl Caller {
    /// A thread in `lane`, whose process has been through `forks` forks.
    pub const fn new(lane: usize, forks: usize) -> Self {
        Self { lane, forks }
    }
}

/// Keeps threads out of each other's way, and out of the way of `fork`. The defaults suit a host
/// with few threads that cannot fork.
///
/// # Safety
///
/// The process does not fork while a thread is inside [`enter`](Self::enter), [`Caller::forks`]
/// changes on both sides of every fork, and [`Caller::lane`] is below [`LANES`](Self::LANES).
pub unsafe trait Lanes {
    /// How many threads can allocate from a heap without waiting for each other: 1 to 64.
    const LANES: usize = 1;

    /// Runs `operation`, which is the core's own code and does not enter again.
    fn enter<R>(&self, operation: impl FnOnce(Caller) -> R) -> R {
        operation(Caller::default())
    }
}

/// A platform that can carry a code heap.
pub trait HeapPlatform: Platform + SecondView + WriteSwitch + Lanes {}

impl<P: Platform + SecondView + WriteSwitch + Lanes> HeapPlatform for P {}
