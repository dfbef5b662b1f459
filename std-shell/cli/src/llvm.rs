//! Finding LLVM's tools.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use jitport::Escaped;

use crate::Error;

/// The versions that the executor serves, in the order that they are preferred.
const VERSIONS: [u32; 5] = [22, 23, 21, 20, 19];

/// Names the one folder to look in.
const FOLDER_VARIABLE: &str = "JITPORT_LLVM_BIN";

const HOW_TO_INSTALL: &str = "\
    Install LLVM 22. On Debian or Ubuntu:\n\n    \
    sudo apt install clang-22 llvm-22 libclang-rt-22-dev\n\n\
    If it is installed elsewhere, set JITPORT_LLVM_BIN to the folder that holds its programs.";

/// A compiler, a linker and a runtime that belong together.
pub(crate) struct Toolchain {
    pub(crate) clang: PathBuf,
    pub(crate) jitlink: PathBuf,
    pub(crate) orc_runtime: PathBuf,
    /// What compiled code assumes, such as the data behind `__builtin_cpu_supports`.
    pub(crate) builtins: Option<PathBuf>,
}

impl Toolchain {
    /// The first complete toolchain. Otherwise the error says what the nearest one lacks.
    pub(crate) fn find() -> Result<Self, Error> {
        let mut lack = None;
        for jitlink in installed("llvm-jitlink") {
            match Self::around(jitlink) {
                Ok(toolchain) => return Ok(toolchain),
                Err(missing) => _ = lack.get_or_insert(missing),
            }
        }
        let lack = lack.unwrap_or_else(|| "cannot find llvm-jitlink".into());
        Err(format!("{lack}. {HOW_TO_INSTALL}").into())
    }

    fn around(jitlink: PathBuf) -> Result<Self, String> {
        let name = jitlink.file_name().unwrap_or_default().to_string_lossy();
        let clang = name.replace("llvm-jitlink", "clang");
        // Versioned names are links into a folder that has the whole release.
        let real = jitlink.canonicalize().unwrap_or_else(|_| jitlink.clone());
        let beside = [real.with_file_name("clang"), jitlink.with_file_name(&clang)];
        let clang = beside
            .into_iter()
            .chain(folders().into_iter().map(|folder| folder.join(&clang)))
            .find(|path| path.is_file());
        let clang = clang.ok_or_else(|| format!("cannot find the clang of {}", shown(&jitlink)))?;
        let orc_runtime = orc_runtime(&clang).ok_or_else(|| {
            format!("cannot find the ORC runtime (liborc_rt) of {}", shown(&clang))
        })?;
        let name = orc_runtime.file_name().unwrap_or_default().to_string_lossy();
        let builtins = orc_runtime.with_file_name(name.replace("orc_rt", "clang_rt.builtins"));
        Ok(Self { clang, jitlink, orc_runtime, builtins: builtins.is_file().then_some(builtins) })
    }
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

/// It lies under the compiler's resource folder, in one of two layouts.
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
