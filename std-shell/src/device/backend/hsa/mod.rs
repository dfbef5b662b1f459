//! AMD's GPUs, through the HSA runtime (ROCr). This has never run on a GPU.
//!
//! You load executables and launch kernels as usual. jitport only serves their calls.
//!
//! ```no_run
//! use jitport::device::{Options, Server, hsa};
//!
//! # let (my_agent, my_executable) = (0, 0);
//! let runtime = hsa::Runtime::load()?;
//! let gpu = runtime.gpus().iter().find(|gpu| gpu.agent() == my_agent).ok_or("no such GPU")?;
//! let server = Server::new(Options::new());
//! // SAFETY: the executable is destroyed only after the server has stopped.
//! server.attach(unsafe { gpu.executable(my_executable) })?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! An image gets a port for each wave of each compute unit, in the host's fine-grained pool. Its
//! kernels' descriptors give the number of lanes. An executable is refused if it is not frozen, or
//! if its kernels differ in width, since they would share one buffer. `malloc` uses the GPU's
//! coarse-grained pool, or the host's if it has none.
//!
//! An idle server sleeps on a signal. It polls for code from LLVM 22 or earlier, or with
//! `HSA_ENABLE_INTERRUPT=0`. The process must be 64-bit, and the runtime's library is never closed.

#![allow(unsafe_code, reason = "calls the HSA runtime")]

mod abi;
mod gpu;
mod heap;
mod session;
mod signal;

use std::env;
use std::path::Path;
use std::sync::Arc;

use abi::{HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED, HSA_DEVICE_TYPE_CPU, HSA_DEVICE_TYPE_GPU};
pub use gpu::{Executable, Gpu};
use session::{Session, unusable};
use signal::HsaSignal;

use super::LoadError;
use super::library::{Library, call, constants, functions};

const PRODUCT: &str = "AMD's HSA runtime";
const LIBRARY: &str = "libhsa-runtime64.so.1";

/// The HSA runtime's GPUs, which share one doorbell.
///
/// The runtime counts its users, so this works beside your own `hsa_init` and `hsa_shut_down`.
#[derive(Clone, Debug)]
pub struct Runtime {
    gpus: Vec<Gpu>,
}

impl Runtime {
    /// Starts `libhsa-runtime64.so.1`: the one that the process has or the system's loader finds,
    /// or else the one under `$ROCM_PATH` or `/opt/rocm`.
    ///
    /// # Errors
    ///
    /// If the library is absent, lacks a function or will not start.
    pub fn load() -> Result<Self, LoadError> {
        let rocm = env::var_os("ROCM_PATH").filter(|path| Path::new(path).is_absolute());
        let in_rocm = Path::new(&rocm.unwrap_or("/opt/rocm".into())).join("lib").join(LIBRARY);
        // SAFETY: a library of this name is the HSA runtime.
        unsafe {
            match Self::load_from(LIBRARY) {
                Err(LoadError::Library { .. }) if in_rocm.exists() => Self::load_from(in_rocm),
                outcome => outcome,
            }
        }
    }

    /// Starts the runtime at `path`.
    ///
    /// # Errors
    ///
    /// As for [`load`](Self::load).
    ///
    /// # Safety
    ///
    /// The file, if it is a library that has the runtime's functions, is an HSA runtime. Any
    /// library's initializers run.
    pub unsafe fn load_from(path: impl AsRef<Path>) -> Result<Self, LoadError> {
        // SAFETY: the caller vouches for the library.
        let session = Arc::new(unsafe { Session::start(&Library::open(PRODUCT, path.as_ref())?) }?);
        let agents = session.agents(HSA_DEVICE_TYPE_GPU)?;
        if agents.is_empty() {
            return Ok(Self { gpus: Vec::new() });
        }
        // A CPU may have no memory of its own.
        let host_pool = session.agents(HSA_DEVICE_TYPE_CPU)?.into_iter().find_map(|cpu| {
            // SAFETY: the agent is the session's.
            unsafe { session.pool(cpu, HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED) }.transpose()
        });
        let host_pool = host_pool.unwrap_or(Err(unusable(
            "hsa_amd_agent_iterate_memory_pools",
            "the host has no fine-grained memory",
        )))?;
        let signal = Arc::new(HsaSignal::new(session.clone())?);
        // SAFETY: the agents and the pool are the session's.
        let open = |agent| unsafe { Gpu::open(&session, agent, host_pool, signal.clone()) };
        Ok(Self { gpus: agents.into_iter().map(open).collect::<Result<_, _>>()? })
    }

    /// The GPUs, in the runtime's order.
    pub fn gpus(&self) -> &[Gpu] {
        &self.gpus
    }
}
