//! Restoring an executor's descriptors after its program has closed them.
//!
//! This is switched on only in a process that jitport owns. There each [`Descriptor`] gets a high
//! number, so that the program's files get the numbers that they would get natively. A thread, the
//! *keeper*, holds copies in a descriptor table of its own, which no call of the program reaches.
//! When a descriptor turns out to be closed, the keeper sends it back with `SCM_RIGHTS`.

use std::collections::VecDeque;
use std::ffi::c_uint;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};

use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrAny, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::{Pid, Resource, getpid, getrlimit};

use super::{Descriptor, Identity};
use crate::os::lock;

/// An executor has fewer than ten. Any beyond this many are checked, but not restored.
const MAX_KEPT: usize = 32;

/// Kept numbers lie just below this. Higher ones would make every start and `fork` slower, since
/// the kernel's table is as long as the highest number.
const CEILING: u64 = 1024;

/// The number of a kept descriptor that its owner has dropped.
const DROPPED: RawFd = -1;

/// The lowest number for a kept descriptor, and the process that keeps them. A child does not.
static KEEPING: OnceLock<(RawFd, Pid)> = OnceLock::new();
static KEPT: [OnceLock<Kept>; MAX_KEPT] = [const { OnceLock::new() }; MAX_KEPT];
static KEPT_COUNT: AtomicUsize = AtomicUsize::new(0);

static KEEPER_RUNS: OnceLock<bool> = OnceLock::new();
static JOBS: Mutex<VecDeque<Box<dyn FnOnce() + Send>>> = Mutex::new(VecDeque::new());
static JOB_ADDED: Condvar = Condvar::new();

#[derive(Debug)]
pub(super) struct Kept {
    identity: Identity,
    /// Its number in the process's table, which may change when it is restored.
    number: AtomicI32,
    /// Its number in the keeper's table, if it was made before the keeper started.
    copy: OnceLock<RawFd>,
}

impl Kept {
    /// Gives `file` a high number and records it, if this process keeps its descriptors.
    pub(super) fn adopt(file: OwnedFd, identity: Identity) -> (OwnedFd, Option<&'static Self>) {
        let Some((floor, slot)) = floor()
            .and_then(|floor| KEPT.get(KEPT_COUNT.fetch_add(1, Relaxed)).map(|slot| (floor, slot)))
        else {
            return (file, None);
        };
        let file = raised(file, floor);
        let number = file.as_raw_fd().into();
        (file, Some(slot.get_or_init(|| Self { identity, number, copy: OnceLock::new() })))
    }

    /// The descriptor, if it is open in the calling thread's table. Async-signal-safe.
    fn in_place(&self) -> Option<BorrowedFd<'_>> {
        self.identity.find_at(self.number.load(Relaxed))
    }

    /// The descriptor, fetched back from the keeper if the program has closed it.
    pub(super) fn get(&self) -> Option<BorrowedFd<'_>> {
        /// A program that closes in a loop may also close our socket, or the restored descriptor.
        const ATTEMPTS: usize = 8;
        static RESTORING: Mutex<()> = Mutex::new(());
        self.in_place().or_else(|| {
            let (copy, floor) = (*self.copy.get()?, floor()?);
            let _alone = lock(&RESTORING);
            (0..ATTEMPTS).find_map(|_| {
                self.in_place().or_else(|| self.restore(copy, floor).ok().and(self.in_place()))
            })
        })
    }

    fn restore(&self, copy: RawFd, floor: RawFd) -> io::Result<()> {
        let inbox = raised(datagram_socket()?, floor);
        let identity = Identity::of(inbox.as_fd())?;
        let inbox = Descriptor { number: inbox.into_raw_fd(), identity, kept: None };
        // The kernel picks a free abstract name.
        net::bind(inbox.get()?, &SocketAddrUnix::new_unnamed())?;
        let address = net::getsockname(inbox.get()?)?;
        Descriptor::with_own_table(move || send_copy(copy, &address))?;

        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
        net::recvmsg(inbox.get()?, &mut [IoSliceMut::new(&mut [0])], &mut control, flags)?;
        // Any process could have sent a descriptor to that name, so it is checked.
        if let Some(RecvAncillaryMessage::ScmRights(mut files)) = control.drain().next()
            && let Some(file) = files.find(|file| Identity::of(file.as_fd()) == Ok(self.identity))
        {
            // The old number is preferred, since another thread may be polling it.
            let file = raised(file, self.number.load(Relaxed));
            self.number.store(file.into_raw_fd(), Relaxed);
        }
        Ok(())
    }

    /// Closes the descriptor and its copy.
    pub(super) fn close(&self) {
        let number = self.in_place().map(|file| file.as_raw_fd());
        self.number.store(DROPPED, Relaxed);
        // SAFETY: it is still the file that was adopted, and nothing finds its number any more.
        drop(number.map(|number| unsafe { OwnedFd::from_raw_fd(number) }));
        if let Some(&copy) = self.copy.get().filter(|_| floor().is_some()) {
            // SAFETY: the copy is open in the keeper's table, and this was its one user.
            add_job(move || drop(unsafe { OwnedFd::from_raw_fd(copy) }));
        }
    }
}

impl Descriptor {
    /// Keeps every descriptor that is made from now on. Make the first while the process has one
    /// thread: with more, growing the kernel's table waits for several milliseconds.
    pub(crate) fn start_keeping() {
        KEEPING.get_or_init(|| {
            let top = getrlimit(Resource::Nofile).current.unwrap_or(CEILING).min(CEILING);
            ((top as RawFd - MAX_KEPT as RawFd).max(libc::STDERR_FILENO + 1), getpid())
        });
    }

    /// Whether this process keeps its descriptors. The child of a `fork` does not.
    pub(crate) fn is_keeping() -> bool {
        floor().is_some()
    }

    /// Has `spawn` start the keeper with the program's signals blocked, and waits until it has
    /// its copies. Before Linux 5.9 it cannot get a table of its own, and ends at once.
    pub(crate) fn start_keeper(spawn: impl FnOnce(fn()) -> io::Result<()>) -> io::Result<()> {
        spawn(|| {
            if *KEEPER_RUNS.get_or_init(take_copies) {
                run_jobs();
            }
        })?;
        KEEPER_RUNS.wait();
        Ok(())
    }

    /// Runs `job` on the keeper, where the files that it opens take none of the program's numbers.
    /// Without a keeper it runs here.
    pub(crate) fn with_own_table<R: Send + 'static>(job: impl FnOnce() -> R + Send + 'static) -> R {
        if KEEPER_RUNS.get() != Some(&true) || floor().is_none() {
            return job();
        }
        // Unlike a channel, this registers no thread-local destructor, which takes the loader's lock.
        let answer = Arc::new(OnceLock::new());
        let theirs = Arc::clone(&answer);
        add_job(move || _ = theirs.set(Mutex::new(Some(job()))));
        lock(answer.wait()).take().expect("only this thread takes it")
    }

    /// The lowest number from `first` on that a kept descriptor has. Async-signal-safe.
    pub(crate) fn next_kept(first: c_uint) -> Option<c_uint> {
        let numbers = all_kept().filter_map(Kept::in_place).map(|file| file.as_raw_fd() as c_uint);
        numbers.filter(|&number| number >= first).min().filter(|_| floor().is_some())
    }

    /// Whether a kept descriptor has this number. Async-signal-safe, and nearly free if none has.
    pub(crate) fn is_kept(number: RawFd) -> bool {
        all_kept().any(|kept| kept.number.load(Relaxed) == number && kept.in_place().is_some())
            && floor().is_some()
    }

    /// Closes what the keeper has copies of, in the child of a `fork`. Async-signal-safe.
    pub(crate) fn close_kept_in_child() {
        all_kept().filter(|kept| kept.copy.get().is_some()).for_each(Kept::close);
    }

    /// Like [`get`](Self::get), but async-signal-safe, since it restores nothing.
    pub(crate) fn get_in_place(&self) -> Option<BorrowedFd<'_>> {
        self.kept.map_or_else(|| self.identity.find_at(self.number), Kept::in_place)
    }

    /// Whether `other` is open on the file that this descriptor is or was open on.
    pub(crate) fn is_same_file(&self, other: BorrowedFd<'_>) -> bool {
        Identity::of(other) == Ok(self.identity)
    }
}

fn floor() -> Option<RawFd> {
    KEEPING.get().filter(|(_, process)| *process == getpid()).map(|&(floor, _)| floor)
}

fn all_kept() -> impl Iterator<Item = &'static Kept> {
    KEPT.iter().filter_map(OnceLock::get)
}

/// Moves `file` to the first free number from `floor` on, if there is one.
fn raised(file: OwnedFd, floor: RawFd) -> OwnedFd {
    if file.as_raw_fd() >= floor { file } else { fcntl_dupfd_cloexec(&file, floor).unwrap_or(file) }
}

/// Gives this thread a table of its own that holds the kept descriptors. It must hold nothing
/// else, or a pipe that the program closes would stay open.
fn take_copies() -> bool {
    // SAFETY: with this flag, files close only in this thread's new table, where nothing owns them.
    let close = |first: c_uint, last: c_uint| unsafe {
        libc::syscall(libc::SYS_close_range, first, last, libc::CLOSE_RANGE_UNSHARE) == 0
    };
    if !close(c_uint::MAX, c_uint::MAX) {
        return false;
    }
    let mut copies: Vec<RawFd> = all_kept()
        .filter_map(|kept| kept.in_place().map(|file| *kept.copy.get_or_init(|| file.as_raw_fd())))
        .collect();
    copies.sort_unstable();
    let mut first = 0;
    for copy in copies.into_iter().map(RawFd::cast_unsigned) {
        if first < copy {
            close(first, copy - 1);
        }
        first = copy + 1;
    }
    close(first, c_uint::MAX);
    true
}

fn add_job(job: impl FnOnce() + Send + 'static) {
    lock(&JOBS).push_back(Box::new(job));
    JOB_ADDED.notify_one();
}

fn run_jobs() -> ! {
    loop {
        let jobs = JOB_ADDED.wait_while(lock(&JOBS), |jobs| jobs.is_empty());
        let job = jobs.unwrap_or_else(PoisonError::into_inner).pop_front();
        job.into_iter().for_each(|job| job());
    }
}

fn datagram_socket() -> Result<OwnedFd, Errno> {
    net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)
}

/// Runs on the keeper.
fn send_copy(copy: RawFd, to: &SocketAddrAny) -> Result<usize, Errno> {
    // SAFETY: it stays open in the keeper's table until its owner is dropped.
    let files = [unsafe { BorrowedFd::borrow_raw(copy) }];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    let byte = [IoSlice::new(&[0])];
    net::sendmsg_addr(datagram_socket()?, to, &byte, &mut control, SendFlags::DONTWAIT)
}
