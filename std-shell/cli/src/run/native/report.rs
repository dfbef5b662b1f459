//! The crash report of a native program. `crash.c` runs `jitport report-crash` with the addresses.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use jitport::{Addr, Cause, Report, StackFrame};

#[derive(clap::Args)]
pub(crate) struct CrashReport {
    symbolizer: PathBuf,
    kind: Kind,
    /// The signal or the limit.
    number: u64,
    /// The address that faulted, or a word that is no number.
    address: String,
    /// For each frame: its address, the load bias of its file, and the path of that file.
    frames: Vec<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Kind {
    Signal,
    Overflow,
    Timeout,
    Memory,
}

impl CrashReport {
    pub(crate) fn print(&self) -> io::Result<()> {
        let address = self.address.parse().ok().map(Addr::new);
        let cause = match self.kind {
            Kind::Signal => Cause::signal(self.number as i32, address),
            Kind::Overflow => Cause::stack_overflow(address.unwrap_or_default()),
            Kind::Timeout => Cause::CallTimeout(Duration::from_nanos(self.number)),
            Kind::Memory => Cause::MemoryLimit(self.number),
        };
        let number = |text: &String| text.parse::<u64>().unwrap_or(0);
        let places: Vec<_> = (self.frames.as_chunks().0.iter())
            .map(|[address, bias, path]| (number(address), number(bias), path))
            .collect();
        // A return address may be the first byte of the next line, or of the next function.
        let queries = places.iter().enumerate().map(|(depth, (address, bias, path))| {
            format!("\"{path}\" {}", address.wrapping_sub(*bias).wrapping_sub((depth > 0).into()))
        });
        let answers = symbolize(&self.symbolizer, queries).unwrap_or_default();
        let mut answers = answers.split("\n\n");
        let frames = places.iter().map(|&(address, bias, path)| {
            frame(Addr::new(address), Addr::new(bias), path, answers.next().unwrap_or_default())
        });
        writeln!(io::stderr(), "jitport: {:#}", Report::new(cause, frames.collect()))
    }
}

fn symbolize(symbolizer: &Path, queries: impl Iterator<Item = String>) -> io::Result<String> {
    let mut command = Command::new(symbolizer);
    command.args(["--verbose", "--no-inlines"]).args(queries).stdin(Stdio::null());
    Ok(String::from_utf8_lossy(&command.output()?.stdout).into())
}

/// The symbolizer's `answer` is the function's name, and then a line for each field that it knows.
fn frame(address: Addr, bias: Addr, path: &str, answer: &str) -> StackFrame {
    let field = |name| answer.lines().find_map(|line| line.trim_start().strip_prefix(name));
    let start = field("Function start address: 0x").and_then(|it| u64::from_str_radix(it, 16).ok());
    let name = answer.lines().next().filter(|&name| name != "??");
    let line = field("Line: ").and_then(|line| line.parse().ok()).filter(|&line| line > 0);

    let mut frame = StackFrame::default();
    frame.address = address;
    frame.function = name
        .zip(start)
        .map(|(name, start)| (name.into(), Addr::new(bias.get().wrapping_add(start))));
    frame.source = field("Filename: ").map(String::from).zip(line);
    // `crash.c` passes the program itself as a descriptor.
    if path.starts_with("/proc/self/fd/") {
        frame.allocation = (name != Some("_start")).then_some(bias);
    } else if !path.is_empty() {
        frame.library = Some((path.into(), bias));
    }
    frame
}
