//! The files that it takes.

use std::{fs, process::Command};

use jitport_tests::{
    binaries,
    harness::{Outcome, Trial},
    process::run,
    tests,
    tools::{self, LLVM_JITLINK},
    workshop::{Workshop, source},
};

use crate::{assert_printed, jitport_run};

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        c_source,
        c_source_that_calls_libm,
        c_source_with_thread_locals,
        cpp_source_with_constructors,
        cpp_source_with_exceptions,
        cpp_source_with_its_own_thread_locals,
        llvm_ir,
        an_object_that_addresses_library_data_directly,
        an_object,
        an_archive,
        sqlites_archive,
        several_sources,
        sources_that_share_a_name,
        paths_with_spaces_and_shell_characters,
        a_file_named_like_a_response_file,
        nothing_is_left_behind,
        jitport_is_an_executor_too,
    ]
}

#[track_caller]
fn assert_prints(command: &mut Command, text: &str) {
    assert_printed(&run(command), text).assert_status(0).assert_quiet();
}

/// Copies a program, and the header that it includes, to `folder/name` in the workshop.
fn copy(workshop: &Workshop, program: &str, folder: &str, name: &str) {
    for (from, to) in [("whereabouts.h", "whereabouts.h"), (program, name)] {
        workshop.write(&format!("{folder}/{to}"), fs::read(source(from)).unwrap());
    }
}

fn c_source() -> Outcome {
    assert_prints(&mut jitport_run([source("sections.c")])?, "total 42\n");
    Ok(())
}

fn c_source_that_calls_libm() -> Outcome {
    assert_prints(&mut jitport_run([source("maths.c")])?, "-0.9900 15.5885 24.0000\n");
    Ok(())
}

fn c_source_with_thread_locals() -> Outcome {
    assert_prints(&mut jitport_run([source("thread_locals.c")])?, "main 7, thread 42\n");
    Ok(())
}

fn cpp_source_with_constructors() -> Outcome {
    assert_prints(
        &mut jitport_run([source("lifetimes.cpp")])?,
        "construct first\nconstruct second\nmain\ndestroy second\ndestroy first\n",
    );
    Ok(())
}

fn cpp_source_with_exceptions() -> Outcome {
    assert_prints(
        &mut jitport_run([source("exceptions.cpp")])?,
        "unwound 3\nunwound 2\nunwound 1\ncaught the bottom\ncaught out_of_range\n",
    );
    Ok(())
}

fn cpp_source_with_its_own_thread_locals() -> Outcome {
    assert_prints(&mut jitport_run([source("own_thread_locals.cpp")])?, "once\n3 5\nmain ends\n");
    Ok(())
}

/// gcc makes such objects by default, and they need the libraries within 2 GiB.
fn an_object_that_addresses_library_data_directly() -> Outcome {
    let workshop = Workshop::new();
    let flags = ["-c", "-fPIE", "-fdirect-access-external-data"];
    let object = workshop.compile("direct_data.cpp", "o", flags)?;
    assert_prints(&mut jitport_run([object])?, "from libc\nfrom libstdc++\n");
    Ok(())
}

fn llvm_ir() -> Outcome {
    let workshop = Workshop::new();
    assert_prints(&mut jitport_run([workshop.ir("sections.c")?])?, "total 42\n");
    Ok(())
}

fn an_object() -> Outcome {
    let workshop = Workshop::new();
    assert_prints(&mut jitport_run([workshop.object("sections.c")?])?, "total 42\n");
    Ok(())
}

fn an_archive() -> Outcome {
    let workshop = Workshop::new();
    let files = [source("calls_arithmetic.c"), workshop.archive("arithmetic.c")?];
    assert_prints(&mut jitport_run(files)?, "9 16 1.75\n");
    Ok(())
}

fn sqlites_archive() -> Outcome {
    let files = [source("query.c"), tools::library("libsqlite3.a", "libsqlite3-dev")?];
    assert_prints(&mut jitport_run(files)?, "start=871;terms=179;");
    Ok(())
}

fn several_sources() -> Outcome {
    let files = ["arithmetic.c", "calls_arithmetic.c"].map(source);
    assert_prints(&mut jitport_run(files)?, "9 16 1.75\n");
    Ok(())
}

fn sources_that_share_a_name() -> Outcome {
    let workshop = Workshop::new();
    copy(&workshop, "calls_arithmetic.c", "app", "code.c");
    copy(&workshop, "arithmetic.c", "lib", "code.c");
    let mut command = jitport_run(["app/code.c", "lib/code.c"])?;
    assert_prints(command.current_dir(workshop.path()), "9 16 1.75\n");
    Ok(())
}

fn paths_with_spaces_and_shell_characters() -> Outcome {
    let workshop = Workshop::new();
    copy(&workshop, "calls_arithmetic.c", "my programs", "it's $HOME; really.c");
    fs::rename(workshop.object("arithmetic.c")?, workshop.path().join("a, b.o")).unwrap();
    let mut command = jitport_run(["my programs/it's $HOME; really.c", "a, b.o"])?;
    command.current_dir(workshop.path()).env("TMPDIR", workshop.path().join("my programs"));
    assert_prints(&mut command, "9 16 1.75\n");
    Ok(())
}

/// Clang and llvm-jitlink both read the word `@NAME` as "the options in the file NAME".
fn a_file_named_like_a_response_file() -> Outcome {
    let workshop = Workshop::new();
    copy(&workshop, "sections.c", ".", "@program.c");
    workshop.write("program.c", "--version");
    assert_prints(jitport_run(["@program.c"])?.current_dir(workshop.path()), "total 42\n");
    Ok(())
}

fn nothing_is_left_behind() -> Outcome {
    let folder = Workshop::new();
    let in_folder = |program| {
        let mut command = jitport_run([source(program)])?;
        Ok(run(command
            .args(["--", "abort"])
            .current_dir(folder.path())
            .env("TMPDIR", folder.path())))
    };
    assert_printed(&in_folder("sections.c")?, "total 42\n");
    assert_printed(&in_folder("exits_three.c")?, "exiting");
    assert_printed(&in_folder("crashes.c")?, "");
    in_folder("calls_arithmetic.c")?.assert_failure();

    let left: Vec<_> = fs::read_dir(folder.path()).unwrap().collect();
    assert!(left.is_empty(), "left behind: {left:?}");
    Ok(())
}

fn jitport_is_an_executor_too() -> Outcome {
    let workshop = Workshop::new();
    let mut jitlink = LLVM_JITLINK.command()?;
    jitlink.arg(format!("--oop-executor={}", binaries::jitport().display()));
    assert_prints(jitlink.arg(workshop.object("sections.c")?), "total 42\n");
    Ok(())
}
