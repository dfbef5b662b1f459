//! What the kernel says about this process, and copies of it.

use std::collections::HashMap;
use std::mem::offset_of;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::panic::{self, AssertUnwindSafe};
use std::process::ExitStatus;
use std::{fs, io};

use jitport::{Addr, Span};
use jitport_tests::emulator;
use jitport_tests::tools::Missing;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;

/// A line of `/proc/self/maps`.
#[derive(Debug, PartialEq)]
pub(crate) struct Mapping {
    pub(crate) span: Span,
    /// Such as `r-xs`.
    pub(crate) access: String,
    pub(crate) inode: u64,
}

pub(crate) fn mappings() -> Vec<Mapping> {
    let parse = |line: &str| {
        let fields: Vec<_> = line.split(' ').collect();
        let (start, end) = fields[0].split_once('-')?;
        let addr = |hex| u64::from_str_radix(hex, 16).ok().map(Addr::new);
        let span = Span::between(addr(start)?, addr(end)?)?;
        Some(Mapping { span, access: fields[1].into(), inode: fields[4].parse().ok()? })
    };
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().map(|line| parse(line).unwrap()).collect()
}

pub(crate) fn mapping_at(addr: Addr) -> Option<Mapping> {
    mappings().into_iter().find(|mapping| mapping.span.contains(addr))
}

/// The bytes of `range` that show shared memory, or that are private and not empty address space.
pub(crate) fn provided_bytes(range: Span) -> usize {
    let common =
        |span: Span| Span::between(span.start().max(range.start()), span.end().min(range.end()));
    let is_provided = |mapping: &Mapping| !matches!(&*mapping.access, "---p" | "r--p");
    mappings().into_iter().filter(is_provided).filter_map(|it| common(it.span)).map(Span::len).sum()
}

/// The bytes of memory behind the shared mappings that `range` shows, whether they are mapped or
/// not.
pub(crate) fn shared_bytes(range: Span) -> Result<usize, Missing> {
    let is_shown = |it: &Mapping| it.access.ends_with('s') && range.overlaps(it.span);
    let mut bytes_by_inode = HashMap::new();
    for Mapping { span, inode, .. } in mappings().into_iter().filter(is_shown) {
        let link = format!("/proc/self/map_files/{:x}-{:x}", span.start().get(), span.end().get());
        let file = fs::metadata(link).map_err(|_| Missing::from_host("map_files needs root"))?;
        bytes_by_inode.insert(inode, file.blocks() as usize * 512);
    }
    Ok(bytes_by_inode.values().sum())
}

pub(crate) fn open_descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

/// From now on the kernel refuses `mremap` with an old length of zero, as Valgrind does.
pub(crate) fn refuse_to_duplicate_mappings() -> Result<(), Missing> {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, seccomp_data};
    emulator::rule_out("a seccomp filter")?;
    let step = |code: u32, k: u32, jf: u8| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        step(BPF_LD | BPF_W | BPF_ABS, offset_of!(seccomp_data, nr) as u32, 0),
        step(BPF_JMP | BPF_JEQ, libc::SYS_mremap as u32, 3),
        step(BPF_LD | BPF_W | BPF_ABS, offset_of!(seccomp_data, args) as u32 + 8, 0),
        step(BPF_JMP | BPF_JEQ, 0, 1),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EINVAL as u32, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    rustix::thread::set_no_new_privs(true).unwrap();
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: the program outlives the call, and only narrows what this process may do.
    let status = unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) };
    (status == 0).then_some(()).ok_or_else(|| Missing::from_host("no seccomp filters"))
}

/// PSS without the program's and the libraries' own files.
pub(crate) fn resident_bytes() -> usize {
    let rollup = fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let kib = |name| rollup.split(name).nth(1)?.split_whitespace().next()?.parse::<usize>().ok();
    (kib("Pss_Anon:").unwrap() + kib("Pss_Shmem:").unwrap()) * KIB
}

pub(crate) fn set_limit(resource: Resource, limit: usize) {
    setrlimit(resource, Rlimit { current: Some(limit as u64), ..getrlimit(resource) }).unwrap();
}

/// Forbids this process to make memory executable, as systemd's `MemoryDenyWriteExecute` does.
pub(crate) fn deny_write_execute() -> Result<(), Missing> {
    emulator::rule_out("PR_SET_MDWE")?;
    // SAFETY: this only narrows what the process may do.
    let status = unsafe { libc::prctl(libc::PR_SET_MDWE, 1usize, 0usize, 0usize, 0usize) };
    (status == 0).then_some(()).ok_or_else(|| Missing::from_host("PR_SET_MDWE needs Linux 6.3"))
}

/// One side's view of a fork.
pub(crate) struct Fork(libc::pid_t);

impl Fork {
    pub(crate) fn now() -> Self {
        // SAFETY: the child only uses jitport, and the C library, which both allow for forks.
        let pid = unsafe { libc::fork() };
        assert!(pid >= 0);
        Self(pid)
    }

    /// Runs no fork handlers, like `_Fork`.
    pub(crate) fn bare() -> Self {
        // SAFETY: the process has one thread, so the child inherits no lock that is held.
        let pid = unsafe {
            libc::syscall(libc::SYS_clone, libc::SIGCHLD as usize, 0usize, 0usize, 0usize, 0usize)
        };
        assert!(pid >= 0);
        Self(pid as libc::pid_t)
    }

    pub(crate) fn is_child(&self) -> bool {
        self.0 == 0
    }

    /// Ends the child, and tells the parent how it ended.
    pub(crate) fn join(self, status: i32) -> ExitStatus {
        let mut raw = 0;
        // SAFETY: the child is this process's own, and `raw` is writable.
        unsafe {
            if self.is_child() {
                libc::_exit(status);
            }
            while libc::waitpid(self.0, &raw mut raw, 0) != self.0 {
                assert_eq!(io::Error::last_os_error().kind(), io::ErrorKind::Interrupted);
            }
        }
        ExitStatus::from_raw(raw)
    }
}

/// Runs `body` in a forked child, which may well die of it.
pub(crate) fn in_child(body: impl FnOnce()) -> ExitStatus {
    set_limit(Resource::Core, 0);
    let fork = Fork::now();
    let failed = fork.is_child() && panic::catch_unwind(AssertUnwindSafe(body)).is_err();
    fork.join(failed.into())
}
