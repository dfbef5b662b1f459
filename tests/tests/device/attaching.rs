//! Which images get ports, and what a failure leaves behind.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use jitport::device::{Attached, DeviceError, HostDevice, HostOptions, Layout};
use jitport_tests::c_device::{Bell, CDevice};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::{process, tests};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::rig::{INCREMENT, Kernel, Rig, ask, in_role, options, server_threads};

pub(crate) const ROLE: &str = "cramped-server";

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        an_image_without_a_client_is_skipped,
        what_cannot_be_served_is_refused_by_name,
        there_is_a_port_for_each_resident_wave_up_to_the_limit,
        each_call_of_the_driver_can_fail_and_nothing_is_left,
        a_thread_that_cannot_start_is_an_error_and_nothing_is_left,
        an_image_is_attached_once_and_detached_once,
    ]
}

fn an_image_without_a_client_is_skipped() -> Outcome {
    let (rig, device) = (Rig::new(options()), CDevice::new(32, 8, Bell::Absent));
    assert_eq!(rig.server.attach(device.image(None)), Ok(Attached::Skipped));
    assert_eq!((device.buffers.load(SeqCst), Arc::strong_count(&device)), (0, 1));
    Ok(())
}

fn what_cannot_be_served_is_refused_by_name() -> Outcome {
    let rig = Rig::new(options());
    let refusal = |width, resident_waves, client_len| {
        let device = CDevice::new(width, resident_waves, Bell::Absent);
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
    let ports = |waves| rig.load(&CDevice::new(1, waves, Bell::Absent), Layout::V2).0.ports();
    assert_eq!([99, 100, 101].map(ports), [99, 100, 100]);
    Ok(())
}

fn each_call_of_the_driver_can_fail_and_nothing_is_left() -> Outcome {
    let (rig, device) = (Rig::new(options()), CDevice::new(32, 8, Bell::Interrupt));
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
    let (rig, device) = (Rig::new(options()), CDevice::new(32, 8, Bell::Interrupt));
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
