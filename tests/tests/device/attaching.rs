//! Which images get ports, and what a failure leaves behind.

use std::ffi::CStr;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use jitport::device::{
    Attached, Device, DeviceError, HostDevice, HostImage, HostOptions, Image, Layout, Server,
};
use jitport::{Addr, PlatformError, Span};
use jitport_tests::c_device::{CDevice, SignalKind};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::{process, tests};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::rig::{INCREMENT, Kept, Kernel, Rig, ask, in_role, options, server_threads};

pub(crate) const ROLE: &str = "cramped-server";

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        an_image_without_a_client_is_skipped,
        what_cannot_be_served_is_refused_by_name,
        there_is_a_port_for_each_resident_wave_up_to_the_limit,
        each_call_of_the_driver_can_fail_and_nothing_is_left,
        a_thread_that_cannot_start_is_an_error_and_nothing_is_left,
        an_image_is_attached_once_and_detached_once,
        an_image_has_one_server_at_a_time,
        devices_with_addresses_of_their_own_may_use_the_same,
        an_image_that_calls_its_server_is_refused,
    ]
}

fn an_image_without_a_client_is_skipped() -> Outcome {
    let (rig, device) = (Rig::new(options()), CDevice::new(32, 8, SignalKind::Absent));
    assert_eq!(rig.server.attach(device.image(None)), Ok(Attached::Skipped));
    assert_eq!((device.buffers.load(SeqCst), Arc::strong_count(&device)), (0, 1));
    Ok(())
}

fn what_cannot_be_served_is_refused_by_name() -> Outcome {
    let rig = Rig::new(options());
    let refusal = |width, resident_waves, client_len| {
        let device = CDevice::new(width, resident_waves, SignalKind::Absent);
        let error = rig.server.attach(device.image(Some(client_len))).unwrap_err();
        assert_eq!((device.buffers.load(SeqCst), Arc::strong_count(&device)), (0, 1));
        error.to_string()
    };
    assert_eq!(
        refusal(32, 8, 560),
        "__llvm_rpc_client is 560 bytes long; only 552 (LLVM 20 to 22) and 2096 (LLVM 23) are known"
    );
    assert_eq!(refusal(16, 8, 552), "a wave has 1, 32 or 64 lanes, not 16");
    assert_eq!(refusal(32, 0, 2096), "a buffer has 1 to 16384 ports, not 0");
    Ok(())
}

fn there_is_a_port_for_each_resident_wave_up_to_the_limit() -> Outcome {
    let rig = Rig::new(options().max_ports(100));
    let ports = |waves| rig.load(&CDevice::new(1, waves, SignalKind::Absent), Layout::V2).0.ports();
    assert_eq!([99, 100, 101].map(ports), [99, 100, 100]);
    Ok(())
}

fn each_call_of_the_driver_can_fail_and_nothing_is_left() -> Outcome {
    let (rig, device) = (Rig::new(options()), CDevice::new(32, 8, SignalKind::Interrupt));
    let image = device.image(Some(Layout::V2.client_len()));
    for (successes, call) in ["find", "allocate_shared", "write"].into_iter().enumerate() {
        device.successes.store(successes, SeqCst);
        let Err(DeviceError::Platform(error)) = rig.server.attach(image.clone()) else {
            panic!("{call}")
        };
        assert_eq!((error.call(), error.code()), (call, 0x1008));
        assert_eq!((device.buffers.load(SeqCst), Arc::strong_count(&device)), (0, 2));
    }
    rig.server.attach(image.clone()).unwrap();
    Kernel::build(Layout::V2)?.run(&image, "calls", 3);
    Ok(())
}

fn a_thread_that_cannot_start_is_an_error_and_nothing_is_left() -> Outcome {
    process::run(&mut in_role(ROLE)).assert_status(0);
    Ok(())
}

/// Has too little address space for a thread's stack, and then enough.
pub(crate) fn cramped_server() {
    let (rig, device) = (Rig::new(options()), CDevice::new(32, 8, SignalKind::Interrupt));
    let image = device.image(Some(Layout::V2.client_len()));
    let sizes = std::fs::read_to_string("/proc/self/statm").unwrap();
    let pages: u64 = sizes.split(' ').next().unwrap().parse().unwrap();
    let (roomy, used) = (getrlimit(Resource::As), pages * rustix::param::page_size() as u64);
    setrlimit(Resource::As, Rlimit { current: Some(used + (2 << 20)), ..roomy }).unwrap();

    let Err(DeviceError::Platform(error)) = rig.server.attach(image.clone()) else { panic!() };
    assert_eq!((error.call(), device.buffers.load(SeqCst)), ("pthread_create", 0));

    setrlimit(Resource::As, roomy).unwrap();
    rig.server.attach(image).unwrap();
    assert_eq!((server_threads(), device.buffers.load(SeqCst)), (1, 1));
}

fn an_image_is_attached_once_and_detached_once() -> Outcome {
    let (rig, image) = (Rig::new(options()), HostDevice::new(HostOptions::new()).image());
    assert_eq!(ask(&image, INCREMENT, 1), Err(DeviceError::NotAttached));
    let first = rig.server.attach(image.clone()).unwrap().id().unwrap();
    assert_eq!(rig.server.attach(image.clone()), Err(DeviceError::AlreadyAttached));
    assert_eq!(ask(&image, INCREMENT, 1), Ok(2));

    assert_eq!([(); 2].map(|()| rig.server.detach(first)), [Ok(()), Err(DeviceError::NotAttached)]);
    assert_eq!(ask(&image, INCREMENT, 1), Err(DeviceError::NotAttached));

    let second = rig.server.attach(image.clone()).unwrap().id().unwrap();
    assert_eq!(
        (ask(&image, INCREMENT, 2), rig.server.detach(first)),
        (Ok(3), Err(DeviceError::NotAttached))
    );
    assert_eq!(rig.server.detach(second), Ok(()));
    Ok(())
}

fn an_image_has_one_server_at_a_time() -> Outcome {
    let [first, second] = [(); 2].map(|()| Rig::new(options()));
    let (image, _) = first.load_host(HostOptions::new());
    assert_eq!(second.server.attach(image.clone()), Err(DeviceError::AlreadyAttached));
    assert_eq!(ask(&image, INCREMENT, 1), Ok(2));

    first.server.stop().unwrap();
    second.server.attach(image.clone()).unwrap();
    assert_eq!(ask(&image, INCREMENT, 2), Ok(3));
    Ok(())
}

fn devices_with_addresses_of_their_own_may_use_the_same() -> Outcome {
    let rig = Rig::new(options());
    let [one, other] = [(); 2].map(|()| {
        let (image, _) = rig.load(&CDevice::new(1, 1, SignalKind::Absent), Layout::V1);
        image.find(c"__llvm_rpc_client").unwrap().unwrap()
    });
    assert_eq!(one, other);
    Ok(())
}

/// Flushes each of some servers whenever it is searched or dropped.
struct Meddler {
    image: HostImage,
    servers: [Arc<Server>; 2],
    outcomes: Kept<[Result<(), DeviceError>; 2]>,
}

impl Meddler {
    fn meddle(&self) {
        self.outcomes.push(self.servers.each_ref().map(|server| server.flush()));
    }
}

#[expect(unsafe_code, reason = "implements an image")]
// SAFETY: it only passes the calls on.
unsafe impl Image for Meddler {
    fn device(&self) -> &dyn Device {
        self.image.device()
    }

    fn find(&self, name: &CStr) -> Result<Option<Span>, PlatformError> {
        self.meddle();
        self.image.find(name)
    }

    unsafe fn write(&self, at: Addr, bytes: &[u8]) -> Result<(), PlatformError> {
        // SAFETY: the caller's promise.
        unsafe { self.image.write(at, bytes) }
    }
}

impl Drop for Meddler {
    fn drop(&mut self) {
        self.meddle();
    }
}

fn an_image_that_calls_its_server_is_refused() -> Outcome {
    let servers = [(); 2].map(|()| Arc::new(Server::new(options())));
    let (image, (seen, outcomes)) = (HostDevice::new(HostOptions::new()).image(), Kept::pair());
    servers[0]
        .attach(Meddler { image: image.clone(), servers: servers.clone(), outcomes })
        .unwrap();
    assert_eq!(servers[0].stop(), Ok(()));
    assert_eq!(seen.take(), [[Err(DeviceError::InsideHandler), Ok(())]; 2]);
    Ok(())
}
