//! The C library, built from the current sources by `ffi/install` and found through pkg-config.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use crate::process::stdout_of;
use crate::tools::{Missing, Tool};

const PKG_CONFIG: Tool = Tool::program("pkg-config", "pkgconf");

/// One build of the library. Tests get a debug build, and benchmarks a release build.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Library {
    /// As its users get it.
    Plain,
    /// With its Rust under AddressSanitizer too.
    Sanitized,
    /// Without `std`.
    Freestanding,
}

/// The folder of the crate `jitport-ffi`.
pub fn crate_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("ffi")
}

impl Library {
    /// Where it is installed. Call this from `main` first, so that no watchdog counts the build.
    pub fn prefix(self) -> &'static Path {
        static PREFIXES: [OnceLock<PathBuf>; 3] = [const { OnceLock::new() }; 3];
        PREFIXES[self as usize].get_or_init(|| {
            let prefix = profile_folder().join(format!("c-library/{self:?}").to_lowercase());
            let done = self.installer().arg(&prefix).output().expect("ffi/install starts");
            let complaint = String::from_utf8_lossy(&done.stderr);
            assert!(done.status.success(), "the C library does not build:\n{complaint}");
            prefix
        })
    }

    /// `ffi/install`, still to be given a prefix.
    pub fn installer(self) -> Command {
        let mut command = Command::new(crate_folder().join("install"));
        command.env("CARGO", env!("CARGO"));
        command.env("CARGO_TARGET_DIR", profile_folder().parent().expect("a target folder"));
        if self == Self::Freestanding {
            command.arg("--freestanding");
        } else if cfg!(debug_assertions) {
            command.args(["--profile", "dev"]);
        }
        if self == Self::Sanitized {
            // Naming the target keeps the flag from build scripts.
            command.args(["--target", &format!("{}-unknown-linux-gnu", env::consts::ARCH)]);
            command.env("RUSTC_BOOTSTRAP", "1").env("RUSTFLAGS", "-Zsanitizer=address");
        }
        command
    }

    /// What a compiler needs, after the source, to make a program that runs with this library.
    pub fn flags(self) -> Result<Vec<String>, Missing> {
        let mut flags = pkg_config(self.prefix(), &["--cflags", "--libs"])?;
        if self != Self::Freestanding {
            // The old tag outranks `LD_LIBRARY_PATH`, on which cargo puts another build.
            flags.push(format!("-Wl,--disable-new-dtags,-rpath,{}/lib", self.prefix().display()));
        }
        if self == Self::Sanitized {
            flags.extend(["-g", "-fsanitize=address"].map(String::from));
        }
        Ok(flags)
    }
}

/// The words that pkg-config prints about the library in `prefix`.
pub fn pkg_config(prefix: &Path, options: &[&str]) -> Result<Vec<String>, Missing> {
    let mut command = PKG_CONFIG.command()?;
    command.env("PKG_CONFIG_PATH", prefix.join("lib/pkgconfig")).args(options).arg("jitport");
    let printed = stdout_of(&mut command).replace("\\ ", "\0");
    Ok(printed.split_whitespace().map(|word| word.replace('\0', " ").replace('\\', "")).collect())
}

fn profile_folder() -> PathBuf {
    let this = env::current_exe().expect("a program");
    this.ancestors().nth(2).expect("it lies in TARGET/PROFILE/deps").into()
}
