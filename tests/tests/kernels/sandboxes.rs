//! Hosts without `membarrier(SYNC_CORE)` and without hole punching.

use std::process::Command;
use std::sync::mpsc;
use std::{fmt, thread};

use jitport::heap::{CodeHeap, HeapOptions};
use jitport::internal::Barrier;
use jitport_tests::harness::Outcome;
use jitport_tests::process::{run, stdout_of};
use jitport_tests::tools::{LLVM_JITLINK, Missing, Tool};
use jitport_tests::workshop::Workshop;
use jitport_tests::{binaries, cases};
use libc::{BPF_JEQ, BPF_JGE, BPF_JSET, EINVAL, ENOSYS, EOPNOTSUPP, EPERM};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

use crate::filter::{self, Refusal};
use crate::host::{KIB, MIB, in_child, shared_bytes};
use crate::machine_code::{call, publish, returning};

cases![for [Sandbox::Runsc, Sandbox::LikeRunsc, Sandbox::NoMembarrier] =>
    a_barrier_is_found_and_leaves_the_thread_where_it_may_run,
    another_thread_runs_each_function_as_a_heap_is_reused,
    few_survivors_keep_little_memory,
    llvm_links_through_shared_memory,
    the_doctor_tells_what_is_used_instead,
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Sandbox {
    /// gVisor itself.
    Runsc,
    /// A filter that refuses what gVisor refuses.
    LikeRunsc,
    /// The same, and all of `membarrier`.
    NoMembarrier,
}

impl fmt::Display for Sandbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

const NO_MEMBARRIER: Refusal = Refusal::of(libc::SYS_membarrier, EPERM);

const AS_GVISOR: [Refusal; 3] = [
    Refusal::of(libc::SYS_membarrier, EINVAL).when(
        0,
        BPF_JGE,
        libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED_SYNC_CORE,
    ),
    Refusal::of(libc::SYS_madvise, ENOSYS).when(2, BPF_JEQ, libc::MADV_REMOVE),
    Refusal::of(libc::SYS_fallocate, EOPNOTSUPP).when(1, BPF_JSET, libc::FALLOC_FL_PUNCH_HOLE),
];

impl Sandbox {
    /// A command that runs `command`, which has only a program and arguments, in this sandbox.
    fn around(self, command: Command) -> Result<Command, Missing> {
        match self {
            Self::Runsc => {
                let runsc = || {
                    let mut runsc = Tool::program("runsc", "runsc").native().command()?;
                    runsc.args(["--rootless", "--network=none", "do"]);
                    Ok(runsc)
                };
                if !run(runsc()?.arg("true")).status.success() {
                    return Err(Missing::from_host("runsc does not start here"));
                }
                let mut runsc = runsc()?;
                runsc.arg(command.get_program()).args(command.get_args());
                Ok(runsc)
            }
            Self::LikeRunsc => filter::around(command, &AS_GVISOR),
            Self::NoMembarrier => {
                filter::around(command, &[&[NO_MEMBARRIER], &AS_GVISOR[..]].concat())
            }
        }
    }

    fn enter(self) -> Outcome {
        filter::restart(|command| self.around(command))
    }

    fn barrier(self) -> Barrier {
        if self == Self::NoMembarrier { Barrier::Migration } else { Barrier::Expedited }
    }
}

fn a_barrier_is_found_and_leaves_the_thread_where_it_may_run(sandbox: Sandbox) -> Outcome {
    sandbox.enter()?;
    assert_eq!(Barrier::issue(), Ok(Barrier::Alone));
    let among_threads = || {
        let mut pinned = CpuSet::new();
        pinned.set(sched_getcpu());
        for affinity in [sched_getaffinity(None).unwrap(), pinned] {
            sched_setaffinity(None, &affinity).unwrap();
            assert_eq!(Barrier::issue(), Ok(sandbox.barrier()));
            assert_eq!(sched_getaffinity(None), Ok(affinity));
        }
    };
    thread::scope(|scope| scope.spawn(among_threads).join().unwrap());
    Ok(())
}

/// Sixteen times the heap's range passes through it, on both sides of a fork.
fn another_thread_runs_each_function_as_a_heap_is_reused(sandbox: Sandbox) -> Outcome {
    sandbox.enter()?;
    let heap = CodeHeap::with_options(HeapOptions::new().size(MIB)).unwrap();
    let kept = publish(&heap, 1);
    let churn = || {
        thread::scope(|scope| {
            let (sender, receiver) = mpsc::sync_channel(4);
            scope.spawn(move || receiver.iter().for_each(|(n, it)| assert_eq!(call(&it), n)));
            for round in 0..512 {
                sender.send((round, heap.publish(&returning(round, 32 * KIB)).unwrap())).unwrap();
            }
        });
        assert_eq!(call(&kept), 1);
    };
    churn();
    assert!(in_child(churn).success());
    churn();
    Ok(())
}

fn few_survivors_keep_little_memory(sandbox: Sandbox) -> Outcome {
    if sandbox == Sandbox::Runsc {
        return Err(Missing::from_host("gVisor does not show the size of shared memory"));
    }
    sandbox.enter()?;
    let heap = CodeHeap::new().unwrap();
    let mut blocks = Vec::from_iter((0..1024).map(|n| heap.publish(&returning(n, 64 * KIB))));
    assert!(shared_bytes(heap.range())? >= 64 * MIB);
    blocks = blocks.into_iter().step_by(128).collect();
    heap.trim().unwrap();
    let left = shared_bytes(heap.range())?;
    assert!(left <= 8 * 256 * KIB, "{left} bytes are left");
    assert!(blocks.iter().flatten().map(call).eq((0..1024).step_by(128)));
    Ok(())
}

fn llvm_links_through_shared_memory(sandbox: Sandbox) -> Outcome {
    let (workshop, mut jitlink) = (Workshop::new(), LLVM_JITLINK.command()?);
    jitlink.arg(format!("--oop-executor={}", binaries::executor().display()));
    jitlink.arg("--use-memmgr=shared").arg(workshop.object("sections.c")?);
    let output = stdout_of(&mut sandbox.around(jitlink)?);
    assert!(output.ends_with("\ntotal 42\n"), "{output}");
    Ok(())
}

fn doctor() -> Command {
    let mut doctor = Command::new(binaries::jitport());
    doctor.arg("doctor");
    doctor
}

#[track_caller]
fn assert_rows(doctor: &mut Command, rows: &[(&str, &str)]) {
    let report = stdout_of(doctor);
    for (name, start) in rows {
        assert!(report.contains(&format!("  {name:<20} {start}")), "{name} in {report}");
    }
}

fn the_doctor_tells_what_is_used_instead(sandbox: Sandbox) -> Outcome {
    let barrier = format!("works: {}", sandbox.barrier());
    let rows = [
        ("TwoViews", "works"),
        ("barrier", &barrier),
        ("hole punching", "refused"),
        ("executor", "works"),
    ];
    assert_rows(&mut sandbox.around(doctor())?, &rows);
    Ok(())
}

/// gVisor names the asking process as the peer of every socket.
pub(crate) mod hidden_peers {
    use std::io::ErrorKind;
    use std::os::fd::AsRawFd;
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

    use jitport::controller::Launcher;
    use jitport::ring::{Client, Handle, Options, Server};
    use jitport_tests::emulator;
    use rustix::net::sockopt::set_socket_passcred;
    use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType, send, socketpair};
    use rustix::process::Uid;
    use rustix::thread::set_thread_uid;

    use super::*;

    cases![a_ring_tells_users_apart, a_launchers_message_counts_only_from_the_parent];

    /// On Linux a user belongs to a thread.
    fn as_user<R: Send + 'static>(
        uid: u32,
        body: impl FnOnce() -> R + Send + 'static,
    ) -> thread::JoinHandle<R> {
        thread::spawn(move || {
            set_thread_uid(Uid::from_raw(uid)).unwrap();
            body()
        })
    }

    fn serve_as(uid: u32) -> (SocketAddr, Handle) {
        let address = SocketAddr::from_abstract_name(format!("jitport-{uid}")).unwrap();
        let mut server = Server::new(Options::new()).unwrap();
        server.listen(UnixListener::bind_addr(&address).unwrap()).unwrap();
        let handle = server.handle();
        as_user(uid, move || server.run());
        (address, handle)
    }

    fn a_ring_tells_users_apart() -> Outcome {
        Sandbox::Runsc.enter()?;
        let [(of_root, _root), (of_user, _user)] = [0, 1000].map(serve_as);
        let refusal = |uid, address: &SocketAddr| {
            let address = address.clone();
            let connect = move || Client::connect(&address).err().map(|error| error.to_string());
            as_user(uid, connect).join().unwrap()
        };
        let connect = || UnixStream::connect_addr(&of_root).unwrap();
        let mut silent = Vec::from_iter((0..129).map(|_| connect()));

        assert_eq!([refusal(0, &of_root), refusal(1000, &of_user)], [None, None]);
        assert_eq!(refusal(1000, &of_root).unwrap(), "the ring server does not admit this process");
        assert_eq!(
            refusal(2000, &of_user).unwrap(),
            "the ring server belongs to another user (uid 1000)"
        );
        Client::over(silent.pop().unwrap()).unwrap();
        assert_eq!(
            Client::over(silent.remove(0)).unwrap_err().kind(),
            ErrorKind::ConnectionRefused
        );
        Ok(())
    }

    fn a_launchers_message_counts_only_from_the_parent() -> Outcome {
        Sandbox::Runsc.enter()?;
        Launcher::this_program().spawn().unwrap();
        for is_from_parent in [true, false] {
            let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
            let (sender, token) = socketpair(family, kind, SocketFlags::empty(), None).unwrap();
            set_socket_passcred(&token, true).unwrap();
            let message = b"started by jitport's Launcher::this_program";
            let write = || _ = send(&sender, message, SendFlags::empty()).unwrap();
            if is_from_parent {
                write()
            } else {
                assert!(in_child(write).success())
            }

            let args = ["--jitport-executor", &token.as_raw_fd().to_string(), "--version"];
            let output = run(emulator::this_program().args(args));
            assert_eq!(output.stdout.starts_with("jitport-executor "), is_from_parent);
        }
        Ok(())
    }
}

/// With nothing to make a barrier of, freed code is never reused.
pub(crate) mod no_barrier {
    use super::*;

    cases![for [EPERM, 0] => a_heap_fails_when_its_range_is_used_up, the_doctor_says_so];

    const REASON: &str = "membarrier failed: this host allows neither that nor moving a thread";

    /// With an `errno` of zero, moving a thread succeeds and does nothing, as under gVisor.
    fn around(command: Command, errno: i32) -> Result<Command, Missing> {
        // One preemption would pass for the only move among two CPUs, so the count stands still too.
        let [no_move, no_count] =
            [libc::SYS_sched_setaffinity, libc::SYS_getrusage].map(|it| Refusal::of(it, errno));
        if errno == 0 && sched_getaffinity(None).unwrap().count() == 1 {
            return Err(Missing::from_host("one CPU needs no move"));
        }
        filter::around(command, &[NO_MEMBARRIER, no_move, no_count])
    }

    fn a_heap_fails_when_its_range_is_used_up(errno: i32) -> Outcome {
        filter::restart(|command| around(command, errno))?;
        let heap = CodeHeap::with_options(HeapOptions::new().size(MIB)).unwrap();
        let churn = || (0..65).find_map(|n| Some((n, heap.publish(&[0; 16 * KIB]).err()?)));
        let (round, error) = thread::scope(|scope| scope.spawn(churn).join()).unwrap().unwrap();
        assert!(round >= 48 && error.to_string().starts_with(REASON), "{round}: {error}");
        Ok(())
    }

    fn the_doctor_says_so(errno: i32) -> Outcome {
        let refused = format!("refused: {REASON}");
        let rows = [("TwoViews", &*refused), ("barrier", &refused), ("hole punching", "works")];
        assert_rows(&mut around(doctor(), errno)?, &rows);
        Ok(())
    }
}
