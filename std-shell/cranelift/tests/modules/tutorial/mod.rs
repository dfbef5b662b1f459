//! The tutorial's program, its output and its gdb session, as the page shows them.

use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::page::{assert_shown, blocks, commands};
use jitport_tests::process::{run, stdout_of};
use jitport_tests::tools::{GDB, Missing};
use jitport_tests::workshop::Workshop;
use jitport_tests::{sanitizer, tests};

use crate::hosts::subject;

const PAGE: &str = include_str!("../../../../../docs/tutorial.md");

/// Compiling a copy here saves linking Cranelift into one more program.
mod program {
    include!("program.rs");

    pub(crate) fn run() {
        main().unwrap();
    }
}

pub(crate) use program::run as run_program;

pub(crate) fn tests() -> Vec<Trial> {
    tests![the_program_is_the_pages, it_prints_what_the_page_shows, gdb_steps_through_the_formula]
}

fn the_program_is_the_pages() -> Outcome {
    let [compiler, main, steps @ ..] = &blocks(PAGE, "rust")[..] else { panic!("it has no main") };
    let main = main.replace("    Ok(())\n", &format!("{}\n    Ok(())\n", steps.join("\n")));
    let wanted = format!("{compiler}\n{main}");
    assert!(include_str!("program.rs") == wanted, "program.rs should be:\n{wanted}");
    Ok(())
}

fn readers_folder() -> Workshop {
    let workshop = Workshop::new();
    workshop.write("total.calc", blocks(PAGE, "calc")[0]);
    workshop
}

fn it_prints_what_the_page_shows() -> Outcome {
    if !cfg!(target_arch = "x86_64") {
        return Err(Missing::from_host("the page shows the size of x86-64 code"));
    }
    let folder = readers_folder();
    let printed = stdout_of(subject("tutorial").current_dir(folder.path()));
    assert_eq!(printed, blocks(PAGE, "text").concat());
    Ok(())
}

fn gdb_steps_through_the_formula() -> Outcome {
    sanitizer::rule_out("a debugger")?;
    let (mut gdb, session) = (GDB.command()?, blocks(PAGE, "gdb")[0]);
    let (folder, subject) = (readers_folder(), subject("tutorial"));
    gdb.args(["-nx", "-batch", "-iex", "set debuginfod enabled off"]).current_dir(folder.path());
    gdb.args(commands(session, "(gdb) ").flat_map(|command| ["-ex", command]));
    let gdb = run(gdb.arg("--args").arg(subject.get_program()).args(subject.get_args()));
    assert_shown(session, "(gdb) ", &gdb.stdout);
    assert!(!gdb.stderr.to_lowercase().contains("dwarf"), "{gdb}");
    Ok(())
}
