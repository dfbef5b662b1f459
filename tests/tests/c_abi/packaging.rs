//! What `ffi/install` leaves, as build systems and linkers meet it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use jitport_tests::c_library::{Library, pkg_config};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::process::{Finished, run, stdout_of};
use jitport_tests::tests;
use jitport_tests::tools::{GCC, LLVM_NM, LLVM_READOBJ, Missing, Tool};
use jitport_tests::workshop::{Workshop, source};

use crate::manual::examples;

const CMAKE: Tool = Tool::program("cmake", "cmake").native();
const VERSION: &str = env!("CARGO_PKG_VERSION");

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = tests![
        cmake_finds_both_libraries_in_a_prefix_that_has_moved,
        cmake_finds_the_freestanding_library,
        cmake_checks_the_version,
        the_macros_and_the_soname_have_the_crates_version,
        only_the_api_is_global_in_the_archive,
        a_program_that_uses_only_the_heap_links_no_ring,
    ];
    tests.extend(tests![for ["first", "last"] => the_archive_links_beside_another_rust_library]);
    tests.extend(tests![the_freestanding_archive_links_beside_another_rust_library]);
    tests
}

fn configure(workshop: &Workshop, prefix: &Path, lists: &str) -> Result<Finished, Missing> {
    workshop.write("CMakeLists.txt", format!("cmake_minimum_required(VERSION 3.19)\n{lists}"));
    let mut cmake = CMAKE.command()?;
    cmake.current_dir(workshop.path()).env("CMAKE_PREFIX_PATH", prefix);
    Ok(run(cmake.args(["-S.", "-Bbuild"])))
}

fn build(workshop: &Workshop, prefix: &Path, lists: &str) -> Result<PathBuf, Missing> {
    configure(workshop, prefix, lists)?.assert_status(0).assert_quiet();
    let folder = workshop.path().join("build");
    stdout_of(CMAKE.command()?.arg("--build").arg(&folder));
    Ok(folder)
}

fn needed_by(program: &Path) -> Result<String, Missing> {
    Ok(stdout_of(LLVM_READOBJ.command()?.arg("--needed-libs").arg(program)))
}

fn cmake_finds_both_libraries_in_a_prefix_that_has_moved() -> Outcome {
    let workshop = Workshop::new();
    let moved = workshop.path().join("moved here");
    stdout_of(Command::new("cp").arg("-a").args([Library::Plain.prefix(), &moved]));
    workshop.write("answer.c", examples("c"));
    let more = "find_package(jitport REQUIRED)
                add_executable(alone answer.c)
                target_link_libraries(alone PRIVATE jitport::static)";
    let built =
        build(&workshop, &moved, &format!("project(answer C)\n{}{more}", examples("cmake")))?;

    let (shared, alone) = (built.join("answer"), built.join("alone"));
    assert_eq!(stdout_of(Command::new(&shared).env_remove("LD_LIBRARY_PATH")), "42\n");
    fs::remove_dir_all(moved).unwrap();
    run(Command::new(&shared).env_remove("LD_LIBRARY_PATH")).assert_complained_of("libjitport_ffi");
    assert_eq!(stdout_of(Command::new(&alone).env_remove("LD_LIBRARY_PATH")), "42\n");
    Ok(())
}

fn cmake_finds_the_freestanding_library() -> Outcome {
    let workshop = Workshop::new();
    let lists = format!(
        "project(board C)
         find_package(jitport REQUIRED)
         add_executable(buffers [[{}]])
         target_compile_definitions(buffers PRIVATE _GNU_SOURCE)
         target_link_libraries(buffers PRIVATE jitport::jitport)",
        source("c/buffers.c").display()
    );
    let built = build(&workshop, Library::Freestanding.prefix(), &lists)?;
    run(&mut Command::new(built.join("buffers"))).assert_status(0).assert_quiet();
    Ok(())
}

fn cmake_checks_the_version() -> Outcome {
    let (earlier, major) = (concat!(env!("CARGO_PKG_VERSION_MAJOR"), ".0"), "99");
    for (request, is_found) in [
        (format!("{VERSION} EXACT"), true),
        (format!("{earlier} EXACT"), VERSION.starts_with(&format!("{earlier}.0"))),
        (earlier.into(), true),
        (format!("{VERSION}.1"), false),
        (major.into(), false),
        (format!("0...{major}"), true),
        (format!("0...{VERSION}"), true),
        (format!("0...<{VERSION}"), false),
    ] {
        let lists = format!("project(empty NONE)\nfind_package(jitport {request} REQUIRED)");
        let finished = configure(&Workshop::new(), Library::Plain.prefix(), &lists)?;
        assert_eq!(finished.stderr.is_empty(), is_found, "{request}: {finished}");
    }
    Ok(())
}

fn the_macros_and_the_soname_have_the_crates_version() -> Outcome {
    let workshop = Workshop::new();
    let code = r#"#include <jitport.h>
        #include <stdio.h>
        #if JITPORT_VERSION < 100
        #error
        #endif
        int main(void) {
          printf("%d.%d.%d", JITPORT_VERSION_MAJOR, JITPORT_VERSION_MINOR, JITPORT_VERSION_PATCH);
          return jitport_last_error()->status;
        }"#;
    let program = workshop.compile(workshop.write("v.c", code), "", Library::Plain.flags()?)?;
    assert_eq!(stdout_of(&mut Command::new(&program)), VERSION, "change ffi/src/version.rs");
    let soname = concat!("libjitport_ffi.so.", env!("CARGO_PKG_VERSION_MAJOR"), "\n");
    assert!(needed_by(&program)?.contains(soname));
    Ok(())
}

fn archive(library: Library) -> PathBuf {
    library.prefix().join("lib/libjitport_ffi.a")
}

fn only_the_api_is_global_in_the_archive() -> Outcome {
    let symbols = |options: &[&str], file: &Path| -> Result<Vec<String>, Missing> {
        let mut nm = LLVM_NM.command()?;
        nm.args(["--defined-only", "--extern-only", "--just-symbol-name"]).args(options).arg(file);
        let printed = stdout_of(&mut nm);
        // Every JIT in a process shares the two by which gdb finds code.
        let is_ours = |it: &&str| it.contains('_') && !it.starts_with("__jit_debug_");
        Ok(printed.lines().filter(is_ours).map(String::from).collect())
    };
    let shared = Library::Plain.prefix().join("lib/libjitport_ffi.so");
    let api = symbols(&["--dynamic"], &shared)?;
    assert!(api.iter().any(|symbol| symbol == "jitport_heap_new"), "{api:?}");
    assert_eq!(symbols(&[], &archive(Library::Plain))?, api);
    Ok(())
}

/// Links the archive as the manual says.
fn static_flags(prefix: &Path) -> Result<Vec<String>, Missing> {
    let flags = pkg_config(prefix, &["--static", "--cflags", "--libs"])?;
    Ok(flags.iter().map(|it| it.replace("-ljitport_ffi", "-l:libjitport_ffi.a")).collect())
}

fn link(workshop: &Workshop, code: &str, flags: &[String]) -> Result<PathBuf, Missing> {
    let (source, program) = (workshop.write("main.c", code), workshop.path().join("main"));
    stdout_of(GCC.command()?.args(["-O2", "-o"]).args([&program, &source]).args(flags));
    Ok(program)
}

fn a_program_that_uses_only_the_heap_links_no_ring() -> Outcome {
    let workshop = Workshop::new();
    let program = link(&workshop, &examples("c"), &static_flags(Library::Plain.prefix())?)?;
    let symbols = stdout_of(LLVM_NM.command()?.arg(program));
    assert!(symbols.contains("jitport_heap_new") && !symbols.contains("jitport_ring_"));
    Ok(())
}

/// A library that panics and catches that, with a standard library of its own.
fn other_rust_library(workshop: &Workshop) -> String {
    let code = r#"#[unsafe(no_mangle)]
        pub extern "C" fn catches() -> bool {
            std::panic::catch_unwind(|| std::panic::resume_unwind(Box::new(()))).is_err()
        }"#;
    let mut rustc = Command::new(Path::new(env!("CARGO")).with_file_name("rustc"));
    rustc.current_dir(workshop.path()).args(["--edition=2024", "--crate-type=staticlib", "-Clto"]);
    stdout_of(rustc.arg(workshop.write("other.rs", code)));
    workshop.path().join("libother.a").display().to_string()
}

const CALLS_BOTH: &str = "#include <jitport.h>
    bool catches(void);
    int main(void) { return !catches() || jitport_heap_trim(NULL) != JITPORT_ERROR_INVALID; }";

fn the_archive_links_beside_another_rust_library(place: &str) -> Outcome {
    let workshop = Workshop::new();
    let mut flags = static_flags(Library::Plain.prefix())?;
    flags.insert(if place == "last" { 0 } else { flags.len() }, other_rust_library(&workshop));
    run(&mut Command::new(link(&workshop, CALLS_BOTH, &flags)?)).assert_status(0).assert_quiet();
    Ok(())
}

fn the_freestanding_archive_links_beside_another_rust_library() -> Outcome {
    let workshop = Workshop::new();
    let flags = [Library::Freestanding.flags()?, vec![other_rust_library(&workshop)]].concat();
    run(&mut Command::new(link(&workshop, CALLS_BOTH, &flags)?)).assert_status(0).assert_quiet();
    Ok(())
}
