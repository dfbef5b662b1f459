//! The Rust controller, against jitport's executor over each transport and against LLVM's.

mod calls;
mod code;
mod deaths;
mod hostile;
mod memory;
mod starting;

use std::fmt;
use std::process::ExitCode;

use jitport::Addr;
use jitport::connection::sps::{Decode, DecodeError, Encode};
use jitport::controller::{self, Controller, Launcher, Library};
use jitport_tests::tools::{LLVM_EXECUTOR, Missing};
use jitport_tests::workshop::Workshop;
use jitport_tests::{binaries, emulator, harness};

use crate::code::{INCREMENT, SPIN};

fn main() -> ExitCode {
    controller::serve_if_spawned();
    binaries::build();
    harness::run([
        calls::tests(),
        memory::tests(),
        deaths::tests(),
        starting::tests(),
        hostile::tests(),
    ])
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
