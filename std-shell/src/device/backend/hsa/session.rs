//! A reference to the initialized HSA runtime, and queries for its agents and memory pools.

use std::ffi::c_void;
use std::ptr;

use jitport_core::platform::PlatformError;

use super::abi::*;
use super::{Library, LoadError, call};

/// Turns the status of the function `call` into a result.
pub(super) fn checked(call: &'static str, status: hsa_status_t) -> Result<(), PlatformError> {
    let no_room = |reason| Err(PlatformError::out_of_memory(call, status.cast_signed(), reason));
    let reason = match status {
        HSA_STATUS_SUCCESS => return Ok(()),
        HSA_STATUS_ERROR_OUT_OF_RESOURCES if call == "hsa_init" => {
            "AMD's kernel driver is absent, or this user may not open /dev/kfd"
        }
        HSA_STATUS_ERROR_OUT_OF_RESOURCES => return no_room("out of memory or other resources"),
        HSA_STATUS_ERROR_INVALID_ALLOCATION => return no_room("more than the memory pool allows"),
        HSA_STATUS_ERROR_INVALID_ARGUMENT => "invalid argument",
        HSA_STATUS_ERROR_INVALID_AGENT => "no such agent",
        HSA_STATUS_ERROR_INVALID_MEMORY_POOL => "no such memory pool",
        HSA_STATUS_ERROR_INVALID_SIGNAL => "no such signal",
        HSA_STATUS_ERROR_INVALID_EXECUTABLE => "no such executable",
        HSA_STATUS_ERROR_INVALID_EXECUTABLE_SYMBOL => "no such symbol",
        HSA_STATUS_ERROR_NOT_INITIALIZED => "the runtime has been shut down",
        HSA_STATUS_ERROR_REFCOUNT_OVERFLOW => "the runtime has been started too often",
        _ => "refused by the HSA runtime",
    };
    Err(PlatformError::new(call, status.cast_signed(), reason))
}

/// The function `call` succeeded, with an answer that we cannot use.
pub(super) const fn unusable(call: &'static str, reason: &'static str) -> PlatformError {
    PlatformError::new(call, HSA_STATUS_ERROR.cast_signed(), reason)
}

/// Calls one of the `get_info` functions, for an attribute whose value is a `$type`.
macro_rules! info {
    ($api:expr, $name:ident($($argument:expr),*) as $type:ty) => {{
        let mut value = <$type>::default();
        call!($api, $name($($argument,)* (&raw mut value).cast())).map(|()| value)
    }};
}

pub(super) use info;

/// One `hsa_init`, which is undone on drop. The runtime counts these, and stays up until the last.
pub(super) struct Session {
    pub(super) api: Api,
}

impl Session {
    /// # Safety
    ///
    /// `library` is an HSA runtime.
    pub(super) unsafe fn start(library: &Library) -> Result<Self, LoadError> {
        // SAFETY: the caller vouches for the library.
        let api = unsafe { Api::bind(library) }?;
        // SAFETY: it takes nothing, and counts its callers.
        unsafe { call!(api, hsa_init()) }?;
        Ok(Self { api })
    }

    /// The agents whose device type is `kind`, in the runtime's order.
    pub(super) fn agents(&self, kind: u32) -> Result<Vec<hsa_agent_t>, PlatformError> {
        let mut agents = Vec::<hsa_agent_t>::new();
        // SAFETY: `collect` is given a vector of what it is called with.
        unsafe { call!(self.api, hsa_iterate_agents(collect, (&raw mut agents).cast())) }?;
        let mut of_kind = Vec::new();
        for agent in agents {
            // SAFETY: the agent is the runtime's, and a device type has 32 bits.
            let its_kind = unsafe {
                info!(self.api, hsa_agent_get_info(agent, HSA_AGENT_INFO_DEVICE) as u32)
            }?;
            of_kind.extend((its_kind == kind).then_some(agent));
        }
        Ok(of_kind)
    }

    /// The first of an agent's pools of global memory that allocates, and has the flag `grain`.
    ///
    /// # Safety
    ///
    /// `agent` is one of [`agents`](Self::agents).
    pub(super) unsafe fn pool(
        &self,
        agent: hsa_agent_t,
        grain: u32,
    ) -> Result<Option<hsa_amd_memory_pool_t>, PlatformError> {
        let mut pools = Vec::<hsa_amd_memory_pool_t>::new();
        let data = (&raw mut pools).cast();
        // SAFETY: the caller vouches for the agent, and `collect` is given the right vector.
        unsafe { call!(self.api, hsa_amd_agent_iterate_memory_pools(agent, collect, data)) }?;
        for pool in pools {
            // SAFETY: the pool is the runtime's. A segment and flags have 32 bits, and a C `bool`
            // leaves the other bytes zero.
            let about = |attribute| unsafe {
                info!(self.api, hsa_amd_memory_pool_get_info(pool, attribute) as u32)
            };
            if about(HSA_AMD_MEMORY_POOL_INFO_SEGMENT)? == HSA_AMD_SEGMENT_GLOBAL
                && about(HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS)? & grain != 0
                && about(HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALLOWED)? != 0
            {
                return Ok(Some(pool));
            }
        }
        Ok(None)
    }

    /// The address of the descriptor of each kernel that `executable` has for `agent`.
    ///
    /// # Safety
    ///
    /// Both are the runtime's.
    pub(super) unsafe fn kernels(
        &self,
        executable: hsa_executable_t,
        agent: hsa_agent_t,
    ) -> Result<Vec<u64>, PlatformError> {
        let (api, mut symbols, mut kernels) = (&self.api, Vec::new(), Vec::new());
        let data = ptr::from_mut::<Vec<hsa_executable_symbol_t>>(&mut symbols).cast();
        // SAFETY: the caller vouches for the handles, and `collect_symbol` is given the right
        // vector. Each attribute has the type that it is read as.
        unsafe {
            call!(
                api,
                hsa_executable_iterate_agent_symbols(executable, agent, collect_symbol, data)
            )?;
            for symbol in symbols {
                let (kind, object) =
                    (HSA_EXECUTABLE_SYMBOL_INFO_TYPE, HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_OBJECT);
                let kind = info!(api, hsa_executable_symbol_get_info(symbol, kind) as u32)?;
                if kind == HSA_SYMBOL_KIND_KERNEL {
                    kernels
                        .push(info!(api, hsa_executable_symbol_get_info(symbol, object) as u64)?);
                }
            }
        }
        Ok(kernels)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // SAFETY: this gives up the count that `start` took. All that we made holds the session.
        _ = unsafe { call!(self.api, hsa_shut_down()) };
    }
}

/// # Safety
///
/// `items` points to a `Vec<T>` that nothing else is using.
unsafe extern "C" fn collect<T>(item: T, items: *mut c_void) -> hsa_status_t {
    // SAFETY: the caller vouches for it.
    unsafe { &mut *items.cast::<Vec<T>>() }.push(item);
    HSA_STATUS_SUCCESS
}

/// # Safety
///
/// As for [`collect`].
unsafe extern "C" fn collect_symbol(
    _: hsa_executable_t,
    _: hsa_agent_t,
    symbol: hsa_executable_symbol_t,
    symbols: *mut c_void,
) -> hsa_status_t {
    // SAFETY: the caller's promise.
    unsafe { collect(symbol, symbols) }
}
