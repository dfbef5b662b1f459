//! Every part of the library at once, in one process, under signals, forks and dying peers.
//!
//! `JITPORT_STRESS=N` makes the run N times as long.

#![allow(unsafe_code, reason = "runs the code that it publishes, forks and handles signals")]

mod compiler;
#[allow(dead_code, reason = "the tests of memory need more of it")]
#[path = "../memory/host.rs"]
mod host;
#[allow(dead_code, reason = "the tests of memory need more of it")]
#[path = "../memory/machine_code.rs"]
mod machine_code;
mod peers;
mod signals;

use std::process::ExitCode;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{env, fs, panic, thread};

use fastrand::Rng;
use jitport::controller;
use jitport_tests::harness::{self, Outcome};
use jitport_tests::process::{self, wait_until};
use jitport_tests::{emulator, tests};

use compiler::Compiler;
use peers::{RingService, Waves};

/// Something to do over and over, and how often at least.
type Chore<'a> = (usize, &'a (dyn Fn(&mut Rng) + Sync));

fn main() -> ExitCode {
    controller::serve_if_spawned();
    match env::args().nth(1).as_deref() {
        Some(peers::DOOMED_CLIENT) => peers::call_until_killed(),
        Some("--storm") => weather_two_storms(),
        _ => return harness::run([tests![everything_at_once_is_right_and_leaves_nothing]]),
    }
    ExitCode::SUCCESS
}

fn everything_at_once_is_right_and_leaves_nothing() -> Outcome {
    emulator::rule_out("a true count of its threads")?;
    process::run(emulator::this_program().arg("--storm")).assert_status(0).assert_quiet();
    Ok(())
}

fn weather_two_storms() {
    // The other chores would wait for ever for one that has failed.
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    signals::start_profiling();
    // ThreadSanitizer starts a thread of its own along with the first, and keeps it.
    thread::spawn(|| {
        loop {
            thread::park();
        }
    });
    // The first storm opens what a process keeps for good.
    let threads = threads_besides_workers();
    let descriptors = [1, 2].map(|seed| {
        storm(seed);
        wait_until("every thread has ended", || threads_besides_workers() == threads);
        fs::read_dir("/proc/self/fd").unwrap().count()
    });
    assert_eq!(descriptors[0], descriptors[1]);
}

/// Idle workers stay, for the next connection.
fn threads_besides_workers() -> usize {
    let name = |task: fs::DirEntry| fs::read_to_string(task.path().join("comm")).ok();
    let names = fs::read_dir("/proc/self/task").unwrap().flatten().filter_map(name);
    names.filter(|name| name != "jitport-worker\n").count()
}

fn storm(seed: u64) {
    let (compiler, rings, waves) = (Compiler::new(), RingService::start(), Waves::start());
    let chores: [Chore; _] = [
        (2000, &|random| compiler.compile(random)),
        (2000, &|random| compiler.compile(random)),
        (2000, &|random| compiler.run(random)),
        (2000, &|random| compiler.patch(random)),
        (500, &|random| compiler.retire(random)),
        (100, &compiler::fill_a_buffer),
        (20, &|random| compiler.fork(random)),
        (10, &|random| rings.call(random)),
        (10, &|random| rings.kill_a_client(random)),
        (5, &peers::kill_an_executor),
        (10, &|random| waves.load_run_and_unload(random)),
        (200, &|_| signals::interrupt_every_thread()),
    ];
    all_at_once(&chores, seed);
    rings.finish();
    waves.finish();
    compiler.finish();
}

/// Gives each chore a thread. None stops before all have been done often enough.
fn all_at_once(chores: &[Chore], seed: u64) {
    let scale: usize = env::var("JITPORT_STRESS").map_or(1, |scale| scale.parse().unwrap());
    let (unfinished, mut seeds) = (&AtomicUsize::new(chores.len()), Rng::with_seed(seed));
    thread::scope(|scope| {
        for &(times, chore) in chores {
            let mut random = seeds.fork();
            scope.spawn(move || {
                (0..emulator::rounds(times) * scale).for_each(|_| chore(&mut random));
                unfinished.fetch_sub(1, Relaxed);
                while unfinished.load(Relaxed) > 0 {
                    chore(&mut random);
                    thread::yield_now();
                }
            });
        }
    });
}
