//! Points LLVM's tools at our executor.

use std::{ffi::OsString, fmt, path::Path, process::Command};

use jitport_tests::{
    binaries, emulator,
    process::run,
    tools::{self, LLVM_JITLINK, Missing},
    workshop::source,
};

/// One of llvm-jitlink's ways to place code, as its `--use-memmgr` spells it.
#[derive(Clone, Copy)]
pub(crate) struct MemoryManager(&'static str);

impl MemoryManager {
    pub(crate) const DEFAULT: Self = Self("default");
    pub(crate) const SHARED: Self = Self("shared");
    pub(crate) const ALL: [Self; 3] = [Self("generic"), Self("simple-remote"), Self::SHARED];

    /// llvm-jitlink, still to be given its files.
    pub(crate) fn jitlink(self) -> Result<Command, Missing> {
        let mut command = LLVM_JITLINK.command()?;
        command.arg(option("--oop-executor=", binaries::executor()));
        command.arg(format!("--use-memmgr={self}"));
        Ok(command)
    }

    /// The same, with the ORC runtime.
    pub(crate) fn jitlink_with_runtime(self) -> Result<Command, Missing> {
        let mut command = self.jitlink()?;
        command.arg(option("--orc-runtime=", &tools::orc_runtime()?));
        Ok(command)
    }
}

impl fmt::Display for MemoryManager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

/// llvm-jitlink, with a script from `programs/` between it and our executor.
pub(crate) fn jitlink_through(script: &str) -> Result<Command, Missing> {
    let mut command = LLVM_JITLINK.command()?;
    command.arg(option("--oop-executor=", &source(script))).env("EXECUTOR", binaries::executor());
    Ok(command)
}

/// One word made of an option's name and a path.
pub(crate) fn option(name: &str, path: &Path) -> OsString {
    [name.as_ref(), path.as_os_str()].into_iter().collect()
}

/// What a program prints if it runs in our executor and goes on to print `rest`.
pub(crate) fn in_our_executor(rest: &str) -> String {
    let executor = emulator::program_of(binaries::executor()).canonicalize().unwrap();
    format!("in {}\n{rest}", executor.display())
}

/// Asserts that the controller's program runs in our executor, prints `text` and succeeds.
#[track_caller]
pub(crate) fn assert_prints(controller: &mut Command, text: &str) {
    run(controller).assert_status(0).assert_stdout(&in_our_executor(text)).assert_quiet();
}
