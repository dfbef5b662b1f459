//! Bootstrap names, shared by the executor that publishes them and the controller that calls them.
//!
//! Where a name is a pair, the first is LLVM 22's and the second was added by LLVM 23.

#![allow(missing_docs, reason = "each constant is named for its function")]

pub use crate::connection::services::{DISPATCH_CONTEXT, DISPATCH_FUNCTION};

/// A function that LLVM's development line calls by another name.
#[derive(Clone, Copy, Debug)]
pub struct Renamed {
    /// The name in LLVM 19 to 23.
    pub released: &'static str,
    /// The name in the development line. It is provisional, since that line still moves.
    pub development: &'static str,
}

macro_rules! memory_manager {
    ($old:literal) => {
        concat!("__llvm_orc_SimpleExecutorMemoryManager_", $old, "_wrapper")
    };
    ($old:literal, $new:literal) => {
        [memory_manager!($old), concat!("orc_rt_ci_sps_SimpleNativeMemoryMap_", $new)]
    };
}

pub const MEMORY_INSTANCE: [&str; 2] =
    ["__llvm_orc_SimpleExecutorMemoryManager_Instance", "orc_rt_ci_SimpleNativeMemoryMap_Instance"];
/// The development line only, so provisional. It is called in preference to reading the instance.
pub const CREATE_MEMORY_MANAGER: &str = "orc_rt_ci_sps_SimpleNativeMemoryMap_create";
pub const RESERVE: [&str; 2] = memory_manager!("reserve", "reserve");
pub const INITIALIZE: [&str; 2] = memory_manager!("initialize", "initialize");
pub const DEINITIALIZE: [&str; 2] = memory_manager!("deinitialize", "deinitializeMultiple");
pub const RELEASE: [&str; 2] = memory_manager!("release", "releaseMultiple");
/// LLVM 19 to 21.
pub const FINALIZE: &str = memory_manager!("finalize");
/// LLVM 19 to 21.
pub const DEALLOCATE: &str = memory_manager!("deallocate");

pub const DYLIB_INSTANCE: [&str; 2] =
    ["__llvm_orc_SimpleExecutorDylibManager_Instance", "orc_rt_ci_NativeDylibManager_Instance"];
/// As [`CREATE_MEMORY_MANAGER`].
pub const CREATE_DYLIB_MANAGER: &str = "orc_rt_ci_sps_NativeDylibManager_create";
pub const OPEN: [&str; 2] =
    ["__llvm_orc_SimpleExecutorDylibManager_open_wrapper", "orc_rt_ci_sps_NativeDylibManager_load"];
pub const RESOLVE: [&str; 2] = [
    "__llvm_orc_SimpleExecutorDylibManager_resolve_wrapper",
    "orc_rt_ci_sps_NativeDylibManager_lookup",
];
/// LLVM 19 to 21.
pub const LOOKUP: &str = "__llvm_orc_SimpleExecutorDylibManager_lookup_wrapper";

/// LLVM 21's name, that of 19 and 20, and the development line's, which is provisional.
pub const REGISTER_UNWIND_TABLE: &[&str] = &[
    "llvm_orc_registerEHFrameAllocAction",
    "llvm_orc_registerEHFrameSectionWrapper",
    "orc_rt_ci_aa_sps_DWARFEHFrameRegistrar_registerSection",
];
pub const DEREGISTER_UNWIND_TABLE: &[&str] = &[
    "llvm_orc_deregisterEHFrameAllocAction",
    "llvm_orc_deregisterEHFrameSectionWrapper",
    "orc_rt_ci_aa_sps_DWARFEHFrameRegistrar_deregisterSection",
];

/// LLVM 22's name, and the development line's, which is provisional.
pub const REGISTER_DEBUG_OBJECT: &[&str] =
    &["llvm_orc_registerJITLoaderGDBAllocAction", "orc_rt_ci_aa_sps_GDBJITRegistrar_register"];
/// The development line only, so provisional.
pub const DEREGISTER_DEBUG_OBJECT: &[&str] = &["orc_rt_ci_aa_sps_GDBJITRegistrar_deregister"];
/// LLVM 19 to 21 look this up among the executor's exports, and not in its Setup.
pub const EXPORTED_DEBUG_REGISTRAR: &str = "llvm_orc_registerJITLoaderGDBWrapper";

macro_rules! renamed {
    ($old:literal) => {
        renamed!($old, $old)
    };
    ($old:literal, $new:literal) => {
        Renamed {
            released: concat!("__llvm_orc_bootstrap_", $old, "_wrapper"),
            development: concat!("orc_rt_ci_sps_", $new),
        }
    };
}

pub const WRITE_UINT8S: Renamed = renamed!("mem_write_uint8s");
pub const WRITE_UINT16S: Renamed = renamed!("mem_write_uint16s");
pub const WRITE_UINT32S: Renamed = renamed!("mem_write_uint32s");
pub const WRITE_UINT64S: Renamed = renamed!("mem_write_uint64s");
pub const WRITE_POINTERS: Renamed = renamed!("mem_write_pointers");
pub const WRITE_BUFFERS: Renamed = renamed!("mem_write_buffers");
pub const READ_UINT8S: Renamed = renamed!("mem_read_uint8s");
pub const READ_UINT16S: Renamed = renamed!("mem_read_uint16s");
pub const READ_UINT32S: Renamed = renamed!("mem_read_uint32s");
pub const READ_UINT64S: Renamed = renamed!("mem_read_uint64s");
pub const READ_POINTERS: Renamed = renamed!("mem_read_pointers");
pub const READ_BUFFERS: Renamed = renamed!("mem_read_buffers");
pub const READ_STRINGS: Renamed = renamed!("mem_read_strings");

pub const RUN_AS_MAIN: Renamed = renamed!("run_as_main", "call_main");
pub const RUN_AS_VOID_FUNCTION: Renamed = renamed!("run_as_void_function", "call_int32_void");
pub const RUN_AS_INT_FUNCTION: Renamed = renamed!("run_as_int_function", "call_int32_int32");
/// The development line only, so provisional.
pub const CALL_VOID_VOID: &str = "orc_rt_ci_sps_call_void_void";
