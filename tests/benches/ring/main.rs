//! jitport's rings beside a bare cache line, iceoryx2, rtrb and a Unix socket.
//!
//! Each round starts its own peer, which is this program again, and pins the two to their cores.

mod awaited;
mod bare;
mod controller;
mod iceoryx2;
mod in_place;
mod latency;
mod peer;
mod ring;
mod rtrb;
mod socket;
mod work;

use std::process::ExitCode;

use jitport_tests::report::{self, Figure, Report, Target, Unit};
use jitport_tests::tools::Missing;

use latency::Latencies;
use peer::Cores;

fn main() -> ExitCode {
    match peer::role().as_deref() {
        Some(awaited::ROLE) => awaited::serve(),
        Some(bare::ROLE) => bare::serve(),
        Some(ring::ROLE) => ring::serve(),
        Some(ring::IDLE_ROLE) => ring::idle(),
        Some(socket::ROLE) => socket::serve(),
        _ => return report::run(measure),
    }
    ExitCode::SUCCESS
}

fn measure(report: &mut Report) -> Result<(), Missing> {
    let (apart, shared) = (Cores::apart()?, Cores::shared());
    // Built before anything is pinned or timed.
    let iceoryx2 = iceoryx2::build();

    controller::measure(report).unwrap_or_else(|missing| report.skip(&missing));

    let rows = &mut Rows { report, apart };
    rows.report.against("a bare cache-line ping-pong");
    let bare = || bare::round_trips(apart);
    rows.compare_latencies("8-byte call", 1.0 / 1.25, || ring::round_trips(apart, 0), bare);
    let crowded = || ring::round_trips(apart, 63);
    rows.compare_latencies("8-byte call, 63 idle clients", 1.0 / 1.5, crowded, bare);

    rows.report.against("iceoryx2's request and response");
    match iceoryx2 {
        Ok(program) => {
            let theirs = || iceoryx2::round_trips(&program, apart);
            rows.compare_latencies("8-byte call", 8.0, || ring::round_trips(apart, 0), theirs);
            for (name, len) in [("64 KiB", 64 << 10), ("1 MiB", 1 << 20)] {
                rows.compare(
                    Figure::seconds(
                        format!("{name}, written and read in place"),
                        Target::Ratio(1.0),
                    ),
                    || ring::in_place(apart, len),
                    || iceoryx2::in_place(&program, apart, len),
                );
            }
        }
        Err(missing) => rows.report.skip(&missing),
    }

    rows.report.against("rtrb, between two threads");
    rows.compare(
        Figure::seconds("one-way stream, each 64-byte message", Target::Ratio(1.0)),
        || ring::stream(apart),
        || rtrb::stream(apart),
    );

    rows.report.against("a Unix socket");
    rows.compare(
        Figure::seconds("1 MiB message, read in full", Target::Ratio(3.0)),
        || ring::bulk(apart),
        || socket::bulk(apart),
    );
    let (ours, theirs) = (|| ring::round_trips(shared, 0), || socket::round_trips(shared));
    rows.compare_latencies("8-byte call on one core", 1.0, ours, theirs);
    rows.compare(
        Figure::new("idle, both sides, millionths of a core", Unit::Count, Target::AtMost(1000.0)),
        || 1e6 * ring::idle_load(apart),
        || 1e6 * socket::idle_load(apart),
    );
    let quiet = "server's CPU for a call, 1,000 a second";
    rows.compare(
        Figure::seconds(quiet, Target::Ratio(0.5)),
        || ring::cpu_per_call(apart, 0),
        || socket::cpu_per_call(apart),
    );

    // Each client takes a socket and a pidfd.
    peer::allow_files(2 * 4000 + 100)?;
    rows.report.against("a ring server with one client");
    rows.compare(
        Figure::seconds(format!("{quiet}, 4,000 idle"), Target::Ratio(0.667)),
        || ring::cpu_per_call(apart, 4000),
        || ring::cpu_per_call(apart, 0),
    );

    let (awaited, ours) = ("1,000 awaited calls in flight, each", || awaited::over_a_ring(apart));
    rows.report.against("tokio, with a Unix socket for each task");
    rows.compare(Figure::seconds(awaited, Target::Ratio(5.0)), ours, || {
        awaited::over_sockets(apart)
    });
    rows.report.against("tokio, with one Unix socket and batched writes");
    rows.compare(Figure::seconds(awaited, Target::None), ours, || {
        awaited::over_one_batching_socket(apart)
    });
    Ok(())
}

/// Prints each row with the bare line's time in the same rounds, since on a virtual machine the
/// distance between two cores keeps changing.
struct Rows<'a> {
    report: &'a mut Report,
    apart: Cores,
}

impl Rows<'_> {
    fn compare(&mut self, figure: Figure, ours: impl Fn() -> f64, theirs: impl Fn() -> f64) {
        let mut bare = Vec::new();
        let round = || {
            bare.push(1e9 * bare::round_trips(self.apart).percentiles[50]);
            ours()
        };
        self.report.compare(figure, round, theirs);
        bare.sort_by(f64::total_cmp);
        if let Some(median) = bare.get(bare.len() / 2) {
            println!("    bare line: {median:.0} ns");
        }
    }

    /// Two rows, for the median round trip and for the 99th percentile.
    fn compare_latencies(
        &mut self,
        name: &str,
        ratio: f64,
        ours: impl Fn() -> Latencies,
        theirs: impl Fn() -> Latencies,
    ) {
        // Rounded up, to the digits that the table shows.
        let target = Target::Ratio((ratio * 1000.0).ceil() / 1000.0);
        for (label, percent) in [("median", 50), ("99th percentile", 99)] {
            self.compare(
                Figure::seconds(format!("{name}, {label}"), target),
                || ours().percentiles[percent],
                || theirs().percentiles[percent],
            );
        }
    }
}
