//! jitport's rings beside a bare cache line, iceoryx2, rtrb and a Unix socket.
//!
//! Each round starts its own peer, which is this program again, and pins the two to their cores.

mod bare;
mod controller;
mod iceoryx2;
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
        Some(bare::ROLE) => bare::serve(),
        Some(bare::RINGS_ROLE) => bare::serve_rings(),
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

    report.against("a bare cache-line ping-pong");
    let bare = || bare::round_trips(apart);
    compare_latencies(report, "8-byte call", 1.0 / 1.25, || ring::round_trips(apart, 0), bare);
    let crowded = || ring::round_trips(apart, 63);
    compare_latencies(report, "8-byte call, 63 idle clients", 1.0 / 1.5, crowded, bare);

    report.against("two bare rings");
    report.compare(
        Figure::seconds("8-byte call, median", Target::None),
        || ring::round_trips(apart, 0).percentiles[50],
        || bare::round_trips_over_rings(apart).percentiles[50],
    );

    report.against("iceoryx2's request and response");
    match iceoryx2 {
        Ok(program) => {
            let theirs = || iceoryx2::round_trips(&program, apart);
            compare_latencies(report, "8-byte call", 8.0, || ring::round_trips(apart, 0), theirs);
        }
        Err(missing) => report.skip(&missing),
    }

    report.against("rtrb, between two threads");
    report.compare(
        Figure::seconds("one-way stream, each 64-byte message", Target::Ratio(1.0)),
        || ring::stream(apart),
        || rtrb::stream(apart),
    );

    report.against("a Unix socket");
    report.compare(
        Figure::seconds("1 MiB message, read in full", Target::Ratio(3.0)),
        || ring::bulk(apart),
        || socket::bulk(apart),
    );
    let (ours, theirs) = (|| ring::round_trips(shared, 0), || socket::round_trips(shared));
    compare_latencies(report, "8-byte call on one core", 1.0, ours, theirs);
    report.compare(
        Figure::new("idle, both sides, millionths of a core", Unit::Count, Target::AtMost(1000.0)),
        || 1e6 * ring::idle_load(apart),
        || 1e6 * socket::idle_load(apart),
    );
    Ok(())
}

/// Two rows, for the median round trip and for the 99th percentile.
fn compare_latencies(
    report: &mut Report,
    name: &str,
    ratio: f64,
    ours: impl Fn() -> Latencies,
    theirs: impl Fn() -> Latencies,
) {
    // Rounded up, to the digits that the table shows.
    let target = Target::Ratio((ratio * 1000.0).ceil() / 1000.0);
    for (label, percent) in [("median", 50), ("99th percentile", 99)] {
        report.compare(
            Figure::seconds(format!("{name}, {label}"), target),
            || ours().percentiles[percent],
            || theirs().percentiles[percent],
        );
    }
}
