//! The kernels of `device/check.c`, loaded and launched as any CUDA program would.

#![allow(unsafe_code, reason = "calls the CUDA driver")]

use std::ffi::{CStr, c_void};
use std::mem::ManuallyDrop;
use std::ptr::{self, null_mut};
use std::thread;
use std::time::{Duration, Instant};

use jitport::device::{Image, Options, Server, cuda};

use super::abi::*;
use crate::Error;

/// Made from `check.c` by `device/compile.sh`. The driver compiles it for the GPU at hand.
const PTX: &str = concat!(include_str!("device/check.ptx"), "\0");

const WARP: u32 = 32;
const WARPS_PER_BLOCK: u32 = 4;
const POLL: Duration = Duration::from_micros(200);

/// `check_tally`: how many lanes have found each thing right.
#[derive(Default)]
#[repr(C)]
pub(super) struct Tally {
    pub(super) increments: u32,
    pub(super) echoes: u32,
    pub(super) prints: u32,
    pub(super) slabs: u32,
    pub(super) round_trips: u32,
}

/// The module, and a server for it. Their context is current on this thread.
pub(super) struct Kernels {
    pub(super) server: Server,
    pub(super) timeout: Duration,
    api: Api,
    context: cuda::Context,
    module: *mut CUmod_st,
}

impl Kernels {
    pub(super) fn load(context: cuda::Context, timeout: Duration) -> Result<Self, Error> {
        // SAFETY: this is the driver that made `context`, and it stays loaded.
        let api =
            unsafe { Api::bind(&ManuallyDrop::new(libloading::Library::new("libcuda.so.1")?)) }?;
        // SAFETY: the context is live until `drop` has popped it.
        let status = unsafe { (api.cuCtxPushCurrent_v2)(context.as_raw().cast()) };
        api.check("cuCtxPushCurrent", status)?;
        let server = Server::new(Options::new());
        let mut this = Self { server, timeout, api, context, module: null_mut() };
        // SAFETY: the text ends in a NUL.
        let status =
            unsafe { (this.api.cuModuleLoadData)(&raw mut this.module, PTX.as_ptr().cast()) };
        this.api.check("cuModuleLoadData", status)?;
        this.server.attach(this.image())?;
        Ok(this)
    }

    fn image(&self) -> cuda::Module {
        // SAFETY: `drop` stops the server before it unloads, and `run` outlasts its kernel.
        unsafe { self.context.module(self.module.cast()) }
    }

    /// Runs a kernel on at least `warps` warps, and returns how long that took.
    ///
    /// If it hangs this ends the process, since cleaning up would wait for it.
    pub(super) fn run(
        &self,
        name: &CStr,
        warps: u32,
        mut argument: u32,
    ) -> Result<Duration, Error> {
        let Self { api, module, timeout, .. } = self;
        let mut kernel = null_mut();
        // SAFETY: the module is loaded.
        let status = unsafe { (api.cuModuleGetFunction)(&raw mut kernel, *module, name.as_ptr()) };
        api.check("cuModuleGetFunction", status)?;

        let (blocks, threads) =
            (warps.div_ceil(WARPS_PER_BLOCK), WARP * warps.min(WARPS_PER_BLOCK));
        let mut pointer: *mut c_void = (&raw mut argument).cast();
        let (arguments, stream, start) = (&raw mut pointer, null_mut(), Instant::now());
        // SAFETY: each of our kernels takes one `uint32_t`.
        let status = unsafe {
            (api.cuLaunchKernel)(
                kernel,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                stream,
                arguments,
                null_mut(),
            )
        };
        api.check("cuLaunchKernel", status)?;

        let name = name.to_string_lossy();
        while start.elapsed() < *timeout {
            // SAFETY: null is the default stream.
            match unsafe { (api.cuStreamQuery)(stream) } {
                CUDA_ERROR_NOT_READY => thread::sleep(POLL),
                status => return api.check(&name, status).map(|()| start.elapsed()),
            }
        }
        eprintln!("jitport: {name} is still running after {timeout:?}");
        // SAFETY: it only ends the process. Exit handlers would unmap the ports under the server.
        unsafe { libc::_exit(1) }
    }

    pub(super) fn tally(&self) -> Result<Tally, Error> {
        let found = self.image().find(c"check_tally")?;
        let span = found.filter(|span| span.len() == size_of::<Tally>()).ok_or("no check_tally")?;
        let mut tally = Tally::default();
        // SAFETY: both are of that size, and any bytes make a `Tally`.
        let status = unsafe {
            (self.api.cuMemcpyDtoH_v2)((&raw mut tally).cast(), span.start().get(), span.len())
        };
        self.api.check("cuMemcpyDtoH", status).map(|()| tally)
    }
}

impl Drop for Kernels {
    fn drop(&mut self) {
        // On success the server has stopped already, so an error here follows one that is reported.
        _ = self.server.stop();
        // SAFETY: nothing uses the module any more, and `load` pushed the context.
        unsafe {
            if !self.module.is_null() {
                (self.api.cuModuleUnload)(self.module);
            }
            (self.api.cuCtxPopCurrent_v2)(&mut null_mut());
        }
    }
}

impl Api {
    fn check(&self, what: &str, status: u32) -> Result<(), Error> {
        if status == CUDA_SUCCESS {
            return Ok(());
        }
        let mut name = ptr::null();
        // SAFETY: if it succeeds, the name is a static string.
        let name = unsafe {
            let is_known = (self.cuGetErrorName)(status, &raw mut name) == CUDA_SUCCESS;
            if is_known { CStr::from_ptr(name) } else { c"unknown to the driver" }
        };
        Err(format!("{what} failed: {} (error {status})", name.to_string_lossy()).into())
    }
}
