//! `jitport doctor` tells of the host as it is.

use std::process::Command;

use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::process::stdout_of;
use jitport_tests::tools::{self, LLVM_JITLINK};
use jitport_tests::workshop::Workshop;
use jitport_tests::{binaries, tests};

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        it_finds_llvm_and_a_strategy,
        it_names_a_limit_and_what_to_install,
        it_tells_what_the_variable_does
    ]
}

#[track_caller]
fn row<'a>(report: &'a str, name: &str) -> &'a str {
    let found = report.lines().find_map(|line| line.strip_prefix("  ")?.strip_prefix(name));
    found.unwrap_or_else(|| panic!("no row {name} in {report}")).trim()
}

fn it_finds_llvm_and_a_strategy() -> Outcome {
    LLVM_JITLINK.find()?;
    let runtime = tools::orc_runtime()?.canonicalize().unwrap();
    let report =
        stdout_of(Command::new(binaries::jitport()).arg("doctor").env_remove("JITPORT_LLVM_BIN"));
    assert!(row(&report, "TwoViews").starts_with("works"), "{report}");
    for name in ["barrier", "hole punching", "rings", "executor"] {
        assert!(row(&report, name).starts_with("works"), "{report}");
    }
    assert_eq!(row(&report, "page size"), format!("{} bytes", rustix::param::page_size()));
    let (_, found) = row(&report, "jitport repl uses").split_once(", ").unwrap();
    assert_eq!(std::fs::canonicalize(found).unwrap(), runtime);
    Ok(())
}

fn it_tells_what_the_variable_does() -> Outcome {
    for (value, default) in [
        ("flipped-pages", "FlippedPages (chosen by JITPORT_HEAP_STRATEGY)"),
        ("fastest", "none: JITPORT_HEAP_STRATEGY must be guarded-views, "),
    ] {
        let mut command = Command::new(binaries::jitport());
        let report = stdout_of(command.arg("doctor").env("JITPORT_HEAP_STRATEGY", value));
        assert!(row(&report, "default").starts_with(default), "{report}");
        assert!(row(&report, "TwoViews").starts_with("works"), "{report}");
    }
    Ok(())
}

fn it_names_a_limit_and_what_to_install() -> Outcome {
    let empty = Workshop::new();
    let mut command = Command::new("sh");
    command.args(["-c", "ulimit -f 0; exec \"$0\" doctor"]).arg(binaries::jitport());
    let report = stdout_of(command.env("JITPORT_LLVM_BIN", empty.path()));
    assert_eq!(row(&report, "file size"), "0 bytes");
    assert!(row(&report, "TwoViews").starts_with("works"), "{report}");
    assert_eq!(row(&report, "llvm-jitlink"), "not found");
    assert!(report.contains("apt install"), "{report}");
    Ok(())
}
