//! Each program gives the same output, files and status as when clang builds it and a shell runs it.

use std::{collections::BTreeMap, ffi::OsString, fs, path::PathBuf, process::Command};

use jitport_tests::{
    harness::{Outcome, Trial},
    process::{run, stdout_of},
    tests,
    tools::{self, CLANG, Tool},
    workshop::{Workshop, source},
};

use crate::jitport_run;

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        constructors_run_by_priority_and_then_by_file,
        destructors_run_from_objects_and_ir,
        operator_new_is_replaced,
        malloc_is_replaced,
        a_plug_in_calls_the_program,
        target_clones,
        an_alignment_above_a_page,
        main_ends_by_pthread_exit,
        it_starts_itself_again,
        futures,
        flags_and_assembly_in_any_place,
        libraries_by_name_and_by_path,
        flags_from_pkg_config,
    ]
}

/// Which linker `jitport run` is to use.
#[derive(PartialEq)]
enum Linker {
    Jit,
    System,
}

fn own(name: &str) -> PathBuf {
    source("native").join(name)
}

/// Compares `jitport run WORDS` with the native build, each in a folder that has only `files`.
/// Returns the output.
#[track_caller]
fn compare<W: Into<OsString>>(
    linker: Linker,
    words: impl IntoIterator<Item = W>,
    files: &[&PathBuf],
) -> Result<String, tools::Missing> {
    let words: Vec<OsString> = words.into_iter().map(Into::into).collect();
    let outcome = |command: &mut Command| {
        let folder = Workshop::new();
        for file in files {
            fs::copy(file, folder.path().join(file.file_name().unwrap())).unwrap();
        }
        let finished = run(command.args(["one", "two"]).current_dir(folder.path()));
        let entries = folder.path().read_dir().unwrap().map(Result::unwrap);
        let left = entries.map(|entry| (entry.file_name(), fs::read(entry.path()).unwrap()));
        (finished, left.collect::<BTreeMap<_, _>>())
    };

    let build = Workshop::new();
    let program = build.path().join("program");
    let mut clang = CLANG.command()?;
    clang.args(["-O2", "-rdynamic", "-Wl,--no-as-needed", "-o"]).arg(&program);
    stdout_of(clang.args(&words).args(["-lstdc++", "-lm"]));
    let folders = words.iter().filter_map(|word| word.to_str()?.strip_prefix("-L"));
    let folders = folders.collect::<Vec<_>>().join(":");
    let (native, native_files) = outcome(Command::new(program).env("LD_LIBRARY_PATH", folders));

    let (ours, our_files) = outcome(jitport_run(&words)?.args(["-v", "--"]));
    let (notes, stderr): (Vec<_>, Vec<_>) =
        ours.stderr.lines().partition(|line| line.starts_with("jitport: linking natively"));
    assert!(notes.is_empty() == (linker == Linker::Jit), "the other linker made {ours}");
    // Programs that serve other tests first say which executable they are in.
    let printed = |text: &str| {
        text.lines().filter(|it| !it.starts_with("in /")).collect::<Vec<_>>().join("\n")
    };
    assert!(
        (ours.status, printed(&ours.stdout), stderr)
            == (native.status, printed(&native.stdout), native.stderr.lines().collect()),
        "{ours}\ndiffers from {native}"
    );
    assert!(our_files == native_files, "other files were left by {ours}");
    Ok(printed(&ours.stdout))
}

fn constructors_run_by_priority_and_then_by_file() -> Outcome {
    let printed = compare(Linker::Jit, ["first.cpp", "unused.c", "second.cpp"].map(own), &[])?;
    assert!(printed.starts_with("priority 200\npriority 300\nfirst.cpp\n3 arguments"), "{printed}");
    compare(Linker::Jit, ["second.cpp", "first.cpp"].map(own), &[])?;
    Ok(())
}

fn destructors_run_from_objects_and_ir() -> Outcome {
    let workshop = Workshop::new();
    for file in [workshop.object("native/unused.c")?, workshop.ir("native/unused.c")?] {
        let printed = compare(Linker::Jit, [source("returns_seven.c"), file], &[])?;
        assert!(printed.ends_with("destructor 200"), "{printed}");
    }
    Ok(())
}

fn operator_new_is_replaced() -> Outcome {
    let words = [own("own_allocator.cpp"), "-fno-sized-deallocation".into()];
    assert_eq!(compare(Linker::System, words, &[])?, "100");
    Ok(())
}

fn malloc_is_replaced() -> Outcome {
    assert_eq!(
        compare(Linker::System, [own("own_malloc.c"), "-fno-builtin".into()], &[])?,
        "one, mine"
    );
    Ok(())
}

fn a_plug_in_calls_the_program() -> Outcome {
    let workshop = Workshop::new();
    let extension = workshop.shared_library("native/extension.c")?;
    assert_eq!(compare(Linker::System, [own("loads_extension.c")], &[&extension])?, "42");
    Ok(())
}

fn target_clones() -> Outcome {
    compare(Linker::System, [own("clones.c")], &[]).map(drop)
}

fn an_alignment_above_a_page() -> Outcome {
    compare(Linker::System, [own("aligned.c")], &[]).map(drop)
}

fn main_ends_by_pthread_exit() -> Outcome {
    assert_eq!(compare(Linker::System, [own("outlives_main.c")], &[])?, "after main");
    Ok(())
}

fn it_starts_itself_again() -> Outcome {
    assert_eq!(compare(Linker::System, [own("starts_again.c")], &[])?, "again");
    Ok(())
}

fn futures() -> Outcome {
    assert_eq!(compare(Linker::Jit, [own("futures.cpp")], &[])?, "21");
    Ok(())
}

fn flags_and_assembly_in_any_place() -> Outcome {
    let words: [OsString; 12] = [
        "-I".into(),
        source(".").into(),
        "-O0".into(),
        own("configured.c").into(),
        "-DGREETING=\"hello, world\"".into(),
        own("seven.S").into(),
        "-std=gnu11".into(),
        source("arithmetic.c").into(),
        "-funsigned-char".into(),
        "-Wall".into(),
        "-g".into(),
        "-lm".into(),
    ];
    assert_eq!(compare(Linker::Jit, words, &[])?, "hello, world 201112 7 1");
    Ok(())
}

fn libraries_by_name_and_by_path() -> Outcome {
    let workshop = Workshop::new();
    let library = workshop.path().join("libsums.so");
    fs::rename(workshop.shared_library("arithmetic.c")?, &library).unwrap();
    let (main, folder) = (source("calls_arithmetic.c"), format!("-L{}", workshop.path().display()));
    assert_eq!(compare(Linker::System, [&main, &library], &[])?, "9 16 1.75");
    assert_eq!(compare(Linker::System, ["-lsums".into(), folder.into(), main], &[])?, "9 16 1.75");
    Ok(())
}

fn flags_from_pkg_config() -> Outcome {
    tools::library("libsqlite3.a", "libsqlite3-dev")?;
    let mut pkg_config = Tool::program("pkg-config", "pkgconf").command()?;
    let flags = stdout_of(pkg_config.args(["--cflags", "--libs", "sqlite3"]));
    let words = flags.split_whitespace().map(PathBuf::from).chain([source("query.c")]);
    assert_eq!(compare(Linker::System, words, &[])?, "start=871;terms=179;");
    Ok(())
}
