//! The words after `jitport run`, which are a compiler's, and then the program's.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::Error;
use crate::llvm::{joined, shown};

pub(super) const NATIVE: &str = "--native";

/// Flags whose value is the next word, unless it is attached.
const JOINED_OR_SEPARATE: [&str; 5] = ["-I", "-D", "-U", "-L", "-l"];
const SEPARATE: [&str; 22] = [
    "-include",
    "-include-pch",
    "-imacros",
    "-isystem",
    "-iquote",
    "-idirafter",
    "-isysroot",
    "--sysroot",
    "-target",
    "-B",
    "--param",
    "-mllvm",
    "-Xclang",
    "-Xassembler",
    "-Xpreprocessor",
    "-Xlinker",
    "-rpath",
    "-T",
    "-e",
    "-u",
    "-z",
    "-x",
];

/// How the flags start that only the linker needs.
const FOR_LINKER: [&str; 9] =
    ["-l", "-L", "-Wl,", "-Xlinker", "-rpath", "-rdynamic", "-fuse-ld=", "-T", "-z"];
const FOR_LINKER_EXACTLY: [&str; 5] = ["-e", "-u", "-s", "-pie", "-no-pie"];

/// Flags that ask for something other than a program.
const NO_PROGRAM: [&str; 8] =
    ["-c", "-S", "-E", "-r", "-shared", "-fsyntax-only", "-emit-llvm", "-###"];

/// How the flags start that write files beside an object, which would be lost in the cache.
const BESIDE_THE_OBJECT: [&str; 6] = [
    "--coverage",
    "-coverage",
    "-ftest-coverage",
    "-fprofile-arcs",
    "-gsplit-dwarf",
    "-ftime-trace",
];

#[derive(Debug, Default)]
pub(crate) struct CommandLine {
    pub(super) files: Vec<Input>,
    /// For the compiler. The native link gets them too, as some add a library.
    pub(super) flags: Vec<OsString>,
    /// Archives, shared libraries and the linker's flags, in their order.
    pub(super) for_linker: Vec<ForLinker>,
    pub(super) args: Vec<OsString>,
    pub(super) is_cached: bool,
    pub(super) is_native: bool,
    pub(super) is_verbose: bool,
}

#[derive(Debug)]
pub(super) struct Input {
    pub(super) path: PathBuf,
    pub(super) kind: Kind,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// With clang's name for its language.
    Source(String),
    Object,
    Archive,
    SharedLibrary,
    Clif,
}

#[derive(Debug)]
pub(super) enum ForLinker {
    Archive(PathBuf),
    SharedLibrary(PathBuf),
    /// One word of a flag.
    Flag(OsString),
}

impl CommandLine {
    pub(crate) fn parse(words: Vec<OsString>) -> Result<Self, String> {
        let mut line = Self { is_cached: true, ..Self::default() };
        let (mut words, mut language) = (words.into_iter(), None);
        while let Some(word) = words.next() {
            let text = word.to_string_lossy().into_owned();
            let mut value = || words.next().ok_or_else(|| format!("{text} needs a value"));
            let flag = match &*text {
                "--" => break,
                NATIVE | "--no-cache" | "-v" => {
                    line.is_native |= text == NATIVE;
                    line.is_cached &= text != "--no-cache";
                    line.is_verbose |= text == "-v";
                    continue;
                }
                _ if !text.starts_with('-') => {
                    line.add_file(word.into(), language.clone())?;
                    continue;
                }
                text if text == "-"
                    || NO_PROGRAM.contains(&text)
                    || ["-o", "-M"].iter().any(|start| text.starts_with(start)) =>
                {
                    let flag = shown(text.as_ref());
                    return Err(format!("{flag} has no meaning here: a program is built and run"));
                }
                text if BESIDE_THE_OBJECT.iter().any(|start| text.starts_with(start)) => {
                    let flag = shown(text.as_ref());
                    return Err(format!(
                        "{flag} writes files beside the objects; build with clang"
                    ));
                }
                text if JOINED_OR_SEPARATE.contains(&text) => vec![joined(text, value()?)],
                text if SEPARATE.contains(&text) => vec![word, value()?],
                _ => vec![word],
            };
            if let Some(attached) = text.strip_prefix("-x") {
                let name = flag.get(1).map_or(attached.into(), |name| name.to_string_lossy());
                language = (name != "none").then(|| name.into_owned());
            } else if FOR_LINKER.iter().any(|start| text.starts_with(start))
                || FOR_LINKER_EXACTLY.contains(&&*text)
            {
                line.for_linker.extend(flag.into_iter().map(ForLinker::Flag));
            } else {
                line.flags.extend(flag);
            }
        }
        line.args = words.collect();
        if line.files.is_empty() { Err("no FILE was given".into()) } else { Ok(line) }
    }

    fn add_file(&mut self, path: PathBuf, language: Option<String>) -> Result<(), String> {
        let kind = language.map(Kind::Source).or_else(|| Kind::of(&path)).ok_or_else(|| {
            format!("{} is not a .clif, .c, .cpp, .s, .ll, .o, .a or .so file", shown(&path))
        })?;
        match kind {
            Kind::Archive => self.for_linker.push(ForLinker::Archive(as_argument(&path))),
            Kind::SharedLibrary => {
                self.for_linker.push(ForLinker::SharedLibrary(as_argument(&path)));
            }
            _ => {}
        }
        self.files.push(Input { path, kind });
        Ok(())
    }

    /// The files, if they are Cranelift IR.
    pub(crate) fn clif_files(&self) -> Result<Option<Vec<PathBuf>>, Error> {
        let (clif, others): (Vec<_>, Vec<_>) =
            self.files.iter().partition(|file| file.kind == Kind::Clif);
        if clif.is_empty() {
            Ok(None)
        } else if let Some(other) = others.first() {
            Err(format!("{} cannot be run together with .clif files", shown(&other.path)).into())
        } else if !self.args.is_empty() {
            Err("a .clif file takes no arguments; its `; run:` lines have them".into())
        } else if !self.flags.is_empty() || !self.for_linker.is_empty() || self.is_native {
            Err("a .clif file takes no flags; its `set` lines have them".into())
        } else {
            Ok(Some(clif.into_iter().map(|file| file.path.clone()).collect()))
        }
    }

    pub(super) fn check_files(&self) -> Result<(), Error> {
        for Input { path, .. } in &self.files {
            let cannot_read = |error| format!("cannot read {}: {error}", shown(path));
            if File::open(path).and_then(|file| file.metadata()).map_err(cannot_read)?.is_dir() {
                return Err(format!("{} is a folder", shown(path)).into());
            }
        }
        Ok(())
    }

    /// The program's `argv[0]`.
    pub(super) fn name(&self) -> &OsStr {
        self.files[0].path.as_ref()
    }

    /// The first of the compiler's flags that starts with one of `starts`.
    pub(super) fn flag_starting(&self, starts: &[&str]) -> Option<&OsString> {
        let matches = |flag: &[u8]| starts.iter().any(|start| flag.starts_with(start.as_bytes()));
        self.flags.iter().find(|flag| matches(flag.as_bytes()))
    }

    /// What follows `start` in each of the linker's flags that has it.
    pub(super) fn linker_values<'a>(&'a self, start: &'a str) -> impl Iterator<Item = &'a OsStr> {
        self.for_linker.iter().filter_map(move |word| match word {
            ForLinker::Flag(flag) => {
                flag.as_bytes().strip_prefix(start.as_bytes()).map(OsStr::from_bytes)
            }
            _ => None,
        })
    }
}

impl ForLinker {
    pub(super) fn word(&self) -> &OsStr {
        match self {
            Self::Archive(path) | Self::SharedLibrary(path) => path.as_ref(),
            Self::Flag(flag) => flag,
        }
    }
}

impl Kind {
    fn of(path: &Path) -> Option<Self> {
        let extension = path.extension()?.to_string_lossy();
        let source = |language: &str| Self::Source(language.into());
        Some(match &*extension.to_ascii_lowercase() {
            // By the convention of Unix compilers, case matters for these two.
            _ if extension == "C" => source("c++"),
            _ if extension == "S" => source("assembler-with-cpp"),
            "c" => source("c"),
            "cpp" | "cc" | "cxx" | "c++" => source("c++"),
            "s" => source("assembler"),
            "ll" | "bc" => source("ir"),
            "o" => Self::Object,
            "a" => Self::Archive,
            "so" => Self::SharedLibrary,
            "clif" => Self::Clif,
            _ if path.file_name()?.to_string_lossy().contains(".so.") => Self::SharedLibrary,
            _ => return None,
        })
    }
}

/// LLVM's tools read `@NAME` as "the options in the file NAME", so such a path gets `./` in front.
pub(super) fn as_argument(path: &Path) -> PathBuf {
    if path.as_os_str().as_bytes().starts_with(b"@") {
        Path::new(".").join(path)
    } else {
        path.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<CommandLine, String> {
        CommandLine::parse(line.split_whitespace().map(OsString::from).collect())
    }

    #[test]
    fn each_word_goes_where_a_compiler_would_send_it() {
        let line =
            "-I inc -lz a.c -include x.h -Xlinker -E libb.a -x c++ b.txt -xnone c.so.1 -- -- -v";
        let line = parse(line).unwrap();
        assert_eq!(line.flags, ["-Iinc", "-include", "x.h"]);
        let for_linker: Vec<_> = line.for_linker.iter().map(ForLinker::word).collect();
        assert_eq!(for_linker, ["-lz", "-Xlinker", "-E", "libb.a", "c.so.1"]);
        let source = |language: &str| Kind::Source(language.into());
        let kinds: Vec<_> = line.files.iter().map(|file| file.kind.clone()).collect();
        assert_eq!(kinds, [source("c"), Kind::Archive, source("c++"), Kind::SharedLibrary]);
        assert_eq!(line.args, ["--", "-v"]);
    }

    #[test]
    fn any_words_give_a_command_line_or_one_plain_line() {
        let words = ["a.c", "b.so", "é\n", "-x", "-xé", "-I", "-l", "-o\x1b", "-", "--", "-z", ""];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let pick = |_| OsString::from(words[random.usize(..words.len())]);
            match CommandLine::parse((0..4).map(pick).collect()) {
                Ok(line) => assert!(!line.name().is_empty() || line.files[0].kind != Kind::Object),
                Err(mistake) => assert!(!mistake.contains(char::is_control), "{mistake:?}"),
            }
        }
    }
}
