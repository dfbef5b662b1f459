//! jitport's controller and executor over a ring, doing the work that the `executor` benchmark's
//! driver gives to LLVM's pair. Neither pair is pinned.

use std::time::Instant;

use jitport::Addr;
use jitport::controller::{Controller, Launcher, Region};
use jitport_tests::binaries;
use jitport_tests::driver::Driver;
use jitport_tests::report::{Figure, Report, Target};
use jitport_tests::tools::{LLVM_EXECUTOR, Missing};

const INT3: u8 = 0xcc;

pub(crate) fn measure(report: &mut Report) -> Result<(), Missing> {
    let (driver, llvm) = (Driver::build()?, LLVM_EXECUTOR.find()?);
    let launcher = Launcher::new(binaries::executor());
    let spawn = || launcher.spawn().expect("the executor starts");
    report.against("LLVM 22's controller and executor");
    report.compare(
        Figure::seconds("controller: call JIT'd code", Target::Ratio(40.0)),
        || call(&spawn()),
        || driver.cost(&llvm, &["call"]),
    );
    report.compare(
        Figure::seconds("controller: load 1 KiB, call, release", Target::Ratio(8.0)),
        || load_call_release(&spawn()),
        || driver.cost(&llvm, &["load-small"]),
    );
    Ok(())
}

/// Loads `code` after ending it with `int f(int n) { return n + addend; }`, and finds that function.
fn load(executor: &Controller, code: &mut [u8], addend: i32) -> (Region, Addr) {
    let [a, b, c, d] = addend.to_le_bytes();
    let function = [0x8d, 0x87, a, b, c, d, 0xc3];
    let offset = code.len() - function.len();
    code[offset..].copy_from_slice(&function);
    let region = executor.load(code).unwrap();
    let entry = Addr::new(region.addr().get() + offset as u64);
    (region, entry)
}

/// The mean time of `step(1)` to `step(count)`.
fn seconds_each(count: i32, step: impl FnMut(i32)) -> f64 {
    let start = Instant::now();
    (1..=count).for_each(step);
    start.elapsed().as_secs_f64() / f64::from(count)
}

fn call(executor: &Controller) -> f64 {
    let (_region, increment) = load(executor, &mut [INT3; 16], 1);
    seconds_each(150_000, |n| assert_eq!(executor.run_int(increment, n).unwrap(), n + 1))
}

fn load_call_release(executor: &Controller) -> f64 {
    let mut code = [INT3; 1024];
    seconds_each(5_000, |n| {
        let (region, entry) = load(executor, &mut code, n);
        assert_eq!(executor.run_int(entry, 1).unwrap(), n + 1);
        region.release().unwrap();
    })
}
