//! A seccomp filter that passes this kernel off as an older one.
//!
//! It refuses later system calls and flags. It cannot bring back old behaviour, such as ignoring
//! `MAP_FIXED_NOREPLACE`. The versions are those of the man pages.

use std::{fmt, io};

use jitport_tests::cases;
use jitport_tests::harness::Outcome;
use jitport_tests::tools::Missing;
use libc::{BPF_JEQ, BPF_JGE, BPF_JSET, EINVAL, ENOSYS, EOPNOTSUPP, c_int, c_long};

use crate::filter::{self, Refusal};

cases![for ALL => later_calls_and_flags_are_refused];

/// A version of the kernel.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) struct Linux(pub(crate) u8, pub(crate) u8);

/// The last without `memfd_create`, the first with it, and two that were supported for long.
pub(crate) const ALL: [Linux; 4] = [Linux(3, 16), Linux(3, 17), Linux(4, 14), Linux(5, 4)];

/// Calls are numbered in the order in which they came. These are the first that each of [`ALL`] lacks.
const FIRST_MISSING: [c_long; 4] =
    [libc::SYS_seccomp, libc::SYS_bpf, libc::SYS_statx + 1, libc::SYS_clone3 + 1];

const fn advice_from(advice: c_int) -> Refusal {
    Refusal::of(libc::SYS_madvise, EINVAL).when(2, BPF_JGE, advice)
}

const fn barriers_from(command: c_int) -> Refusal {
    Refusal::of(libc::SYS_membarrier, EINVAL).when(0, BPF_JGE, command)
}

const fn nowait(call: c_long) -> Refusal {
    Refusal::of(call, EOPNOTSUPP).when(5, BPF_JSET, libc::RWF_NOWAIT)
}

/// What is refused before each version.
const NOVELTIES: [(Linux, Refusal); 8] = [
    // Advice is numbered in order too, so the last of these includes `MADV_COLLAPSE`.
    (Linux(4, 14), advice_from(libc::MADV_WIPEONFORK)),
    (Linux(5, 4), advice_from(libc::MADV_COLD)),
    (Linux(5, 14), advice_from(libc::MADV_POPULATE_READ)),
    (Linux(4, 16), barriers_from(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED_SYNC_CORE)),
    (
        Linux(6, 3),
        Refusal::of(libc::SYS_memfd_create, EINVAL).when(
            1,
            BPF_JSET,
            (libc::MFD_NOEXEC_SEAL | libc::MFD_EXEC) as c_int,
        ),
    ),
    (Linux(6, 3), Refusal::of(libc::SYS_prctl, EINVAL).when(0, BPF_JEQ, libc::PR_SET_MDWE)),
    // That is when pipes learnt it, and jitport tries it on nothing else.
    (Linux(6, 4), nowait(libc::SYS_pwritev2)),
    (Linux(6, 4), nowait(libc::SYS_preadv2)),
];

impl Linux {
    /// Starts this process again under the filter, which its children inherit.
    pub(crate) fn pretend(self) -> Outcome {
        if cfg!(not(target_arch = "x86_64")) {
            return Err(Missing::from_host("old kernels are modelled only on x86-64"));
        }
        let first_missing = FIRST_MISSING[ALL.iter().position(|&it| it == self).unwrap()];
        let mut refusals = vec![Refusal::of(first_missing, ENOSYS).and_later()];
        refusals.extend(NOVELTIES.iter().filter(|(since, _)| self < *since).map(|it| it.1));
        filter::restart(|command| filter::around(command, &refusals))
    }
}

impl fmt::Display for Linux {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// Without this, a mistake in the filter would let the other cases pass on today's kernel.
fn later_calls_and_flags_are_refused(linux: Linux) -> Outcome {
    linux.pretend()?;
    let error = |call: c_long, [a, b, c, d, e, f]: [c_long; 6]| {
        // SAFETY: each call below has an impossible argument, or no bytes to act on.
        let status = unsafe { libc::syscall(call, a, b, c, d, e, f) };
        (status < 0).then(|| io::Error::last_os_error().raw_os_error().unwrap())
    };
    for (call, since) in [
        (libc::SYS_memfd_create, Linux(3, 17)),
        (libc::SYS_membarrier, Linux(4, 3)),
        (libc::SYS_pwritev2, Linux(4, 6)),
        (libc::SYS_pkey_alloc, Linux(4, 9)),
        (libc::SYS_statx, Linux(4, 11)),
        (libc::SYS_pidfd_open, Linux(5, 3)),
        (libc::SYS_clone3, Linux(5, 3)),
        (libc::SYS_openat2, Linux(5, 6)),
        (libc::SYS_close_range, Linux(5, 9)),
        (libc::SYS_epoll_pwait2, Linux(5, 11)),
    ] {
        assert_eq!(error(call, [-1; 6]) == Some(ENOSYS), linux < since, "system call {call}");
    }
    let advise = |advice: c_int| error(libc::SYS_madvise, [0, 0, advice.into(), 0, 0, 0]);
    let advice = [libc::MADV_NORMAL, libc::MADV_POPULATE_WRITE, libc::MADV_COLLAPSE];
    assert_eq!(advice.map(advise), [None, Some(EINVAL), Some(EINVAL)]);
    if linux >= Linux(4, 14) {
        // An unfiltered kernel would complain of the null name, and of the descriptor.
        let (seal, nowait) = (libc::MFD_NOEXEC_SEAL.into(), libc::RWF_NOWAIT.into());
        assert_eq!(error(libc::SYS_memfd_create, [0, seal, 0, 0, 0, 0]), Some(EINVAL));
        assert_eq!(error(libc::SYS_pwritev2, [-1, 0, 0, 0, 0, nowait]), Some(EOPNOTSUPP));
    }
    Ok(())
}
