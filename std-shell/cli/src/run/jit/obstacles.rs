//! What keeps a program from the JIT linker.
//!
//! This looks for what the JIT linker would link and get wrong. What it cannot link at all needs no
//! entry, since the program then goes to the system's linker anyway; the common cases have one only
//! to save the attempt.

use std::env;
use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;

use jitport::internal::Escaped;
use object::elf::STT_GNU_IFUNC;
use object::{File, Object, ObjectSection, ObjectSymbol, SymbolFlags, SymbolKind, SymbolScope};

use crate::llvm::shown;
use crate::run::command_line::{CommandLine, ForLinker, NATIVE};

/// How the flags start that add a library or start-up code to a native link, or change its kind.
const NATIVE_FLAGS: [&str; 21] = [
    "-Ofast",
    "-ffast-math",
    "-funsafe-math-optimizations",
    "-ffp-model=",
    "-mdaz-ftz",
    "-fsanitize",
    "-fprofile",
    "-pg",
    "-fxray",
    "-fopenmp",
    "-flto",
    "-fno-pic",
    "-fno-PIC",
    "-fno-pie",
    "-fno-emulated-tls",
    "-fsplit-stack",
    "-static",
    "-stdlib=",
    "-rtlib=",
    "-nostd",
    "-m32",
];

/// The executor loads these when they are needed.
const STANDARD_LIBRARIES: [&str; 6] = ["-lc", "-lm", "-lpthread", "-ldl", "-lrt", "-lstdc++"];

/// Functions that would find that the dynamic linker does not know the program.
const ASK_THE_LOADER: [&str; 9] = [
    "dlopen",
    "dlmopen",
    "dlsym",
    "dlvsym",
    "dladdr",
    "dladdr1",
    "dl_iterate_phdr",
    "backtrace",
    "getauxval",
];

/// Functions that would find that `main` runs on one of several threads, and not on the first.
const NEED_THE_MAIN_THREAD: [&str; 6] =
    ["pthread_exit", "thrd_exit", "gettid", "syscall", "unshare", "setns"];

/// Under the JIT linker this is `jitport`.
const OWN_EXECUTABLE: &str = "/proc/self/exe";

/// How the names start that a program may define in place of the C++ library's.
const REPLACEABLE_IN_CXX: [&str; 5] = ["_Znw", "_Zna", "_Zdl", "_Zda", "__cxa_"];

/// Start-up code that `merge.ld` does not gather.
const OTHER_START_UP_SECTIONS: [&str; 5] = [".preinit_array", ".ctors", ".dtors", ".init", ".fini"];

pub(in crate::run) fn obstacle_in_flags(line: &CommandLine) -> Option<String> {
    // perf sets this for the program that it starts, and finds names only in files.
    if env::var_os("PERF_BUILDID_DIR").is_some() {
        return Some("perf is recording".into());
    }
    let is_harmless = |word: &&ForLinker| match word {
        ForLinker::Archive(_) => true,
        ForLinker::SharedLibrary(_) => false,
        ForLinker::Flag(flag) => {
            flag.as_bytes().starts_with(b"-L") || STANDARD_LIBRARIES.iter().any(|it| flag == it)
        }
    };
    let word = (line.is_native.then_some(NATIVE.as_ref()))
        .or_else(|| line.flag_starting(&NATIVE_FLAGS).map(AsRef::as_ref))
        .or_else(|| line.for_linker.iter().find(|word| !is_harmless(word)).map(ForLinker::word))?;
    Some(format!("the command line has {}", shown(word.as_ref())))
}

/// Looks at one of the user's objects. An archive's members are spared this: SQLite, say, can load
/// plug-ins, but a native program exports nothing to them either unless it asks to.
pub(super) fn obstacle_in_object(bytes: &[u8]) -> Option<String> {
    let Ok(object) = File::parse(bytes) else { return Some("an object is not ELF".into()) };
    if bytes.windows(OWN_EXECUTABLE.len()).any(|window| window == OWN_EXECUTABLE.as_bytes()) {
        return Some(format!("the program names {OWN_EXECUTABLE}"));
    }
    let mut imports =
        object.symbols().filter(|it| it.is_undefined()).filter_map(|it| it.name().ok());
    let name =
        imports.find(|it| ASK_THE_LOADER.contains(it) || NEED_THE_MAIN_THREAD.contains(it))?;
    Some(format!("the program calls {name}"))
}

/// Looks at the whole program, merged into one object.
pub(super) fn obstacle_in_program(bytes: &[u8]) -> Option<String> {
    let Ok(program) = File::parse(bytes) else { return Some("an object is not ELF".into()) };
    let in_section = program.sections().find_map(|section| {
        let name = section.name().ok()?;
        let is_part_of =
            |whole| name.strip_prefix(whole).is_some_and(|it| it.is_empty() || it.starts_with('.'));
        let name = Escaped(name.as_bytes());
        if section.align() > rustix::param::page_size() as u64 {
            Some(format!("its section {name} is aligned to more than a page"))
        } else {
            OTHER_START_UP_SECTIONS
                .into_iter()
                .any(is_part_of)
                .then(|| format!("it has a section {name}"))
        }
    });
    in_section.or_else(|| {
        program.symbols().find_map(|symbol| {
            let name = symbol.name().ok()?;
            let is_exported = symbol.scope() == SymbolScope::Dynamic && !symbol.is_undefined();
            let what = match symbol.flags() {
                SymbolFlags::Elf { st_info, .. } if st_info & 0xf == STT_GNU_IFUNC => "is an ifunc",
                _ if symbol.kind() == SymbolKind::Tls => "is a native thread-local variable",
                _ if name.starts_with("__start_") => "needs a whole section kept",
                _ if is_exported && is_in_a_library(name) => "replaces a library's symbol",
                _ => return None,
            };
            Some(format!("{} {what}", Escaped(name.as_bytes())))
        })
    })
}

/// A library's own uses of such a name would reach the program's definition natively, and not here.
#[allow(unsafe_code, reason = "only libc has the loader")]
fn is_in_a_library(name: &str) -> bool {
    // SAFETY: this only looks a string up.
    let is_loaded =
        |name: CString| unsafe { !libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()).is_null() };
    REPLACEABLE_IN_CXX.iter().any(|start| name.starts_with(start))
        || CString::new(name).is_ok_and(is_loaded)
}
