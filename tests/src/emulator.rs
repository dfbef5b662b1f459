//! Tests that are built for another CPU, and run in `qemu-user`.
//!
//! `JITPORT_EMULATOR` then holds the emulator's command line. The compilers and LLVM's controllers
//! stay native, and the kernel is not asked to know foreign programs.

use std::{
    env, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use jitport::controller::Launcher;

use crate::{binaries, sanitizer, tools::Missing, workshop::source};

const EXTENSION: &str = "emulated";

/// Whether this test runs in an emulator.
pub fn is_in_use() -> bool {
    env::var_os("JITPORT_EMULATOR").is_some()
}

/// Has the test ignored in an emulator, because it `needs` what only the real machine has.
pub fn rule_out(needs: &str) -> Result<(), Missing> {
    match is_in_use() {
        true => Err(Missing::from_host(format!("emulated, and needs {needs}"))),
        false => Ok(()),
    }
}

/// How many of the `wanted` rounds of a long test to run. An emulator gets a fiftieth and a
/// [`sanitizer`] a tenth, or four.
pub fn rounds(wanted: usize) -> usize {
    let slowdown = match () {
        () if is_in_use() => 50,
        () if sanitizer::is_in_use() => 10,
        () => 1,
    };
    wanted.div_ceil(slowdown).max(wanted.min(4))
}

/// How the kernel shows the access to a child's code. An emulator only reads it.
pub fn access_to_code() -> &'static str {
    if is_in_use() { "r--" } else { "r-x" }
}

/// What to start in order to run `program`, which was built like this test.
pub fn launcher_of(program: &Path) -> PathBuf {
    if !is_in_use() {
        return program.into();
    }
    let link = program.with_added_extension(EXTENSION);
    match symlink(source("emulated.sh"), &link) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => panic!("{link:?}: {error}"),
        _ => link,
    }
}

/// The inverse of [`launcher_of`].
pub fn program_of(launcher: &Path) -> PathBuf {
    if is_in_use() { launcher.with_extension("") } else { launcher.into() }
}

/// A command that starts this test program again.
pub fn this_program() -> Command {
    Command::new(launcher_of(&env::current_exe().expect("a program")))
}

/// [`Launcher::this_program`]. Only the kernel can start that, so an emulator gets
/// `jitport-executor`.
pub fn own_executor() -> Launcher {
    if is_in_use() { Launcher::new(binaries::executor()) } else { Launcher::this_program() }
}

/// Has `command`, which starts a [launcher](launcher_of), load `library` first.
pub fn preload(command: &mut Command, library: &Path) {
    match is_in_use() {
        true => command.env("QEMU_SET_ENV", format!("LD_PRELOAD={}", library.display())),
        false => command.env("LD_PRELOAD", library),
    };
}

/// What makes clang compile for the CPU of this test.
pub(crate) fn clang_target() -> Option<String> {
    is_in_use().then(|| format!("--target={}-linux-gnu", env::consts::ARCH))
}
