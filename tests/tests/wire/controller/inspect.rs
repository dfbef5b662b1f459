//! What the kernel says about the executor, as opposed to what the executor says.

use std::{fs, path::PathBuf};

use jitport_tests::process::Process;

use super::Executor;

/// What a process holds.
#[derive(Debug)]
pub(crate) struct Footprint {
    pub(crate) resident_kib: usize,
    pub(crate) mappings: usize,
    pub(crate) threads: usize,
    pub(crate) descriptors: usize,
}

/// Whether a thread is asleep, and how often it has left a CPU.
#[derive(Debug, PartialEq)]
pub(crate) struct Activity {
    pub(crate) asleep: bool,
    context_switches: u64,
}

impl Executor {
    pub(crate) fn id(&self) -> u32 {
        self.process.id()
    }

    pub(crate) fn process(&self) -> &Process {
        &self.process
    }

    pub(crate) fn footprint(&self) -> Footprint {
        let entries = |name| fs::read_dir(self.in_proc(name)).unwrap().count();
        Footprint {
            resident_kib: self.resident_bytes() as usize / 1024,
            mappings: self.mappings().lines().count(),
            threads: entries("task"),
            descriptors: entries("fd"),
        }
    }

    fn in_proc(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.id()).into()
    }

    /// The text of `/proc/PID/maps`.
    pub(crate) fn mappings(&self) -> String {
        fs::read_to_string(self.in_proc("maps")).unwrap()
    }

    /// The access to `address`, such as `r-x`. Where nothing is mapped it is `---`.
    pub(crate) fn access_at(&self, address: u64) -> String {
        let access_in = |line: &str| {
            let (range, rest) = line.split_once(' ')?;
            let (start, end) = range.split_once('-')?;
            let [start, end] = [start, end].map(|hex| u64::from_str_radix(hex, 16).unwrap());
            (start..end).contains(&address).then(|| rest[..3].to_owned())
        };
        self.mappings().lines().find_map(access_in).unwrap_or_else(|| "---".into())
    }

    pub(crate) fn resident_bytes(&self) -> u64 {
        number(&fs::read_to_string(self.in_proc("status")).unwrap(), "VmRSS:") * 1024
    }

    /// One entry for each thread.
    pub(crate) fn activity(&self) -> Vec<Activity> {
        let threads = fs::read_dir(self.in_proc("task")).unwrap();
        // A thread may end between the listing and the read.
        threads
            .filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("status")).ok())
            .map(|status| Activity {
                asleep: field(&status, "State:") == "S",
                context_switches: number(&status, "voluntary_ctxt_switches:")
                    + number(&status, "nonvoluntary_ctxt_switches:"),
            })
            .collect()
    }
}

fn field<'a>(status: &'a str, name: &str) -> &'a str {
    let value = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    value.split_whitespace().next().unwrap()
}

fn number(status: &str, name: &str) -> u64 {
    field(status, name).parse().unwrap()
}
