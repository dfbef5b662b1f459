//! From the user's files to what the linker takes.
//!
//! Compiled objects are memory files, so nothing is left on disk however the program ends.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::fs::{MemfdFlags, memfd_create};

use crate::Error;
use crate::llvm::shown;

const FLAGS: [&str; 7] = [
    "-c",
    "-O2",
    "-fPIC",
    // The linker cannot relocate a file's own native thread-local variables.
    "-femulated-tls",
    // The ORC runtime runs no destructor sections.
    "-fregister-global-dtors-with-atexit",
    "-o",
    "-",
];

/// A file for the linker.
pub(super) struct Input {
    /// The name that the linker gets, which it cannot take for an option.
    pub(super) path: PathBuf,
    /// The name that the user knows.
    pub(super) name: String,
    /// A compiled object, for the linker to inherit.
    pub(super) object: Option<OwnedFd>,
}

/// A file that the user named, checked.
pub(super) struct Source<'a> {
    path: &'a Path,
    /// Clang's name for its language. Objects and archives have none.
    language: Option<&'static str>,
}

impl<'a> Source<'a> {
    pub(super) fn new(path: &'a Path) -> Result<Self, Error> {
        let extension = path.extension().unwrap_or_default().to_string_lossy();
        let language = match &*extension.to_ascii_lowercase() {
            // By the convention of Unix compilers.
            _ if extension == "C" => Some("c++"),
            "c" => Some("c"),
            "cpp" | "cc" | "cxx" | "c++" => Some("c++"),
            "ll" | "bc" => Some("ir"),
            "o" | "a" => None,
            _ => {
                return Err(format!(
                    "{} is not a .clif, .c, .cpp, .ll, .o or .a file",
                    shown(path)
                )
                .into());
            }
        };
        let cannot_read = |error| format!("cannot read {}: {error}", shown(path));
        if File::open(path).and_then(|file| file.metadata()).map_err(cannot_read)?.is_dir() {
            return Err(format!("{} is a folder", shown(path)).into());
        }
        Ok(Self { path, language })
    }

    /// A relative path gets `./` in front if its first character means something to LLVM's tools.
    fn argument(&self) -> PathBuf {
        match self.path.as_os_str().as_encoded_bytes().first() {
            Some(b'-' | b'@') => Path::new(".").join(self.path),
            _ => self.path.to_owned(),
        }
    }
}

/// A running compiler and its output, or a file that needs no compiling.
struct Job(Option<Child>, Input);

impl Job {
    fn compile(mut clang: Command, name: String) -> Result<Self, Error> {
        let object = memfd_create("object", MemfdFlags::CLOEXEC)?;
        let path = format!("/proc/self/fd/{}", object.as_raw_fd()).into();
        clang.args(FLAGS).stdout(object.try_clone()?);
        let child = clang.spawn().map_err(|error| format!("cannot start clang: {error}"))?;
        Ok(Self(Some(child), Input { path, name, object: Some(object) }))
    }

    fn finish(self) -> Result<Input, Error> {
        match self.0.map(|mut clang| clang.wait()).transpose()? {
            Some(status) if !status.success() => {
                Err(format!("cannot compile {}", self.1.name).into())
            }
            _ => Ok(self.1),
        }
    }
}

/// Compiles the start-up code and the sources, as many at a time as there are CPUs.
pub(super) fn prepare(clang: &Path, sources: &[Source<'_>]) -> Result<Vec<Input>, Error> {
    let start = |source: &Source<'_>| {
        let name = shown(source.path).to_string();
        let Some(language) = source.language else {
            return Ok(Job(None, Input { path: source.argument(), name, object: None }));
        };
        let mut command = Command::new(clang);
        command.args(["-Wno-override-module", "-x", language]);
        command.arg(source.argument()).stdin(Stdio::null());
        Job::compile(command, name)
    };
    let mut jobs = vec![start_up_code(clang)?];
    let mut inputs = Vec::new();
    for batch in sources.chunks(std::thread::available_parallelism().map_or(1, usize::from)) {
        jobs.extend(batch.iter().map(start).collect::<Result<Vec<_>, _>>()?);
        // All finish before any error is returned, so that their messages come first.
        let finished: Vec<_> = jobs.drain(..).map(Job::finish).collect();
        inputs.extend(finished.into_iter().collect::<Result<Vec<_>, _>>()?);
    }
    Ok(inputs)
}

fn start_up_code(clang: &Path) -> Result<Job, Error> {
    let (source, mut writer) = std::io::pipe()?;
    const SOURCE: &[u8] = include_bytes!("start.c");
    const _: () = assert!(SOURCE.len() <= 4096, "it must fit the smallest pipe");
    writer.write_all(SOURCE)?;
    let mut command = Command::new(clang);
    command.args(["-x", "c", "-"]).stdin(source);
    Job::compile(command, "jitport's start-up code".into())
}
