//! The HSA back end on a mock that has discrete GPUs, and whose calls can fail.

use std::ffi::c_void;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use jitport::device::hsa::{Executable, Gpu, Runtime};
use jitport::device::{Attached, Device, DeviceError, LoadError};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::tests;
use jitport_tests::tools::Missing;
use jitport_tests::workshop::Workshop;

use crate::client::{descriptors, for_amdgpu};
use crate::headers::fallible_hsa_functions;
use crate::rig::{Library, SLAB, Waves, assert_all_right, c, install_hsa_mock, libc_server};

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        a_library_that_is_absent_or_another_is_named,
        two_gpus_of_different_widths_are_served_through_one_signal,
        the_kernels_decide_the_width_and_must_agree,
        the_clients_size_decides_the_layout_and_the_most_ports,
        a_timeout_is_given_in_the_runtimes_ticks,
        each_call_may_fail_and_nothing_leaks,
        a_runtime_that_cannot_serve_is_refused,
    ]
}

struct Rig {
    workshop: Workshop,
    path: PathBuf,
    mock: Library,
}

impl Rig {
    fn new() -> Result<Self, Missing> {
        let workshop = Workshop::new();
        let path = install_hsa_mock(&workshop)?;
        Ok(Self { workshop, mock: Library::open(&path), path })
    }

    fn load(&self) -> Result<Runtime, LoadError> {
        // SAFETY: the mock behaves as the runtime does.
        unsafe { Runtime::load_from(&self.path) }
    }

    /// An executable for `gpu` whose client has `size` bytes, or that has none.
    fn executable(&self, gpu: &Gpu, size: u32) -> (u64, Executable) {
        let handle = c!(self.mock, mock_executable(gpu.agent(), size) -> u64);
        // SAFETY: the mock never destroys one.
        (handle, unsafe { gpu.executable(handle) })
    }

    fn client(&self, executable: u64) -> *const c_void {
        c!(self.mock, mock_client(executable) -> *const c_void)
    }
}

fn a_library_that_is_absent_or_another_is_named() -> Outcome {
    let workshop = Workshop::new();
    // SAFETY: the first two do not load, and libm lacks the functions.
    let [absent, text, other] = [
        workshop.path().join("line\nbreak.so"),
        workshop.write("text.so", "not a library"),
        "libm.so.6".into(),
    ]
    .map(|path| unsafe { Runtime::load_from(path) }.unwrap_err().to_string());
    assert!(absent.starts_with("cannot load AMD's HSA runtime: "), "{absent}");
    assert!(absent.contains("line\\nbreak.so: cannot open shared object file"), "{absent}");
    assert!(text.contains("text.so: file too short"), "{text}");
    assert_eq!(other, "libm.so.6 has no function hsa_init");
    Ok(())
}

fn two_gpus_of_different_widths_are_served_through_one_signal() -> Outcome {
    let rig = Rig::new()?;
    let waves = Waves::open(Waves::install(&rig.workshop)?);
    let (runtime, server) = (rig.load().unwrap(), libc_server());
    let [wide, narrow] = runtime.gpus() else { panic!("{runtime:?}") };
    assert_eq!((wide.name(), wide.width(), wide.resident_waves()), ("gfx90a", 64, 24));
    assert_eq!((narrow.name(), narrow.width(), narrow.resident_waves()), ("gfx1100", 32, 4160));
    assert_eq!(wide.signal().unwrap().wiring(), narrow.signal().unwrap().wiring());

    let attached = [wide, narrow].map(|gpu| {
        let (handle, executable) = rig.executable(gpu, 2096);
        server.attach(executable).unwrap();
        (gpu, rig.client(handle))
    });
    for (gpu, client) in attached {
        let tally = waves.run(gpu, gpu.width(), client, 100, rig.mock.function("mock_interrupt"));
        assert_all_right(tally, gpu.width(), 100);
    }
    drop((server, runtime));
    assert_eq!(rig.mock.held(), 0);
    Ok(())
}

/// The descriptors are clang's own, for a GPU whose agent says 32.
fn the_kernels_decide_the_width_and_must_agree() -> Outcome {
    let rig = Rig::new()?;
    let waves = Waves::open(Waves::install(&rig.workshop)?);
    let (gpu, server) = (rig.load().unwrap().gpus()[1].clone(), libc_server());
    let descriptor = |flag| {
        let file = fs::read(for_amdgpu(&Workshop::new(), "gfx1100", flag)?).unwrap();
        Ok::<_, Missing>(file[descriptors(&file)[0]..][..64].to_vec())
    };
    let (narrow, wide) = (descriptor("-mno-wavefrontsize64")?, descriptor("-mwavefrontsize64")?);
    let attach = |kernels: [&Vec<u8>; 2]| {
        let (handle, executable) = rig.executable(&gpu, 2096);
        kernels.iter().for_each(|kernel| c!(rig.mock, mock_add_kernel(handle, kernel.as_ptr())));
        server.attach(executable).map(|_| rig.client(handle))
    };
    for (kernel, width) in [(&narrow, 32), (&wide, 64)] {
        let (client, interrupt) =
            (attach([kernel; 2]).unwrap(), rig.mock.function("mock_interrupt"));
        assert_all_right(waves.run(&gpu, width, client, 20, interrupt), width, 20);
    }
    let refusal = attach([&narrow, &wide]).unwrap_err().to_string();
    assert!(refusal.contains("some kernels have waves of 32 lanes and some of 64"), "{refusal}");
    Ok(())
}

fn the_clients_size_decides_the_layout_and_the_most_ports() -> Outcome {
    let rig = Rig::new()?;
    let (runtime, server) = (rig.load().unwrap(), libc_server());
    let [other, gpu] = runtime.gpus() else { panic!("{runtime:?}") };
    for (size, ports) in [(552, 4096), (2096, 4160)] {
        let (handle, executable) = rig.executable(gpu, size);
        server.attach(executable).unwrap();
        // SAFETY: a client starts with its count of ports.
        assert_eq!(unsafe { rig.client(handle).cast::<u32>().read() }, ports);
    }
    assert_eq!(server.attach(rig.executable(gpu, 560).1), Err(DeviceError::ClientSize(560)));
    assert_eq!(server.attach(rig.executable(gpu, 0).1), Ok(Attached::Skipped));
    // SAFETY: the mock never destroys an executable.
    let loaded_elsewhere = unsafe { other.executable(rig.executable(gpu, 2096).0) };
    assert_eq!(server.attach(loaded_elsewhere), Ok(Attached::Skipped));
    Ok(())
}

fn a_timeout_is_given_in_the_runtimes_ticks() -> Outcome {
    let rig = Rig::new()?;
    let runtime = rig.load().unwrap();
    let signal = runtime.gpus()[0].signal().unwrap();
    signal.ring();
    for (timeout, ticks) in [(Duration::from_millis(250), 6_250_000), (Duration::MAX, u64::MAX)] {
        signal.wait(timeout);
        assert_eq!(c!(rig.mock, mock_last_timeout() -> u64), ticks);
    }
    Ok(())
}

fn each_call_may_fail_and_nothing_leaks() -> Outcome {
    let (rig, server) = (Rig::new()?, libc_server());
    let cleaners = ["hsa_amd_memory_pool_free", "hsa_signal_destroy", "hsa_shut_down"];
    let failed = rig.mock.fail_each_call(&cleaners, || {
        let gpu = rig.load()?.gpus()[0].clone();
        let (handle, executable) = rig.executable(&gpu, 2096);
        c!(rig.mock, mock_add_kernel(handle, [0u8; 64].as_ptr()));
        let image = server.attach(executable)?.id().ok_or("skipped")?;
        let slabs =
            gpu.allocate(SLAB).and_then(|slab| gpu.free(slab)).and_then(|()| gpu.allocate(1));
        server.detach(image)?;
        Ok(slabs.map(drop)?)
    });
    assert_eq!(failed, fallible_hsa_functions().collect());
    Ok(())
}

fn a_runtime_that_cannot_serve_is_refused() -> Outcome {
    let rig = Rig::new()?;
    for (quirk, reason) in [
        (c"no fine-grained memory", "the host has no fine-grained memory"),
        (c"doorbell signals", "the signal is not of the known kind"),
    ] {
        rig.mock.quirk(quirk);
        assert!(rig.load().unwrap_err().to_string().contains(reason));
    }
    rig.mock.quirk(c"width 48");
    let (_, executable) = rig.executable(&rig.load().unwrap().gpus()[0], 2096);
    assert_eq!(libc_server().attach(executable), Err(DeviceError::Width(48)));
    assert_eq!(rig.mock.held(), 0);
    Ok(())
}
