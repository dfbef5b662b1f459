//! `jitport check-gpu`: serves thousands of warps on an NVIDIA GPU, and checks every answer.
//!
//! Every warp has a word incremented in each lane. It then splits, so that some lanes have byte
//! strings of different lengths echoed while the rest make another call. Two of its lanes call
//! `printf`, and it ends with a message that gets no reply. One warp in 1,024 also calls `malloc`
//! and `free`. The lanes check each answer, and the host checks that each line was printed exactly
//! once. Last, one lane makes round trips, which are timed together with their launch.

#[allow(unsafe_code, reason = "looks up the driver's functions")]
mod abi;
mod kernels;

use std::collections::HashSet;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use clap::{Args, value_parser};
use jitport::device::{Exchange, Handled, Libc, cuda};
use jitport::internal::Escaped;
use kernels::Kernels;

use crate::Error;

/// The client needs the memory model, and lanes that can wait for one another.
const OLDEST_GPU: (u32, u32) = (7, 0);

// These are as in `device/check.c`.
const NOOP: u32 = 0x6300_0000;
const SPLITTER: u32 = 2_654_435_761;
const WARPS_PER_ALLOCATOR: u32 = 1024;
const SLAB: u64 = 2 << 20;

/// Enough for a GPU that holds 262,144 warps at once.
const MOST_SLABS: u32 = 256;

#[derive(Args)]
pub(crate) struct Check {
    /// Which GPU, as `jitport doctor` numbers them
    #[arg(long, default_value_t = 0, value_name = "N")]
    gpu: usize,
    /// How many warps make calls
    #[arg(long, default_value_t = 16_384, value_name = "N")]
    #[arg(value_parser = value_parser!(u32).range(1..=1_000_000))]
    warps: u32,
    /// How many round trips are timed
    #[arg(long, default_value_t = 50_000, value_name = "N")]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    round_trips: u32,
    /// How long a kernel may run before it counts as hung, as in 30s
    #[arg(long, default_value = "120s", value_name = "TIME", value_parser = time)]
    timeout: Duration,
}

fn time(text: &str) -> Result<Duration, &'static str> {
    let time = humantime::parse_duration(text).ok().filter(|time| !time.is_zero());
    time.ok_or("expected a time above zero with its unit, such as 1s or 250ms")
}

impl Check {
    pub(crate) fn run(&self, out: &mut impl Write) -> Result<ExitCode, Error> {
        let Self { warps, round_trips, .. } = *self;
        let kernels = Kernels::load(self.context(out)?, self.timeout)?;
        let (noops, (printer, printed)) = (Arc::new(AtomicU32::new(0)), mpsc::channel());
        let counter = noops.clone();
        kernels.server.register(Arc::new(async move |exchange: &mut Exchange<'_>| {
            counter.fetch_add((exchange.opcode() == NOOP).into(), Relaxed);
            Handled::No
        }))?;
        kernels.server.register(Arc::new(Libc::new().stdout(Printer(printer))))?;

        let all_calls = kernels.run(c"check_calls", warps, warps)?;
        kernels.server.flush()?;
        let noops = noops.load(Relaxed);
        let round_trip = kernels.run(c"check_round_trips", 1, round_trips)? / round_trips;
        kernels.server.stop()?;

        let tally = kernels.tally()?;
        let printed = printed.try_iter().flatten().collect::<Vec<_>>();
        let (right_lines, other_lines) = judge_lines(&printed, warps);
        let echoes = (0..warps).map(|warp| warp.wrapping_mul(SPLITTER).count_ones()).sum();
        let unhandled = kernels.server.unhandled().try_into().unwrap_or(u32::MAX);
        let mut is_right = true;
        for (what, found, expected) in [
            ("words incremented", tally.increments, 64 * warps - echoes),
            ("byte strings echoed", tally.echoes, echoes),
            ("printf results", tally.prints, 2 * warps),
            ("lines printed", right_lines, 2 * warps),
            ("wrong or repeated lines", other_lines, 0),
            ("slabs from malloc", tally.slabs, warps.div_ceil(WARPS_PER_ALLOCATOR)),
            ("last one-way messages", noops, warps),
            ("unknown opcodes", unhandled, 0),
            ("round trips", tally.round_trips, round_trips),
        ] {
            is_right &= found == expected;
            let verdict =
                if found == expected { "ok".into() } else { format!("WRONG, not {expected}") };
            writeln!(out, "  {what:<24} {found:>9}  {verdict}")?;
        }
        if !is_right {
            return Err("the check has failed".into());
        }
        writeln!(out, "{warps} warps were served in {all_calls:.2?}.")?;
        writeln!(out, "A round trip from one lane takes {round_trip:.2?}.")?;
        Ok(ExitCode::SUCCESS)
    }

    /// Finds the GPU, and says which it is.
    fn context(&self, out: &mut impl Write) -> Result<cuda::Context, Error> {
        let (driver, ordinal) = (cuda::Driver::load()?, self.gpu);
        let gpu = driver.gpus().get(ordinal).ok_or_else(|| {
            format!("there is no GPU {ordinal}; the driver has {}", driver.gpus().len())
        })?;
        let (major, minor) = driver.version();
        writeln!(out, "GPU {ordinal}: {}, with CUDA {major}.{minor}", describe(gpu))?;
        if gpu.compute_capability() < OLDEST_GPU {
            return Err("the check needs sm_70 (Volta) or later".into());
        }
        let slabs = self.warps.div_ceil(WARPS_PER_ALLOCATOR).min(MOST_SLABS);
        Ok(gpu.primary_context()?.heap_size(u64::from(slabs) * SLAB))
    }
}

pub(crate) fn describe(gpu: &cuda::Gpu) -> String {
    let (name, (major, minor)) = (Escaped(gpu.name().as_bytes()), gpu.compute_capability());
    format!("{name}, sm_{major}{minor}, {} resident warps", gpu.resident_waves())
}

/// How many of the lines that the warps should print are there, and how many others.
fn judge_lines(printed: &[u8], warps: u32) -> (u32, u32) {
    let line = |warp: u32, lane: u32| {
        let word = ["left ", "right"][lane as usize % 2];
        format!("warp {warp:7} lane {lane:2} {word}\n").into_bytes()
    };
    let mut due: HashSet<_> =
        (0..warps).flat_map(|warp| [line(warp, warp % 32), line(warp, (warp + 13) % 32)]).collect();
    printed.split_inclusive(|&byte| byte == b'\n').fold((0, 0), |(right, other), line| {
        if due.remove(line) { (right + 1, other) } else { (right, other + 1) }
    })
}

/// The device's standard output.
struct Printer(mpsc::Sender<Vec<u8>>);

impl Write for Printer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.send(bytes.into()).map(|()| bytes.len()).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Declares the driver's constants. The tests have a macro of this name that asks a C compiler.
macro_rules! constants {
    ($($name:ident: u32 = $value:literal;)*) => { $(pub(super) const $name: u32 = $value;)* };
}

/// Declares `Api`, a table of the driver's functions. The tests have a twin of this macro too.
macro_rules! functions {
    ($(fn $name:ident $arguments:tt -> u32;)*) => {
        pub(super) struct Api {
            $(pub(super) $name: unsafe extern "C" fn $arguments -> u32,)*
        }

        impl Api {
            /// # Safety
            ///
            /// `driver` is NVIDIA's, and is never closed.
            pub(super) unsafe fn bind(driver: &libloading::Library) -> Result<Self, crate::Error> {
                // SAFETY: the caller vouches that each function has the type of its field.
                unsafe { Ok(Self { $($name: *driver.get(stringify!($name))?,)* }) }
            }
        }
    };
}

use {constants, functions};

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_counts_only_once_and_only_if_it_is_whole() {
        let (first, second) = ("warp       0 lane  0 left \n", "warp       0 lane 13 right\n");
        let judge = |lines: &[&str]| judge_lines(lines.concat().as_bytes(), 1);
        assert_eq!(judge(&[second, first]), (2, 0));
        assert_eq!(judge(&[first, first]), (1, 1));
        assert_eq!(judge(&[first, second.trim_end()]), (1, 1));
    }
}
