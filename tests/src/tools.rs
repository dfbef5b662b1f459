//! Programs and libraries from outside the workspace.

use std::{
    env, fmt,
    path::{Path, PathBuf},
    process::Command,
};

use crate::emulator;

/// The C compiler.
pub const CLANG: Tool = Tool::llvm("clang", 22, "clang");
/// The C++ compiler.
pub const CLANGXX: Tool = Tool::llvm("clang++", 22, "clang");
/// The C++ interpreter, a controller.
pub const CLANG_REPL: Tool = Tool::llvm("clang-repl", 22, "clang-tools").native();
/// The IR compiler.
pub const LLC: Tool = Tool::llvm("llc", 22, "llvm");
/// The IR interpreter, a controller.
pub const LLI: Tool = Tool::llvm("lli", 22, "llvm").native();
/// The archiver.
pub const LLVM_AR: Tool = Tool::llvm("llvm-ar", 22, "llvm");
/// Tells how to build against LLVM's libraries.
pub const LLVM_CONFIG: Tool = Tool::llvm("llvm-config", 22, "llvm");
/// The JIT linker, a controller.
pub const LLVM_JITLINK: Tool = Tool::llvm("llvm-jitlink", 22, "llvm");
/// Lists symbols.
pub const LLVM_NM: Tool = Tool::llvm("llvm-nm", 22, "llvm");
/// Prints what is in an object file.
pub const LLVM_READOBJ: Tool = Tool::llvm("llvm-readobj", 22, "llvm");
/// LLVM's own executor. Launch it with `filedescs=` only: its `listen=` binds every interface.
pub const LLVM_EXECUTOR: Tool = Tool::llvm("llvm-jitlink-executor", 22, "llvm").native();
/// The other C compiler.
pub const GCC: Tool = Tool::program("gcc", "gcc").native();
/// The debugger.
pub const GDB: Tool = Tool::program("gdb", "gdb").native();
/// The checker that translates the code which it runs.
pub const VALGRIND: Tool = Tool::program("valgrind", "valgrind").native();

/// A program that may or may not be installed.
#[derive(Clone, Copy, Debug)]
pub struct Tool {
    name: &'static str,
    llvm_version: Option<u32>,
    package: &'static str,
    is_native: bool,
}

impl Tool {
    /// A program on `PATH`, from the Debian package `package`.
    pub const fn program(name: &'static str, package: &'static str) -> Self {
        Self { name, llvm_version: None, package, is_native: false }
    }

    /// One major version of an LLVM program, from the Debian package `package-VERSION`.
    pub const fn llvm(name: &'static str, version: u32, package: &'static str) -> Self {
        Self { name, llvm_version: Some(version), package, is_native: false }
    }

    /// The same program, which handles code for its own CPU only, and so no [`emulator`]'s.
    pub const fn native(self) -> Self {
        Self { is_native: true, ..self }
    }

    /// Where the program is. LLVM's never match by bare name, which could be any version.
    ///
    /// `JITPORT_LLVM_20` and the like name the folder in which a version is installed.
    pub fn find(self) -> Result<PathBuf, Missing> {
        let Self { name, llvm_version, package, is_native } = self;
        if is_native {
            emulator::rule_out(name)?;
        }
        let Some(version) = llvm_version else {
            return on_path(name).ok_or_else(|| Missing::new(name, package));
        };
        let versioned = format!("{name}-{version}");
        env::var_os(format!("JITPORT_LLVM_{version}"))
            .and_then(|prefix| existing(Path::new(&prefix).join("bin").join(name)))
            .or_else(|| existing(format!("/usr/lib/llvm-{version}/bin/{name}")))
            .or_else(|| on_path(&versioned))
            .ok_or_else(|| {
                Missing::new(versioned, format!("{package}-{version}, or source .ci/install"))
            })
    }

    /// A command that runs the program.
    pub fn command(self) -> Result<Command, Missing> {
        self.find().map(Command::new)
    }
}

/// What a compiler needs, after the source, to make a program that embeds LLVM 22.
pub fn llvm_flags() -> Result<Vec<String>, Missing> {
    llvm_flags_of(22)
}

/// The same for any version. `JITPORT_LLVM_DEV_20` and the like name a folder that has its headers.
pub fn llvm_flags_of(version: u32) -> Result<Vec<String>, Missing> {
    let program = match env::var_os(format!("JITPORT_LLVM_DEV_{version}")) {
        Some(prefix) => Path::new(&prefix).join("bin/llvm-config"),
        None => Tool::llvm("llvm-config", version, "llvm").find()?,
    };
    let config = |options: &[&str]| crate::process::stdout_of(Command::new(&program).args(options));
    let headers = config(&["--includedir"]);
    if !Path::new(headers.trim()).join("llvm/ExecutionEngine").is_dir() {
        return Err(Missing::new("LLVM's headers", format!("llvm-{version}-dev")));
    }
    let flags = config(&["--cxxflags", "--ldflags", "--libs"]);
    let run_path = format!("-Wl,-rpath,{}", config(&["--libdir"]).trim());
    // As system headers, LLVM's are not held to our warnings.
    let own = ["-pthread", "-isystem", headers.trim(), &run_path];
    Ok(flags.split_whitespace().chain(own).map(String::from).collect())
}

/// A header in the system's folder, from the Debian package `package`.
pub fn header(name: &str, package: &str) -> Result<PathBuf, Missing> {
    emulator::rule_out(name)?;
    existing(Path::new("/usr/include").join(name)).ok_or_else(|| Missing::new(name, package))
}

/// AMD's HSA runtime, whose headers and those of its driver library are installed too.
pub fn rocr() -> Result<PathBuf, Missing> {
    library("libhsakmt.so", "libhsakmt-dev")?;
    library("libhsa-runtime64.so", "libhsa-runtime-dev")
}

/// A part of the CUDA toolkit in the folder that `JITPORT_CUDA` names, such as `bin/ptxas`.
pub fn cuda(part: &str) -> Result<PathBuf, Missing> {
    let target = format!("targets/{}-linux", env::consts::ARCH);
    let toolkit = env::var_os("JITPORT_CUDA").map(PathBuf::from);
    toolkit
        .and_then(|root| {
            existing(root.join(part)).or_else(|| existing(root.join(target).join(part)))
        })
        .ok_or_else(|| Missing::because(format!("JITPORT_CUDA has no {part}; source .ci/install")))
}

/// The archive of the ORC runtime that goes with [`CLANG`].
pub fn orc_runtime() -> Result<PathBuf, Missing> {
    let per_architecture = format!("lib/linux/liborc_rt-{}.a", env::consts::ARCH);
    library("liborc_rt.a", "libclang-rt-22-dev")
        .or_else(|_| library(&per_architecture, "libclang-rt-22-dev"))
}

/// The archive of an older LLVM's ORC runtime, which `JITPORT_ORC_RUNTIME_20` and the like name.
pub fn orc_runtime_of(version: u32) -> Result<PathBuf, Missing> {
    emulator::rule_out("the ORC runtime")?;
    let variable = format!("JITPORT_ORC_RUNTIME_{version}");
    env::var_os(&variable)
        .and_then(existing)
        .ok_or_else(|| Missing::because(format!("{variable} names no file; source .ci/install")))
}

/// LLVM's unwinder, to preload in place of libgcc's.
pub fn llvm_libunwind() -> Result<PathBuf, Missing> {
    emulator::rule_out("LLVM's libunwind")?;
    existing("/usr/lib/llvm-19/lib/libunwind.so.1")
        .ok_or_else(|| Missing::new("LLVM's libunwind", "libunwind-19"))
}

/// LLVM 14's unwinder, which Debian 12 installs by default.
pub fn old_llvm_libunwind() -> Result<PathBuf, Missing> {
    emulator::rule_out("LLVM's libunwind")?;
    env::var_os("JITPORT_LIBUNWIND_14")
        .and_then(existing)
        .ok_or_else(|| Missing::because("JITPORT_LIBUNWIND_14 names no file; source .ci/install"))
}

/// Succeeds if this process's libgcc keeps unwind tables in a list, as it does up to version 12.
#[expect(unsafe_code, reason = "asks the loader")]
pub fn libgcc_with_a_list() -> Result<(), Missing> {
    let (name, version) = (c"__truncsfbf2".as_ptr(), c"GCC_13.0.0".as_ptr());
    // SAFETY: both are C strings.
    let is_newer = !unsafe { libc::dlvsym(libc::RTLD_DEFAULT, name, version) }.is_null();
    if is_newer { Err(Missing::from_host("libgcc is newer than 12")) } else { Ok(()) }
}

/// The folder that holds libc++'s `include` and `lib`, which `JITPORT_LIBCXX` names.
pub fn libcxx() -> Result<PathBuf, Missing> {
    emulator::rule_out("libc++")?;
    let prefix = env::var_os("JITPORT_LIBCXX").map(PathBuf::from);
    prefix
        .filter(|prefix| prefix.join("lib/libc++.so.1").is_file())
        .ok_or_else(|| Missing::because("JITPORT_LIBCXX has no libc++; source .ci/install"))
}

/// A file on [`CLANG`]'s library path, from the Debian package `package`.
pub fn library(name: &str, package: &str) -> Result<PathBuf, Missing> {
    emulator::rule_out(name)?;
    let answer =
        crate::process::stdout_of(CLANG.command()?.arg(format!("-print-file-name={name}")));
    // Clang echoes a name that it cannot find.
    existing(answer.trim_end())
        .filter(|path| path.is_absolute())
        .ok_or_else(|| Missing::new(name, package))
}

fn on_path(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).find_map(|folder| existing(folder.join(name)))
}

fn existing(path: impl AsRef<Path>) -> Option<PathBuf> {
    let path = path.as_ref();
    path.is_file().then(|| path.to_owned())
}

/// Something that a test or benchmark needs, and that this machine lacks.
#[derive(Clone, Debug)]
pub struct Missing {
    reason: String,
    is_installable: bool,
}

impl Missing {
    /// `what` is absent, and the Debian package `package` has it.
    pub fn new(what: impl fmt::Display, package: impl fmt::Display) -> Self {
        Self::because(format!("{what} not found; apt install {package}"))
    }

    /// Something is absent that can be installed or built.
    pub fn because(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), is_installable: true }
    }

    /// The host lacks something that cannot be installed, such as a feature of its CPU or kernel.
    pub fn from_host(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), is_installable: false }
    }

    pub(crate) fn is_installable(&self) -> bool {
        self.is_installable
    }
}

impl fmt::Display for Missing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.reason)
    }
}

impl std::error::Error for Missing {}
