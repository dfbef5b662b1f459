//! What a code heap must know of the host's threads and processes.

use super::{Platform, SecondView, WriteSwitch};

/// The thread that calls into a heap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Caller {
    /// The shard of each heap that it allocates from.
    pub shard: usize,
    /// How many forks its process has been through, as the parent or as the child.
    pub forks: usize,
}

impl Caller {
    /// A thread of `shard`, whose process has been through `forks` forks.
    pub const fn new(shard: usize, forks: usize) -> Self {
        Self { shard, forks }
    }
}

/// Assigns threads to the shards of a heap, and keeps `fork` from interrupting a heap's operations.
/// The defaults suit a host with few threads that cannot fork.
///
/// In this trait's names, a lane is a shard. It has nothing to do with the lanes of a GPU.
///
/// # Safety
///
/// The process does not fork while a thread is inside [`enter`](Self::enter), [`Caller::forks`]
/// changes on both sides of every fork, and [`Caller::shard`] is below [`LANES`](Self::LANES).
pub unsafe trait Lanes {
    /// The number of shards, from 1 to 64. Threads of different shards seldom wait for each other.
    const LANES: usize = 1;

    /// Runs `operation`, which is the core's own code and does not enter again.
    fn enter<R>(&self, operation: impl FnOnce(Caller) -> R) -> R {
        operation(Caller::default())
    }

    /// A number other than zero that no other living thread has. A later thread may get it again.
    /// It may be called in a signal handler.
    ///
    /// With the default, a thread that ends its write to a block ends those of the others too.
    fn thread_token(&self) -> usize {
        1
    }
}

/// A platform that can carry a code heap.
pub trait HeapPlatform: Platform + SecondView + WriteSwitch + Lanes {}

impl<P: Platform + SecondView + WriteSwitch + Lanes> HeapPlatform for P {}
