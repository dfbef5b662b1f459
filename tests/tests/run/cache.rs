//! Unchanged sources are not compiled again, and every change is noticed.

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
    path::PathBuf,
    process::Command,
};

use jitport_tests::{
    harness::{Outcome, Trial},
    process::{Process, run},
    tests,
    tools::{CLANG, LLVM_AR, LLVM_JITLINK, Missing},
    workshop::Workshop,
};

use crate::jitport_run;

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        only_what_has_changed_is_compiled,
        a_header_that_appears_is_noticed,
        a_flag_a_variable_or_another_compiler_is_noticed,
        a_header_that_a_macro_names_is_noticed_beside_its_source,
        a_file_that_a_flag_names_is_noticed,
        a_changed_archive_is_noticed,
        a_changed_member_of_a_thin_archive_is_noticed,
        a_library_that_appears_beside_the_one_in_use_is_noticed,
        the_time_of_compiling_is_not_cached,
        it_can_be_turned_off,
        a_folder_that_others_may_change_is_not_used,
        files_that_are_not_its_own_stay,
        damage_loses_nothing,
        it_is_bounded_while_runs_share_it,
        the_development_lines_linker_is_started_in_its_own_way,
    ]
}

/// A program that exits with `VALUE`, from a header, and a clang that logs what it compiles.
struct Project(Workshop);

impl Project {
    fn new() -> Result<Self, Missing> {
        let project = Self(Workshop::new());
        project.0.write("main.c", "int value(void);\nint main(void) { return value(); }\n");
        project.0.write("value.c", "#include <value.h>\nint value(void) { return VALUE; }\n");
        project.0.write("late/value.h", "#define VALUE 1\n");
        let log = "for last; do :; done; case $last in *.c) echo \"$last\" >>log; esac";
        project.script("clang", &format!("{log}\nexec {} \"$@\"", CLANG.find()?.display()));
        // A link to it would lead to the real clang.
        project.script("llvm-jitlink", &format!("exec {} \"$@\"", LLVM_JITLINK.find()?.display()));
        Ok(project)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// `cp` writes it, since a file cannot be run while a child of another test has it open.
    fn script(&self, name: &str, commands: &str) {
        let draft = self.0.write("bin/draft", format!("#!/bin/sh\n{commands}\n"));
        fs::set_permissions(&draft, Permissions::from_mode(0o755)).unwrap();
        run(Command::new("cp").arg(draft).arg(self.path("bin").join(name))).assert_status(0);
    }

    fn command(&self, flags: &[&str]) -> Result<Command, Missing> {
        let mut command = jitport_run(["main.c", "value.c", "-Iearly", "-Ilate"])?;
        command.args(flags).current_dir(self.0.path()).env("XDG_CACHE_HOME", self.path("cache"));
        command.env("JITPORT_LLVM_BIN", self.path("bin"));
        Ok(command)
    }

    #[track_caller]
    fn assert_run(&self, command: &mut Command, status: i32, compiled: &[&str]) {
        self.0.write("log", "");
        run(command).assert_status(status).assert_quiet();
        let log = fs::read_to_string(self.path("log")).unwrap();
        let mut log: Vec<_> = log.lines().collect();
        log.sort_unstable();
        assert_eq!(log, compiled);
    }

    #[track_caller]
    fn assert(&self, flags: &[&str], status: i32, compiled: &[&str]) -> Outcome {
        self.assert_run(&mut self.command(flags)?, status, compiled);
        Ok(())
    }

    fn cached_files(&self) -> Vec<PathBuf> {
        let entries = self.path("cache/jitport/run").read_dir().into_iter().flatten();
        entries.map(|entry| entry.unwrap().path()).collect()
    }
}

const BOTH: &[&str] = &["main.c", "value.c"];

fn only_what_has_changed_is_compiled() -> Outcome {
    let project = Project::new()?;
    project.assert(&[], 1, BOTH)?;
    project.assert(&[], 1, &[])?;

    // Neither its length nor its time tells that it has changed.
    let header = project.path("late/value.h");
    let modified = header.metadata().unwrap().modified().unwrap();
    fs::write(&header, "#define VALUE 2\n").unwrap();
    File::open(&header).unwrap().set_modified(modified).unwrap();
    project.assert(&[], 2, &["value.c"])?;
    project.assert(&[], 2, &[])
}

fn a_header_that_appears_is_noticed() -> Outcome {
    let project = Project::new()?;
    project.0.write("early/other.h", "");
    project.assert(&[], 1, BOTH)?;
    let asks = "#if __has_include(\"extra.h\")\n#define VALUE 3\n#else\n#define VALUE 2\n#endif\n";
    project.0.write("early/value.h", asks);
    project.assert(&[], 2, &["value.c"])?;
    symlink("other.h", project.path("early/extra.h")).unwrap();
    project.assert(&[], 3, &["value.c"])
}

fn a_flag_a_variable_or_another_compiler_is_noticed() -> Outcome {
    let project = Project::new()?;
    let header = "#include <setting.h>\n#ifndef VALUE\n#define VALUE SETTING\n#endif\n";
    project.0.write("late/value.h", header);
    for (value, folder) in [(1, "one"), (2, "two")] {
        project.0.write(&format!("{folder}/setting.h"), format!("#define SETTING {value}\n"));
        project.assert_run(project.command(&[])?.env("CPATH", folder), value, BOTH);
    }
    project.assert(&["-Ione", "-DVALUE=3"], 3, BOTH)?;
    project.assert(&["-Ione", "-DVALUE=4"], 4, BOTH)?;
    project.assert(&["-Ione"], 1, BOTH)?;
    project.script("clang", &format!("exec {} -DVALUE=5 \"$@\"", CLANG.find()?.display()));
    project.assert(&["-Ione"], 5, &[])
}

fn a_header_that_a_macro_names_is_noticed_beside_its_source() -> Outcome {
    let project = Project::new()?;
    project.0.write("late/value.h", "#include <deep/choose.h>\n");
    project.0.write("late/deep/choose.h", "#include CHOICE\n");
    for (value, header, compiled) in
        [(2, "late/chosen.h", BOTH), (3, "late/deep/chosen.h", &["value.c"])]
    {
        project.0.write(header, format!("#define VALUE {value}\n"));
        project.assert(&["-DCHOICE=\"chosen.h\""], value, compiled)?;
    }
    Ok(())
}

fn a_file_that_a_flag_names_is_noticed() -> Outcome {
    let project = Project::new()?;
    for seed in ["one", "two"] {
        project.0.write("seed", seed);
        project.assert(&["-frandomize-layout-seed-file=seed"], 1, BOTH)?;
    }
    project.assert(&["-frandomize-layout-seed-file=seed"], 1, &[])
}

fn a_library_that_appears_beside_the_one_in_use_is_noticed() -> Outcome {
    let project = Project::new()?;
    project.0.write("late/value.h", "int extra(void);\n#define VALUE extra()\n");
    // The linker takes a library that is no object as a script, and prefers the shared one.
    for (value, library, compiled) in [(6, "libextra.a", BOTH), (7, "libextra.so", &[])] {
        let code = format!("int extra(void) {{ return {value}; }}");
        let file = project.0.write(&format!("extra{value}.c"), code);
        let object = project.0.object(file.to_str().unwrap())?;
        project.0.write(&format!("lib/{library}"), format!("INPUT({object:?})"));
        project.assert(&["-Wl,-Llib", "-lextra"], value, compiled)?;
    }
    Ok(())
}

fn a_changed_archive_is_noticed() -> Outcome {
    let project = Project::new()?;
    project.0.write("late/value.h", "int extra(void);\n#define VALUE extra()\n");
    for (value, compiled) in [(6, BOTH), (7, &[])] {
        let file = project.0.write("extra.c", format!("int extra(void) {{ return {value}; }}"));
        project.0.archive(file.to_str().unwrap())?;
        project.assert(&["extra.a"], value, compiled)?;
        project.assert(&["-L.", "-l:extra.a"], value, compiled)?;
    }
    Ok(())
}

fn a_changed_member_of_a_thin_archive_is_noticed() -> Outcome {
    let project = Project::new()?;
    project.0.write("late/value.h", "int extra(void);\n#define VALUE extra()\n");
    for (value, compiled) in [(6, BOTH), (7, &[])] {
        let file = project.0.write("extra.c", format!("int extra(void) {{ return {value}; }}"));
        let member = project.0.object(file.to_str().unwrap())?;
        run(LLVM_AR.command()?.arg("rcT").args([project.path("thin.a"), member])).assert_status(0);
        project.assert(&["thin.a"], value, compiled)?;
    }
    Ok(())
}

fn the_time_of_compiling_is_not_cached() -> Outcome {
    let project = Project::new()?;
    project.0.write("late/value.h", "#define VALUE sizeof __TIME__\n");
    project.assert(&[], 9, BOTH)?;
    project.assert(&[], 9, &["value.c"])
}

fn it_can_be_turned_off() -> Outcome {
    let project = Project::new()?;
    project.assert(&["--no-cache"], 1, BOTH)?;
    project.assert(&["--no-cache", "--native"], 1, BOTH)?;
    project.assert_run(project.command(&[])?.env("JITPORT_CACHE_SIZE", "0"), 1, BOTH);
    assert!(!project.path("cache").exists());
    // Nor does it matter that the folder cannot be made.
    project.0.write("cache", "");
    project.assert(&[], 1, BOTH)
}

fn a_folder_that_others_may_change_is_not_used() -> Outcome {
    let project = Project::new()?;
    project.assert(&[], 1, BOTH)?;
    for folder in ["cache/jitport/run", "cache/jitport", "cache"] {
        fs::set_permissions(project.path(folder), Permissions::from_mode(0o777)).unwrap();
        project.assert(&[], 1, BOTH)?;
        fs::set_permissions(project.path(folder), Permissions::from_mode(0o700)).unwrap();
    }
    project.assert(&[], 1, &[])?;

    // The temporary one that takes its place is closed to them too.
    let log = "case $* in *main.c) stat -c %a tmp/* >>log; esac";
    project.script("clang", &format!("{log}\nexec {} \"$@\"", CLANG.find()?.display()));
    fs::create_dir(project.path("tmp")).unwrap();
    let mut command = project.command(&["--no-cache"])?;
    project.assert_run(command.env("TMPDIR", project.path("tmp")), 1, &["700"]);
    Ok(())
}

fn files_that_are_not_its_own_stay() -> Outcome {
    let project = Project::new()?;
    let theirs = ["notes", "folder/notes"]
        .map(|name| project.0.write(&format!("cache/jitport/run/{name}"), "kept"));
    project.assert_run(project.command(&[])?.env("JITPORT_CACHE_SIZE", "1"), 1, BOTH);
    assert!(theirs.iter().all(|file| file.exists()));
    assert_eq!(project.cached_files().len(), theirs.len());
    Ok(())
}

fn damage_loses_nothing() -> Outcome {
    let project = Project::new()?;
    project.assert(&[], 1, BOTH)?;
    for are_entries in [false, true] {
        let files = project.cached_files();
        for file in files.iter().filter(|file| file.extension().is_some() == are_entries) {
            let mut bytes = fs::read(file).unwrap();
            let middle = bytes.len() / 2;
            bytes[middle] ^= 1;
            fs::write(file, bytes).unwrap();
        }
        project.assert(&[], 1, BOTH)?;
    }
    project.assert(&[], 1, &[])
}

fn it_is_bounded_while_runs_share_it() -> Outcome {
    const SIZE: u64 = 20_000;
    let project = Project::new()?;
    project.0.write("late/value.h", "");
    let start = |value: i32| {
        let mut command = project.command(&[&format!("-DVALUE={value}")])?;
        Ok((value, Process::spawn(command.env("JITPORT_CACHE_SIZE", SIZE.to_string()))))
    };
    for values in [&[1, 1, 2, 2, 3][..], &[4]] {
        for (value, process) in values.iter().copied().map(start).collect::<Result<Vec<_>, _>>()? {
            process.finish().assert_status(value).assert_quiet();
        }
    }
    let lens = project.cached_files().into_iter().map(|file| file.metadata().unwrap().len());
    assert!((1..=SIZE).contains(&lens.sum()));
    Ok(())
}

/// LLVM 22's linker plays it, behind the new option and a socket.
fn the_development_lines_linker_is_started_in_its_own_way() -> Outcome {
    let project = Project::new()?;
    let relay = project.0.compile("over_a_socket.c", "program", [""; 0])?;
    let script = format!(
        "case $1 in --oop-launch=*) export EXECUTOR=${{1#*=}} ;; *) exit 1 ;; esac\n\
         shift; exec {} --oop-executor={} \"$@\"",
        LLVM_JITLINK.find()?.display(),
        relay.display(),
    );
    project.script("llvm-jitlink", &script);
    project.0.write("late/value.h", "#define VALUE 24\n");
    let finished = run(&mut project.command(&["-v"])?);
    assert!(!finished.assert_status(24).stderr.contains("natively"), "{finished}");
    Ok(())
}
