//! Finding LLVM's tools.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use jitport::internal::Escaped;

use crate::Error;

/// The versions that the executor serves, in the order that they are preferred.
const VERSIONS: [u32; 5] = [22, 23, 21, 20, 19];

/// Names the one folder to look in.
const FOLDER_VARIABLE: &str = "JITPORT_LLVM_BIN";

/// A compiler and a JIT linker of one release.
pub(crate) struct Toolchain {
    pub(crate) clang: PathBuf,
    pub(crate) jitlink: PathBuf,
}

impl Toolchain {
    pub(crate) fn find() -> Result<Self, Error> {
        find("llvm-jitlink", "clang-22 llvm-22", |jitlink, clang| Ok(Self { clang, jitlink }))
    }

    pub(crate) fn symbolizer(&self) -> PathBuf {
        let real = self.jitlink.canonicalize().unwrap_or_default();
        real.with_file_name("llvm-symbolizer")
    }
}

/// clang-repl, and the ORC runtime of its release.
pub(crate) struct Interpreter {
    pub(crate) clang_repl: PathBuf,
    pub(crate) orc_runtime: PathBuf,
}

impl Interpreter {
    pub(crate) fn find() -> Result<Self, Error> {
        find("clang-repl", "clang-tools-22 libclang-rt-22-dev", |clang_repl, clang| {
            let lack = || format!("cannot find the ORC runtime of {}", shown(&clang));
            Ok(Self { clang_repl, orc_runtime: orc_runtime(&clang).ok_or_else(lack)? })
        })
    }
}

/// What `complete` makes of the first copy of `tool` that has a clang and suits it. Otherwise the
/// error says what the preferred copy lacks, and to install Debian's `packages`.
fn find<T>(
    tool: &str,
    packages: &str,
    complete: impl Fn(PathBuf, PathBuf) -> Result<T, String>,
) -> Result<T, Error> {
    let mut lack = None;
    for path in installed(tool) {
        match clang_of(tool, &path).and_then(|clang| complete(path, clang)) {
            Ok(found) => return Ok(found),
            Err(missing) => _ = lack.get_or_insert(missing),
        }
    }
    let lack = lack.unwrap_or_else(|| format!("cannot find {tool}"));
    Err(format!(
        "{lack}. Install LLVM 22. On Debian or Ubuntu:\n\n    sudo apt install {packages}\n\n\
         If it is installed elsewhere, set {FOLDER_VARIABLE} to the folder that holds its programs."
    )
    .into())
}

fn clang_of(tool: &str, path: &Path) -> Result<PathBuf, String> {
    let clang = path.file_name().unwrap_or_default().to_string_lossy().replace(tool, "clang");
    // Versioned names are links into a folder that has the whole release.
    let real = path.canonicalize().unwrap_or_else(|_| path.into());
    let beside = [real.with_file_name("clang"), path.with_file_name(&clang)];
    let elsewhere = folders().into_iter().map(|folder| folder.join(&clang));
    let found = beside.into_iter().chain(elsewhere).find(|path| path.is_file());
    found.ok_or_else(|| format!("cannot find the clang of {}", shown(path)))
}

/// Every copy of `tool` on the path or in Debian's folders, the preferred first.
pub(crate) fn installed(tool: &str) -> Vec<PathBuf> {
    let versioned = VERSIONS.map(|version| format!("{tool}-{version}"));
    let (best, others) = versioned.split_at(1);
    let names =
        best.iter().map(String::as_str).chain([tool]).chain(others.iter().map(String::as_str));
    let folders = folders();
    let everywhere = |name| folders.iter().map(move |folder| folder.join(name));
    let mut found: Vec<PathBuf> = Vec::new();
    for path in names.flat_map(everywhere).filter(|path| path.is_file()) {
        if found.iter().all(|earlier| earlier.canonicalize().ok() != path.canonicalize().ok()) {
            found.push(path);
        }
    }
    found
}

fn folders() -> Vec<PathBuf> {
    if let Some(folder) = env::var_os(FOLDER_VARIABLE).filter(|folder| !folder.is_empty()) {
        return vec![folder.into()];
    }
    let path = env::var_os("PATH").unwrap_or_default();
    let debian = VERSIONS.map(|version| PathBuf::from(format!("/usr/lib/llvm-{version}/bin")));
    env::split_paths(&path).filter(|folder| folder.is_absolute()).chain(debian).collect()
}

/// The ORC runtime lies under the compiler's resource folder, in one of two layouts.
fn orc_runtime(clang: &Path) -> Option<PathBuf> {
    let printed = Command::new(clang).arg("-print-resource-dir").output().ok()?.stdout;
    let libraries = Path::new(str::from_utf8(&printed).ok()?.trim_end()).join("lib");
    let arch = env::consts::ARCH;
    let per_target = libraries.read_dir().ok()?.flatten().filter_map(|folder| {
        folder.file_name().to_str()?.starts_with(arch).then(|| folder.path().join("liborc_rt.a"))
    });
    per_target
        .chain([libraries.join(format!("linux/liborc_rt-{arch}.a"))])
        .find(|path| path.is_file())
}

/// A path as it goes into a message.
pub(crate) fn shown(path: &Path) -> Escaped<'_> {
    Escaped(path.as_os_str().as_encoded_bytes())
}

/// A flag and its value, as one word.
pub(crate) fn joined(flag: &str, value: impl Into<OsString>) -> OsString {
    OsString::from_iter([flag.into(), value.into()])
}
