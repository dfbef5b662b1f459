//! A seccomp filter that passes this kernel off as an older one.
//!
//! It refuses later system calls and flags. It cannot bring back old behaviour, such as ignoring
//! `MAP_FIXED_NOREPLACE`. The versions are those of the man pages.

use std::mem::offset_of;
use std::os::unix::process::CommandExt;
use std::{env, fmt, io};

use jitport_tests::harness::Outcome;
use jitport_tests::tools::Missing;
use jitport_tests::{cases, emulator};
use libc::{BPF_JEQ, BPF_JGE, BPF_JSET, EINVAL, ENOSYS, EOPNOTSUPP, c_int, c_long, sock_filter};

cases![for ALL => later_calls_and_flags_are_refused];

/// A version of the kernel.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) struct Linux(pub(crate) u8, pub(crate) u8);

/// The last without `memfd_create`, the first with it, and two that were supported for long.
pub(crate) const ALL: [Linux; 4] = [Linux(3, 16), Linux(3, 17), Linux(4, 14), Linux(5, 4)];

/// Calls are numbered in the order in which they came. These are the first that each of [`ALL`] lacks.
const FIRST_MISSING: [c_long; 4] =
    [libc::SYS_seccomp, libc::SYS_bpf, libc::SYS_statx + 1, libc::SYS_clone3 + 1];

/// Before `since`, `call` fails with `errno` if this argument passes `test` against `value`.
struct Novelty {
    since: Linux,
    call: c_long,
    argument: usize,
    test: u32,
    value: u32,
    errno: c_int,
}

const fn novelty(
    since: Linux,
    (call, argument): (c_long, usize),
    test: u32,
    value: c_int,
) -> Novelty {
    Novelty { since, call, argument, test, value: value as u32, errno: EINVAL }
}

const ADVICE: (c_long, usize) = (libc::SYS_madvise, 2);

const NOVELTIES: [Novelty; 8] = [
    // Advice is numbered in order too, so the last of these includes `MADV_COLLAPSE`.
    novelty(Linux(4, 14), ADVICE, BPF_JGE, libc::MADV_WIPEONFORK),
    novelty(Linux(5, 4), ADVICE, BPF_JGE, libc::MADV_COLD),
    novelty(Linux(5, 14), ADVICE, BPF_JGE, libc::MADV_POPULATE_READ),
    novelty(
        Linux(4, 16),
        (libc::SYS_membarrier, 0),
        BPF_JGE,
        libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED_SYNC_CORE,
    ),
    novelty(
        Linux(6, 3),
        (libc::SYS_memfd_create, 1),
        BPF_JSET,
        (libc::MFD_NOEXEC_SEAL | libc::MFD_EXEC) as c_int,
    ),
    novelty(Linux(6, 3), (libc::SYS_prctl, 0), BPF_JEQ, libc::PR_SET_MDWE),
    // That is when pipes learnt it, and jitport tries it on nothing else.
    Novelty {
        errno: EOPNOTSUPP,
        ..novelty(Linux(6, 4), (libc::SYS_pwritev2, 5), BPF_JSET, libc::RWF_NOWAIT)
    },
    Novelty {
        errno: EOPNOTSUPP,
        ..novelty(Linux(6, 4), (libc::SYS_preadv2, 5), BPF_JSET, libc::RWF_NOWAIT)
    },
];

impl Linux {
    /// Starts this process again under the filter, which its children inherit.
    ///
    /// glibc must see one kernel from its start: it aborts if `rseq` stops working.
    pub(crate) fn pretend(self) -> Outcome {
        const FILTERED: &str = "JITPORT_TEST_FILTERED";
        if cfg!(not(target_arch = "x86_64")) {
            return Err(Missing::from_host("old kernels are modelled only on x86-64"));
        } else if env::var_os(FILTERED).is_some() {
            return Ok(());
        }
        install(&mut self.filter())
            .map_err(|error| Missing::from_host(format!("no seccomp filters: {error}")))?;
        panic!(
            "{}",
            emulator::this_program().args(env::args_os().skip(1)).env(FILTERED, "1").exec()
        )
    }

    fn filter(self) -> Vec<sock_filter> {
        let step = |code: u32, k: u32, jf: u8| sock_filter { code: code as u16, jt: 0, jf, k };
        let load =
            |offset: usize| step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset as u32, 0);
        let skip_unless =
            |test: u32, value: u32, steps: u8| step(libc::BPF_JMP | test, value, steps);
        let answer = |action: u32| step(libc::BPF_RET, action, 0);
        let fail = |errno: c_int| answer(libc::SECCOMP_RET_ERRNO | errno as u32);
        let load_call = load(offset_of!(libc::seccomp_data, nr));

        let first_missing = FIRST_MISSING[ALL.iter().position(|&it| it == self).unwrap()];
        let mut filter =
            vec![load_call, skip_unless(BPF_JGE, first_missing as u32, 1), fail(ENOSYS)];
        for novelty in NOVELTIES.iter().filter(|novelty| self < novelty.since) {
            filter.extend([
                load_call,
                skip_unless(BPF_JEQ, novelty.call as u32, 3),
                load(offset_of!(libc::seccomp_data, args) + novelty.argument * size_of::<u64>()),
                skip_unless(novelty.test, novelty.value, 1),
                fail(novelty.errno),
            ]);
        }
        filter.push(answer(libc::SECCOMP_RET_ALLOW));
        filter
    }
}

impl fmt::Display for Linux {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

fn install(filter: &mut [sock_filter]) -> io::Result<()> {
    rustix::thread::set_no_new_privs(true)?;
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: the program outlives the call, and only narrows what this process may do.
    match unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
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
