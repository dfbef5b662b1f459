//! jitport's own programs, built from the current sources.
//!
//! Cargo builds a package's binaries only for that package's tests, so the first use here runs
//! Cargo again. Tests get a debug build; benchmarks and `cargo test --release` get a release build.
//! They are built without Cranelift, which takes longer to compile than all the rest.
//!
//! That Cargo inherits the environment, so a [`sanitizer`](crate::sanitizer) is in them too. In an
//! [`emulator`], whoever built the test has built them.

use std::{
    collections::HashMap,
    env,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use serde_json::Value;

use crate::emulator;

/// The `jitport` program.
pub fn jitport() -> &'static Path {
    &BINARIES["jitport"]
}

/// The `jitport-executor` program.
pub fn executor() -> &'static Path {
    &BINARIES["jitport-executor"]
}

/// Builds the programs now. Call it from `main`, so that no test's watchdog counts the wait.
pub fn build() {
    LazyLock::force(&BINARIES);
}

static BINARIES: LazyLock<HashMap<String, PathBuf>> = LazyLock::new(|| {
    let this = env::current_exe().expect("a program");
    if emulator::is_in_use() {
        let folder = this.ancestors().nth(2).expect("it lies in PROFILE/deps");
        let launcher = |name: &str| (name.into(), emulator::launcher_of(&folder.join(name)));
        return ["jitport", "jitport-executor"].map(launcher).into();
    }
    let profile = if cfg!(debug_assertions) { "dev" } else { "release" };
    let depth = if env::var_os("CARGO_BUILD_TARGET").is_some() { 4 } else { 3 };
    let target = this.ancestors().nth(depth).expect("it lies in TARGET/[TRIPLE/]PROFILE/deps");
    let cargo = Command::new(env!("CARGO"))
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .args(["build", "--package", "jitport-cli", "--bins", "--profile", profile])
        .arg("--no-default-features")
        // They share what is compiled with the full programs, and do not take their place.
        .env("CARGO_BUILD_BUILD_DIR", target)
        .env("CARGO_TARGET_DIR", target.join("without-cranelift"))
        .arg("--message-format=json-render-diagnostics")
        .output()
        .expect("cargo starts");
    assert!(
        cargo.status.success(),
        "jitport-cli does not build:\n{}",
        String::from_utf8_lossy(&cargo.stderr)
    );
    String::from_utf8_lossy(&cargo.stdout).lines().filter_map(binary_in).collect()
});

/// The name and path of the binary that one of Cargo's messages announces, if it does.
fn binary_in(message: &str) -> Option<(String, PathBuf)> {
    let message: Value = serde_json::from_str(message).ok()?;
    let name = message["target"]["name"].as_str()?;
    let path = message["executable"].as_str()?;
    Some((name.into(), path.into()))
}
