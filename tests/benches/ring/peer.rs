//! The other process of a round, and the cores that the two run on.

use std::env;
use std::fs;
use std::io::stdin;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::process::{self, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use jitport_tests::process::Process;
use jitport_tests::tools::Missing;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

const ROLE: &str = "JITPORT_BENCH_ROLE";

/// Where the side that measures runs, and where its peer does.
#[derive(Clone, Copy)]
pub(crate) struct Cores {
    pub(crate) near: usize,
    pub(crate) far: usize,
}

impl Cores {
    pub(crate) fn apart() -> Result<Self, Missing> {
        match allowed_cores()[..] {
            [near, far, ..] => Ok(Self { near, far }),
            _ => Err(Missing::because("this benchmark needs two cores")),
        }
    }

    pub(crate) fn shared() -> Self {
        let core = allowed_cores()[0];
        Self { near: core, far: core }
    }

    /// Runs `start` on the far core, where whatever it starts will stay, and moves to the near one.
    pub(crate) fn start<T>(self, start: impl FnOnce() -> T) -> T {
        pin(self.far);
        let started = start();
        pin(self.near);
        started
    }

    /// Starts this program in `role`, with `input` as its standard input.
    pub(crate) fn start_peer(self, role: &str, input: impl Into<OwnedFd>) -> Process {
        let mut command = Command::new(env::current_exe().unwrap());
        self.start(|| Process::spawn(command.env(ROLE, role).stdin(Stdio::from(input.into()))))
    }

    /// Starts this program in `role`, with a listener at the address that it returns.
    pub(crate) fn start_listener(self, role: &str) -> (Process, SocketAddr) {
        let address =
            SocketAddr::from_abstract_name(format!("jitport-bench-{}", process::id())).unwrap();
        (self.start_peer(role, UnixListener::bind_addr(&address).unwrap()), address)
    }

    /// Starts this program in `role`, at the other end of a socket.
    pub(crate) fn connect_peer(self, role: &str) -> (Process, UnixStream) {
        let (near, far) = UnixStream::pair().unwrap();
        (self.start_peer(role, far), near)
    }
}

fn allowed_cores() -> Vec<usize> {
    let allowed = sched_getaffinity(None).unwrap();
    (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect()
}

fn pin(core: usize) {
    let mut only = CpuSet::new();
    only.set(core);
    sched_setaffinity(None, &only).unwrap();
}

/// What this process was started as, if it is a peer.
pub(crate) fn role() -> Option<String> {
    env::var(ROLE).ok()
}

/// A peer's link to the side that measures.
pub(crate) fn input() -> OwnedFd {
    stdin().as_fd().try_clone_to_owned().unwrap()
}

/// The share of one core that `processes`, each of one thread, use together while left alone.
pub(crate) fn load(processes: &[&Process]) -> f64 {
    let busy_seconds = || processes.iter().copied().map(busy_seconds).sum::<f64>();
    // Time to start up.
    thread::sleep(Duration::from_millis(100));
    let (start, before) = (Instant::now(), busy_seconds());
    thread::sleep(Duration::from_secs(1));
    (busy_seconds() - before) / start.elapsed().as_secs_f64()
}

/// The CPU time that `server` takes for each `call`, when there is one every millisecond. A call
/// must return one more than it is given.
pub(crate) fn cpu_per_call(server: &Process, mut call: impl FnMut(u64) -> u64) -> f64 {
    const TIMED: u64 = 1000;
    let start = Instant::now();
    let paced = |number| {
        assert_eq!(call(number), number + 1);
        thread::sleep(Duration::from_millis(number + 1).saturating_sub(start.elapsed()));
    };
    let before = busy_seconds(server);
    (0..TIMED).for_each(paced);
    (busy_seconds(server) - before) / TIMED as f64
}

fn busy_seconds(process: &Process) -> f64 {
    let stat = fs::read_to_string(format!("/proc/{}/schedstat", process.id())).unwrap();
    stat.split(' ').next().unwrap().parse::<f64>().unwrap() / 1e9
}

/// Lets this process and its peers each open `count` files.
pub(crate) fn allow_files(count: u64) -> Result<(), Missing> {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: current.map(|now| now.max(count)), maximum })
        .map_err(|_| Missing::because("too few files may be open"))
}
