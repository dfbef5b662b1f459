//! Child processes that cannot hang a test or outlive it.

use std::{
    fmt,
    io::{self, Read, Write},
    os::unix::process::{CommandExt, ExitStatusExt},
    process::{Child, Command, ExitStatus, Stdio},
    sync::mpsc::{self, RecvTimeoutError, Sender},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};

/// How long anything may take before it counts as a hang. Generous: this is not a speed test, and
/// other CPUs than x86-64 may be emulated.
pub const PATIENCE: Duration =
    Duration::from_secs(if cfg!(target_arch = "x86_64") { 120 } else { 600 });

/// Runs `command` to its end, with nothing on its standard input.
#[track_caller]
pub fn run(command: &mut Command) -> Finished {
    Process::spawn(command.stdin(Stdio::null())).finish()
}

/// Runs `command` to its end, with `input` on its standard input.
#[track_caller]
pub fn run_with_input(command: &mut Command, input: &str) -> Finished {
    let mut process = Process::spawn(command.stdin(Stdio::piped()));
    let mut stdin = process.child.stdin.take().expect("stdin is a pipe");
    // A child may end without reading. Its status and output then say more than this error would.
    let _ = stdin.write_all(input.as_bytes());
    drop(stdin);
    process.finish()
}

/// Runs `command`, which must succeed, and returns its standard output.
#[track_caller]
pub fn stdout_of(command: &mut Command) -> String {
    let finished = run(command);
    finished.assert_status(0);
    finished.stdout
}

/// Polls until `condition` holds. Panics, naming `what`, if it never does.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

/// A running child, whose output is being collected.
///
/// It leads a process group of its own. The whole group is killed after [`PATIENCE`], which wakes
/// a test that is blocked reading from it, and also when this value is dropped.
pub struct Process {
    command: String,
    child: Child,
    /// Taken when the child is reaped.
    attendants: Option<Attendants>,
}

struct Attendants {
    stdout: JoinHandle<String>,
    stderr: JoinHandle<String>,
    watchdog: Watchdog,
}

impl Process {
    /// Starts `command`, replacing its standard output and error with pipes.
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        let started =
            command.stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0).spawn();
        let mut child = started.unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
        let attendants = Attendants {
            stdout: collect(child.stdout.take().expect("stdout is a pipe")),
            stderr: collect(child.stderr.take().expect("stderr is a pipe")),
            watchdog: Watchdog::over(Pid::from_child(&child)),
        };
        Self { command: format!("{command:?}"), child, attendants: Some(attendants) }
    }

    /// The child's process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Waits for the child to end, and for its descendants to close their output.
    #[track_caller]
    pub fn finish(mut self) -> Finished {
        let (finished, hung) = self.reap().expect("only `finish` and `drop` reap");
        assert!(!hung, "killed after {PATIENCE:?}: {finished}");
        finished
    }

    /// Returns how the child ended, and whether the watchdog had a hand in it.
    fn reap(&mut self) -> Option<(Finished, bool)> {
        let Attendants { stdout, stderr, watchdog } = self.attendants.take()?;
        let [stdout, stderr] =
            [stdout, stderr].map(|text| text.join().expect("a pipe is readable"));
        // The child stays a zombie until the watchdog is gone, so its id cannot be reused under it.
        let pid = Pid::from_child(&self.child);
        waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT).expect("waitid");
        let hung = watchdog.stand_down();
        let status = self.child.wait().expect("wait");
        Some((Finished { command: self.command.clone(), status, stdout, stderr }, hung))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.attendants.is_some() {
            kill_group(Pid::from_child(&self.child));
        }
        if let Some((finished, hung)) = self.reap()
            && thread::panicking()
        {
            let cause = if hung { "hung" } else { "was cut short" };
            let _ = writeln!(io::stderr(), "a child of the failing test {cause}: {finished}");
        }
    }
}

fn collect(mut pipe: impl Read + Send + 'static) -> JoinHandle<String> {
    thread::spawn(move || {
        let mut bytes = Vec::new();
        pipe.read_to_end(&mut bytes).expect("a pipe is readable");
        String::from_utf8_lossy(&bytes).into_owned()
    })
}

fn kill_group(leader: Pid) {
    // The only possible error is that the group has ended by itself.
    let _ = kill_process_group(leader, Signal::KILL);
}

struct Watchdog {
    on_duty: Sender<()>,
    thread: JoinHandle<bool>,
}

impl Watchdog {
    fn over(leader: Pid) -> Self {
        let (on_duty, relieved) = mpsc::channel();
        let thread = thread::spawn(move || {
            let hung = relieved.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout);
            kill_group(leader);
            hung
        });
        Self { on_duty, thread }
    }

    /// Kills what is left of the group, and tells whether time had run out.
    fn stand_down(self) -> bool {
        drop(self.on_duty);
        self.thread.join().expect("the watchdog does not panic")
    }
}

/// How a child ended. A failed assertion shows all of it.
#[derive(Debug)]
pub struct Finished {
    command: String,
    /// Its exit status, or the signal that killed it.
    pub status: ExitStatus,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

impl Finished {
    /// Asserts that it exited with `code`.
    #[track_caller]
    pub fn assert_status(&self, code: i32) -> &Self {
        assert!(self.status.code() == Some(code), "expected status {code} from {self}");
        self
    }

    /// Asserts that it exited, and not with 0. Death by a signal does not count.
    #[track_caller]
    pub fn assert_failure(&self) -> &Self {
        let failed = self.status.code().is_some_and(|code| code != 0);
        assert!(failed, "expected a non-zero status from {self}");
        self
    }

    /// Asserts that `signal` killed it.
    #[track_caller]
    pub fn assert_killed_by(&self, signal: Signal) -> &Self {
        assert!(self.status.signal() == Some(signal.as_raw()), "expected {signal:?} to end {self}");
        self
    }

    /// Asserts that its standard output is exactly `text`.
    #[track_caller]
    pub fn assert_stdout(&self, text: &str) -> &Self {
        assert!(self.stdout == text, "expected stdout {text:?} from {self}");
        self
    }

    /// Asserts that it wrote nothing to standard error, but for the empty line that lli adds.
    #[track_caller]
    pub fn assert_quiet(&self) -> &Self {
        // lli prints a blank line, with LLVM's executor too.
        assert!(self.stderr.trim().is_empty(), "expected nothing on stderr from {self}");
        self
    }

    /// Asserts that it wrote a message to standard error, other than a panic's.
    #[track_caller]
    pub fn assert_complained(&self) -> &Self {
        assert!(!self.stderr.trim().is_empty(), "expected a message from {self}");
        assert!(!self.stderr.contains("panicked at"), "expected no panic from {self}");
        self
    }

    /// Asserts that it wrote a message to standard error, and that `text` is part of it.
    #[track_caller]
    pub fn assert_complained_of(&self, text: &str) -> &Self {
        assert!(self.stderr.contains(text), "expected {text:?} on stderr from {self}");
        self.assert_complained()
    }
}

impl fmt::Display for Finished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { command, status, stdout, stderr } = self;
        write!(f, "{command}\n--- {status}\n--- stdout\n{stdout}--- stderr\n{stderr}---")
    }
}
