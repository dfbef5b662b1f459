//! The Rust controller, against jitport's executor over each transport and against LLVM's.

mod admission;
mod calls;
mod code;
mod deaths;
mod descriptors;
mod forks;
mod hostile;
mod memory;
mod signals;
mod stale;
mod starting;

use std::process::ExitCode;
use std::{env, fmt};

use jitport::Addr;
use jitport::connection::sps::{Decode, DecodeError, Encode};
use jitport::controller::{self, Controller, Launcher, Library};
use jitport_tests::harness::Trial;
use jitport_tests::tools::{LLVM_EXECUTOR, Missing};
use jitport_tests::workshop::Workshop;
use jitport_tests::{alone, binaries, emulator, harness, process};

use crate::code::{INCREMENT, SPIN};

fn main() -> ExitCode {
    controller::serve_if_spawned();
    let cases = [descriptors::cases(), signals::cases(), forks::cases()];
    if let Some(status) = admission::be_subject_if_asked() {
        return status;
    }
    if env::args().nth(1).is_some_and(|first| first == ALONE) {
        return alone::run(cases);
    }
    binaries::build();
    harness::run([
        calls::tests(),
        memory::tests(),
        deaths::tests(),
        starting::tests(),
        hostile::tests(),
        stale::tests(),
        admission::tests(),
        cases.into_iter().flatten().map(in_new_process).collect(),
    ])
}

/// The argument with which [`alone::run`] runs one case.
const ALONE: &str = "--in-this-process";

/// For a case that changes the whole process. None of them needs a tool.
fn in_new_process((name, _): alone::Case) -> Trial {
    harness::test(name.clone(), move || {
        emulator::rule_out("the kernel to start this program")?;
        process::run(emulator::this_program().args([ALONE, &name])).assert_status(0);
        Ok(())
    })
}

/// An executor, and the way to it.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Pair {
    Ring,
    Pipes,
    ThisProgram,
    LlvmOverSocket,
    LlvmOverPipes,
}

const OURS: [Pair; 3] = [Pair::Ring, Pair::Pipes, Pair::ThisProgram];
const ALL: [Pair; 5] =
    [Pair::Ring, Pair::Pipes, Pair::ThisProgram, Pair::LlvmOverSocket, Pair::LlvmOverPipes];

impl fmt::Display for Pair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl Pair {
    fn launcher(self) -> Result<Launcher, Missing> {
        Ok(match self {
            Self::Ring => Launcher::new(binaries::executor()),
            Self::Pipes => Launcher::new(binaries::executor()).over_pipes(),
            Self::ThisProgram => {
                emulator::rule_out("the kernel to start this program")?;
                Launcher::this_program()
            }
            Self::LlvmOverSocket => Launcher::new(LLVM_EXECUTOR.find()?),
            Self::LlvmOverPipes => Launcher::new(LLVM_EXECUTOR.find()?).over_pipes(),
        })
    }

    fn spawn(self) -> Result<Controller, Missing> {
        Ok(self.launcher()?.spawn().unwrap())
    }
}

/// How this program is reached as its own executor.
const CHANNELS: [&str; 2] = ["ring", "pipes"];

fn this_program_over(channel: &str) -> Launcher {
    let launcher = Launcher::this_program();
    if channel == "pipes" { launcher.over_pipes() } else { launcher }
}

/// `programs/wrappers.c`, opened in an executor.
struct Wrappers(Library);

impl Wrappers {
    fn open(executor: &Controller) -> Result<Self, Missing> {
        let workshop = Workshop::new();
        Ok(Self(executor.open(workshop.shared_library("wrappers.c")?).unwrap()))
    }

    fn get(&self, name: &str) -> Addr {
        self.0.lookup(name).unwrap().unwrap()
    }
}

fn from_libc(executor: &Controller, name: &str) -> Addr {
    executor.process().unwrap().lookup(name).unwrap().unwrap()
}

fn is_running(pid: u32) -> bool {
    std::path::Path::new(&format!("/proc/{pid}")).exists()
}

/// Bytes without a length in front.
#[derive(Debug, PartialEq)]
struct Raw(Vec<u8>);

impl Encode for Raw {
    fn encode(&self, put: &mut impl FnMut(&[u8])) {
        put(&self.0);
    }
}

impl Decode<'_> for Raw {
    fn decode(input: &mut &[u8]) -> Result<Self, DecodeError> {
        Ok(Self(std::mem::take(input).to_vec()))
    }
}

/// Runs `body` in the child of a `fork`, and panics if it does.
#[allow(unsafe_code, reason = "forks")]
fn in_forked_child(body: impl FnOnce()) {
    // SAFETY: the child never returns to the caller. The status has room.
    let status = unsafe {
        let mut status = libc::fork();
        if status == 0 {
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
            libc::_exit(outcome.is_err().into());
        }
        libc::waitpid(status, &raw mut status, 0);
        status
    };
    assert_eq!(status, 0);
}
