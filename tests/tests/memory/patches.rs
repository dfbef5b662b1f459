//! Patching code among threads and forks.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{env, thread};

use jitport::Addr;
use jitport::runtime::{EntryCell, Hold, Runtime};
use jitport_tests::emulator::rounds;
use jitport_tests::harness::Outcome;
use jitport_tests::tools::{Tool, VALGRIND};
use jitport_tests::{process, sanitizer};

use crate::host::*;
use crate::machine_code::*;
use crate::runtime_threads::meanwhile;

cases![
    two_threads_run_a_site_while_a_third_patches_it_a_million_times,
    a_patch_stays_on_its_side_of_a_fork,
    a_patch_stays_on_its_side_of_a_fork_under_mdwe,
    each_patch_runs_on_both_sides_of_a_fork,
    each_patch_runs_under_valgrind,
    each_patch_runs_under_qemu,
    a_missing_valgrind_fails_its_case_if_tools_are_required,
];

/// A function whose one patch site decides whether it returns 1 or 2.
struct Switch {
    function: Hold,
    cell: EntryCell,
    runtime: Runtime,
    instructions: [Vec<u8>; 2],
}

impl Switch {
    fn new() -> Self {
        let ((lead, nop), runtime) = (LEAD_AND_NOP, Runtime::new(()).unwrap());
        let first = [lead, nop, &returning(1, 12)].concat();
        let jump = jumping(Addr::new(lead.len() as u64), Addr::new(first.len() as u64));
        // Any mixture of the two jumps into the traps, or is no instruction.
        let mut code = [first, returning(2, 12)].concat();
        code.resize(0x5000, if cfg!(target_arch = "aarch64") { 0 } else { 0xcc });

        let (cell, mut builder) = (new_cell(&runtime), runtime.builder("switch").unwrap());
        builder.patch_site(lead.len() as u32, nop.len()).unwrap();
        builder.install_in(&cell).unwrap();
        let function = builder.publish(runtime.heap().publish(&code).unwrap()).unwrap();
        Self { function, cell, runtime, instructions: [nop.into(), jump] }
    }

    fn set(&self, value: usize) {
        let offset = LEAD_AND_NOP.0.len() as u32;
        // SAFETY: both are whole instructions, and lead to a return.
        unsafe { self.function.patch(offset, &self.instructions[value - 1]) }.unwrap();
    }

    fn call(&self) -> usize {
        call_through(&self.runtime, &self.cell, 0)
    }

    /// What a new thread gets once it is set to `value`.
    fn settled_at(&self, value: usize) -> usize {
        self.set(value);
        self.runtime.sync_cores().unwrap();
        assert_eq!(mapping_at(self.function.code().start()).unwrap().access, "r-xs");
        thread::scope(|scope| scope.spawn(|| self.call()).join().unwrap())
    }
}

fn two_threads_run_a_site_while_a_third_patches_it_a_million_times() -> Outcome {
    let (switch, seen) = (Switch::new(), [const { AtomicBool::new(false) }; 2]);
    let run = || seen[switch.call() - 1].store(true, Relaxed);
    meanwhile(&[&run, &run], || {
        let (mut patches, enough) = (0, rounds(1_000_000));
        while patches < enough || !seen.iter().all(|one| one.load(Relaxed)) {
            switch.set(2 - patches % 2);
            patches += 1;
        }
    });
    assert_eq!([2, 1].map(|value| switch.settled_at(value)), [2, 1]);
    Ok(())
}

fn a_patch_stays_on_its_side_of_a_fork() -> Outcome {
    let switch = Switch::new();
    let child = in_child(|| {
        assert_eq!(switch.settled_at(2), 2);
        switch.function.invalidate();
    });
    assert!(child.success());
    assert_eq!((switch.call(), switch.settled_at(2)), (1, 2));
    Ok(())
}

fn a_patch_stays_on_its_side_of_a_fork_under_mdwe() -> Outcome {
    deny_write_execute()?;
    a_patch_stays_on_its_side_of_a_fork()
}

fn each_patch_runs_on_both_sides_of_a_fork() -> Outcome {
    let switch = Switch::new();
    let flip = || {
        for value in [1, 2].repeat(10) {
            switch.set(value);
            switch.runtime.sync_cores().unwrap();
            assert_eq!(switch.call(), value);
        }
    };
    flip();
    assert!(in_child(flip).success());
    flip();
    Ok(())
}

fn each_patch_runs_under(translator: Tool) -> Outcome {
    sanitizer::rule_out("to run under another tool")?;
    let case = ["--in-this-process", "patches::each_patch_runs_on_both_sides_of_a_fork"];
    process::run(translator.command()?.arg(env::current_exe().unwrap()).args(case))
        .assert_status(0);
    Ok(())
}

fn each_patch_runs_under_valgrind() -> Outcome {
    each_patch_runs_under(VALGRIND)
}

fn each_patch_runs_under_qemu() -> Outcome {
    each_patch_runs_under(Tool::program("qemu-x86_64", "qemu-user").native())
}

fn a_missing_valgrind_fails_its_case_if_tools_are_required() -> Outcome {
    sanitizer::rule_out("to run under another tool")?;
    jitport_tests::emulator::rule_out("a native Valgrind")?;
    for (is_required, status) in [("0", 0), ("1", 101)] {
        let mut this = jitport_tests::emulator::this_program();
        this.args(["--exact", "patches::each_patch_runs_under_valgrind"]).env("PATH", "/nowhere");
        let finished = process::run(this.env("JITPORT_REQUIRE_TOOLS", is_required));
        assert!(finished.assert_status(status).stdout.contains("valgrind not found"));
    }
    Ok(())
}
