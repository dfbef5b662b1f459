//! Programs that embed each version of LLVM.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, OnceLock};
use std::{env, fs};

use jitport_tests::c_library::Library;
use jitport_tests::tools::{Missing, llvm_flags_of};
use jitport_tests::workshop::Workshop;

/// What `exceptions.cpp` prints.
pub(crate) const UNWOUND: &str =
    "unwound 3\nunwound 2\nunwound 1\ncaught the bottom\ncaught out_of_range\n";

/// LLVM's headers are slow to compile, so only `.ci/extended` takes the versions between.
pub(crate) fn versions() -> Vec<u32> {
    match env::var_os("JITPORT_EVERY_LLVM") {
        Some(_) => vec![19, 20, 21, 22],
        None => vec![19, 22],
    }
}

/// A source in `programs/`, which is compiled once for all the tests of a version.
pub(crate) fn program(source: &'static str, version: u32) -> Result<PathBuf, Missing> {
    type Slot = Arc<OnceLock<Result<PathBuf, Missing>>>;
    static PROGRAMS: Mutex<BTreeMap<(&str, u32), Slot>> = Mutex::new(BTreeMap::new());
    let slot = PROGRAMS.lock().unwrap().entry((source, version)).or_default().clone();
    slot.get_or_init(|| compile(source, version)).clone()
}

fn compile(source: &str, version: u32) -> Result<PathBuf, Missing> {
    let mut flags = [llvm_flags_of(version)?, Library::Plain.flags()?].concat();
    if source.ends_with(".c") {
        flags.retain(|flag| !flag.starts_with("-std="));
    }
    let workshop = Workshop::new();
    let built = workshop.compile(source, &version.to_string(), flags)?;
    let kept = Path::new(env!("CARGO_TARGET_TMPDIR")).join(built.file_name().unwrap());
    fs::copy(built, &kept).unwrap();
    Ok(kept)
}

pub(crate) fn command(source: &'static str, version: u32) -> Result<Command, Missing> {
    program(source, version).map(Command::new)
}

/// What a program prints that starts by saying which process it is in.
pub(crate) fn printed_in(process: &Path, rest: &str) -> String {
    format!("in {}\n{rest}", process.canonicalize().unwrap().display())
}

pub(crate) fn module(workshop: &Workshop) -> Result<PathBuf, Missing> {
    workshop.compile("lljit/module.c", "o", ["-c", "-O2"])
}
