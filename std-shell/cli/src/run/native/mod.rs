//! The system's linker makes an executable, which replaces this process.
//!
//! No executor is left there. So `crash.c` is linked in to get a crash its [`report`], and a
//! [`watchdog`] process enforces the executor's limits.

mod report;
mod watchdog;

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use jitport::internal::ProcessLimits;
use object::{File, Object as _, ObjectSymbol};

pub(crate) use report::CrashReport;

use super::cache::Kept;
use super::command_line::{CommandLine, ForLinker, Kind};
use super::compile::{Compiler, Object, ThreadLocals};
use super::link;
use crate::Error;
use crate::llvm::{Toolchain, joined};

/// How the flags start with which a program has crash handlers of its own, or no dynamic linker.
const WITHOUT_CRASH_C: [&str; 4] = ["-fsanitize=", "-static", "-nostd", "-m32"];

/// Makes the executable. Some of the `objects` may have been compiled for the JIT linker.
pub(super) fn link<'a>(
    toolchain: &Toolchain,
    compiler: &Compiler<'a>,
    mut objects: Vec<Object<'a>>,
) -> Result<PathBuf, Error> {
    let emulating: Vec<_> = objects.iter_mut().filter(|object| has_emulated_tls(object)).collect();
    let sources: Vec<_> = emulating.iter().map(|object| object.origin).collect();
    for (old, new) in
        emulating.into_iter().zip(compiler.compile_all(&sources, ThreadLocals::Native)?)
    {
        *old = new;
    }

    let line = compiler.line;
    // C++'s driver adds libm and libstdc++. `-rdynamic` lets plug-ins call the program.
    let mut arguments = ["--driver-mode=g++", "-rdynamic"].map(OsString::from).to_vec();
    arguments.extend(line.flags.iter().cloned());
    arguments.extend(objects.iter().map(|object| object.path.clone().into()));
    if has_crash_c(line) {
        let defines = [("JITPORT", &env::current_exe()?), ("SYMBOLIZER", &toolchain.symbolizer())];
        let mut flags = defines.map(|(name, path)| define_string(name, path)).to_vec();
        flags.push("-fexceptions".into());
        arguments.push(compiler.built_in(include_str!("crash.c"), &flags)?.into());
    }
    // Libraries may have been named before the files that use them, or in any order.
    arguments.push("-Wl,--start-group".into());
    arguments.extend(line.for_linker.iter().map(|word| word.word().into()));
    arguments.push("-Wl,--end-group,--as-needed".into());
    for folder in library_folders(line) {
        arguments.extend(["-Xlinker".into(), joined("-rpath=", path::absolute(folder)?)]);
    }
    link::link(compiler, &objects, &arguments)?.map_err(|messages| {
        eprint!("{messages}");
        "cannot link the program".into()
    })
}

fn has_crash_c(line: &CommandLine) -> bool {
    line.flag_starting(&WITHOUT_CRASH_C).is_none()
}

fn has_emulated_tls(object: &Object<'_>) -> bool {
    let is_emulated = |bytes: Vec<u8>| {
        let has_name = |file: File| {
            file.symbols().any(|it| it.name().is_ok_and(|it| it.starts_with("__emutls_")))
        };
        File::parse(&*bytes).is_ok_and(has_name)
    };
    object.origin.kind != Kind::Object && fs::read(&object.path).is_ok_and(is_emulated)
}

/// A shared library that the linker has found must be found again when the program starts.
fn library_folders(line: &CommandLine) -> impl Iterator<Item = PathBuf> {
    let named = line.for_linker.iter().filter_map(|word| match word {
        ForLinker::SharedLibrary(path) => path.parent(),
        _ => None,
    });
    named.chain(line.linker_values("-L").map(Path::new)).map(|folder| Path::new(".").join(folder))
}

fn define_string(name: &str, path: &Path) -> OsString {
    let bytes = path.as_os_str().as_bytes().iter().map(|byte| format!("\\{byte:03o}"));
    format!("-D{name}=\"{}\"", bytes.collect::<String>()).into()
}

/// Starts the `program`, and returns only if it cannot.
pub(super) fn exec(program: Kept, line: &CommandLine, limits: ProcessLimits) -> Error {
    let exec = |path: PathBuf| {
        let mut command = Command::new(path);
        command.arg0(line.name()).args(&line.args);
        super::exec(command)
    };
    let error = watchdog::start(limits, has_crash_c(line)).err().unwrap_or_else(|| {
        // gdb and perf need a path that lasts, to read the program's symbols. But another run may
        // have evicted it by now.
        let error = program.path.map(exec).filter(|error| error.kind() != ErrorKind::NotFound);
        error.unwrap_or_else(|| exec(format!("/proc/self/fd/{}", program.file.as_raw_fd()).into()))
    });
    format!("cannot start the program: {error}").into()
}
