//! What one item costs among ten times as many as usual, beside what it costs among the usual number.
//!
//! Each round of a [`Work`] has a process to itself, which is this program again.

#[cfg(target_arch = "x86_64")]
mod unwinding;
mod work;

use std::process::{Command, ExitCode};
use std::time::Instant;
use std::{env, fs};

use jitport::controller;
use jitport_tests::process::stdout_of;
use jitport_tests::report::{self, Figure, Target};

const ROUND: &str = "--round";

/// What there are many of, the usual number, and the work with so many at once.
type Work = (&'static str, usize, fn(usize));

const WORKS: [Work; 6] = [
    ("functions", 100_000, work::functions),
    ("slabs", 10_000, work::slabs),
    ("ring clients", 200, work::ring_clients),
    ("ring requests in flight", 100_000, work::ring_requests),
    ("device ports", 1_600, work::device_ports),
    ("executor calls in flight", 20_000, work::executor_calls),
];

fn main() -> ExitCode {
    controller::serve_if_spawned();
    if let [_, flag, name, count] = &env::args().collect::<Vec<_>>()[..]
        && flag == ROUND
    {
        let (.., work) = WORKS.iter().find(|(known, ..)| known == name).expect("a work's name");
        let (count, before, start) = (count.parse().unwrap(), peak_bytes(), Instant::now());
        work(count);
        let costs = [start.elapsed().as_secs_f64(), peak_bytes() - before];
        costs.iter().for_each(|cost| println!("{}", cost / count as f64));
        return ExitCode::SUCCESS;
    }
    report::run(|report| {
        report.against("a tenth as many");
        for (name, usual, _) in WORKS {
            let many = 10 * usual;
            // More items miss the caches more often, which is not what this looks for.
            let time = Figure::seconds(format!("{many} {name}: time each"), Target::Ratio(0.5));
            let memory = Figure::bytes(format!("{many} {name}: memory each"), Target::Ratio(0.8));
            for (line, figure) in [time, memory].into_iter().enumerate() {
                report.compare(figure, || round(name, many, line), || round(name, usual, line));
            }
        }
        #[cfg(target_arch = "x86_64")]
        for (name, step) in unwinding::STEPS {
            let figure =
                Figure::seconds(format!("100000 unwind tables: {name}"), Target::Ratio(0.5));
            report.compare(
                figure,
                || unwinding::cost(step, 100_000),
                || unwinding::cost(step, 10_000),
            );
        }
        Ok(())
    })
}

fn round(name: &str, count: usize, line: usize) -> f64 {
    let mut command = Command::new(env::current_exe().unwrap());
    let costs = stdout_of(command.args([ROUND, name, &count.to_string()]));
    costs.lines().nth(line).unwrap().parse().unwrap()
}

fn peak_bytes() -> f64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let kib = status.split("VmHWM:").nth(1).and_then(|rest| rest.split_whitespace().next());
    kib.unwrap().parse::<f64>().unwrap() * 1024.0
}
