//! LLVM's test calls from a client in C, through our server and through a stand-in for liboffload.

#![allow(unsafe_code, reason = "calls into a C library")]

use std::ffi::c_void;
use std::mem;
use std::sync::Arc;

use jitport::device::{Layout, Libc, Options, Server};
use jitport_tests::c_device::{self, Bell, CDevice};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::process::{PATIENCE, Process, run};
use jitport_tests::tests;
use jitport_tests::workshop::Workshop;

use crate::rig::child;

pub(crate) fn tests() -> Vec<Trial> {
    tests![a_client_in_another_process_is_answered, liboffload_keeps_its_own_host_call]
}

fn server() -> Server {
    let server = Server::new(Options::new().patience(PATIENCE));
    server.register(Arc::new(Libc::new())).unwrap();
    server
}

fn a_client_in_another_process_is_answered() -> Outcome {
    let (workshop, server) = (Workshop::new(), server());
    let kernel = c_device::compile(&workshop, "kernel", Layout::V1, &["-O0"])?;
    let image = CDevice::new(64, 3, Bell::InterruptOnly).image(Some(Layout::V1.client_len()));
    server.attach(image.clone()).unwrap();
    Process::spawn(&mut image.launch(&kernel, "calls", 30)).finish().assert_status(0);
    assert_eq!((server.stop(), server.unhandled()), (Ok(()), 0));
    Ok(())
}

fn liboffload_keeps_its_own_host_call() -> Outcome {
    let workshop = Workshop::new();
    let library = c_device::compile(&workshop, "offload", Layout::V2, &["-shared", "-fPIC"])?;
    run(child("beside-liboffload").env("LD_PRELOAD", library)).assert_status(0);
    Ok(())
}

/// A role: waves make test calls and one of OpenMP's, and only that one is left to the stand-in.
pub(crate) fn beside_liboffload() {
    type Launch = extern "C" fn(ports: u32, width: u32, calls: u32) -> u32;
    // SAFETY: that is its type.
    let launch = unsafe {
        let symbol = libc::dlsym(libc::RTLD_DEFAULT, c"launch".as_ptr());
        mem::transmute::<*mut c_void, Option<Launch>>(symbol).unwrap()
    };
    let server = server();
    server.start().unwrap();
    assert_eq!(launch(3, 32, 9), 1);
}
