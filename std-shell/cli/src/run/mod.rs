//! `jitport run` for C, C++, assembly and LLVM IR.
//!
//! The sources are compiled through a [`cache`]. Then LLVM's JIT linker loads the program into this
//! process ([`jit`]), unless it would not behave there as a native build does. Such a program is
//! linked by the system's linker, and takes this process over by `exec` ([`native`]).

mod cache;
mod command_line;
mod compile;
mod jit;
mod link;
mod native;

use std::env;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

pub(crate) use command_line::CommandLine;
pub(crate) use native::CrashReport;

use crate::llvm::Toolchain;
use crate::{Error, inherited};
use cache::Cache;
use compile::{Compiler, ThreadLocals};

pub(crate) fn run(line: &CommandLine) -> Result<ExitCode, Error> {
    line.check_files()?;
    let limits = jitport::internal::limits_from_environment()?;
    let toolchain = Toolchain::find()?;
    let cache = Cache::open(line.is_cached)?;
    let compiler = Compiler::new(&toolchain.clang, line, &cache)?;

    let mut obstacle = jit::obstacle_in_flags(line);
    let thread_locals =
        if obstacle.is_some() { ThreadLocals::Native } else { ThreadLocals::Emulated };
    let objects = compiler.objects(thread_locals)?;
    if obstacle.is_none() {
        match jit::merge(&compiler, &objects)? {
            Ok(merged) => {
                drop((compiler, objects));
                let merged = cache.close_keeping(&merged)?.file;
                return jit::run(&toolchain, merged, line)?
                    .map_or_else(|| start_again_natively(line), Ok);
            }
            Err(found) => obstacle = Some(found),
        }
    }
    obstacle.iter().for_each(|obstacle| explain(line, obstacle));
    let program = native::link(&toolchain, &compiler, objects)?;
    drop(compiler);
    Err(native::exec(cache.close_keeping(&program)?, line, limits))
}

fn explain(line: &CommandLine, obstacle: &str) {
    if line.is_verbose && !line.is_native {
        eprintln!("jitport: linking natively, since {obstacle}");
    }
}

/// The JIT linker has failed, before any of the program ran. The system's linker either succeeds or
/// gives the errors that users know. It gets a fresh process, since this one has become an executor.
fn start_again_natively(line: &CommandLine) -> Result<ExitCode, Error> {
    explain(line, "the JIT linker has failed");
    let mut again = Command::new(env::current_exe()?);
    again.args(["run", command_line::NATIVE]).args(env::args_os().skip(2));
    Err(exec(again).into())
}

/// Replaces this process, and gives the new program what this one inherited.
#[allow(unsafe_code, reason = "`exec` resets a signal, which is restored after it")]
fn exec(mut command: Command) -> io::Error {
    let restore = || {
        inherited::restore();
        Ok(())
    };
    // SAFETY: `exec` does not fork, so the closure runs in an ordinary process.
    unsafe { command.pre_exec(restore) }.exec()
}
