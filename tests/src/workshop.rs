//! A temporary folder in which to compile the sources in `programs/`.

use std::{
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
};

use tempfile::TempDir;

use crate::{
    emulator,
    process::stdout_of,
    tools::{CLANG, CLANGXX, LLVM_AR, Missing, Tool},
};

/// The path of `programs/NAME`. An absolute `name` stands for itself.
pub fn source(name: impl AsRef<Path>) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("programs").join(name)
}

/// A folder for one test's files. It is removed on drop.
pub struct Workshop {
    folder: TempDir,
}

impl Workshop {
    /// Makes an empty folder.
    pub fn new() -> Self {
        Self { folder: TempDir::with_prefix("jitport-test-").expect("a temporary folder") }
    }

    /// The folder itself.
    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Writes a file, and any folders that lead to it.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path().join(name);
        fs::create_dir_all(path.parent().expect("a file is in a folder")).expect("a new folder");
        fs::write(&path, content).expect("a new file");
        path
    }

    /// Compiles a [`source`] to an object file.
    pub fn object(&self, name: &str) -> Result<PathBuf, Missing> {
        self.compile(name, "o", ["-c"])
    }

    /// Compiles a [`source`] to LLVM IR.
    pub fn ir(&self, name: &str) -> Result<PathBuf, Missing> {
        self.compile(name, "ll", ["-S", "-emit-llvm"])
    }

    /// Compiles a [`source`] to a shared library.
    pub fn shared_library(&self, name: &str) -> Result<PathBuf, Missing> {
        self.compile(name, "so", ["-shared", "-pthread"])
    }

    /// Compiles a [`source`] to a static archive of one member.
    pub fn archive(&self, name: &str) -> Result<PathBuf, Missing> {
        let object = self.object(name)?;
        let archive = object.with_extension("a");
        stdout_of(LLVM_AR.command()?.arg("rcs").args([&archive, &object]));
        Ok(archive)
    }

    /// Copies a program without its symbol table.
    pub fn stripped(&self, program: &Path) -> Result<PathBuf, Missing> {
        let copy = self.path().join("stripped");
        stdout_of(Tool::program("strip", "binutils").command()?.arg("-o").arg(&copy).arg(program));
        Ok(copy)
    }

    /// Compiles a C or C++ [`source`] with `flags`, to a file with the same stem and `extension`.
    pub fn compile(
        &self,
        name: impl AsRef<Path>,
        extension: &str,
        flags: impl IntoIterator<Item: AsRef<OsStr>>,
    ) -> Result<PathBuf, Missing> {
        let source = source(name);
        let compiler = if source.extension() == Some("cpp".as_ref()) { CLANGXX } else { CLANG };
        let output =
            self.path().join(source.file_name().expect("a file")).with_extension(extension);
        let mut command = compiler.command()?;
        command.args(["-fPIC", "-Wall", "-Werror", "-o"]).args([&output, &source]).args(flags);
        stdout_of(command.args(emulator::clang_target()));
        Ok(output)
    }
}

impl Default for Workshop {
    fn default() -> Self {
        Self::new()
    }
}
