//! A device and its loaded code, as a table of callbacks.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::ptr::{self, NonNull};

use jitport::device::{Device, Image, SharedMemory};
use jitport::{Addr, PlatformError, Span};

use crate::arguments::{Growing, required};
use crate::host::checked;
use crate::status;

/// Code that is loaded on a device, and the driver's calls for it. Every `address` is as the device
/// sees it. The first four callbacks are required, and all are used until the image is detached.
/// None may call the server: such a call fails with `JITPORT_ERROR_BUSY`.
#[repr(C)]
pub struct jitport_image {
    /// `sizeof(jitport_image)`.
    pub size: usize,
    /// The first argument of every callback.
    pub context: *mut c_void,
    /// The lanes in a wave: 1, 32 or 64.
    pub width: u32,
    /// The most waves that can run at one time.
    pub resident_waves: u32,
    /// Finds a global variable. If there is none, it succeeds and leaves both outputs zero.
    pub find: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            name: *const c_char,
            address: *mut u64,
            len: *mut usize,
        ) -> c_int,
    >,
    /// Copies bytes into such a variable.
    pub write: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            address: u64,
            bytes: *const c_void,
            len: usize,
        ) -> c_int,
    >,
    /// Allocates memory, aligned to 64, that host and device can both use while a kernel runs.
    pub allocate_shared: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            len: usize,
            host: *mut *mut c_void,
            address: *mut u64,
        ) -> c_int,
    >,
    /// Frees such memory.
    pub free_shared:
        Option<unsafe extern "C" fn(context: *mut c_void, host: *mut c_void, len: usize)>,
    /// Allocates memory, aligned to 2 MiB, for the device's `malloc`. It must not wait for kernels.
    pub allocate:
        Option<unsafe extern "C" fn(context: *mut c_void, len: u64, address: *mut u64) -> c_int>,
    /// Frees such memory. It must not wait for kernels.
    pub deallocate: Option<unsafe extern "C" fn(context: *mut c_void, address: u64) -> c_int>,
    /// Null if the devices of this process share one address space, as GPUs do. Otherwise any
    /// pointer that names this device's, so that its images are told apart from another's.
    pub address_space: *const c_void,
    /// Copies bytes out of a variable. With it, an image that another library's server has is
    /// refused, and detaching clears the image's client with `write`.
    pub read: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            address: u64,
            bytes: *mut c_void,
            len: usize,
        ) -> c_int,
    >,
}

// SAFETY: it is `repr(C)`, and starts with its size.
unsafe impl Growing for jitport_image {}

// SAFETY: C3.
unsafe impl Send for jitport_image {}
// SAFETY: C3.
unsafe impl Sync for jitport_image {}

impl jitport_image {
    pub(super) fn checked(self) -> status::Result<Self> {
        required(self.find, "image->find")?;
        required(self.write, "image->write")?;
        required(self.allocate_shared, "image->allocate_shared")?;
        required(self.free_shared, "image->free_shared")?;
        Ok(self)
    }
}

fn nonsense(call: &'static str) -> PlatformError {
    PlatformError::new(call, libc::EINVAL, "it gave an impossible address")
}

// SAFETY: C3.
unsafe impl Device for jitport_image {
    fn width(&self) -> u32 {
        self.width
    }

    fn resident_waves(&self) -> u32 {
        self.resident_waves
    }

    fn address_space(&self) -> Addr {
        Addr::from_ptr(self.address_space)
    }

    fn allocate_shared(&self, len: usize) -> Result<SharedMemory, PlatformError> {
        let (context, mut host, mut address) = (self.context, ptr::null_mut(), 0);
        // SAFETY: C3.
        let code =
            self.allocate_shared.map(|f| unsafe { f(context, len, &mut host, &mut address) });
        checked("allocate_shared", code)?;
        let host = NonNull::new(host.cast()).ok_or(nonsense("allocate_shared"))?;
        Ok(SharedMemory::new(host, Addr::new(address), len))
    }

    unsafe fn free_shared(&self, memory: SharedMemory) {
        if let Some(free) = self.free_shared {
            // SAFETY: C3, and the caller's promise.
            unsafe { free(self.context, memory.host().as_ptr().cast(), memory.len()) }
        }
    }

    fn allocate(&self, len: u64) -> Result<Addr, PlatformError> {
        let mut address = 0;
        // SAFETY: C3.
        checked("allocate", self.allocate.map(|f| unsafe { f(self.context, len, &mut address) }))?;
        Ok(Addr::new(address))
    }

    fn free(&self, address: Addr) -> Result<(), PlatformError> {
        // SAFETY: C3.
        checked("deallocate", self.deallocate.map(|f| unsafe { f(self.context, address.get()) }))
    }
}

// SAFETY: C3.
unsafe impl Image for jitport_image {
    fn device(&self) -> &dyn Device {
        self
    }

    fn find(&self, name: &CStr) -> Result<Option<Span>, PlatformError> {
        let (context, name, mut address, mut len) = (self.context, name.as_ptr(), 0, 0);
        // SAFETY: C3.
        checked("find", self.find.map(|f| unsafe { f(context, name, &mut address, &mut len) }))?;
        let span = Span::new(Addr::new(address), len).ok_or(nonsense("find"))?;
        Ok((!span.is_empty()).then_some(span))
    }

    unsafe fn read(&self, at: Addr, bytes: &mut [u8]) -> Result<bool, PlatformError> {
        let Some(read) = self.read else { return Ok(false) };
        // SAFETY: C3, and the caller's promise.
        let code = unsafe { read(self.context, at.get(), bytes.as_mut_ptr().cast(), bytes.len()) };
        checked("read", Some(code)).map(|()| true)
    }

    unsafe fn write(&self, at: Addr, bytes: &[u8]) -> Result<(), PlatformError> {
        let (context, start) = (self.context, bytes.as_ptr().cast());
        // SAFETY: C3, and the caller's promise.
        checked("write", self.write.map(|f| unsafe { f(context, at.get(), start, bytes.len()) }))
    }
}
