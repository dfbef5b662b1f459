//! Callbacks to and from a stand-in for liboffload, `programs/device/offload.c`.

#![expect(unsafe_code, reason = "calls into a C library")]

use std::ffi::{CStr, CString, c_void};
use std::mem;
use std::path::PathBuf;
use std::sync::Arc;

use jitport::device::{
    Attached, Callback, CallbackFn, HostDevice, HostOptions, Layout, Libc, Server,
};
use jitport_tests::c_device::{self, Bell, CDevice};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::tools::Missing;
use jitport_tests::workshop::Workshop;
use jitport_tests::{process, tests};

use crate::rig::{INCREMENT, Kernel, Rig, ask, in_role, options, server_threads};

pub(crate) const ROLE: &str = "beside-liboffload";

pub(crate) fn tests() -> Vec<Trial> {
    tests![handlers_are_handed_to_liboffload, a_callback_for_liboffload_is_a_handler]
}

fn build(workshop: &Workshop, layout: Layout) -> Result<PathBuf, Missing> {
    c_device::compile(workshop, "offload", layout, &["-O0", "-shared", "-fPIC"])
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

fn handlers_are_handed_to_liboffload() -> Outcome {
    let workshop = Workshop::new();
    for layout in [Layout::V1, Layout::V2] {
        process::run(in_role(ROLE).env("LD_PRELOAD", build(&workshop, layout)?)).assert_status(0);
    }
    Ok(())
}

pub(crate) fn beside_liboffload() {
    // SAFETY: that is its type.
    let launch: extern "C" fn(u32, u32, u32) -> u32 =
        unsafe { function(libc::RTLD_DEFAULT, c"launch") };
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
        let image = CDevice::new(32, 3, Bell::InterruptOnly).image(Some(layout.client_len()));
        server.attach(image.clone()).unwrap();
        Kernel::build(layout)?.run(&image, "calls", 15);
    }
    Ok(())
}
