//! The example `minnow`: its compiled tier against its interpreter.

#![allow(unsafe_code, reason = "runs the code that it compiles")]

#[path = "../../examples/minnow"]
mod minnow {
    pub(crate) mod bytecode;
    pub(crate) mod compiler;
    pub(crate) mod helpers;
    pub(crate) mod interpreter;
    pub(crate) mod objects;
    pub(crate) mod syntax;
    pub(crate) mod value;
    pub(crate) mod vm;
}

mod memory;
mod mistakes;
mod random;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use jitport::Addr;
use jitport_tests::process::wait_until;

use crate::syntax::parse;
use crate::value::{Value, key};
use crate::vm::{GLOBALS, Vm};
use minnow::{bytecode, compiler, helpers, interpreter, objects, syntax, value, vm};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const SAMPLE: &str = include_str!("../../examples/minnow/sample.minnow");

/// A threshold that is never passed.
const NEVER: u32 = u32::MAX;
/// Enough for every change of type and function in a random program, and its consequences.
const ROUNDS: u32 = 20;

fn vm(source: &str, threshold: u32) -> Vm {
    Vm::new(parse(source).unwrap(), threshold).unwrap()
}

/// One program in the interpreter alone, and with both tiers.
struct Pair {
    source: String,
    reference: Vm,
    tiered: Vm,
}

impl Pair {
    fn new(source: String) -> Self {
        Self { reference: vm(&source, NEVER), tiered: vm(&source, 2), source }
    }

    /// Calls `main` in each.
    fn round(&self) {
        assert_eq!(self.tiered.run().unwrap(), self.reference.run().unwrap(), "{}", self.source);
    }

    fn warm_up_for_forcing(&mut self) {
        self.tiered.forced_exit = Some(Cell::new(u32::MAX));
        (0..ROUNDS).for_each(|_| self.round());
    }

    /// Runs a round with exit 0 of every function forced, then one with exit 1, and so on.
    fn force_each_exit(&self) {
        let installed = self.tiered.tiers.iter().filter_map(|tier| tier.entry.function());
        let most = installed.map(|function| function.exits().len() as u32).max();
        for exit in 0..most.expect("something is hot") {
            self.tiered.forced_exit.as_ref().unwrap().set(exit);
            self.round();
        }
    }
}

/// Runs `work` while another thread calls `disturb`, after pauses of 64 µs to 32 ms.
fn disturbed(mut disturb: impl FnMut(&mut Rng) + Send, work: impl FnOnce()) {
    let (running, stopped) = mpsc::channel::<()>();
    thread::scope(|scope| {
        let (_running, mut random) = (running, Rng::with_seed(1));
        scope.spawn(move || {
            let pause = |random: &mut Rng| Duration::from_micros(1 << random.u32(6..16));
            while stopped.recv_timeout(pause(&mut random)) == Err(RecvTimeoutError::Timeout) {
                disturb(&mut random);
            }
        });
        work();
    });
}

/// Runs `test` on the program of each seed, and asserts that all of `expected` happened.
fn over(seeds: std::ops::Range<u64>, expected: &[&str], test: impl Fn(&mut Pair)) {
    let mut events = BTreeMap::<_, u64>::new();
    for seed in seeds {
        let mut pair = Pair::new(random::program(seed));
        test(&mut pair);
        for (event, count) in pair.tiered.events.take() {
            *events.entry(event).or_default() += count;
        }
    }
    println!("{events:#?}");
    assert!(expected.iter().all(|event| events.contains_key(event)), "{events:#?}");
    assert!(!events.contains_key("compilations failed"));
}

const EVERY_KIND_OF_EXIT: &[&str] = &[
    "exits for a wrong type",
    "exits for an overflow",
    "exits for a missing field",
    "exits after an invalidation",
    "inlined calls finished by the interpreter",
    "generators taken over by the interpreter",
    "calls linked through an entry cell",
];

#[test]
fn the_sample_gives_the_right_sums_in_either_tier() {
    for threshold in [NEVER, 0, 20] {
        assert_eq!(vm(SAMPLE, threshold).run().unwrap(), ["14850", "19800", "10500", "10000.0"]);
    }
}

#[test]
fn the_tiers_agree_as_types_and_functions_change() {
    over(0..12, EVERY_KIND_OF_EXIT, |pair| (0..ROUNDS).for_each(|_| pair.round()));
}

#[test]
fn the_tiers_agree_with_each_exit_forced_in_turn() {
    over(100..106, EVERY_KIND_OF_EXIT, |pair| {
        pair.warm_up_for_forcing();
        pair.force_each_exit();
    });
}

#[test]
fn the_tiers_agree_with_exits_forced_while_another_thread_invalidates() {
    over(200..205, &["inlined calls finished by the interpreter"], |pair| {
        pair.warm_up_for_forcing();
        let Vm { runtime, globals, tiers, program, .. } = &pair.tiered;
        let assumptions: Vec<_> = globals.iter().map(|global| &global.is_unchanged).collect();
        let cells: Vec<_> = tiers.iter().map(|tier| &tier.entry).collect();
        // Each of these may cost a compilation, so there are only so many.
        let mut victims = 0..8;
        let disturb = |random: &mut Rng| {
            if victims.next().is_some() {
                let victim = random.usize(..cells.len());
                assumptions[program.functions[victim].name].invalidate();
                cells[victim].function().inspect(|function| function.invalidate());
            }
            runtime.invalidate_key(key(random.usize(..program.shapes.len())));
            runtime.reclaim();
        };
        disturbed(disturb, || pair.force_each_exit());
    });
}

#[test]
fn running_code_notices_a_redefinition_by_its_own_callee() {
    let pair = Pair::new(
        "(def old () (global n (+ n 1)) (if (< n 50) 1 (do (global step new) 1)))
         (def new () nil)
         (def spin (limit) (set i 0) (while (if (< i limit) (step) nil) (set i (+ i 1))) i)
         (def main () (global n 0) (global step old) (spin 1) (spin 1) (spin 1) (print (spin 99)))"
            .into(),
    );
    assert_eq!(pair.tiered.run().unwrap(), ["47"]);
    assert_eq!(pair.tiered.events.borrow()["exits after an invalidation"], 1);
}

#[test]
fn an_address_in_inlined_code_leads_to_both_functions() {
    let vm = vm("(def inner (a) (print a)) (def main () (inner 1))", 0);
    vm.run().unwrap();
    let (code, lookup) = (vm.tiers[1].entry.function().unwrap().code(), vm.runtime.lookup());
    let frames_at = |addr| {
        let frames = lookup.at(Addr::new(addr)).unwrap().frames();
        frames.map(|frame| (frame.function.unwrap(), frame.bytecode_offset)).collect::<Vec<_>>()
    };
    let mut chains = (code.start().get()..code.end().get()).map(frames_at);
    assert!(chains.any(|chain| chain == [(key(0), 1), (key(1), 1)]));
}

#[test]
fn another_thread_gets_running_code_out_of_its_loop() {
    let vm = vm("(def step () 1) (def main () (while go (step)))", 0);
    let name = |wanted| vm.program.names.iter().position(|name| name == wanted).unwrap();
    let step = &vm.globals[name("step")].is_unchanged;
    // The other thread may come before the code is entered, and then it is all done again.
    wait_until("the exit is taken", || {
        vm.run().unwrap();
        // Only compiled code reads the cell, so it loops until the interpreter takes over.
        vm.runtime.globals().assign(GLOBALS, key(name("go")), Value::TRUE.key());
        disturbed(|_| step.invalidate(), || drop(vm.run().unwrap()));
        step.invalidate();
        vm.events.borrow().contains_key("exits after an invalidation")
    });
}

#[test]
fn a_bet_that_keeps_failing_is_not_made_again() {
    let vm = vm(
        "(def double (a) (+ a a))
         (def main () (set i 0) (while (< i 100) (double (if (< i 10) 1 0.5)) (set i (+ i 1))))",
        2,
    );
    vm.run().unwrap();
    let events = [("exits for a wrong type", 3), ("functions compiled", 2)];
    assert_eq!(vm.events.take(), events.into());
}
