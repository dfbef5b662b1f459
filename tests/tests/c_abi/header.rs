//! `jitport.h`, and the files that are installed with it.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use jitport_tests::c_library::{Library, crate_folder, pkg_config};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::process::{run, stdout_of};
use jitport_tests::tests;
use jitport_tests::tools::{CLANG, GCC, LLVM_NM, Tool};
use jitport_tests::workshop::{Workshop, source};

use crate::listing::{declarations, header};

const CBINDGEN: Tool = Tool::program("cbindgen", "cbindgen-web");

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = tests![
        it_is_what_cbindgen_makes,
        the_shared_library_exports_what_it_declares,
        a_c_program_calls_each_function,
        the_installer_stages_files_for_a_prefix_with_a_space,
    ];
    tests.extend(tests![for ["c11", "c++17"] => it_is_valid]);
    tests
}

fn words(code: &str) -> impl Iterator<Item = &str> {
    code.split(|it: char| !it.is_alphanumeric() && it != '_')
}

fn it_is_what_cbindgen_makes() -> Outcome {
    let made = stdout_of(CBINDGEN.command()?.current_dir(crate_folder()));
    assert!(made == header("jitport.h"), "in ffi/, run: cbindgen --output include/jitport.h");
    Ok(())
}

fn it_is_valid(standard: &str) -> Outcome {
    let language = standard.trim_end_matches(char::is_numeric);
    for compiler in [CLANG, GCC] {
        for build in ["-DHOSTED", "-DJITPORT_FREESTANDING"] {
            let mut command = compiler.command()?;
            command.args(["-fsyntax-only", "-Wall", "-Wextra", "-Werror", "-pedantic-errors"]);
            command.args([build, "-x", language, &format!("-std={standard}")]);
            stdout_of(command.arg(crate_folder().join("include/jitport.h")));
        }
    }
    Ok(())
}

fn the_shared_library_exports_what_it_declares() -> Outcome {
    let mut nm = LLVM_NM.command()?;
    nm.args(["--dynamic", "--defined-only", "--just-symbol-name"]);
    let exported = stdout_of(nm.arg(Library::Plain.prefix().join("lib/libjitport_ffi.so")));
    let all = declarations(&header("jitport.h"));
    let hosted = all.iter().filter(|it| it.library != "freestanding");
    let declared: BTreeSet<_> = hosted.filter_map(|it| it.function()).collect();
    assert_eq!(BTreeSet::from_iter(exported.lines()), declared);
    Ok(())
}

fn a_c_program_calls_each_function() -> Outcome {
    let paths = fs::read_dir(source("c")).unwrap().map(|entry| entry.unwrap().path());
    let real_uses = paths.filter(|path| !path.ends_with("nulls.c"));
    let code: String = real_uses.map(|path| fs::read_to_string(path).unwrap()).collect();
    let (all, used) = (declarations(&header("jitport.h")), BTreeSet::from_iter(words(&code)));
    let declared: BTreeSet<_> = all.iter().filter_map(|it| it.function()).collect();
    assert!(declared.contains("jitport_heap_new"));
    assert_eq!(Vec::from_iter(declared.difference(&used)), [&""; 0]);
    Ok(())
}

fn the_installer_stages_files_for_a_prefix_with_a_space() -> Outcome {
    let workshop = Workshop::new();
    let prefix = workshop.path().join("my tools");
    stdout_of(Library::Plain.installer().env("DESTDIR", workshop.path()).arg(&prefix));
    assert!(!prefix.exists());
    let staged = workshop.path().join(prefix.strip_prefix("/").unwrap());
    assert_eq!(pkg_config(&staged, &["--modversion"])?, [env!("CARGO_PKG_VERSION")]);
    assert_eq!(pkg_config(&staged, &["--cflags"])?, [format!("-I{}/include", prefix.display())]);
    assert!(staged.join("include/jitport_llvm.h").is_file());

    for mistake in [&[][..], &["--static", "x"], &["one", "two"]] {
        let mut installer = Command::new(crate_folder().join("install"));
        run(installer.current_dir(workshop.path()).args(mistake))
            .assert_status(2)
            .assert_complained_of("usage:");
    }
    Ok(())
}
