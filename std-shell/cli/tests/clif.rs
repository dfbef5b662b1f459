//! `jitport run FILE.clif`, from the command line to the exit status.

use std::fs;
use std::process::Command;

use jitport_tests::process::{Finished, run};
use jitport_tests::workshop::Workshop;

const SAMPLE: &str = include_str!("../../../samples/numbers.clif");

const SAMPLE_OUTPUT: &str = "\
t.clif:17: ok: %gcd(1071, 462) == 21
t.clif:29: ok: %reduce(84, 36) == [7, 3]
t.clif:30: %reduce(1071, 462) -> [51, 22]
t.clif:37: %squares([1 2 3 4]) -> [1 4 9 16]
4 passed, 0 failed
";

const DOUBLE: &str = "\
function %double(i32) -> i32 {
block0(v0: i32):
    v1 = iadd v0, v0
    return v1
}
";

const FOREIGN: &str = if cfg!(target_arch = "aarch64") { "x86_64" } else { "aarch64" };
const HOST: &str = std::env::consts::ARCH;

/// No test needs anything on the `PATH`.
fn jitport_run(workshop: &Workshop) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_jitport"));
    command.arg("run").current_dir(workshop.path()).env("PATH", "");
    command
}

fn run_named(name: &str, content: impl AsRef<[u8]>) -> Finished {
    let workshop = Workshop::new();
    workshop.write(name, content);
    run(jitport_run(&workshop).arg(name))
}

fn run_text(content: impl AsRef<[u8]>) -> Finished {
    run_named("t.clif", content)
}

#[track_caller]
fn assert_refused(content: &str, complaint: &str) {
    run_text(content).assert_status(1).assert_stdout("").assert_complained_of(complaint);
}

#[test]
fn the_sample_runs() {
    run_text(SAMPLE).assert_status(0).assert_stdout(SAMPLE_OUTPUT).assert_quiet();
}

#[test]
fn how_a_file_is_saved_changes_nothing() {
    let utf16 = format!("\u{feff}{SAMPLE}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let forms: [Vec<u8>; 7] = [
        SAMPLE.replace('\n', "\r\n").into(),
        SAMPLE.replace('\n', "\r").into(),
        format!("\u{feff}{SAMPLE}").into(),
        utf16,
        SAMPLE.trim_end().into(),
        SAMPLE.replace("    ", "\t").replace("; ", ";\t").replace('\n', "  \n").into(),
        [b"; caf\xe9 ", SAMPLE.as_bytes()].concat(),
    ];
    for form in forms {
        run_text(form).assert_status(0).assert_stdout(SAMPLE_OUTPUT);
    }
    let name = "my numbers (1).CLIF";
    run_named(name, SAMPLE).assert_status(0).assert_stdout(&SAMPLE_OUTPUT.replace("t.clif", name));
}

#[test]
fn every_type_goes_in_and_comes_out() {
    let values = [
        ("i8", "-128"),
        ("i16", "-32768"),
        ("i32", "2147483647"),
        ("i64", "-9223372036854775808"),
        ("i128", "170141183460469231731687303715884105727"),
        ("f16", "0x1.800p1"),
        ("f32", "-NaN:0x12345"),
        ("f64", "-0.0"),
        ("f128", "0x1.0000000000000000000000000001p5"),
        ("i8x16", "[-1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16]"),
        ("i16x8", "[1 -2 3 4 5 6 7 8]"),
        ("i32x4", "[1 2 -3 4]"),
        ("i64x2", "[1 -2]"),
        ("f32x4", "[0.0 +Inf +NaN 0x1.800000p0]"),
        ("f64x2", "[-Inf 0x1.8000000000000p0]"),
        ("i32x2", "[5 -6]"),
        ("i16x2", "[5 -6]"),
        ("i8x2", "[5 -6]"),
    ];
    let join = |parts: &mut dyn Iterator<Item = String>| Vec::from_iter(parts).join(", ");
    let numbered = || values.iter().enumerate();
    let (params, results) = (numbered(), numbered().rev());
    let call = format!(
        "%reverse({}) == [{}]",
        join(&mut params.clone().map(|(_, it)| it.1.into())),
        join(&mut results.clone().map(|(_, it)| it.1.into())),
    );
    let text = format!(
        "function %reverse({}) -> {} {{\nblock0({}):\n    return {}\n}}\n; run: {call}",
        join(&mut params.clone().map(|(_, it)| it.0.into())),
        join(&mut results.clone().map(|(_, it)| it.0.into())),
        join(&mut params.map(|(index, it)| format!("v{index}: {}", it.0))),
        join(&mut results.map(|(index, _)| format!("v{index}"))),
    );
    run_text(text)
        .assert_status(0)
        .assert_stdout(&format!("t.clif:5: ok: {call}\n1 passed, 0 failed\n"));
}

#[test]
fn a_wrong_result_shows_both_values_and_the_rest_still_runs() {
    let lines =
        "; run: %double(2) == 5\n; run: %double(2) != 4\n; run: %double(2) != 5 ; not five, no\n";
    run_text(format!("{DOUBLE}{lines}")).assert_status(1).assert_stdout(
        "t.clif:6: FAILED: %double(2) gave 4, expected 5
t.clif:7: FAILED: %double(2) gave 4, expected anything else
t.clif:8: ok: %double(2) != 5
1 passed, 2 failed
",
    );
}

#[test]
fn a_trap_a_fault_and_a_timeout_name_their_function_and_the_rest_still_runs() {
    let text = "\
function %outer(i32, i32) -> i32 {
    fn0 = %divide(i32, i32) -> i32
block0(v0: i32, v1: i32):
    v2 = call fn0(v0, v1)
    return v2
}
function %divide(i32, i32) -> i32 {
block0(v0: i32, v1: i32):
    v2 = udiv v0, v1
    return v2
}
function %peek(i64) -> i8 {
block0(v0: i64):
    v1 = load.i8 notrap v0
    return v1
}
function %spin() {
block0:
    jump block1
block1:
    jump block1
}
; run: %outer(1, 0) == 0
; print: %peek(8)
; print: %spin()
; run: %outer(6, 2) == 3
";
    let workshop = Workshop::new();
    workshop.write("t.clif", text);
    let finished = run(jitport_run(&workshop).arg("t.clif").env("JITPORT_CALL_TIMEOUT", "1s"));
    let lines: Vec<_> = finished.assert_status(1).assert_quiet().stdout.lines().collect();
    let [trap, fault, timeout, "t.clif:26: ok: %outer(6, 2) == 3", "1 passed, 3 failed"] =
        lines[..]
    else {
        panic!("{finished}");
    };
    let stop = "stopped at line 9: trap int_divz in %divide, called from %outer";
    assert_eq!(trap, format!("t.clif:23: FAILED: %outer(1, 0) {stop}"));
    assert_eq!(
        fault,
        "t.clif:24: FAILED: %peek(8) stopped at line 14: SIGSEGV at address 0x8 in %peek"
    );
    assert!(timeout.ends_with("the call timeout of 1s in %spin"), "{timeout}");
}

#[test]
fn functions_reach_each_other_and_the_c_library_however_they_are_named() {
    let text = "\
function u0:7(i64) -> i64 tail {
    fn3 = %labs(i64) -> i64
block0(v0: i64):
    v1 = call fn3(v0)
    return v1
}
; run: %anything(-3) == 3
function %jumps(i64) -> i64 tail {
    fn0 = colocated u0:7(i64) -> i64 tail
block0(v0: i64):
    return_call fn0(v0)
}
function %by_address(f64) -> f64 {
    gv2 = symbol colocated %cbrt
    sig0 = (f64) -> f64
block0(v0: f64):
    v1 = symbol_value.i64 gv2
    v2 = call_indirect sig0, v1(v0)
    v3 = ceil v2
    return v3
}
; run: %jumps(-4) == 4
; run: %by_address(0x9.0) == 0x3.0
";
    for header in [String::new(), format!("set is_pic\nset opt_level=speed\ntarget {HOST}\n")] {
        let finished = run_text(header + text);
        assert!(finished.assert_status(0).stdout.ends_with("3 passed, 0 failed\n"), "{finished}");
    }
}

#[test]
fn a_function_of_the_file_hides_the_hosts_of_that_name() {
    for name in ["abs", "Memcmp"] {
        let text = format!(
            "{}function %user(i32) -> i32 {{
    fn0 = %{name}(i32) -> i32
block0(v0: i32):
    v1 = call fn0(v0)
    return v1
}}
; run: %user(-4) == -8
",
            DOUBLE.replace("double", name)
        );
        run_text(text).assert_status(0);
    }
}

/// A `target` line gives none of the CPU's extensions, so on x86-64 this takes a library call.
#[test]
fn a_plain_target_rearranges_vectors() {
    let text = format!(
        "target {HOST}
function %pick(i8x16) -> i8x16 {{
block0(v0: i8x16):
    v1 = vconst.i8x16 [10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 -25]
    v2 = swizzle v1, v0
    return v2
}}
; run: %pick([15 0 16 -1 127 -128 1 2 3 4 5 6 7 8 9 14]) == [-25 10 0 0 0 0 11 12 13 14 15 16 17 18 19 24]"
    );
    assert!(run_text(text).assert_status(0).stdout.ends_with("\n1 passed, 0 failed\n"));
}

#[test]
fn a_bare_command_means_its_own_function_and_prose_means_nothing() {
    let function = |name, value| {
        format!(
            "function %{name}() -> i32 {{\nblock0:\n    v0 = iconst.i32 {value}\n    return v0\n}}\n"
        )
    };
    let (yes, no) = (function("yes", 256), function("no", 0));
    let text =
        format!("; RUN: some-tool\n{yes}; run\n; print\n; run it twice\n; printing\n{no}; run\n");
    run_text(text).assert_status(1).assert_stdout(
        "t.clif:7: ok: %yes() != 0
t.clif:8: %yes() -> 256
t.clif:16: FAILED: %no() gave 0, expected anything else
2 passed, 1 failed
",
    );
}

#[test]
fn in_a_file_for_cranelifts_runner_a_stale_name_means_the_function_above() {
    let square = DOUBLE.replace("double", "square").replace("iadd", "imul");
    let wide = DOUBLE
        .replace("double", "wide")
        .replace("i32", "i64")
        .replace("(v0: i64)", "(v0: i64, v2: i64)")
        .replace("(i64)", "(i64, i64)");
    let text = format!(
        "test run\n{DOUBLE}; run: %double(3) == 6
{square}; run: %double(4) == 8\n; run: %double(3) == 9\n; run: %gone(3) == 9\n; run: %double(3) == 7
{wide}; run: %double(5, 0) == 10
{}; run: %square(3) == 6\n; run: %twice(3) == 6
{}; run: %square(3) == 6\n",
        DOUBLE.replace("double", "twice"),
        DOUBLE.replace("double", "unnamed"),
    );
    run_text(&text).assert_status(1).assert_stdout(
        "t.clif:7: ok: %double(3) == 6
t.clif:13: ok: %double(4) == 8
t.clif:14: ok: %square(3) == 9 (the function above; the line names %double)
t.clif:15: ok: %square(3) == 9 (the function above; the line names %gone)
t.clif:16: FAILED: %double(3) gave 6, expected 7 (this ran %double; Cranelift's runner would call %square, the function above)
t.clif:22: ok: %wide(5, 0) == 10 (the function above; the line names %double)
t.clif:28: FAILED: %square(3) gave 9, expected 6 (this ran %square; Cranelift's runner would call %twice, the function above)
t.clif:29: ok: %twice(3) == 6
t.clif:35: ok: %unnamed(3) == 6 (the function above; the line names %square)
7 passed, 2 failed
",
    );
    assert_refused(&text.replace("test run", ""), "t.clif:15: the file has no function %gone");
}

/// Cranelift's reader forgets the comments in some of these places.
#[test]
fn a_command_counts_wherever_it_stands() {
    let text = format!(
        "test run\nset opt_level=speed\ntarget {HOST}\ntarget {FOREIGN}\nfunction %one()\n-> i32 {{\n\
         ss0 = explicit_slot 8\nblock0:\n@0001\nv0 = iconst.i32 1\nv1 -> v0\nreturn v1\n}}\n"
    );
    let finished = run_text(text.replace('\n', " ; run: %one() == 1\n"));
    assert!(finished.assert_status(0).stdout.ends_with("\n13 passed, 0 failed\n"), "{finished}");
}

#[test]
fn a_file_for_other_targets_is_skipped_and_says_so() {
    for target in [FOREIGN, "riscv32", "pulley64", &format!("{HOST}-pc-windows-msvc")] {
        let finished =
            run_text(format!("test run\ntarget {target}\n{DOUBLE}; run: %double(1) == 9"));
        let said = &finished.assert_status(0).stdout;
        assert!(said.starts_with(&format!("t.clif: skipped: it is for {target},")), "{said}");
    }
}

#[test]
fn each_target_line_for_this_host_is_run() {
    let header = format!(
        "test run\ntarget {HOST}\nset opt_level=speed ; quick\ntarget {HOST}-unknown-linux-gnu\n\
         set enable_nan_canonicalization\ntarget {FOREIGN}\n"
    );
    run_text(format!("{header}{DOUBLE}; print: %double(1)")).assert_status(0).assert_stdout(
        &format!(
            "t.clif: target {HOST}\nt.clif:12: %double(1) -> 2\n\
         t.clif: target {HOST}-unknown-linux-gnu\nt.clif:12: %double(1) -> 2\n2 passed, 0 failed\n"
        ),
    );
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_target_runs_only_if_the_cpu_has_its_features() {
    let finished = run_text(format!("target x86_64 has_avx512vbmi\n{DOUBLE}; print: %double(1)"));
    finished.assert_status(0).assert_stdout(if is_x86_feature_detected!("avx512vbmi") {
        "t.clif:7: %double(1) -> 2\n1 passed, 0 failed\n"
    } else {
        "t.clif: skipped `target x86_64 has_avx512vbmi`: this CPU lacks avx512vbmi\n"
    });
}

#[test]
fn each_mistake_gives_its_file_and_line() {
    assert_refused(&DOUBLE.replace("iadd", "add"), "t.clif:3: Unknown opcode");
    assert_refused(&DOUBLE.replace("-> i32", "-> i64"), "t.clif:4: cannot compile %double");
    assert_refused(&DOUBLE.repeat(2), "t.clif:6: %double is defined twice");
    assert_refused(&format!("{DOUBLE}; run: %double(1, 2) == 2"), "t.clif:6: expected");
    assert_refused(
        &format!("{DOUBLE}; run: %triple(1) == 3"),
        "t.clif:6: the file has no function %triple",
    );
    assert_refused(&format!("\ntarget x86_46\n{DOUBLE}"), "t.clif:2: ");
    assert_refused(&DOUBLE.replace("v0, v0", "v0,\u{a0}v0"), "t.clif:3: unexpected character");
    assert_refused(&format!("{DOUBLE}; run: %double(1) == \u{2212}2"), "t.clif:6: unexpected");
    assert_refused(&format!("{DOUBLE}; run: %double(1) == 2,000"), "t.clif:6: the command ends");
    assert_refused(&format!("{DOUBLE}; print: %double(1) == 3"), "t.clif:6: the command ends");
    assert_refused(&format!("{DOUBLE}; print: %double(1)==3"), "t.clif:6: the command ends");
    assert_refused(&format!("{DOUBLE}; run: %double(1) == 2+1"), "t.clif:6: the command ends");
    run_text(DOUBLE.replace("v1", "v1000000") + "; run: %double(1) == 2").assert_status(0);
    let too_high = "t.clif:3: the number of v1000001 is over 1000000";
    assert_refused(&DOUBLE.replace("v1", "v1000001"), too_high);
    assert_refused("; nothing\n", "t.clif: it has no function");

    let caller = "function %f() {\n    fn0 = %double()\nblock0:\n    call fn0()\n    return\n}\n";
    assert_refused(caller, "t.clif:4: %f refers to double, which is not defined");
    assert_refused(&format!("{DOUBLE}{caller}"), "t.clif:9: %double is called as");
}

#[test]
fn one_bad_file_does_not_stop_the_others() {
    let workshop = Workshop::new();
    workshop.write("t.clif", SAMPLE);
    let finished = run(jitport_run(&workshop).args(["absent.clif", "t.clif"]));
    finished.assert_status(1).assert_stdout(SAMPLE_OUTPUT).assert_complained_of("absent.clif");

    run(jitport_run(&workshop).args(["t.clif", "main.c"]))
        .assert_status(1)
        .assert_complained_of("main.c");
    run(jitport_run(&workshop).args(["t.clif", "--", "1"]))
        .assert_status(1)
        .assert_complained_of("arguments");
}

/// Cranelift's reader and compiler panic at some of these.
#[test]
fn no_damaged_file_causes_a_panic() {
    let pieces = [
        "é", "\0", "%", "[", ")", "v0", "block1", "i128", "f16x2", "0x", "-", "\"", "#", "@", "\n",
        "",
    ];
    let (workshop, mut random) = (Workshop::new(), fastrand::Rng::with_seed(7));
    let damaged = |index| {
        let mut text = format!("test run\ntarget {HOST}\n{SAMPLE}");
        let start = random.usize(..text.len() - 4);
        text.replace_range(start..start + random.usize(..4), pieces[random.usize(..pieces.len())]);
        workshop.write(&format!("{index}.clif"), text)
    };
    let files: Vec<_> = (0..150).map(damaged).collect();
    let finished = run(jitport_run(&workshop).args(&files).env("JITPORT_CALL_TIMEOUT", "1s"));
    let is_ours = |line: &str| line.starts_with("jitport: ") && line.contains(".clif:");
    assert!(finished.assert_status(1).stderr.lines().all(is_ours), "{finished}");
}

#[test]
fn the_executor_does_not_link_cranelift() {
    let mentions_it = |program| fs::read(program).unwrap().windows(8).any(|it| it == b"int_divz");
    assert!(mentions_it(env!("CARGO_BIN_EXE_jitport")));
    assert!(!mentions_it(env!("CARGO_BIN_EXE_jitport-executor")));
}
