//! What gdb makes of registered code.

use std::process::Command;

use jitport::tools::Tools;
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::process::{Finished, run};
use jitport_tests::tests;
use jitport_tests::tools::{GDB, Missing};

use crate::code::{Known, heap_of};
use crate::subject;

subjects![stops_inside_and_after];

pub(crate) fn tests() -> Vec<Trial> {
    tests![gdb_names_and_unwinds_a_function_until_it_goes]
}

/// Stops in the debugger.
pub(crate) extern "C-unwind" fn stop() {
    // SAFETY: gdb takes the signal.
    unsafe { libc::raise(libc::SIGTRAP) };
}

fn stops_inside_and_after(memory: &str) {
    let (heap, tools) = (heap_of(memory), Tools::new().gdb(true));
    let _others = ["", "odd\nname\0"].map(|name| Known::caller(&heap, tools, name, 1));
    let function = Known::caller(&heap, tools, "jitted", 7);
    function.entry()(stop);
    drop(function);
    stop();
}

/// gdb with these commands, and no program yet.
pub(crate) fn gdb(commands: &[&str]) -> Result<Command, Missing> {
    let mut gdb = GDB.command()?;
    gdb.args(["--batch", "--nx", "-iex", "set debuginfod enabled off"]);
    gdb.args(["-iex", "set auto-load off"]).args(commands.iter().flat_map(|line| ["-ex", line]));
    Ok(gdb)
}

pub(crate) fn debugger(subject: &Command, commands: &[&str]) -> Result<Command, Missing> {
    let mut gdb = gdb(commands)?;
    gdb.arg("--args").arg(subject.get_program()).args(subject.get_args());
    Ok(gdb)
}

pub(crate) fn debug(subject: Command, commands: &[&str]) -> Result<Finished, Missing> {
    Ok(run(&mut debugger(&subject, commands)?))
}

/// Asserts that a backtrace has `function` directly inside `caller`.
pub(crate) fn assert_called_by(gdb: &Finished, function: &str, caller: &str) {
    let frames = gdb.stdout.lines().filter(|line| line.starts_with('#'));
    let mut outwards = frames.skip_while(|frame| !frame.contains(&format!(" {function} (")));
    assert!(outwards.nth(1).is_some_and(|frame| frame.contains(caller)), "{gdb}");
}

fn gdb_names_and_unwinds_a_function_until_it_goes() -> Outcome {
    let (find, list) = ("info address jitted", "info functions ^odd");
    let commands = ["run", "backtrace", find, list, "continue", find];
    let gdb = debug(subject("stops_inside_and_after", "views"), &commands)?;
    assert_called_by(&gdb, "jitted", "stops_inside_and_after");
    for line in ["Symbol \"jitted\" is at", r"odd\nname\u{0}"] {
        assert_eq!(gdb.stdout.matches(line).count(), 1, "{line:?} from {gdb}");
    }
    gdb.assert_complained_of("No symbol");
    assert!(!gdb.stderr.contains("JIT"), "{gdb}");
    Ok(())
}
