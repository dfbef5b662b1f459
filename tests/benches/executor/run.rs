//! `jitport run` of an unchanged program, against running its native build.

use std::{process::Command, time::Instant};

use jitport_tests::{
    binaries,
    report::{Figure, Report, Target},
    tools::{CLANG, Missing},
    workshop::Workshop,
};

const FILES: usize = 20;
const FUNCTIONS_IN_EACH: usize = 50;
const ALLOWED_DELAY: f64 = 0.150;

const HEADERS: &str =
    "#include <math.h>\n#include <stdio.h>\n#include <stdlib.h>\n#include <string.h>\n";

/// Each file has a chain of functions, the last of which calls the next file's first.
fn source(file: usize) -> String {
    let function = |index: usize| {
        let number = file * FUNCTIONS_IN_EACH + index;
        let next = match number + 1 {
            next if next < FILES * FUNCTIONS_IN_EACH => format!("f{next}(sum % 1000)"),
            _ => "sum".into(),
        };
        format!(
            "long f{}(long);\n__attribute__((noinline)) long f{number}(long sum) {{ char text[32]; \
             for (int at = snprintf(text, 32, \"%ld.{number}\", sum); at--;) sum += text[at] * at; \
             return {next}; }}\n",
            number + 1
        )
    };
    let main = if file == 0 { "int main(void) { printf(\"%ld\\n\", f0(1)); }\n" } else { "" };
    [HEADERS.into()].into_iter().chain((0..FUNCTIONS_IN_EACH).map(function)).collect::<String>()
        + main
}

pub(crate) fn measure(report: &mut Report) -> Result<(), Missing> {
    let workshop = Workshop::new();
    let files: Vec<_> =
        (0..FILES).map(|file| workshop.write(&format!("{file}.c"), source(file))).collect();
    let program = workshop.path().join("program");
    let built = CLANG.command()?.args(["-O2", "-o"]).arg(&program).args(&files).status();
    assert!(built.unwrap().success());
    let expected = Command::new(&program).output().unwrap().stdout;

    let seconds = |command: &mut Command| {
        let start = Instant::now();
        let output = command.output().unwrap();
        let elapsed = start.elapsed().as_secs_f64();
        assert!(output.status.success() && output.stdout == expected, "{output:?}");
        elapsed
    };
    let ours = || {
        let mut jitport = Command::new(binaries::jitport());
        seconds(jitport.arg("run").args(&files).env("XDG_CACHE_HOME", workshop.path()))
    };
    let native = || seconds(&mut Command::new(&program));

    report.against("the native build's run");
    // This run compiles.
    ours();
    let name = format!("jitport run, {FILES} unchanged files");
    report.compare(Figure::seconds(name, Target::AtMost(native() + ALLOWED_DELAY)), ours, native);
    Ok(())
}
