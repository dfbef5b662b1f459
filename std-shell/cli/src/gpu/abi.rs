//! What a program that launches kernels needs of `cuda.h`, beyond what jitport's back end does.
//!
//! The tests compile this file too, and check each declaration against that header.

#![allow(non_camel_case_types, non_snake_case, reason = "the header's names")]

use std::ffi::{c_char, c_void};

use super::{constants, functions};

pub(super) enum CUctx_st {}
pub(super) enum CUfunc_st {}
pub(super) enum CUmod_st {}
pub(super) enum CUstream_st {}

constants! {
    CUDA_SUCCESS: u32 = 0;
    CUDA_ERROR_NOT_READY: u32 = 600;
}

functions! {
    fn cuGetErrorName(status: u32, name: *mut *const c_char) -> u32;
    fn cuCtxPushCurrent_v2(context: *mut CUctx_st) -> u32;
    fn cuCtxPopCurrent_v2(context: *mut *mut CUctx_st) -> u32;
    fn cuModuleLoadData(module: *mut *mut CUmod_st, image: *const c_void) -> u32;
    fn cuModuleUnload(module: *mut CUmod_st) -> u32;
    fn cuModuleGetFunction(
        function: *mut *mut CUfunc_st,
        module: *mut CUmod_st,
        name: *const c_char,
    ) -> u32;
    fn cuLaunchKernel(
        function: *mut CUfunc_st,
        blocks_x: u32,
        blocks_y: u32,
        blocks_z: u32,
        threads_x: u32,
        threads_y: u32,
        threads_z: u32,
        shared_bytes: u32,
        stream: *mut CUstream_st,
        arguments: *mut *mut c_void,
        extra: *mut *mut c_void,
    ) -> u32;
    fn cuStreamQuery(stream: *mut CUstream_st) -> u32;
    fn cuMemcpyDtoH_v2(to: *mut c_void, from: u64, len: usize) -> u32;
}
