//! `jitport repl`, and the same recovery under a controller that someone else has started.

use std::{
    fs::File,
    io::{Read, Write},
    os::unix::{ffi::OsStrExt, process::CommandExt},
    process::{Child, Command},
    sync::{Arc, Mutex},
    thread,
};

use jitport_tests::{
    binaries,
    harness::{Outcome, Trial},
    process::{Finished, run, run_with_input, wait_until},
    tests,
    tools::{self, CLANG_REPL, Missing},
    workshop::Workshop,
};
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        the_session_outlives_faults,
        the_session_outlives_exceptions,
        a_cell_is_stopped_wherever_it_runs_too_long,
        a_stop_inside_dlopen_waits_for_it_and_changes_nothing,
        an_abandoned_cells_locks_are_released,
        it_ends_where_going_on_is_not_safe,
        a_cell_that_does_not_link_never_runs,
        exit_gives_the_status,
        thread_locals_hold_and_futures_link_with_no_option,
        another_controller_recovers_by_a_variable,
        ctrl_c_at_a_terminal,
        flags_reach_clang,
    ]
}

const DECLARATIONS: &str = r#"
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
int kept = 41; int *volatile nowhere;
"#;
const GOES_ON: &str = r#"printf("kept %d\n", ++kept);"#;

fn jitport_repl() -> Result<Command, Missing> {
    CLANG_REPL.find()?;
    tools::orc_runtime()?;
    let mut command = Command::new(binaries::jitport());
    command.arg("repl").env_remove("JITPORT_LLVM_BIN");
    Ok(command)
}

fn stock_clang_repl() -> Result<Command, Missing> {
    let mut command = CLANG_REPL.command()?;
    command.arg(format!("--oop-executor={}", binaries::executor().display()));
    command.arg(format!("--orc-runtime={}", tools::orc_runtime()?.display()));
    Ok(command)
}

fn session(command: &mut Command, cells: &str) -> Finished {
    let cells = [DECLARATIONS, cells, GOES_ON].map(str::trim).join("\n");
    run_with_input(command, &format!("{cells}\n"))
}

/// Asserts that the session went on to its end, with reports whose first lines have these parts.
#[track_caller]
fn assert_reports(finished: &Finished, expected: &[&[&str]]) {
    assert!(finished.assert_status(0).stdout.contains("kept 42\n"), "{finished}");
    let is_report = |line: &&str| line.starts_with("jitport: ") && !line.contains("Assertion");
    let reports: Vec<_> = finished.stderr.lines().filter(is_report).collect();
    let fits = |(line, parts): (&&str, &&[&str])| parts.iter().all(|part| line.contains(part));
    assert!(
        reports.len() == expected.len() && reports.iter().zip(expected).all(fits),
        "{finished}"
    );
}

fn the_session_outlives_faults() -> Outcome {
    let cells = r#"
#include <assert.h>
int load(int *place) { return *place; }
kept = load(nowhere);
int recurse(int depth) { return recurse(depth + 1) + 1; }
recurse(0);
int allocate() { void *block = malloc(5000); return allocate() + !block; }
allocate();
assert(kept == 0);
assert(kept == 1);
kept /= kept - 41;
printf("%s and more\n", (char *)8);
((void (*)())0x1234)();
void overrun() { volatile char room[8]; for (static long at;; at++) room[at] = 1; }
overrun();"#;
    let expected: &[&[&str]] = &[
        &["SIGSEGV at address 0x0 in load(int*)", "input_line_6:1"],
        &["stack overflow", "in recurse(int)"],
        &["stack overflow", "in allocate()"],
        &["SIGABRT"],
        &["SIGABRT"],
        &["SIGFPE"],
        &["SIGSEGV at address 0x8"],
        &["SIGSEGV at address 0x1234"],
        &["SIGSEGV", "in overrun()"],
    ];
    assert_reports(&session(&mut jitport_repl()?, cells), expected);
    Ok(())
}

fn the_session_outlives_exceptions() -> Outcome {
    let cells = r#"
#include <stdexcept>
struct Noisy { ~Noisy() { printf("destroyed\n"); } };
struct Other { virtual ~Other() {} long padding; };
struct Both : Other, std::runtime_error { Both() : std::runtime_error("second base") {} };
void fail() { Noisy noisy; throw Both(); }
fail();
throw 3;
void again() { std::rethrow_exception(std::make_exception_ptr(std::range_error("again"))); }
again();
void promises() noexcept { throw 4; }
promises();
struct Mute : std::exception { const char *what() const noexcept { return 0; } };
throw Mute();
printf("current %d\n", !!std::current_exception());"#;
    let finished = session(&mut jitport_repl()?, cells);
    let expected: &[&[&str]] = &[
        &["uncaught Both: second base"],
        &["uncaught exception of type int"],
        &["uncaught std::range_error: again"],
        &["SIGABRT"],
        &["uncaught exception of type Mute"],
    ];
    assert_reports(finished.assert_complained_of(" fail()+"), expected);
    assert!(finished.stdout.starts_with("destroyed\ncurrent 0\n"), "{finished}");
    Ok(())
}

fn a_cell_is_stopped_wherever_it_runs_too_long() -> Outcome {
    let cells = r#"
#include <pthread.h>
#include <string.h>
volatile long turns; pthread_t thread; char *large = (char *)malloc(64 << 20);
void *count(void *) { while (turns >= 0) turns = turns + 1, usleep(1000); return 0; }
pthread_create(&thread, 0, count, 0);
void spin() { while (kept) {} }
spin();
void nap() { sleep(1000); kept = 0; }
nap();
void fill() { while (kept) memset(large, 1, 64 << 20); }
fill();
void churn() { while (kept) free(malloc(5000)); }
churn();
for (long seen = turns; turns == seen;) {}"#;
    let finished = session(jitport_repl()?.env("JITPORT_CALL_TIMEOUT", "700ms"), cells);
    let stopped = ["in spin()", "in nap()", "in fill()", "in churn()"].map(|it| ["timeout", it]);
    assert_reports(&finished, &stopped.each_ref().map(|parts| &parts[..]));
    Ok(())
}

fn a_stop_inside_dlopen_waits_for_it_and_changes_nothing() -> Outcome {
    let workshop = Workshop::new();
    let sleeps =
        "#include <unistd.h>\n__attribute__((constructor)) void nap(void) { sleep(1000); }";
    let library = workshop.shared_library(workshop.write("nap.c", sleeps).to_str().unwrap())?;
    let cells = format!(
        "#include <dlfcn.h>\nvoid load() {{ dlopen({library:?}, RTLD_NOW); while (kept) {{}} }}\n\
         load();\n*nowhere = 1;"
    );
    let finished = session(jitport_repl()?.env("JITPORT_CALL_TIMEOUT", "700ms"), &cells);
    assert_reports(&finished, &[&["timeout", "in load()"], &["SIGSEGV at address 0x0"]]);
    Ok(())
}

fn an_abandoned_cells_locks_are_released() -> Outcome {
    let cells = r#"
#include <pthread.h>
pthread_mutex_t mutex; pthread_t thread;
int once() { static int value = *nowhere; return value; }
void fail() { pthread_mutex_lock(&mutex); once(); }
fail();
printf("%s and more\n", (char *)8);
void *use(void *) { pthread_mutex_lock(&mutex); return printf("then %d\n", once()), nullptr; }
nowhere = &kept; pthread_create(&thread, 0, use, 0); pthread_join(thread, 0);"#;
    let finished = session(&mut jitport_repl()?, cells);
    assert_reports(&finished, &[&["in once()"], &["SIGSEGV at address 0x8"]]);
    assert!(finished.stdout.contains("then 41\n"), "{finished}");
    Ok(())
}

fn it_ends_where_going_on_is_not_safe() -> Outcome {
    let on_a_thread = "#include <pthread.h>\nvoid *fail(void *) { return *(void **)nowhere; }\n\
                       pthread_t it; pthread_create(&it, 0, fail, 0); sleep(1000);";
    for (cell, reason, status) in [
        ("free((void *)8);", "inside malloc", 139),
        ("void *block = malloc(8); free(block); free(block);", "inside malloc", 134),
        (on_a_thread, "not a cell's thread", 139),
    ] {
        let finished = session(&mut jitport_repl()?, cell);
        finished.assert_status(status).assert_complained_of("the session cannot go on");
        finished.assert_complained_of(reason).assert_complained_of("backtrace:").assert_stdout("");
        assert!(!finished.stderr.contains("error:"), "{finished}");
    }
    Ok(())
}

fn a_cell_that_does_not_link_never_runs() -> Outcome {
    let cells = "int absent();\nint use() { return absent(); }\nkept = 0; use();\n--kept\n++kept;";
    let finished = session(&mut jitport_repl()?, cells);
    assert_reports(finished.assert_complained_of("absent"), &[&["cannot show a value"]]);
    Ok(())
}

fn exit_gives_the_status() -> Outcome {
    let finished = session(&mut jitport_repl()?, r#"printf("bye"); exit(3);"#);
    finished.assert_status(3).assert_stdout("bye").assert_quiet();
    Ok(())
}

fn thread_locals_hold_and_futures_link_with_no_option() -> Outcome {
    // A cell that is slow makes the executor start other threads.
    let cells = format!(
        "#include <future>\nthread_local int mine = 0;\n{}\
         int theirs() {{ return mine + 1; }}\n\
         printf(\"%d %d\\n\", mine, std::async(std::launch::async, theirs).get());",
        "mine++; usleep(3000);\n".repeat(40)
    );
    let finished = session(&mut stock_clang_repl()?, &cells);
    assert!(finished.assert_status(0).assert_quiet().stdout.contains("40 1\n"), "{finished}");
    Ok(())
}

fn another_controller_recovers_by_a_variable() -> Outcome {
    for memory in ["--use-shared-memory=false", "--use-shared-memory"] {
        let mut command = stock_clang_repl()?;
        let finished = session(command.arg(memory).env("JITPORT_RECOVER", "1"), "*nowhere = 1;");
        assert_reports(&finished, &[&["SIGSEGV at address 0x0"]]);
    }
    Ok(())
}

fn flags_reach_clang() -> Outcome {
    let finished = session(jitport_repl()?.args(["-DADDED=8", "-std=c++20"]), "kept += ADDED;");
    assert!(finished.assert_status(0).stdout.contains("kept 50\n"), "{finished}");
    run(jitport_repl()?.arg("-DPAIR=1,2")).assert_failure().assert_complained_of("-DPAIR=1,2");
    Ok(())
}

/// A program whose controlling terminal is a pseudoterminal.
struct Terminal {
    child: Child,
    keyboard: File,
    unread: Arc<Mutex<String>>,
}

impl Terminal {
    #[allow(unsafe_code, reason = "the child takes the terminal before `exec`")]
    fn start(mut command: Command) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let keyboard = File::from(openpt(flags).unwrap());
        unlockpt(&keyboard).unwrap();
        let name = ptsname(&keyboard, Vec::new()).unwrap();
        let path = std::ffi::OsStr::from_bytes(name.as_bytes());
        let open = || File::options().read(true).write(true).open(path).unwrap();
        command.stdin(open()).stdout(open()).stderr(open()).env("TERM", "dumb");
        let take_terminal = || {
            rustix::process::setsid()?;
            Ok(rustix::process::ioctl_tiocsctty(std::io::stdin())?)
        };
        // SAFETY: the closure makes only system calls.
        let child = unsafe { command.pre_exec(take_terminal) }.spawn().unwrap();

        let unread = Arc::<Mutex<String>>::default();
        let (mut screen, text) = (keyboard.try_clone().unwrap(), Arc::clone(&unread));
        thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(len @ 1..) = screen.read(&mut bytes) {
                text.lock().unwrap().push_str(&String::from_utf8_lossy(&bytes[..len]));
            }
        });
        Self { child, keyboard, unread }
    }

    /// Types `keys`, and reads the screen as far as each of `answers` in turn.
    #[track_caller]
    fn enter(&mut self, keys: &str, answers: &[&str]) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
        for answer in answers {
            wait_until(&format!("{keys:?} gives {answer:?}"), || {
                let mut unread = self.unread.lock().unwrap();
                unread.find(answer).map(|at| drop(unread.drain(..at + answer.len()))).is_some()
            });
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

fn ctrl_c_at_a_terminal() -> Outcome {
    const PROMPT: &str = "clang-repl> ";
    const CTRL_C: &str = "\x03";
    let home = Workshop::new();
    let mut command = jitport_repl()?;
    command.env("HOME", home.path());
    let mut terminal = Terminal::start(command);
    terminal.enter("", &[PROMPT]);
    for line in DECLARATIONS.trim().lines().chain(["#include <pthread.h>"]) {
        terminal.enter(&format!("{line}\n"), &["\n", PROMPT]);
    }
    for rest in ["while (kept) {}", "sleep(1000);", "getchar();", "while (kept) puts(\".\");"] {
        terminal.enter(&format!("printf(\"running %d\\n\", kept); {rest}\n"), &["running 41"]);
        terminal.enter(CTRL_C, &["jitport: SIGINT in", PROMPT]);
    }
    // At the prompt it does nothing.
    terminal.enter(CTRL_C, &[]);
    terminal.enter(&format!("{GOES_ON}\n"), &["kept 42", PROMPT]);

    // A library that never returns cannot be stopped.
    terminal.enter("pthread_spinlock_t spin; pthread_spin_init(&spin, 0);\n", &["\n", PROMPT]);
    let cell = "printf(\"running %d\\n\", pthread_spin_lock(&spin)); pthread_spin_lock(&spin);\n";
    terminal.enter(cell, &["running 0"]);
    let list = format!("/proc/{0}/task/{0}/children", terminal.child.id());
    let children = std::fs::read_to_string(list).unwrap();
    let executor = format!("/proc/{}/stat", children.split_whitespace().last().unwrap());
    let user_time = || -> u64 {
        std::fs::read_to_string(&executor).unwrap().split(' ').nth(13).unwrap().parse().unwrap()
    };
    let before = user_time();
    wait_until("the cell spins", || user_time() > before + 5);
    terminal.enter(CTRL_C, &["another Ctrl-C ends the session"]);
    terminal.enter(CTRL_C, &["the session cannot go on"]);
    assert_eq!(terminal.child.wait().unwrap().code(), Some(130));
    Ok(())
}
