//! What we use of `hsa.h`, `hsa_ext_amd.h` and `amd_hsa_signal.h`, under their names.
//!
//! The tests compile this file too, and check each line of it against those headers.

#![allow(non_camel_case_types, reason = "the headers' names")]

use std::ffi::{c_char, c_void};
use std::sync::atomic::AtomicI64;

use super::{constants, functions};

pub(super) type hsa_status_t = u32;

/// What an iteration calls with each item.
pub(super) type Visitor<T> = unsafe extern "C" fn(T, *mut c_void) -> hsa_status_t;

/// What the iteration of an agent's symbols calls with each.
pub(super) type SymbolVisitor = unsafe extern "C" fn(
    hsa_executable_t,
    hsa_agent_t,
    hsa_executable_symbol_t,
    *mut c_void,
) -> hsa_status_t;

macro_rules! handles {
    ($($name:ident),*) => {$(
        #[derive(Clone, Copy, Debug, Default)]
        #[repr(C)]
        pub(super) struct $name {
            pub(super) handle: u64,
        }
    )*};
}

handles!(
    hsa_agent_t,
    hsa_amd_memory_pool_t,
    hsa_executable_symbol_t,
    hsa_executable_t,
    hsa_signal_t
);

/// The start of the record whose address is a signal's handle.
#[repr(C, align(64))]
pub(super) struct amd_signal_t {
    pub(super) kind: i64,
    pub(super) value: AtomicI64,
    pub(super) event_mailbox_ptr: u64,
    pub(super) event_id: u32,
}

constants! {
    HSA_STATUS_SUCCESS: hsa_status_t = 0;
    HSA_STATUS_ERROR_INVALID_MEMORY_POOL: hsa_status_t = 40;
    HSA_STATUS_ERROR: hsa_status_t = 0x1000;
    HSA_STATUS_ERROR_INVALID_ARGUMENT: hsa_status_t = 0x1001;
    HSA_STATUS_ERROR_INVALID_ALLOCATION: hsa_status_t = 0x1003;
    HSA_STATUS_ERROR_INVALID_AGENT: hsa_status_t = 0x1004;
    HSA_STATUS_ERROR_INVALID_SIGNAL: hsa_status_t = 0x1006;
    HSA_STATUS_ERROR_OUT_OF_RESOURCES: hsa_status_t = 0x1008;
    HSA_STATUS_ERROR_NOT_INITIALIZED: hsa_status_t = 0x100B;
    HSA_STATUS_ERROR_REFCOUNT_OVERFLOW: hsa_status_t = 0x100C;
    HSA_STATUS_ERROR_INVALID_EXECUTABLE: hsa_status_t = 0x1011;
    HSA_STATUS_ERROR_INVALID_SYMBOL_NAME: hsa_status_t = 0x1013;
    HSA_STATUS_ERROR_INVALID_EXECUTABLE_SYMBOL: hsa_status_t = 0x1019;

    HSA_SYSTEM_INFO_TIMESTAMP_FREQUENCY: u32 = 3;

    HSA_AGENT_INFO_NAME: u32 = 0;
    HSA_AGENT_INFO_WAVEFRONT_SIZE: u32 = 6;
    HSA_AGENT_INFO_DEVICE: u32 = 17;
    HSA_AMD_AGENT_INFO_COMPUTE_UNIT_COUNT: u32 = 0xA002;
    HSA_AMD_AGENT_INFO_MAX_WAVES_PER_CU: u32 = 0xA00A;
    HSA_DEVICE_TYPE_CPU: u32 = 0;
    HSA_DEVICE_TYPE_GPU: u32 = 1;

    HSA_AMD_MEMORY_POOL_INFO_SEGMENT: u32 = 0;
    HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS: u32 = 1;
    HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALLOWED: u32 = 5;
    HSA_AMD_SEGMENT_GLOBAL: u32 = 0;
    HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED: u32 = 2;
    HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED: u32 = 4;

    HSA_EXECUTABLE_INFO_STATE: u32 = 2;
    HSA_EXECUTABLE_STATE_FROZEN: u32 = 1;
    HSA_EXECUTABLE_SYMBOL_INFO_TYPE: u32 = 0;
    HSA_EXECUTABLE_SYMBOL_INFO_VARIABLE_SIZE: u32 = 9;
    HSA_EXECUTABLE_SYMBOL_INFO_VARIABLE_ADDRESS: u32 = 21;
    HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_OBJECT: u32 = 22;
    HSA_SYMBOL_KIND_VARIABLE: u32 = 0;
    HSA_SYMBOL_KIND_KERNEL: u32 = 1;

    HSA_SIGNAL_CONDITION_NE: u32 = 1;
    HSA_WAIT_STATE_BLOCKED: u32 = 0;
    AMD_SIGNAL_KIND_USER: i64 = 1;
}

functions! {
    fn hsa_init() -> hsa_status_t;
    fn hsa_shut_down() -> hsa_status_t;
    fn hsa_system_get_info(attribute: u32, value: *mut c_void) -> hsa_status_t;

    fn hsa_iterate_agents(visit: Visitor<hsa_agent_t>, data: *mut c_void) -> hsa_status_t;
    fn hsa_agent_get_info(agent: hsa_agent_t, attribute: u32, value: *mut c_void) -> hsa_status_t;

    fn hsa_amd_agent_iterate_memory_pools(
        agent: hsa_agent_t,
        visit: Visitor<hsa_amd_memory_pool_t>,
        data: *mut c_void,
    ) -> hsa_status_t;
    fn hsa_amd_memory_pool_get_info(
        pool: hsa_amd_memory_pool_t,
        attribute: u32,
        value: *mut c_void,
    ) -> hsa_status_t;
    fn hsa_amd_memory_pool_allocate(
        pool: hsa_amd_memory_pool_t,
        len: usize,
        flags: u32,
        start: *mut *mut c_void,
    ) -> hsa_status_t;
    fn hsa_amd_agents_allow_access(
        count: u32,
        agents: *const hsa_agent_t,
        flags: *const u32,
        start: *const c_void,
    ) -> hsa_status_t;
    fn hsa_amd_memory_pool_free(start: *mut c_void) -> hsa_status_t;
    fn hsa_memory_copy(to: *mut c_void, from: *const c_void, len: usize) -> hsa_status_t;

    fn hsa_executable_get_info(
        executable: hsa_executable_t,
        attribute: u32,
        value: *mut c_void,
    ) -> hsa_status_t;
    fn hsa_executable_get_symbol_by_name(
        executable: hsa_executable_t,
        name: *const c_char,
        agent: *const hsa_agent_t,
        symbol: *mut hsa_executable_symbol_t,
    ) -> hsa_status_t;
    fn hsa_executable_iterate_agent_symbols(
        executable: hsa_executable_t,
        agent: hsa_agent_t,
        visit: SymbolVisitor,
        data: *mut c_void,
    ) -> hsa_status_t;
    fn hsa_executable_symbol_get_info(
        symbol: hsa_executable_symbol_t,
        attribute: u32,
        value: *mut c_void,
    ) -> hsa_status_t;

    fn hsa_amd_signal_create(
        value: i64,
        consumer_count: u32,
        consumers: *const hsa_agent_t,
        attributes: u64,
        signal: *mut hsa_signal_t,
    ) -> hsa_status_t;
    fn hsa_signal_destroy(signal: hsa_signal_t) -> hsa_status_t;
    fn hsa_signal_add_screlease(signal: hsa_signal_t, value: i64);
    fn hsa_signal_wait_scacquire(
        signal: hsa_signal_t,
        condition: u32,
        compared: i64,
        timeout_ticks: u64,
        wait_state: u32,
    ) -> i64;
}
