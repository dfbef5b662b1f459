//! A C client in another process, against jitport's server and against a plain one in C.

#[allow(dead_code, reason = "the rings need more of it")]
#[path = "../ring/peer.rs"]
mod peer;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use jitport::Addr;
use jitport::device::{Device, Exchange, Handled, Layout, Options, Server};
use jitport_tests::c_device::{self, CDevice, CImage, SignalKind};
use jitport_tests::process::Process;
use jitport_tests::report::{self, Figure, Report, Target, Unit};
use jitport_tests::tools::Missing;
use jitport_tests::transcript::Transcript;
use jitport_tests::workshop::Workshop;
use rustix::time::{ClockId, clock_gettime};

use peer::Cores;

const INCREMENT: u32 = 0x6300_8000;
const CALLS: u64 = 100_000;

/// At most 1.1 times the peer's time.
const LEVEL: f64 = 0.91;

fn main() -> ExitCode {
    report::run(measure)
}

fn measure(report: &mut Report) -> Result<(), Missing> {
    let workshop = Workshop::new();
    let compile = |name| c_device::compile(&workshop, name, Layout::V2, &[]);
    let (kernel, plain_server) = (compile("kernel")?, compile("plain_server")?);
    let bench = Bench { cores: Cores::apart()?, kernel, plain_server };

    report.against("a C server that scans from port 0");
    for (name, ports, signal_kind, act, ratio) in [
        ("round trip, 1 port", 1, SignalKind::Absent, "time-first", LEVEL),
        ("round trip, 64 ports", 64, SignalKind::Absent, "time-first", LEVEL),
        ("round trip, 64 ports and a doorbell", 64, SignalKind::Interrupt, "time-first", LEVEL),
        ("round trip, 4,096 ports", 4096, SignalKind::Absent, "time-first", 4.0),
        ("round trip, a random one of 4,096 ports", 4096, SignalKind::Absent, "time-random", 2.5),
    ] {
        report.compare(
            Figure::seconds(name, Target::Ratio(ratio)),
            || bench.round_trip(bench.ours(ports, signal_kind), act),
            || bench.round_trip(bench.theirs(ports, signal_kind), act),
        );
    }
    for (name, signal_kind, most) in [
        ("idle with a doorbell, millionths of a core", SignalKind::Interrupt, 1000.0),
        ("idle without one, millionths of a core", SignalKind::Absent, 10_000.0),
    ] {
        report.compare(
            Figure::new(name, Unit::Count, Target::AtMost(most)),
            || 1e6 * own_load(bench.ours(4096, signal_kind)),
            || 1e6 * peer::load(&[&bench.theirs(4096, signal_kind).0]),
        );
    }
    Ok(())
}

struct Bench {
    cores: Cores,
    kernel: PathBuf,
    plain_server: PathBuf,
}

impl Bench {
    fn ours(&self, ports: u32, signal_kind: SignalKind) -> (Server, CImage) {
        let increment = async |exchange: &mut Exchange<'_>| match exchange.opcode() {
            INCREMENT => {
                exchange.recv_and_send(|_, packet| packet[0] = packet[0].wrapping_add(1)).await;
                Handled::Yes
            }
            _ => Handled::No,
        };
        let server = Server::new(Options::new());
        server.register(Arc::new(increment)).unwrap();
        let image = CDevice::new(1, ports, signal_kind).image(Some(Layout::V2.client_len()));
        self.cores.start(|| server.attach(image.clone())).unwrap();
        (server, image)
    }

    fn theirs(&self, ports: u32, signal_kind: SignalKind) -> (Process, CImage) {
        let device = CDevice::new(1, ports, signal_kind);
        let image = device.image(Some(Layout::V2.client_len()));
        let buffer = device.allocate_shared(64 + 88 * ports as usize).unwrap().address();
        let count =
            if signal_kind == SignalKind::Absent { Addr::NULL } else { device.count_address() };

        let mut command = device.command(&self.plain_server);
        command.args(
            [image.client().get(), buffer.get(), ports.into(), count.get()]
                .map(|number| number.to_string()),
        );
        let transcript = Transcript::of_stdout(&mut command);
        let server = self.cores.start(|| Process::spawn(&mut command));
        transcript.line_after("planted");
        (server, image)
    }

    /// The kernel checks every answer.
    fn round_trip(&self, (_server, image): (impl Sized, CImage), act: &str) -> f64 {
        let kernel = Process::spawn(&mut image.launch(&self.kernel, act, CALLS));
        kernel.finish().assert_status(0).stdout.trim().parse().unwrap()
    }
}

/// The share of one core that this process uses while it is left alone with `_server`.
fn own_load(_server: impl Sized) -> f64 {
    let read = |clock| Duration::try_from(clock_gettime(clock)).unwrap().as_secs_f64();
    thread::sleep(Duration::from_millis(100));
    let (start, before) = (read(ClockId::Monotonic), read(ClockId::ProcessCPUTime));
    thread::sleep(Duration::from_secs(1));
    (read(ClockId::ProcessCPUTime) - before) / (read(ClockId::Monotonic) - start)
}
