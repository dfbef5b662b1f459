//! Measures jitport beside a peer, and prints a row for each figure.
//!
//! ```no_run
//! use jitport_tests::report::{self, Figure, Target};
//! # fn seconds_per_call(_: &str) -> f64 { 1.0 }
//!
//! fn main() -> std::process::ExitCode {
//!     report::run(|report| {
//!         report.against("the peer");
//!         report.compare(
//!             Figure::seconds("one call", Target::Ratio(1.8)),
//!             || seconds_per_call("ours"),
//!             || seconds_per_call("theirs"),
//!         );
//!         Ok(())
//!     })
//! }
//! ```
//!
//! The bench target needs `harness = false`. On its command line, `--check` turns a missed target
//! or a missing peer into a non-zero status, and other words select the rows that contain them.

mod figure;

use std::{env, process::ExitCode};

pub use figure::{Figure, Target, Unit};

use crate::tools::Missing;

/// Rounds that count towards a figure. Odd, so that the median is a value that was measured.
const ROUNDS: usize = 7;

/// Runs a benchmark as the command line asks, and returns the status to exit with.
pub fn run(benchmark: impl FnOnce(&mut Report) -> Result<(), Missing>) -> ExitCode {
    let (flags, filters): (Vec<_>, Vec<_>) =
        env::args().skip(1).partition(|word| word.starts_with('-'));
    // `cargo test --all-targets` starts benchmarks too. Only `cargo bench` passes this flag.
    if !flags.iter().any(|flag| flag == "--bench") {
        return ExitCode::SUCCESS;
    }
    if let Some(flag) = flags.iter().find(|flag| !matches!(flag.as_str(), "--bench" | "--check")) {
        eprintln!("unknown option {flag}\nusage: [--check] [PART-OF-A-ROW'S-NAME]...");
        return ExitCode::FAILURE;
    }

    let mut report = Report { filters, rows: 0, shortfalls: 0 };
    if let Err(missing) = benchmark(&mut report) {
        report.skip(&missing);
    }
    let checking = flags.iter().any(|flag| flag == "--check");
    if checking && !report.passes() { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}

/// A table that is printed as it is measured.
pub struct Report {
    filters: Vec<String>,
    rows: usize,
    shortfalls: usize,
}

impl Report {
    /// Prints a heading for the rows that are measured against `peer`.
    pub fn against(&mut self, peer: &str) {
        println!();
        print_row([&format!("against {peer}"), "ours", "peer's", "ratio", "target", ""]);
    }

    /// Measures both sides in turn, and prints their medians.
    ///
    /// Each closure does one round of the same work, checks its results, and returns the cost.
    pub fn compare(
        &mut self,
        figure: Figure,
        ours: impl FnMut() -> f64,
        peer: impl FnMut() -> f64,
    ) {
        let selected = self.filters.iter().any(|word| figure.name.contains(word));
        if !selected && !self.filters.is_empty() {
            return;
        }
        let (ours, peer) = interleaved_medians(ours, peer);
        let met = figure.target.is_met(ours, peer);
        self.rows += 1;
        self.shortfalls += usize::from(!met);
        print_row([
            &figure.name,
            &figure.unit.show(ours),
            &figure.unit.show(peer),
            &if ours > 0.0 { format!("{:.2}x", peer / ours) } else { "-".into() },
            &figure.target.show(figure.unit),
            if met { "" } else { "MISSED" },
        ]);
    }

    /// Notes that some rows cannot be measured on this machine, which fails `--check`.
    pub fn skip(&mut self, missing: &Missing) {
        println!("not measured: {missing}");
        self.shortfalls += 1;
    }

    fn passes(&self) -> bool {
        self.rows > 0 && self.shortfalls == 0
    }
}

fn print_row([name, ours, peer, ratio, target, verdict]: [&str; 6]) {
    let row = format!("{name:<56} {ours:>10} {peer:>10} {ratio:>8} {target:>10}  {verdict}");
    println!("{}", row.trim_end());
}

/// The sides take turns at going first, so that neither drift nor a warm cache favours one.
fn interleaved_medians(mut ours: impl FnMut() -> f64, mut peer: impl FnMut() -> f64) -> (f64, f64) {
    let (our_costs, peer_costs) = (0..ROUNDS)
        .map(|round| {
            if round % 2 == 0 {
                (ours(), peer())
            } else {
                let first = peer();
                (ours(), first)
            }
        })
        .unzip();
    (median(our_costs), median(peer_costs))
}

fn median(mut costs: Vec<f64>) -> f64 {
    costs.sort_by(f64::total_cmp);
    costs[costs.len() / 2]
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    fn report() -> Report {
        Report { filters: Vec::new(), rows: 0, shortfalls: 0 }
    }

    #[test]
    fn sides_alternate_and_an_outlier_does_not_move_the_median() {
        let order = RefCell::new(String::new());
        let side = |mark, costs: [f64; ROUNDS]| {
            let (order, mut costs) = (&order, costs.into_iter());
            move || {
                order.borrow_mut().push(mark);
                costs.next().unwrap()
            }
        };
        let ours = side('o', [900.0, 1.0, 2.0, 6.0, 3.0, 5.0, 4.0]);
        let peer = side('p', [70.0, 60.0, 50.0, 0.0, 40.0, 30.0, 20.0]);
        assert_eq!(interleaved_medians(ours, peer), (4.0, 40.0));
        assert_eq!(*order.borrow(), "oppooppooppoop");
    }

    #[test]
    fn a_check_needs_a_row_and_fails_on_a_miss() {
        let mut report = report();
        assert!(!report.passes());
        report.compare(Figure::seconds("met", Target::Ratio(2.0)), || 1.0, || 2.0);
        assert!(report.passes());
        report.compare(Figure::seconds("missed", Target::Ratio(2.0)), || 1.0, || 1.9);
        assert!(!report.passes());
    }

    #[test]
    fn a_check_fails_on_a_missing_peer() {
        let mut report = report();
        report.compare(Figure::bytes("met", Target::AtMost(1.0)), || 1.0, || 0.0);
        assert!(report.passes());
        report.skip(&Missing::because("no peer"));
        assert!(!report.passes());
    }
}
