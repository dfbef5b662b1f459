//! Callbacks to and from a stand-in for liboffload, `programs/device/offload.c`.

#![expect(unsafe_code, reason = "calls into a C library")]

use std::ffi::{CStr, CString, c_void};
use std::path::PathBuf;
use std::sync::{Arc, Barrier, Mutex};
use std::{env, mem, thread};

use jitport::device::{
    Attached, Callback, CallbackFn, DeviceError, Handled, HostDevice, HostOptions, Layout, Libc,
    Server, StallError, blocking,
};
use jitport_tests::c_device::{self, CDevice, SignalKind};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::tools::Missing;
use jitport_tests::workshop::Workshop;
use jitport_tests::{process, tests};

use crate::rig::{IMPATIENT, INCREMENT, Kept, Kernel, Rig, ask, in_role, options, server_threads};

pub(crate) const ROLE: &str = "beside-liboffload";

const SCENE: &str = "JITPORT_TEST_SCENE";

/// It takes the ports, the width and each wave's calls.
type Launch = extern "C" fn(u32, u32, u32) -> u32;
type Scene = (&'static str, fn(Launch));

const SCENES: [Scene; 4] = [
    ("handing_over", handlers_are_handed_over_and_taken_back),
    ("stopping", a_stop_waits_for_a_handler_that_is_running),
    ("dropping", a_handler_may_drop_its_server_but_not_wait_for_it),
    ("declining", a_handler_that_declines_too_late_is_the_last_to_be_asked),
];

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = tests![
        a_callback_for_liboffload_is_a_handler,
        a_liboffload_that_is_not_in_use_gets_nothing
    ];
    tests.extend(tests![for SCENES.map(|(name, _)| name) => under_liboffload]);
    tests
}

/// The stand-in has libomptarget's hook in one layout, and liboffload's own in the other.
fn build(workshop: &Workshop, layout: Layout) -> Result<PathBuf, Missing> {
    let hook = if layout == Layout::V1 { "-DOPENMP" } else { "-UOPENMP" };
    c_device::compile(workshop, "offload", layout, &["-O0", "-shared", "-fPIC", hook])
}

/// # Safety
///
/// `library` is a handle for `dlsym`, and `name` a function of type `F` in it.
unsafe fn function<F>(library: *mut c_void, name: &CStr) -> F {
    // SAFETY: the caller's promise.
    unsafe {
        let symbol = libc::dlsym(library, name.as_ptr());
        assert!(!symbol.is_null());
        mem::transmute_copy(&symbol)
    }
}

fn under_liboffload(scene: &str) -> Outcome {
    let workshop = Workshop::new();
    for layout in [Layout::V1, Layout::V2] {
        process::run(in_role(ROLE).env(SCENE, scene).env("LD_PRELOAD", build(&workshop, layout)?))
            .assert_status(0);
    }
    Ok(())
}

fn a_liboffload_that_is_not_in_use_gets_nothing() -> Outcome {
    let workshop = Workshop::new();
    let library = build(&workshop, Layout::V2)?;
    process::run(in_role(ROLE).env("BEFORE_OL_INIT", "1").env("LD_PRELOAD", library))
        .assert_status(0);
    Ok(())
}

pub(crate) fn beside_liboffload() {
    // SAFETY: that is its type.
    let launch: Launch = unsafe { function(libc::RTLD_DEFAULT, c"launch") };
    let Ok(wanted) = env::var(SCENE) else {
        let (rig, image) = (Rig::new(options()), HostDevice::new(HostOptions::new()).image());
        rig.server.attach(image.clone()).unwrap();
        return assert_eq!((ask(&image, INCREMENT, 1), launch(1, 1, 0)), (Ok(2), 2));
    };
    SCENES.iter().find(|(name, _)| *name == wanted).unwrap().1(launch);
}

fn handlers_are_handed_over_and_taken_back(launch: Launch) {
    let (bystander, server) = (Server::new(options()), Server::new(options()));
    let image = HostDevice::new(HostOptions::new()).image();
    bystander.start().unwrap();
    assert_eq!((server.attach(image.clone()), server_threads()), (Ok(Attached::HandedOver), 0));

    // Each launch leaves liboffload its own call, and an increment unless a handler takes that.
    assert_eq!(launch(3, 32, 0), 2);
    server.register(Arc::new(Libc::new())).unwrap();
    assert_eq!([launch(1, 1, 9), launch(3, 32, 9), launch(8, 64, 9)], [1; 3]);
    assert_eq!((server.flush(), server.stop(), launch(3, 32, 0)), (Ok(()), Ok(()), 2));
    assert_eq!((server.start(), launch(3, 32, 3)), (Ok(()), 1));

    let apart = Rig::new(options().join_liboffload(false));
    apart.server.attach(image.clone()).unwrap();
    assert_eq!((ask(&image, INCREMENT, 1), server_threads()), (Ok(2), 1));
}

fn a_stop_waits_for_a_handler_that_is_running(launch: Launch) {
    let gave_up = Err(DeviceError::Stalled(StallError::default()));
    let (server, gate) = (Server::new(options().patience(IMPATIENT)), Arc::new(Barrier::new(2)));
    let own_gate = gate.clone();
    let handler = blocking(move |_| {
        (0..2).for_each(|_| _ = own_gate.wait());
        Ok(Handled::No)
    });
    server.register(Arc::new(handler)).unwrap();
    server.start().unwrap();
    let kernel = thread::spawn(move || launch(1, 1, 0));
    gate.wait();
    assert_eq!(server.stop(), gave_up);
    gate.wait();
    assert_eq!(kernel.join().unwrap(), 2);
}

fn a_handler_may_drop_its_server_but_not_wait_for_it(launch: Launch) {
    let (server, (outcomes, told)) = (Server::new(options()), Kept::pair());
    let slot = Arc::new(Mutex::new(None::<Server>));
    let own_server = slot.clone();
    let handler = blocking(move |_| {
        told.push(own_server.lock().unwrap().take().map(|server| server.stop()));
        Ok(Handled::No)
    });
    server.register(Arc::new(handler)).unwrap();
    server.start().unwrap();
    *slot.lock().unwrap() = Some(server);
    assert_eq!(
        (launch(1, 1, 0), outcomes.take()),
        (2, vec![Some(Err(DeviceError::InsideHandler))])
    );
    assert_eq!(Arc::strong_count(&slot), 1);
}

fn a_handler_that_declines_too_late_is_the_last_to_be_asked(launch: Launch) {
    let (server, (asked, asking)) = (Server::new(options().log(|_| ())), Kept::pair());
    let fickle = blocking(|it| {
        it.recv_and_send(|_, words| words[0] = words[0].wrapping_add(1)).map(|()| Handled::No)
    });
    let next = blocking(move |exchange| {
        asking.push(exchange.opcode());
        Ok(Handled::No)
    });
    server.register(Arc::new(fickle)).unwrap();
    server.register(Arc::new(next)).unwrap();
    server.start().unwrap();
    assert_eq!((launch(1, 1, 0), asked.take(), server.unhandled()), (0, vec![], 2));
}

fn a_callback_for_liboffload_is_a_handler() -> Outcome {
    let workshop = Workshop::new();
    for layout in [Layout::V1, Layout::V2] {
        let path = CString::new(build(&workshop, layout)?.to_str().unwrap()).unwrap();
        // SAFETY: the library has no constructors, and its callback is built for this layout. It is
        // opened locally, so that other tests do not find liboffload.
        let callback = unsafe {
            let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
            Callback::new(function::<CallbackFn>(library, c"users_callback"))
        };
        let server = Server::new(options());
        server.register(Arc::new(callback)).unwrap();
        server.register(Arc::new(Libc::new())).unwrap();
        let image = CDevice::new(32, 3, SignalKind::InterruptOnly).image(Some(layout.client_len()));
        server.attach(image.clone()).unwrap();
        Kernel::build(layout)?.run(&image, "calls", 15);
    }
    Ok(())
}
