//! What the kernel says about this process, and copies of it.

use std::os::fd::RawFd;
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

/// The bytes of `range` that can be read.
pub(crate) fn accessible_bytes(range: Span) -> usize {
    let common =
        |span: Span| Span::between(span.start().max(range.start()), span.end().min(range.end()));
    let readable = mappings().into_iter().filter(|mapping| mapping.access.starts_with('r'));
    readable.filter_map(|mapping| common(mapping.span)).map(Span::len).sum()
}

/// The descriptor of each open memory file, and the bytes of memory that it holds.
pub(crate) fn memory_files() -> Vec<(RawFd, usize)> {
    let describe = |entry: fs::DirEntry| {
        fs::read_link(entry.path()).ok()?.to_str()?.strip_prefix("/memfd:jitport")?;
        let bytes = fs::metadata(entry.path()).ok()?.blocks() as usize * 512;
        Some((entry.file_name().to_str()?.parse().ok()?, bytes))
    };
    fs::read_dir("/proc/self/fd").unwrap().flatten().filter_map(describe).collect()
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

/// Memory files take only the pages that they are asked for, unless the host is set otherwise.
pub(crate) fn require_small_file_pages() -> Result<(), Missing> {
    let setting = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/shmem_enabled");
    match setting.is_ok_and(|modes| modes.contains("[always]") || modes.contains("[force]")) {
        true => Err(Missing::from_host("shmem_enabled gives every memory file huge pages")),
        false => Ok(()),
    }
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
