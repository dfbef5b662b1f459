//! A context as a [`Device`], and its modules as [`Image`]s.

use std::ffi::{CStr, c_void};
use std::fmt;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use jitport_core::platform::{Addr, Device, Image, PlatformError, SharedMemory, Span};

use super::abi::*;
use super::heap::Heap;
use super::{Driver, Gpu, call, checked, unusable};
use crate::device::backend::NOT_LIVE;
use crate::fork_locks::PerProcess;

/// Eight times what CUDA gives its own `malloc`.
const DEFAULT_HEAP_SIZE: u64 = 64 << 20;

const HEAP_IS_FULL: PlatformError = PlatformError::new(
    "allocate",
    PlatformError::OUT_OF_MEMORY,
    "no room in the memory that cuda::Context::heap_size reserves while a module is attached",
);

/// A GPU's address space. Clones are the same device.
///
/// It makes itself current for each call, and leaves the thread's own context as it was.
#[derive(Clone)]
pub struct Context {
    handle: Arc<Handle>,
    heap_size: u64,
}

struct Handle {
    gpu: Gpu,
    context: CUcontext,
    is_retained: bool,
    /// The server's thread takes this lock, so it is never held during a call of the driver.
    heap: PerProcess<Heap>,
    /// How many modules have ports. The lock is held while the heap is reserved or given back.
    attached: PerProcess<usize>,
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
        Ok(Self::new(gpu.clone(), context, true))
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
        Ok(Self::new(gpu, context, false))
    }

    fn new(gpu: Gpu, context: CUcontext, is_retained: bool) -> Self {
        let (heap, attached) = Default::default();
        let handle = Arc::new(Handle { gpu, context, is_retained, heap, attached });
        Self { handle, heap_size: DEFAULT_HEAP_SIZE }
    }

    /// Sets how much of the GPU's memory is reserved for the `malloc` calls that reach the host. The
    /// default is 64 MiB, and 0 reserves none.
    ///
    /// Attaching a [module](Self::module) of the result grows the heap to this size. All clones
    /// share that heap, and it is given back when the last of their modules is detached.
    ///
    /// It takes 2 MiB more, for alignment.
    #[must_use]
    pub fn heap_size(self, heap_size: u64) -> Self {
        Self { heap_size, ..self }
    }

    /// The `CUcontext`, for your own calls of the driver.
    pub fn as_raw(&self) -> *mut c_void {
        self.handle.context.cast()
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
        self.handle.gpu.width
    }

    fn resident_waves(&self) -> u32 {
        self.handle.gpu.resident_waves
    }

    fn allocate_shared(&self, len: usize) -> Result<SharedMemory, PlatformError> {
        let (mut start, mut address) = (ptr::null_mut(), 0);
        // SAFETY: the calls write one pointer each, and what is freed was just allocated.
        self.handle.enter(|api| unsafe {
            call!(api, cuMemHostAlloc(&raw mut start, len, CU_MEMHOSTALLOC_DEVICEMAP))?;
            call!(api, cuMemHostGetDevicePointer_v2(&raw mut address, start, 0))
                .inspect_err(|_| _ = (api.cuMemFreeHost)(start))
        })?;
        let host = NonNull::new(start.cast())
            .ok_or(unusable("cuMemHostAlloc", "it gave a null pointer"))?;
        let memory = SharedMemory::new(host, Addr::new(address), len);
        if let Err(error) = self.handle.add_module(self.heap_size) {
            // SAFETY: it was allocated above, and no one else has seen it.
            unsafe { self.handle.free(memory) };
            return Err(error);
        }
        Ok(memory)
    }

    unsafe fn free_shared(&self, memory: SharedMemory) {
        // SAFETY: the caller's promise.
        unsafe { self.handle.free(memory) };
        self.handle.remove_module();
    }

    fn allocate(&self, len: u64) -> Result<Addr, PlatformError> {
        self.handle.gpu.api.check_process("allocate")?;
        self.handle.heap.lock().allocate(len).map(Addr::new).ok_or(HEAP_IS_FULL)
    }

    fn free(&self, address: Addr) -> Result<(), PlatformError> {
        self.handle.heap.lock().free(address.get()).ok_or(NOT_LIVE)
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Context").field(&self.handle.gpu).field(&self.as_raw()).finish()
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

    /// # Safety
    ///
    /// `memory` came from `cuMemHostAlloc`, and is not used again.
    unsafe fn free(&self, memory: SharedMemory) {
        let start = memory.host().as_ptr().cast();
        // SAFETY: the caller's promise.
        _ = self.enter(|api| unsafe { call!(api, cuMemFreeHost(start)) });
    }

    fn add_module(&self, heap_size: u64) -> Result<(), PlatformError> {
        let mut attached = self.attached.lock();
        let shortfall = self.heap.lock().shortfall(heap_size);
        if let Some(len) = shortfall {
            let mut start = 0;
            // SAFETY: it writes one address. The driver is loaded only in a 64-bit process.
            self.enter(|api| unsafe { call!(api, cuMemAlloc_v2(&raw mut start, len as usize)) })?;
            self.heap.lock().add(start, len);
        }
        *attached += 1;
        Ok(())
    }

    fn remove_module(&self) {
        let mut attached = self.attached.lock();
        // A forked child starts from zero.
        *attached = attached.saturating_sub(1);
        if *attached == 0 {
            self.release_heap_if(Heap::is_unused);
        }
    }

    /// No one is left to tell of a failure.
    fn release_heap_if(&self, may_go: fn(&Heap) -> bool) {
        let mut heap = self.heap.lock();
        let regions = if may_go(&heap) { heap.take_regions() } else { Vec::new() };
        drop(heap);
        for start in regions {
            // SAFETY: it came from `cuMemAlloc`, and the heap has forgotten it.
            _ = self.enter(|api| unsafe { call!(api, cuMemFree_v2(start)) });
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.release_heap_if(|_| true);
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
        let found = self.context.handle.enter(|api| unsafe {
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

    unsafe fn read(&self, at: Addr, bytes: &mut [u8]) -> Result<bool, PlatformError> {
        let (to, len) = (bytes.as_mut_ptr().cast(), bytes.len());
        // SAFETY: the caller vouches for the source.
        self.copy(|api, stream| unsafe {
            call!(api, cuMemcpyDtoHAsync_v2(to, at.get(), len, stream))
        })?;
        Ok(true)
    }

    unsafe fn write(&self, at: Addr, bytes: &[u8]) -> Result<(), PlatformError> {
        let (from, len) = (bytes.as_ptr().cast(), bytes.len());
        // SAFETY: the caller vouches for the destination.
        self.copy(|api, stream| unsafe {
            call!(api, cuMemcpyHtoDAsync_v2(at.get(), from, len, stream))
        })
    }
}

impl Module {
    /// Has `start` begin a copy on a stream of our own, and waits for it. A plain `cuMemcpy` would
    /// wait for other modules' kernels, and yet may return before the bytes have arrived.
    fn copy(
        &self,
        start: impl FnOnce(&Api, CUstream) -> Result<(), PlatformError>,
    ) -> Result<(), PlatformError> {
        let mut stream = ptr::null_mut();
        // SAFETY: the stream is ours until it is destroyed.
        self.context.handle.enter(|api| unsafe {
            call!(api, cuStreamCreate(&raw mut stream, CU_STREAM_NON_BLOCKING))?;
            let copied = start(api, stream).and_then(|()| call!(api, cuStreamSynchronize(stream)));
            copied.and(call!(api, cuStreamDestroy_v2(stream)))
        })
    }
}
