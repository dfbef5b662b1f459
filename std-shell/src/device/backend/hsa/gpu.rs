//! A GPU agent as a [`Device`], and its executables as [`Image`]s.

use std::ffi::CStr;
use std::fmt;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use jitport_core::platform::{Addr, Device, Image, PlatformError, SharedMemory, Signal, Span};

use super::abi::*;
use super::call;
use super::heap::{Heap, Pool};
use super::session::{Session, checked, info, unusable};
use super::signal::HsaSignal;
use crate::device::backend::library::text_in;

/// The offset of `kernel_code_properties` in a kernel descriptor, and its bit for waves of 32 lanes.
/// GPUs that have only waves of 64 leave the bit clear.
const CODE_PROPERTIES: u64 = 56;
const ENABLE_WAVEFRONT_SIZE32: u16 = 1 << 10;

/// One of AMD's GPUs. Clones are the same device, and each keeps the runtime up.
#[derive(Clone)]
pub struct Gpu(Arc<Agent>);

struct Agent {
    name: String,
    width: u32,
    resident_waves: u32,
    signal: Arc<HsaSignal>,
    shared: Memory,
    heap: Heap<Memory>,
}

impl Gpu {
    /// # Safety
    ///
    /// `agent` is a GPU of `session`, and `host_pool` one of its fine-grained pools.
    pub(super) unsafe fn open(
        session: &Arc<Session>,
        agent: hsa_agent_t,
        host_pool: hsa_amd_memory_pool_t,
        signal: Arc<HsaSignal>,
    ) -> Result<Self, PlatformError> {
        let api = &session.api;
        let mut name = [0; 64];
        let into = name.as_mut_ptr().cast();
        // SAFETY: the caller vouches for the agent, and a name has 64 bytes.
        unsafe { call!(api, hsa_agent_get_info(agent, HSA_AGENT_INFO_NAME, into)) }?;
        // SAFETY: likewise, and the three attributes below have 32 bits.
        let about = |what| unsafe { info!(api, hsa_agent_get_info(agent, what) as u32) };
        let width = about(HSA_AGENT_INFO_WAVEFRONT_SIZE)?;
        let resident_waves = about(HSA_AMD_AGENT_INFO_COMPUTE_UNIT_COUNT)?
            .saturating_mul(about(HSA_AMD_AGENT_INFO_MAX_WAVES_PER_CU)?);
        // SAFETY: the caller vouches for the agent.
        let own_pool =
            unsafe { session.pool(agent, HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED) }?;
        let memory = |pool| Memory { session: session.clone(), agent, pool };
        Ok(Self(Arc::new(Agent {
            name: text_in(&name),
            width,
            resident_waves,
            signal,
            shared: memory(host_pool),
            // An integrated GPU may have no memory of its own.
            heap: Heap::new(memory(own_pool.unwrap_or(host_pool))),
        })))
    }

    /// Its architecture, such as `gfx90a`.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The handle of its `hsa_agent_t`, by which to tell it among the agents that you know.
    pub fn agent(&self) -> u64 {
        self.0.shared.agent.handle
    }

    /// What a frozen executable has loaded for this GPU, ready to attach to a server.
    ///
    /// # Safety
    ///
    /// `handle` is that of an `hsa_executable_t` of this runtime, which outlives the result. Its
    /// kernels run only while the result is attached.
    pub unsafe fn executable(&self, handle: u64) -> Executable {
        Executable { gpu: self.clone(), executable: hsa_executable_t { handle } }
    }

    fn api(&self) -> &Api {
        &self.0.shared.session.api
    }
}

// SAFETY: fine-grained host memory is coherent, has one address for the host and the agents that
// are allowed in, and comes in whole pages.
unsafe impl Device for Gpu {
    fn width(&self) -> u32 {
        self.0.width
    }

    fn resident_waves(&self) -> u32 {
        self.0.resident_waves
    }

    fn allocate_shared(&self, len: usize) -> Result<SharedMemory, PlatformError> {
        let start = Addr::new(self.0.shared.allocate(len)?);
        let host = NonNull::new(start.as_ptr())
            .ok_or(unusable("hsa_amd_memory_pool_allocate", "it gave a null pointer"))?;
        Ok(SharedMemory::new(host, start, len))
    }

    unsafe fn free_shared(&self, memory: SharedMemory) {
        // SAFETY: the caller vouches that it came from `allocate_shared`.
        _ = unsafe { self.0.shared.free(memory.address().get()) };
    }

    fn signal(&self) -> Option<&dyn Signal> {
        Some(&*self.0.signal)
    }

    fn allocate(&self, len: u64) -> Result<Addr, PlatformError> {
        self.0.heap.allocate(len)
    }

    fn free(&self, address: Addr) -> Result<(), PlatformError> {
        self.0.heap.free(address)
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Gpu").field(&self.name()).finish()
    }
}

/// A pool, as one agent uses it.
struct Memory {
    session: Arc<Session>,
    agent: hsa_agent_t,
    pool: hsa_amd_memory_pool_t,
}

impl Pool for Memory {
    fn allocate(&self, len: usize) -> Result<u64, PlatformError> {
        let (api, mut start) = (&self.session.api, ptr::null_mut());
        // SAFETY: the pool and the agent are the session's, and what is freed was just allocated.
        unsafe {
            call!(api, hsa_amd_memory_pool_allocate(self.pool, len, 0, &raw mut start))?;
            call!(api, hsa_amd_agents_allow_access(1, &raw const self.agent, ptr::null(), start))
                .inspect_err(|_| _ = (api.hsa_amd_memory_pool_free)(start))?;
        }
        Ok(Addr::from_ptr(start).get())
    }

    unsafe fn free(&self, start: u64) -> Result<(), PlatformError> {
        // SAFETY: the caller vouches for it.
        unsafe { call!(self.session.api, hsa_amd_memory_pool_free(Addr::new(start).as_ptr())) }
    }
}

/// An executable on one GPU. Made by [`Gpu::executable`]; dropping it destroys nothing.
#[derive(Debug)]
pub struct Executable {
    gpu: Gpu,
    executable: hsa_executable_t,
}

impl Executable {
    /// Until then a kernel has no address, and freezing would overwrite the client that we install.
    fn check_frozen(&self) -> Result<(), PlatformError> {
        let (api, what) = (self.gpu.api(), HSA_EXECUTABLE_INFO_STATE);
        // SAFETY: whoever made `self` vouched for the executable, and a state has 32 bits.
        match unsafe { info!(api, hsa_executable_get_info(self.executable, what) as u32) }? {
            HSA_EXECUTABLE_STATE_FROZEN => Ok(()),
            _ => Err(unusable("hsa_executable_get_info", "the executable is not frozen")),
        }
    }
}

// SAFETY: `find` gives only variables, with the runtime's own address and size for them.
unsafe impl Image for Executable {
    fn device(&self) -> &dyn Device {
        &self.gpu
    }

    /// RDNA runs waves of either width, whatever its agent says, so this asks the kernels.
    fn wave_width(&self) -> Result<u32, PlatformError> {
        self.check_frozen()?;
        let (Memory { session, agent, .. }, mut common) = (&self.gpu.0.shared, None);
        // SAFETY: whoever made `self` vouched for the executable.
        for descriptor in unsafe { session.kernels(self.executable, *agent) }? {
            let mut properties = [0; 2];
            // SAFETY: a kernel's descriptor has that field.
            unsafe { self.read(Addr::new(descriptor + CODE_PROPERTIES), &mut properties) }?;
            let is_narrow = u16::from_le_bytes(properties) & ENABLE_WAVEFRONT_SIZE32 != 0;
            let width = if is_narrow { 32 } else { 64 };
            if *common.get_or_insert(width) != width {
                let reason = "some kernels have waves of 32 lanes and some of 64";
                return Err(unusable("hsa_executable_iterate_agent_symbols", reason));
            }
        }
        Ok(common.unwrap_or(self.gpu.width()))
    }

    fn find(&self, name: &CStr) -> Result<Option<Span>, PlatformError> {
        self.check_frozen()?;
        let Self { gpu, executable } = self;
        let (api, agent, mut symbol) = (gpu.api(), &gpu.0.shared.agent, Default::default());
        // SAFETY: whoever made `self` vouched for the executable, and the symbol is one of its own.
        // Each attribute has the type that it is read as.
        let (address, len) = unsafe {
            let look_up = api.hsa_executable_get_symbol_by_name;
            match look_up(*executable, name.as_ptr(), agent, &raw mut symbol) {
                HSA_STATUS_ERROR_INVALID_SYMBOL_NAME => return Ok(None),
                status => checked("hsa_executable_get_symbol_by_name", status)?,
            }
            let about = |what| info!(api, hsa_executable_symbol_get_info(symbol, what) as u32);
            if about(HSA_EXECUTABLE_SYMBOL_INFO_TYPE)? != HSA_SYMBOL_KIND_VARIABLE {
                return Ok(None);
            }
            let what = HSA_EXECUTABLE_SYMBOL_INFO_VARIABLE_ADDRESS;
            let address = info!(api, hsa_executable_symbol_get_info(symbol, what) as u64)?;
            (address, about(HSA_EXECUTABLE_SYMBOL_INFO_VARIABLE_SIZE)?)
        };
        let span = Span::new(Addr::new(address), len as usize);
        span.map(Some).ok_or(unusable("hsa_executable_symbol_get_info", "the symbol wraps around"))
    }

    unsafe fn read(&self, at: Addr, bytes: &mut [u8]) -> Result<bool, PlatformError> {
        let (to, from) = (bytes.as_mut_ptr().cast(), at.as_ptr());
        // SAFETY: the caller vouches for the source.
        unsafe { call!(self.gpu.api(), hsa_memory_copy(to, from, bytes.len())) }.map(|()| true)
    }

    unsafe fn write(&self, at: Addr, bytes: &[u8]) -> Result<(), PlatformError> {
        let (to, from) = (at.as_ptr(), bytes.as_ptr().cast());
        // SAFETY: the caller vouches for the destination.
        unsafe { call!(self.gpu.api(), hsa_memory_copy(to, from, bytes.len())) }
    }
}
