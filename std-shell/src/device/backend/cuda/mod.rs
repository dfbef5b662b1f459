//! NVIDIA's GPUs, through the CUDA driver API. This has never run on a GPU.
//!
//! You load modules and launch kernels as usual. jitport only serves their calls. It polls for
//! them, since a kernel cannot interrupt the host.
//!
//! ```no_run
//! use jitport::device::{Options, Server, cuda};
//!
//! # let my_module = std::ptr::null_mut();
//! let driver = cuda::Driver::load()?;
//! let context = driver.gpus().first().ok_or("no GPU")?.primary_context()?;
//! let server = Server::new(Options::new());
//! // SAFETY: the module is of that context, and is unloaded only after the server has stopped.
//! server.attach(unsafe { context.module(my_module) })?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! An image gets a port for each warp of each multiprocessor, in page-locked host memory. It gets
//! no doorbell counter, because on NVPTX LLVM 22 drops the ordering and scope of the atomic
//! addition that LLVM's client would make there.
//!
//! Many of the driver's calls wait for every running kernel, so a handler that makes one deadlocks.
//! The server's thread makes none. Attaching and detaching do, so they may wait for all kernels in
//! the context, which are served meanwhile. The process must be 64-bit, and the driver's library is
//! never closed.

#![allow(unsafe_code, reason = "calls the CUDA driver")]

mod abi;
mod context;
mod heap;

use std::ffi::c_void;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use abi::*;
pub use context::{Context, Module};
use jitport_core::platform::PlatformError;

use super::LoadError;
use super::library::{Library, call, constants, functions, text_in};

/// Turns the status of the function `call` into a result.
fn checked(call: &'static str, status: CUresult) -> Result<(), PlatformError> {
    let (call, code) = (call.trim_end_matches("_v2"), status.cast_signed());
    let reason = match status {
        CUDA_SUCCESS => return Ok(()),
        CUDA_ERROR_INVALID_VALUE => "invalid argument",
        CUDA_ERROR_OUT_OF_MEMORY => {
            return Err(PlatformError::out_of_memory(call, code, "out of memory"));
        }
        CUDA_ERROR_DEINITIALIZED => "the driver is shutting down",
        CUDA_ERROR_STUB_LIBRARY => "this is the toolkit's stub of libcuda, not the driver",
        CUDA_ERROR_DEVICE_UNAVAILABLE => "the GPU is closed to this process by its compute mode",
        CUDA_ERROR_NO_DEVICE => "no NVIDIA GPU is visible",
        CUDA_ERROR_INVALID_CONTEXT | CUDA_ERROR_CONTEXT_IS_DESTROYED => "no such context",
        CUDA_ERROR_INVALID_HANDLE => "no such handle in this context",
        CUDA_ERROR_ILLEGAL_ADDRESS | CUDA_ERROR_LAUNCH_FAILED => "a kernel has crashed",
        CUDA_ERROR_SYSTEM_DRIVER_MISMATCH => "libcuda and the kernel driver differ in version",
        _ => "refused by the CUDA driver",
    };
    Err(PlatformError::new(call, code, reason))
}

/// The function `call` succeeded, with an answer that we cannot use.
const fn unusable(call: &'static str, reason: &'static str) -> PlatformError {
    PlatformError::new(call, CUDA_ERROR_UNKNOWN.cast_signed(), reason)
}

/// NVIDIA's driver, and its GPUs. Loading it creates no context.
#[derive(Clone)]
pub struct Driver {
    api: Arc<Api>,
    version: u32,
    gpus: Vec<Gpu>,
}

impl Driver {
    /// Starts `libcuda.so.1`: the one that the process has, or that the system's loader finds.
    ///
    /// # Errors
    ///
    /// If the library is absent, lacks a function or will not start.
    pub fn load() -> Result<Self, LoadError> {
        // SAFETY: a library of this name is the driver.
        unsafe { Self::load_from("libcuda.so.1") }
    }

    /// Starts the driver at `path`.
    ///
    /// # Errors
    ///
    /// As for [`load`](Self::load).
    ///
    /// # Safety
    ///
    /// The file, if it is a library that has the driver's functions, is a CUDA driver. Any
    /// library's initializers run.
    pub unsafe fn load_from(path: impl AsRef<Path>) -> Result<Self, LoadError> {
        let (mut version, mut count) = (0, 0);
        // SAFETY: the caller vouches for the library, and the calls write one `int` each.
        let api = unsafe {
            let api = Api::bind(&Library::open("NVIDIA's driver", path.as_ref())?)?;
            call!(api, cuInit(0))?;
            call!(api, cuDriverGetVersion(&raw mut version))?;
            call!(api, cuDeviceGetCount(&raw mut count))?;
            Arc::new(api)
        };
        let gpus = (0..count).map(|ordinal| Gpu::new(&api, ordinal)).collect::<Result<_, _>>()?;
        Ok(Self { api, version: version.cast_unsigned(), gpus })
    }

    /// The latest CUDA that it supports, as major and minor numbers.
    pub fn version(&self) -> (u32, u32) {
        (self.version / 1000, self.version % 1000 / 10)
    }

    /// The GPUs, by their ordinals.
    pub fn gpus(&self) -> &[Gpu] {
        &self.gpus
    }

    /// A context that you made. Most programs want [`Gpu::primary_context`].
    ///
    /// # Errors
    ///
    /// If the driver refuses.
    ///
    /// # Safety
    ///
    /// `context` is a `CUcontext` of this driver, which outlives the result and its modules.
    pub unsafe fn context(&self, context: *mut c_void) -> Result<Context, PlatformError> {
        // SAFETY: the caller vouches for it.
        unsafe { Context::borrowed(self, context.cast()) }
    }
}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Driver").field(&self.version()).field(&self.gpus).finish()
    }
}

/// One of NVIDIA's GPUs.
#[derive(Clone)]
pub struct Gpu {
    api: Arc<Api>,
    device: CUdevice,
    name: String,
    compute_capability: (u32, u32),
    width: u32,
    resident_waves: u32,
}

impl Gpu {
    fn new(api: &Arc<Api>, ordinal: i32) -> Result<Self, PlatformError> {
        let (mut device, mut name) = (0, [0; 256]);
        // SAFETY: the driver checks the ordinal, and writes no more of a name than it is told to.
        unsafe {
            call!(api, cuDeviceGet(&raw mut device, ordinal))?;
            call!(api, cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device))?;
        }
        let about = |attribute| {
            let mut value = 0;
            // SAFETY: every attribute is an `int`.
            unsafe { call!(api, cuDeviceGetAttribute(&raw mut value, attribute, device)) }
                .map(|()| value.cast_unsigned())
        };
        let width = about(CU_DEVICE_ATTRIBUTE_WARP_SIZE)?;
        let resident_threads = about(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?
            .saturating_mul(about(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?);
        Ok(Self {
            api: api.clone(),
            device,
            name: text_in(&name),
            compute_capability: (
                about(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                about(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            width,
            resident_waves: resident_threads.checked_div(width).unwrap_or(0),
        })
    }

    /// The product's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its architecture: `(9, 0)` is `sm_90`.
    pub fn compute_capability(&self) -> (u32, u32) {
        self.compute_capability
    }

    /// How many warps it can hold at once.
    pub fn resident_waves(&self) -> u32 {
        self.resident_waves
    }

    /// The context that the CUDA runtime and most libraries use. It is created if need be.
    ///
    /// # Errors
    ///
    /// If the driver refuses.
    pub fn primary_context(&self) -> Result<Context, PlatformError> {
        Context::primary(self)
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Gpu").field(&self.name).finish()
    }
}
