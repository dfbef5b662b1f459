//! `jitport doctor`: what this host allows, and what it has installed.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;
use std::{fs, thread};

use jitport::controller::{ControllerError, Launcher};
use jitport::device::{Device, cuda, hsa};
use jitport::heap::{CodeHeap, HeapError, HeapOptions, Strategy};
use jitport::internal::{Barrier, Escaped, can_punch_holes};
use jitport::ring;
use rustix::process::{Resource, getrlimit};

use crate::gpu::describe;
use crate::llvm::{Interpreter, Toolchain, installed, shown};

pub(crate) fn report(out: &mut impl Write) -> io::Result<()> {
    let mut section = |title: &str, rows: &[(String, String)]| {
        writeln!(out, "{title}")?;
        rows.iter().try_for_each(|(name, value)| writeln!(out, "  {name:<20} {value}"))
    };
    section("Code memory (W^X strategies)", &among_threads(strategies))?;
    section("Kernel", &among_threads(kernel))?;
    section("Limits", &limits())?;
    section("LLVM", &llvm())?;
    section("GPUs", &[amd(), nvidia()].concat())
}

fn row(name: impl Display, value: impl Display) -> (String, String) {
    (name.to_string(), value.to_string())
}

fn verdict(name: impl Display, outcome: Result<impl Display, impl Display>) -> (String, String) {
    match outcome {
        Ok(how) => row(name, format_args!("works: {how}")),
        Err(error) => row(name, format_args!("refused: {error}")),
    }
}

/// Runs `rows` on a second thread if there can be one. A process with one thread needs no barrier,
/// so it would pass checks that a real program fails.
fn among_threads(rows: fn() -> Vec<(String, String)>) -> Vec<(String, String)> {
    let second = thread::Builder::new().spawn(rows);
    second.map_or_else(|_| rows(), |thread| thread.join().expect("the checks do not panic"))
}

/// Publishes and frees twice as much code as a heap holds. A security policy may let the heap be
/// made, and then refuse to publish code or to reuse its pages.
fn reuse(strategy: Strategy) -> Result<Strategy, HeapError> {
    let heap = CodeHeap::with_options(HeapOptions::new().strategy(strategy).size(1 << 20))?;
    (0..128).try_for_each(|_| heap.publish(&[0; 16 << 10]).map(drop))?;
    Ok(strategy)
}

fn strategies() -> Vec<(String, String)> {
    let default = match CodeHeap::new() {
        Ok(heap) => format!("{:?} ({})", heap.strategy(), heap.reason()),
        Err(error) => format!("none: {error}"),
    };
    let tried = [Strategy::GuardedViews, Strategy::TwoViews, Strategy::FlippedPages]
        .map(|strategy| verdict(format_args!("{strategy:?}"), reuse(strategy)));
    tried.into_iter().chain([row("default", default)]).collect()
}

fn kernel() -> Vec<(String, String)> {
    let holes = can_punch_holes().then_some("shared memory goes back page by page");
    let ring = ring::Server::new(ring::Options::new()).and_then(|mut server| server.client());
    let executor = || -> Result<_, ControllerError> {
        Launcher::this_program().spawn()?.load(&[0; 16]).map(|_| "it starts and loads code")
    };
    vec![
        verdict("barrier", Barrier::issue()),
        verdict("hole punching", holes.ok_or("heaps give memory back in larger pieces")),
        verdict("rings", ring.map(|_| "a client connects")),
        verdict("executor", executor()),
    ]
}

fn limits() -> Vec<(String, String)> {
    let limit = |name, resource, unit| match getrlimit(resource).current {
        Some(value) => row(name, format_args!("{value}{unit}")),
        None => row(name, "unlimited"),
    };
    let setting =
        |name, path| row(name, fs::read_to_string(path).as_deref().map_or("unknown", str::trim));
    vec![
        row("page size", format_args!("{} bytes", rustix::param::page_size())),
        limit("address space", Resource::As, " bytes"),
        limit("data size", Resource::Data, " bytes"),
        limit("file size", Resource::Fsize, " bytes"),
        limit("stack size", Resource::Stack, " bytes"),
        limit("open files", Resource::Nofile, ""),
        limit("processes", Resource::Nproc, ""),
        setting("vm.max_map_count", "/proc/sys/vm/max_map_count"),
        setting("vm.memfd_noexec", "/proc/sys/vm/memfd_noexec"),
        setting("huge pages", "/sys/kernel/mm/transparent_hugepage/enabled"),
    ]
}

fn llvm() -> Vec<(String, String)> {
    let copies = |tool| {
        let paths: Vec<_> = installed(tool).iter().map(|path| shown(path).to_string()).collect();
        row(tool, if paths.is_empty() { "not found".into() } else { paths.join(", ") })
    };
    let mut rows = Vec::from(["llvm-jitlink", "clang", "clang-repl", "lli"].map(copies));
    let both = |tool: &Path, other: &Path| format!("{}, {}", shown(tool), shown(other));
    rows.push(match Toolchain::find() {
        Ok(found) => row("jitport run uses", both(&found.jitlink, &found.clang)),
        Err(lack) => row("jitport run", lack),
    });
    rows.push(match Interpreter::find() {
        Ok(found) => row("jitport repl uses", both(&found.clang_repl, &found.orc_runtime)),
        Err(lack) => row("jitport repl", lack),
    });
    rows
}

fn amd() -> Vec<(String, String)> {
    let runtime = match hsa::Runtime::load() {
        Ok(runtime) => runtime,
        Err(error) => return vec![row("HSA", error)],
    };
    let gpus = runtime.gpus().iter().enumerate().map(|(index, gpu)| {
        let (name, waves, lanes) =
            (Escaped(gpu.name().as_bytes()), gpu.resident_waves(), gpu.width());
        let about = format_args!("{name}, {waves} resident waves of {lanes} lanes");
        row(format_args!("AMD GPU {index}"), about)
    });
    let verdict = if runtime.gpus().is_empty() { "works, and has no GPU" } else { "works" };
    [row("HSA", verdict)].into_iter().chain(gpus).collect()
}

fn nvidia() -> Vec<(String, String)> {
    let driver = match cuda::Driver::load() {
        Ok(driver) => driver,
        Err(error) => return vec![row("CUDA", error)],
    };
    let gpus = driver.gpus().iter().enumerate();
    let gpus = gpus.map(|(ordinal, gpu)| row(format_args!("NVIDIA GPU {ordinal}"), describe(gpu)));
    let (major, minor) = driver.version();
    [row("CUDA", format_args!("works, up to version {major}.{minor}"))]
        .into_iter()
        .chain(gpus)
        .collect()
}
