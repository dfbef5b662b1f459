//! The HSA back end on AMD's real runtime, over a stand-in for its driver library.
//!
//! ROCr loads the device client's real code object for the stand-in's GPU. The client then runs
//! on the host, through the client that was installed there. ROCr is one to a process, so each test has its own.

use std::ffi::{CString, c_char, c_void};
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, fs, ptr};

use jitport::device::hsa::{Gpu, Runtime};
use jitport::device::{Attached, Device, DeviceError, Image};
use jitport_tests::harness::{self, Outcome, Trial};
use jitport_tests::process::{run, wait_until};
use jitport_tests::tools;
use jitport_tests::workshop::{Workshop, source};

use crate::client::{descriptors, for_amdgpu};
use crate::rig::{HSA, Library, SLAB, Waves, assert_all_right, c, install, libc_server, place};

const STAND_IN: &str = "libhsakmt.so.1";
const CHILD: &str = "--over-the-stand-in";

/// A test's name, the variables that it sets, and its body.
type Case = (&'static str, &'static [&'static str], fn());

macro_rules! cases {
    ($($function:ident: $variables:expr,)*) => {
        &[$((stringify!($function), &$variables, $function)),*]
    };
}

const CASES: &[Case] = cases![
    a_machine_without_a_gpu_has_none_and_the_runtime_is_shut_down: [],
    the_runtime_is_shared_with_the_program: ["STAND_IN_GPU=1"],
    waves_wake_a_server_that_sleeps_in_the_driver: ["STAND_IN_GPU=1", "STAND_IN_NO_TIMEOUTS=1"],
    waves_are_served_with_interrupts_off: ["STAND_IN_GPU=1", "HSA_ENABLE_INTERRUPT=0"],
    an_executable_is_skipped_without_a_client_and_refused_until_frozen: ["STAND_IN_GPU=1"],
    the_width_is_read_from_the_loaded_descriptors: ["STAND_IN_GPU=1"],
    an_executable_whose_client_is_planted_is_refused: ["STAND_IN_GPU=1"],
    a_wait_ends_by_its_timeout_or_by_a_ring: ["STAND_IN_GPU=1"],
    the_heap_aligns_and_passes_on_a_refusal: ["STAND_IN_GPU=1"],
];

pub(crate) fn tests() -> Vec<Trial> {
    let test = |&case: &Case| harness::test(format!("rocr::{}", case.0), move || in_a_child(case));
    CASES.iter().map(test).collect()
}

pub(crate) fn install_stand_in(workshop: &Workshop) -> Outcome {
    tools::rocr()?;
    let versions = source("gpu/hsakmt.map");
    let flag = format!("-Wl,-soname,{STAND_IN},--version-script={}", versions.display());
    install(workshop, "hsakmt.c", STAND_IN, &[&flag]).map(drop)
}

fn in_a_child((name, variables, _): Case) -> Outcome {
    let workshop = Workshop::new();
    install_stand_in(&workshop)?;
    install(&workshop, "hsa_program.c", "program.so", &["-lhsa-runtime64"])?;
    Waves::install(&workshop)?;
    // Debian's ROCr is older than clang's default version.
    place(&workshop, "check.hsaco", "check.hsaco", || {
        for_amdgpu(&workshop, "gfx801", "-mcode-object-version=4")
    })?;
    let mut child = Command::new(env::current_exe().unwrap());
    child.args([CHILD, name]).current_dir(workshop.path()).env("LD_LIBRARY_PATH", workshop.path());
    // These programs never destroy their executables, nor does ROCr as it shuts down.
    child.env("LSAN_OPTIONS", "detect_leaks=0");
    run(child.envs(variables.iter().filter_map(|it| it.split_once('=')))).assert_status(0);
    Ok(())
}

/// Runs a test's body, if that is what this process was started for.
pub(crate) fn play_the_child() -> bool {
    let [_, flag, name] = &env::args().collect::<Vec<_>>()[..] else { return false };
    let case = CASES.iter().find(|case| flag == CHILD && case.0 == name);
    case.map(|(_, _, body)| body()).is_some()
}

fn the_gpu() -> Gpu {
    let runtime = Runtime::load().unwrap();
    let [gpu] = runtime.gpus() else { panic!("{runtime:?}") };
    gpu.clone()
}

fn load(gpu: &Gpu, code_object: Option<&Path>) -> u64 {
    let path = code_object.map(|path| CString::new(path.to_str().unwrap()).unwrap());
    let path: *const c_char = path.as_ref().map_or(ptr::null(), |path| path.as_ptr());
    c!(Library::open("program.so"), program_load(gpu.agent(), path) -> u64)
}

fn freeze(executable: u64) -> u64 {
    c!(Library::open("program.so"), program_freeze(executable));
    executable
}

fn is_open() -> bool {
    c!(Library::open(STAND_IN), stand_in_is_open() -> i32) != 0
}

fn wait_for_a_sleeper() {
    let stand_in = Library::open(STAND_IN);
    wait_until("a thread sleeps in the driver", || c!(stand_in, stand_in_sleepers() -> i32) == 1);
}

fn a_machine_without_a_gpu_has_none_and_the_runtime_is_shut_down() {
    assert!(Runtime::load().unwrap().gpus().is_empty());
    assert!(!is_open());
}

fn the_runtime_is_shared_with_the_program() {
    let rocr = Library::open(HSA);
    assert_eq!(c!(rocr, hsa_init() -> u32), 0);
    drop(the_gpu());
    assert!(is_open());

    let gpu = the_gpu();
    assert_eq!(c!(rocr, hsa_shut_down() -> u32), 0);
    assert_eq!((gpu.name(), gpu.width(), gpu.resident_waves()), ("gfx801", 64, 80));
    gpu.allocate(1).unwrap();
    drop(gpu);
    assert!(!is_open());
}

/// Serves the kernel twice, and calls `when_idle` before each and before the server stops.
fn serve_waves(when_idle: fn()) {
    let (gpu, server, stand_in) = (the_gpu(), libc_server(), Library::open(STAND_IN));
    let executable = freeze(load(&gpu, Some("check.hsaco".as_ref())));
    // SAFETY: the executable is never destroyed.
    let attached = server.attach(unsafe { gpu.executable(executable) }).unwrap();
    assert!(matches!(attached, Attached::Served(_)));

    let program = Library::open("program.so");
    let client = c!(program, program_client(gpu.agent(), executable) -> *const c_void);
    for count in [1, 200] {
        when_idle();
        let interrupt = stand_in.function("stand_in_interrupt");
        let tally = Waves::open("waves.so").run(&gpu, 64, client, count, interrupt);
        assert_all_right(tally, 64, count);
    }
    when_idle();
    server.stop().unwrap();
    assert_eq!(gpu.signal().unwrap().count(), 0);
    drop(gpu);
    assert!(!is_open());
}

fn waves_wake_a_server_that_sleeps_in_the_driver() {
    serve_waves(wait_for_a_sleeper);
}

fn waves_are_served_with_interrupts_off() {
    serve_waves(|| {});
}

fn an_executable_is_skipped_without_a_client_and_refused_until_frozen() {
    let (gpu, server) = (the_gpu(), libc_server());
    // SAFETY: no executable is destroyed.
    let attach = |executable| server.attach(unsafe { gpu.executable(executable) });
    assert_eq!(attach(freeze(load(&gpu, None))), Ok(Attached::Skipped));

    let executable = load(&gpu, Some("check.hsaco".as_ref()));
    assert!(attach(executable).unwrap_err().to_string().contains("is not frozen"));
    assert!(matches!(attach(freeze(executable)), Ok(Attached::Served(_))));
}

/// This GPU has only waves of 64, so the bit for 32 is set by hand, in one kernel after the other.
fn the_width_is_read_from_the_loaded_descriptors() {
    let (gpu, mut file) = (the_gpu(), fs::read("check.hsaco").unwrap());
    let width = |file: &[u8]| {
        fs::write("edited.hsaco", file).unwrap();
        // SAFETY: the executable is never destroyed.
        unsafe { gpu.executable(freeze(load(&gpu, Some("edited.hsaco".as_ref())))) }.wave_width()
    };
    let mut widths = vec![width(&file).ok()];
    for descriptor in descriptors(&file) {
        file[descriptor + 57] |= 1 << 2;
        widths.push(width(&file).ok());
    }
    assert_eq!(widths, [Some(64), None, Some(32)]);
}

fn an_executable_whose_client_is_planted_is_refused() {
    let (gpu, server) = (the_gpu(), libc_server());
    let executable = freeze(load(&gpu, Some("check.hsaco".as_ref())));
    let program = Library::open("program.so");
    let client = c!(program, program_client(gpu.agent(), executable) -> *mut [u8; 2096]);
    // SAFETY: the executable is never destroyed, and its client is in the host's memory.
    unsafe {
        server.attach(gpu.executable(executable)).unwrap();
        let planted = client.read();
        server.stop().unwrap();
        assert_eq!(client.replace(planted), [0; _]);
        assert_eq!(server.attach(gpu.executable(executable)), Err(DeviceError::AlreadyAttached));
        assert_eq!(client.read(), planted);
    }
}

fn a_wait_ends_by_its_timeout_or_by_a_ring() {
    let gpu = the_gpu();
    let signal = gpu.signal().unwrap();
    signal.wait(Duration::from_millis(2));
    std::thread::scope(|threads| {
        threads.spawn(|| signal.wait(Duration::MAX));
        wait_for_a_sleeper();
        signal.ring();
    });
    assert_eq!(signal.count(), 1);
}

fn the_heap_aligns_and_passes_on_a_refusal() {
    let (gpu, stand_in) = (the_gpu(), Library::open(STAND_IN));
    let blocks = || c!(stand_in, stand_in_blocks() -> i32);
    let before = blocks();
    let slabs = [1, SLAB, 3 * SLAB + 1].map(|len| (gpu.allocate(len).unwrap(), len as usize));
    assert_eq!(blocks(), before + 3);
    for (slab, len) in slabs {
        assert_eq!(slab.get() % SLAB, 0);
        // SAFETY: an integrated GPU's memory is the host's.
        unsafe { slab.as_ptr::<u8>().write_bytes(1, len) };
        gpu.free(slab).unwrap();
    }
    assert_eq!(blocks(), before);
    let refusal = gpu.allocate(1 << 50).unwrap_err();
    assert_eq!((refusal.call(), refusal.code()), ("hsa_amd_memory_pool_allocate", 0x1003));
    assert!(refusal.is_out_of_memory());
}
