//! Making every thread drop the instructions that it has fetched ahead.
//!
//! Linux has a call for this. Without it, it is enough that each running thread is interrupted:
//! on x86-64 and AArch64 the return from an interrupt serializes, and a thread that is not running
//! has fetched nothing.
//!
//! Two other ways are not used. A signal may be blocked, and cuts the program's system calls short.
//! `mprotect` interrupts no core where TLBs are invalidated by broadcast, as on Arm and recent AMD.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{fmt, mem};

use jitport_core::platform::PlatformError;
use rustix::io::{self, Errno};
use rustix::thread::MembarrierCommand::{
    self, PrivateExpedited, PrivateExpeditedSyncCore, RegisterPrivateExpedited,
    RegisterPrivateExpeditedSyncCore,
};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::membarrier;
use super::proc::thread_count;

/// Whether the last substitute for `SYNC_CORE` was one that may take milliseconds.
static IS_SLOW: AtomicBool = AtomicBool::new(false);

/// How a barrier was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Barrier {
    /// The call that is meant for it, from Linux 4.16.
    SyncCore,
    /// The process has no other thread.
    Alone,
    /// The barrier for data, which Linux 4.14 and gVisor have. It interrupts the same cores.
    Expedited,
    /// This thread ran on each CPU in turn, and so displaced whichever was there.
    Migration,
}

impl Barrier {
    /// Makes a barrier in the best way that the host allows.
    ///
    /// # Errors
    ///
    /// If it allows none.
    pub fn issue() -> Result<Self, PlatformError> {
        let Err(errno) = registered(PrivateExpeditedSyncCore, RegisterPrivateExpeditedSyncCore)
        else {
            return Ok(Self::SyncCore);
        };
        let is_alone = thread_count() == Some(1);
        IS_SLOW.store(!is_alone, Relaxed);
        if is_alone {
            Ok(Self::Alone)
        } else if registered(PrivateExpedited, RegisterPrivateExpedited).is_ok() {
            Ok(Self::Expedited)
        } else if run_on_each_cpu() == Ok(true) {
            Ok(Self::Migration)
        } else {
            let reason = "this host allows neither that nor moving a thread with sched_setaffinity";
            Err(PlatformError::new("membarrier", errno.raw_os_error(), reason))
        }
    }

    /// As [`Platform::prepare_sync_cores`](jitport_core::platform::Platform::prepare_sync_cores).
    #[inline]
    pub(in crate::os) fn prepare() -> bool {
        membarrier::prepare() && !IS_SLOW.load(Relaxed)
    }
}

impl fmt::Display for Barrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::SyncCore => "membarrier(SYNC_CORE)",
            Self::Alone => "none is needed by one thread",
            Self::Expedited => "membarrier, without SYNC_CORE",
            Self::Migration => "by running on each CPU, without membarrier",
        })
    }
}

/// Issues `barrier`. A process must say once that it will use it.
fn registered(barrier: MembarrierCommand, registration: MembarrierCommand) -> io::Result<()> {
    use rustix::thread::membarrier;
    match membarrier(barrier) {
        Err(Errno::PERM) => membarrier(registration).and_then(|()| membarrier(barrier)),
        outcome => outcome,
    }
}

/// Visits all of this thread's cpuset, since other threads may have other affinities. `false` if the
/// kernel only pretends to move threads, as gVisor does.
fn run_on_each_cpu() -> io::Result<bool> {
    let before = sched_getaffinity(None)?;
    let any = set_of(0..CpuSet::MAX_CPU);
    sched_setaffinity(None, &any)?;
    let allowed = sched_getaffinity(None);
    let outcome = allowed.and_then(|allowed| {
        let switches = context_switches();
        for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)) {
            sched_setaffinity(None, &set_of([cpu]))?;
        }
        // It may have been on the first one already.
        Ok(context_switches() - switches + 1 >= allowed.count().into())
    });
    // A thread that was not pinned must still get the CPUs that its cpuset gains later.
    sched_setaffinity(None, if allowed == Ok(before) { &any } else { &before })?;
    outcome
}

fn set_of(cpus: impl IntoIterator<Item = usize>) -> CpuSet {
    let mut set = CpuSet::new();
    cpus.into_iter().for_each(|cpu| set.set(cpu));
    set
}

fn context_switches() -> i64 {
    // SAFETY: zeros are a value of it, and the call only fills it.
    let usage = unsafe {
        let mut usage: libc::rusage = mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &raw mut usage);
        usage
    };
    usage.ru_nvcsw + usage.ru_nivcsw
}
