//! Each mistake gets a message that names its cause, and a non-zero status.

use std::process::Command;

use jitport_tests::{
    binaries,
    harness::{Outcome, Trial},
    process::run,
    tests,
    workshop::{Workshop, source},
};

use crate::jitport_run;

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        a_compile_error,
        an_undefined_symbol,
        no_main,
        a_missing_file,
        an_unknown_extension,
        an_object_that_is_not_one,
        no_file_at_all,
        no_llvm,
        a_flag_that_makes_no_program,
        a_bad_variable,
    ]
}

#[track_caller]
fn assert_refused(command: &mut Command, cause: &str) {
    run(command).assert_failure().assert_complained_of(cause).assert_stdout("");
}

fn a_compile_error() -> Outcome {
    let workshop = Workshop::new();
    let program = workshop.write("typo.c", "int main(void) {\n  return undeclared;\n}\n");
    assert_refused(&mut jitport_run([program])?, "typo.c:2");
    Ok(())
}

fn an_undefined_symbol() -> Outcome {
    let workshop = Workshop::new();
    let text = "namespace lib { int absent(int); }\nint main() {\n  return lib::absent(1);\n}\n";
    workshop.write("wants.cpp", text);
    let finished = run(jitport_run(["wants.cpp"])?.current_dir(workshop.path()));
    finished.assert_status(1).assert_complained_of("wants.cpp: in function `main'");
    finished.assert_complained_of("wants.cpp:3: undefined reference to `lib::absent(int)'");
    assert_eq!(finished.stderr.lines().count(), 3, "{finished}");
    Ok(())
}

fn no_main() -> Outcome {
    assert_refused(&mut jitport_run([source("arithmetic.c")])?, "main");
    Ok(())
}

fn a_missing_file() -> Outcome {
    for name in ["absent.c", "absent.o"] {
        assert_refused(&mut jitport_run([source("sections.c"), source(name)])?, name);
    }
    Ok(())
}

fn an_unknown_extension() -> Outcome {
    let workshop = Workshop::new();
    for name in ["script.py", "extensionless"] {
        let file = workshop.write(name, "int main(void) { return 0; }");
        assert_refused(&mut jitport_run([file])?, name);
    }
    Ok(())
}

fn an_object_that_is_not_one() -> Outcome {
    let workshop = Workshop::new();
    assert_refused(&mut jitport_run([workshop.write("prose.o", "not an object")])?, "prose.o");
    Ok(())
}

fn no_file_at_all() -> Outcome {
    assert_refused(Command::new(binaries::jitport()).arg("run"), "FILE");
    Ok(())
}

fn a_bad_variable() -> Outcome {
    let mut command = jitport_run([source("sections.c")])?;
    assert_refused(command.env("JITPORT_CALL_TIMEOUT", "5"), "JITPORT_CALL_TIMEOUT=5");
    Ok(())
}

fn a_flag_that_makes_no_program() -> Outcome {
    assert_refused(jitport_run([source("sections.c")])?.arg("-c"), "-c has no meaning");
    assert_refused(jitport_run([source("sections.c")])?.arg("--coverage"), "--coverage writes");
    Ok(())
}

fn no_llvm() -> Outcome {
    let empty = Workshop::new();
    let mut command = Command::new(binaries::jitport());
    command.arg("run").arg(source("sections.c"));
    assert_refused(command.env("PATH", "").env("JITPORT_LLVM_BIN", empty.path()), "apt install");
    Ok(())
}
