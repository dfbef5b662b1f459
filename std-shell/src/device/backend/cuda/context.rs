//! A context as a [`Device`], and its modules as [`Image`]s.

use std::ffi::{CStr, c_void};
use std::fmt;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use jitport_core::platform::{Addr, Device, Image, PlatformError, SharedMemory, Span};

use super::abi::*;
use super::{Driver, Gpu, call, checked, unusable};
use crate::device::backend::heap::{Heap, Pool};

/// A GPU's address space. Clones are the same device.
///
/// It makes itself current for each call, and leaves the thread's own context as it was.
#[derive(Clone)]
pub struct Context(Arc<Heap<Handle>>);

struct Handle {
    gpu: Gpu,
    context: CUcontext,
    is_retained: bool,
}

// SAFETY: a context may be current on any number of threads.
unsafe impl Send for Handle {}
// SAFETY: the driver does its own locking.
unsafe impl Sync for Handle {}

impl Context {
    pub(super) fn primary(gpu: &Gpu) -> Result<Self, PlatformError> {
        let mut context = ptr::null_mut();
        // SAFETY: the device is the driver's.
        unsafe { call!(gpu.api, cuDevicePrimaryCtxRetain(&raw mut context, gpu.device)) }?;
        Ok(Self(Arc::new(Heap::new(Handle { gpu: gpu.clone(), context, is_retained: true }))))
    }

    /// # Safety
    ///
    /// `context` is the driver's, and outlives the result.
    pub(super) unsafe fn borrowed(
        driver: &Driver,
        context: CUcontext,
    ) -> Result<Self, PlatformError> {
        let mut device = 0;
        // SAFETY: the caller vouches for the context.
        unsafe { within(&driver.api, context, |api| call!(api, cuCtxGetDevice(&raw mut device))) }?;
        let gpu = driver.gpus.iter().find(|gpu| gpu.device == device).cloned();
        let gpu = gpu.ok_or(unusable("cuCtxGetDevice", "the driver does not list this GPU"))?;
        Ok(Self(Arc::new(Heap::new(Handle { gpu, context, is_retained: false }))))
    }

    /// The `CUcontext`, for your own calls of the driver.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.pool().context.cast()
    }

    /// A loaded module, ready to attach to a server.
    ///
    /// # Safety
    ///
    /// `module` is a `CUmodule` of this context, which outlives the result. Its kernels run only
    /// while the result is attached.
    pub unsafe fn module(&self, module: *mut c_void) -> Module {
        Module { context: self.clone(), module: module.cast() }
    }
}

// SAFETY: page-locked memory is coherent at system scope, and comes in whole pages.
unsafe impl Device for Context {
    fn width(&self) -> u32 {
        self.0.pool().gpu.width
    }

    fn resident_waves(&self) -> u32 {
        self.0.pool().gpu.resident_waves
    }

    fn allocate_shared(&self, len: usize) -> Result<SharedMemory, PlatformError> {
        let (mut start, mut address) = (ptr::null_mut(), 0);
        // SAFETY: the calls write one pointer each, and what is freed was just allocated.
        self.0.pool().enter(|api| unsafe {
            call!(api, cuMemHostAlloc(&raw mut start, len, CU_MEMHOSTALLOC_DEVICEMAP))?;
            call!(api, cuMemHostGetDevicePointer_v2(&raw mut address, start, 0))
                .inspect_err(|_| _ = (api.cuMemFreeHost)(start))
        })?;
        let host = NonNull::new(start.cast())
            .ok_or(unusable("cuMemHostAlloc", "it gave a null pointer"))?;
        Ok(SharedMemory::new(host, Addr::new(address), len))
    }

    unsafe fn free_shared(&self, memory: SharedMemory) {
        let start = memory.host().as_ptr().cast();
        // SAFETY: the caller vouches that it came from `allocate_shared`.
        _ = self.0.pool().enter(|api| unsafe { call!(api, cuMemFreeHost(start)) });
        // `cuMemFreeHost` has waited for the kernels already, so the frees here will not wait long.
        self.0.trim();
    }

    fn allocate(&self, len: u64) -> Result<Addr, PlatformError> {
        self.0.allocate(len)
    }

    fn free(&self, address: Addr) -> Result<(), PlatformError> {
        self.0.free(address)
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Context").field(&self.0.pool().gpu).field(&self.as_raw()).finish()
    }
}

impl Handle {
    fn enter(
        &self,
        calls: impl FnOnce(&Api) -> Result<(), PlatformError>,
    ) -> Result<(), PlatformError> {
        // SAFETY: we have retained the context, or its owner has vouched for it.
        unsafe { within(&self.gpu.api, self.context, calls) }
    }
}

impl Pool for Handle {
    const FREE_WAITS: bool = true;

    fn allocate(&self, len: usize) -> Result<u64, PlatformError> {
        let mut start = 0;
        // SAFETY: it writes one address.
        self.enter(|api| unsafe { call!(api, cuMemAlloc_v2(&raw mut start, len)) })?;
        Ok(start)
    }

    unsafe fn free(&self, start: u64) -> Result<(), PlatformError> {
        // SAFETY: the caller vouches for it.
        self.enter(|api| unsafe { call!(api, cuMemFree_v2(start)) })
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.is_retained {
            // SAFETY: this gives up the count that `primary` took.
            _ = unsafe { call!(self.gpu.api, cuDevicePrimaryCtxRelease_v2(self.gpu.device)) };
        }
    }
}

/// Makes `calls` with `context` current.
///
/// # Safety
///
/// The context is live.
unsafe fn within(
    api: &Api,
    context: CUcontext,
    calls: impl FnOnce(&Api) -> Result<(), PlatformError>,
) -> Result<(), PlatformError> {
    // SAFETY: the caller vouches for the context.
    unsafe { call!(api, cuCtxPushCurrent_v2(context)) }?;
    let outcome = calls(api);
    // SAFETY: this pops what was pushed. A failure is ignored, since returning it would leak
    // whatever `calls` has allocated.
    unsafe { (api.cuCtxPopCurrent_v2)(&mut ptr::null_mut()) };
    outcome
}

/// A module in a context. Made by [`Context::module`]; dropping it unloads nothing.
#[derive(Debug)]
pub struct Module {
    context: Context,
    module: CUmodule,
}

// SAFETY: a module may be used wherever its context is current.
unsafe impl Send for Module {}
// SAFETY: the driver does its own locking.
unsafe impl Sync for Module {}

// SAFETY: `find` gives only variables, with the driver's own address and size for them.
unsafe impl Image for Module {
    fn device(&self) -> &dyn Device {
        &self.context
    }

    fn find(&self, name: &CStr) -> Result<Option<Span>, PlatformError> {
        let (mut address, mut len) = (0, 0);
        // SAFETY: whoever made `self` vouched for the module.
        let found = self.context.0.pool().enter(|api| unsafe {
            let name = name.as_ptr();
            call!(api, cuModuleGetGlobal_v2(&raw mut address, &raw mut len, self.module, name))
        });
        if found.is_err_and(|error| error.code() == CUDA_ERROR_NOT_FOUND.cast_signed()) {
            return Ok(None);
        }
        found?;
        let span = Span::new(Addr::new(address), len);
        span.map(Some).ok_or(unusable("cuModuleGetGlobal", "the symbol wraps around"))
    }

    /// A plain `cuMemcpyHtoD` would wait for other modules' kernels, and yet may return before
    /// the bytes have arrived. A stream of our own does neither.
    unsafe fn write(&self, at: Addr, bytes: &[u8]) -> Result<(), PlatformError> {
        let (mut stream, from) = (ptr::null_mut(), bytes.as_ptr().cast());
        // SAFETY: the caller vouches for the destination, and the stream is ours until destroyed.
        self.context.0.pool().enter(|api| unsafe {
            call!(api, cuStreamCreate(&raw mut stream, CU_STREAM_NON_BLOCKING))?;
            let copied = call!(api, cuMemcpyHtoDAsync_v2(at.get(), from, bytes.len(), stream))
                .and_then(|()| call!(api, cuStreamSynchronize(stream)));
            copied.and(call!(api, cuStreamDestroy_v2(stream)))
        })
    }
}
