//! From the user's sources to objects.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::hash::Hash;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::time::SystemTime;
use std::{env, thread};

use super::cache::{Cache, Dependencies, depfile, is_uncacheable};
use super::command_line::{CommandLine, Input, Kind, as_argument};
use crate::Error;
use crate::llvm::shown;

/// The user's flags come later, and so override these. `-g1` gives crash reports their lines.
const DEFAULTS: [&str; 5] = ["-O2", "-g1", "-fPIC", "-Qunused-arguments", "-Wno-override-module"];

/// How thread-local variables are compiled.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum ThreadLocals {
    Native,
    /// As calls into libgcc, which the JIT linker can link.
    Emulated,
}

/// An object file, and the file of the user's that it is or came from.
pub(super) struct Object<'a> {
    pub(super) path: PathBuf,
    pub(super) origin: &'a Input,
}

pub(super) struct Compiler<'a> {
    pub(super) line: &'a CommandLine,
    pub(super) cache: &'a Cache,
    clang: &'a Path,
    /// What every command depends on: the working folder, and which file the compiler is.
    context: (PathBuf, PathBuf, u64, SystemTime),
    /// By language.
    settings: HashMap<&'a str, OnceLock<Option<Settings>>>,
}

/// What the compiler makes of its flags, its environment, its configuration and this CPU.
struct Settings {
    /// Its version, its internal command line and its predefined macros.
    description: [Vec<u8>; 2],
    /// Where it looks for headers.
    folders: Vec<PathBuf>,
}

impl<'a> Compiler<'a> {
    pub(super) fn new(
        clang: &'a Path,
        line: &'a CommandLine,
        cache: &'a Cache,
    ) -> Result<Self, Error> {
        let (real, about) = (clang.canonicalize()?, clang.metadata()?);
        let context =
            (env::current_dir().unwrap_or_default(), real, about.len(), about.modified()?);
        let settings = line.files.iter().filter_map(|file| match &file.kind {
            Kind::Source(language) => Some((&**language, OnceLock::new())),
            _ => None,
        });
        Ok(Self { line, cache, clang, context, settings: settings.collect() })
    }

    pub(super) fn clang(&self) -> Command {
        let mut clang = Command::new(self.clang);
        clang.stdin(Stdio::null());
        clang
    }

    /// A key for the cache that holds for this compiler in this folder.
    pub(super) fn key(&self, of: impl Hash) -> impl Hash {
        (&self.context, of)
    }

    /// An object for each source or object that the user named, in their order.
    pub(super) fn objects(&self, thread_locals: ThreadLocals) -> Result<Vec<Object<'a>>, Error> {
        let is_code = |file: &&Input| matches!(file.kind, Kind::Source(_) | Kind::Object);
        self.compile_all(&self.line.files.iter().filter(is_code).collect::<Vec<_>>(), thread_locals)
    }

    /// Compiles as many files at a time as there are CPUs, and starts no more after an error.
    pub(super) fn compile_all(
        &self,
        files: &[&'a Input],
        thread_locals: ThreadLocals,
    ) -> Result<Vec<Object<'a>>, Error> {
        let (next, has_failed) = (AtomicUsize::new(0), AtomicBool::new(false));
        let done = Mutex::new(Vec::new());
        let work = || {
            while let index = next.fetch_add(1, Relaxed)
                && let Some(&origin) = files.get(index).filter(|_| !has_failed.load(Relaxed))
            {
                let path = self.compile(origin, thread_locals).map_err(|error| error.to_string());
                has_failed.fetch_or(path.is_err(), Relaxed);
                let object = path.map(|path| Object { path, origin });
                done.lock().expect("no holder panics").push((index, object));
            }
        };
        thread::scope(|scope| {
            for _ in 1..thread::available_parallelism().map_or(1, usize::from).min(files.len()) {
                // If no thread can start, this one does all the work.
                let _ = thread::Builder::new().spawn_scoped(scope, work);
            }
            work();
        });
        let mut done = done.into_inner().expect("no holder panics");
        done.sort_by_key(|(index, _)| *index);
        Ok(done.into_iter().map(|(_, object)| object).collect::<Result<_, _>>()?)
    }

    fn compile(&self, file: &Input, thread_locals: ThreadLocals) -> Result<PathBuf, Error> {
        let source = as_argument(&file.path);
        let Kind::Source(language) = &file.kind else { return Ok(source) };
        let flags = self.flags_for(language);
        let settings = self.settings[&**language].get_or_init(|| self.settings_with(&flags));
        let description = settings.as_ref().map(|settings| &settings.description);
        let key = self.key((&flags, description, thread_locals, &source));
        self.cache.get(key, |object, list| {
            let mut clang = self.clang();
            if thread_locals == ThreadLocals::Emulated {
                clang.arg("-femulated-tls");
            }
            clang.args(&flags).args(["-c", "-MD", "-MT", "object", "-MF"]).arg(list);
            let status = clang.arg("-o").args([object, &source]).status();
            if !status.map_err(|error| format!("cannot start clang: {error}"))?.success() {
                return Err(format!("cannot compile {}", shown(&file.path)).into());
            }
            // A language without a preprocessor gets no list.
            let read = depfile::read(list, true).unwrap_or_else(|| vec![source.clone()]);
            let has_time = flags.iter().any(|flag| is_uncacheable(&flag.to_string_lossy()));
            let settings = settings.as_ref().filter(|_| !has_time);
            let dependencies = settings.and_then(|it| Dependencies::of_source(read, &it.folders));
            Ok(dependencies.map(|it| it.also_reading(files_named_by(&self.line.flags))))
        })
    }

    /// C and C++ may be mixed, and each takes only its own `-std=`.
    fn flags_for(&self, language: &str) -> Vec<OsString> {
        let is_for_other = |flag: &OsString| {
            let standard = flag.to_str().and_then(|flag| flag.strip_prefix("-std="));
            standard.is_some_and(|standard| standard.contains("++") != language.contains("++"))
        };
        let users = self.line.flags.iter().filter(|flag| !is_for_other(flag)).cloned();
        let flags = DEFAULTS.map(OsString::from).into_iter().chain(users);
        flags.chain(["-x", language].map(OsString::from)).collect()
    }

    /// `None` if the compiler fails, which it will say again when it gets the source.
    fn settings_with(&self, flags: &[OsString]) -> Option<Settings> {
        let output =
            self.clang().args(flags).args(["-v", "-E", "-dM", "/dev/null"]).output().ok()?;
        let lines = || output.stderr.split(|&byte| byte == b'\n');
        let searched = lines().skip_while(|line| !line.ends_with(b"search starts here:"));
        // A folder that does not exist is left out, and changes this text once it does.
        let folders = searched.filter_map(|line| line.strip_prefix(b" ")).map(OsStr::from_bytes);
        // `-include` looks in the working folder first.
        let folders = folders.chain([".".as_ref()]).map(PathBuf::from).collect();
        let description = [output.stderr, output.stdout];
        output.status.success().then_some(Settings { description, folders })
    }

    /// Compiles C code of jitport's own.
    pub(super) fn built_in(&self, source: &str, flags: &[OsString]) -> Result<PathBuf, Error> {
        self.cache.get(self.key((source, flags)), |object, _| {
            let mut clang = self.clang();
            clang.args(["-c", "-O2", "-fPIC", "-x", "c", "-"]).args(flags).arg("-o").arg(object);
            let mut clang = clang.stdin(Stdio::piped()).spawn()?;
            let written = clang.stdin.take().expect("it is a pipe").write_all(source.as_bytes());
            if !clang.wait()?.success() || written.is_err() {
                return Err("cannot compile jitport's start-up code".into());
            }
            Ok(Some(Dependencies::new(Vec::new(), &[], &[])))
        })
    }
}

/// Files such as the plug-in in `-fpass-plugin=FILE`, which clang reads but does not list.
fn files_named_by(flags: &[OsString]) -> impl Iterator<Item = PathBuf> {
    let flags = flags.iter().map(|flag| flag.as_bytes()).filter(|flag| !flag.starts_with(b"-D"));
    let values = flags.filter_map(|flag| flag.splitn(2, |&byte| byte == b'=').last());
    values.map(|value| PathBuf::from(OsStr::from_bytes(value))).filter(|path| path.is_file())
}
