//! What we use of `cuda.h`, under its names.
//!
//! The tests compile this file too, and check each line of it against that header.

#![allow(non_camel_case_types, non_snake_case, reason = "the header's names")]

use std::ffi::{c_char, c_void};

use super::{constants, functions};

pub(super) enum CUctx_st {}
pub(super) enum CUmod_st {}
pub(super) enum CUstream_st {}

pub(super) type CUresult = u32;
pub(super) type CUdevice = i32;
pub(super) type CUdeviceptr = u64;
pub(super) type CUcontext = *mut CUctx_st;
pub(super) type CUmodule = *mut CUmod_st;
pub(super) type CUstream = *mut CUstream_st;

constants! {
    CUDA_SUCCESS: CUresult = 0;
    CUDA_ERROR_INVALID_VALUE: CUresult = 1;
    CUDA_ERROR_OUT_OF_MEMORY: CUresult = 2;
    CUDA_ERROR_DEINITIALIZED: CUresult = 4;
    CUDA_ERROR_STUB_LIBRARY: CUresult = 34;
    CUDA_ERROR_DEVICE_UNAVAILABLE: CUresult = 46;
    CUDA_ERROR_NO_DEVICE: CUresult = 100;
    CUDA_ERROR_INVALID_CONTEXT: CUresult = 201;
    CUDA_ERROR_INVALID_HANDLE: CUresult = 400;
    CUDA_ERROR_NOT_FOUND: CUresult = 500;
    CUDA_ERROR_ILLEGAL_ADDRESS: CUresult = 700;
    CUDA_ERROR_CONTEXT_IS_DESTROYED: CUresult = 709;
    CUDA_ERROR_LAUNCH_FAILED: CUresult = 719;
    CUDA_ERROR_SYSTEM_DRIVER_MISMATCH: CUresult = 803;
    CUDA_ERROR_UNKNOWN: CUresult = 999;

    CU_DEVICE_ATTRIBUTE_WARP_SIZE: u32 = 10;
    CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: u32 = 16;
    CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: u32 = 39;
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: u32 = 75;
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: u32 = 76;

    CU_MEMHOSTALLOC_DEVICEMAP: u32 = 2;
    CU_STREAM_NON_BLOCKING: u32 = 1;
}

functions! {
    fn cuInit(flags: u32) -> CUresult;
    fn cuDriverGetVersion(version: *mut i32) -> CUresult;

    fn cuDeviceGetCount(count: *mut i32) -> CUresult;
    fn cuDeviceGet(device: *mut CUdevice, ordinal: i32) -> CUresult;
    fn cuDeviceGetName(name: *mut c_char, capacity: i32, device: CUdevice) -> CUresult;
    fn cuDeviceGetAttribute(value: *mut i32, attribute: u32, device: CUdevice) -> CUresult;

    fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice) -> CUresult;
    fn cuDevicePrimaryCtxRelease_v2(device: CUdevice) -> CUresult;
    fn cuCtxPushCurrent_v2(context: CUcontext) -> CUresult;
    fn cuCtxPopCurrent_v2(context: *mut CUcontext) -> CUresult;
    fn cuCtxGetDevice(device: *mut CUdevice) -> CUresult;

    fn cuMemHostAlloc(start: *mut *mut c_void, len: usize, flags: u32) -> CUresult;
    fn cuMemHostGetDevicePointer_v2(
        address: *mut CUdeviceptr,
        start: *mut c_void,
        flags: u32,
    ) -> CUresult;
    fn cuMemFreeHost(start: *mut c_void) -> CUresult;
    fn cuMemAlloc_v2(start: *mut CUdeviceptr, len: usize) -> CUresult;
    fn cuMemFree_v2(start: CUdeviceptr) -> CUresult;

    fn cuModuleGetGlobal_v2(
        address: *mut CUdeviceptr,
        len: *mut usize,
        module: CUmodule,
        name: *const c_char,
    ) -> CUresult;

    fn cuStreamCreate(stream: *mut CUstream, flags: u32) -> CUresult;
    fn cuMemcpyHtoDAsync_v2(
        to: CUdeviceptr,
        from: *const c_void,
        len: usize,
        stream: CUstream,
    ) -> CUresult;
    fn cuMemcpyDtoHAsync_v2(
        to: *mut c_void,
        from: CUdeviceptr,
        len: usize,
        stream: CUstream,
    ) -> CUresult;
    fn cuStreamSynchronize(stream: CUstream) -> CUresult;
    fn cuStreamDestroy_v2(stream: CUstream) -> CUresult;
}
