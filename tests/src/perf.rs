//! Profiling with `perf`, as the manual describes it.

use std::process::Command;

use crate::{
    process::{run, stdout_of},
    tools::{Missing, Tool},
    workshop::Workshop,
};

const PERF: Tool = Tool::program("perf", "linux-perf").native();

/// One profile, and the folder for all that perf and the executor write.
pub struct Profiler(Workshop);

impl Profiler {
    /// Checks that perf may sample here.
    pub fn new() -> Result<Self, Missing> {
        let this = Self(Workshop::new());
        let trial = run(&mut this.record(&Command::new("true"))?);
        let refusal = || Missing::from_host(format!("perf cannot sample: {}", trial.stderr.trim()));
        trial.status.success().then_some(this).ok_or_else(refusal)
    }

    fn perf(&self, arguments: &str) -> Result<Command, Missing> {
        let mut perf = PERF.command()?;
        perf.args(arguments.split(' ')).current_dir(self.0.path());
        perf.env("HOME", self.0.path()).env("JITDUMPDIR", self.0.path()).env("DEBUGINFOD_URLS", "");
        Ok(perf)
    }

    /// A command that runs the program and arguments of `subject`, and samples it.
    pub fn record(&self, subject: &Command) -> Result<Command, Missing> {
        let mut perf = self.perf("record -q -N --no-bpf-event -e cpu-clock:u -k 1 -o raw --")?;
        perf.arg(subject.get_program()).args(subject.get_args());
        Ok(perf)
    }

    /// The functions that were sampled, one on each line.
    pub fn report(&self) -> Result<String, Missing> {
        stdout_of(&mut self.perf("inject --jit -i raw -o named")?);
        Ok(stdout_of(&mut self.perf("report -q --stdio --sort symbol -i named")?))
    }
}
