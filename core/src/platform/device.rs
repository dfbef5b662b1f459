//! A processor that shares memory with the host, and the code that is loaded on it.

use core::ffi::CStr;
use core::ptr::NonNull;

use super::{Addr, Doorbell, PlatformError, Span};

/// A GPU, or whatever else runs waves of lanes. Every [`Addr`] here is as the device sees it.
///
/// A driver's call may wait for a kernel that is itself waiting for the server, which would
/// deadlock the server's thread. So that thread calls only [`allocate`](Self::allocate),
/// [`free`](Self::free) and the methods of the [`Signal`], and those must never wait for a kernel.
///
/// # Safety
///
/// - [`allocate_shared`](Self::allocate_shared) returns as many bytes as its result says, which the
///   host can read and write until they are freed. Nothing else uses them before an image's client
///   is pointed at them, and from then on only atomically.
/// - For as long as this value lives, the device may store wherever the [`wiring`](Signal::wiring)
///   of its [`signal`](Self::signal) says.
pub unsafe trait Device: Send + Sync {
    /// The lanes in a wave, unless an [image](Image::wave_width) says otherwise: 1, 32 or 64.
    fn width(&self) -> u32;

    /// The most waves that can run at one time.
    fn resident_waves(&self) -> u32;

    /// Identifies the address space that its images lie in. It is the same each time.
    ///
    /// The default, null, stands for the one space that GPU drivers give to all the devices of a
    /// process. A device with its own address space returns any value that is unique to it, such as
    /// the address of its record on the host.
    fn address_space(&self) -> Addr {
        Addr::NULL
    }

    /// Allocates `len` bytes, aligned to 64, that host and device can both use while a kernel runs.
    fn allocate_shared(&self, len: usize) -> Result<SharedMemory, PlatformError>;

    /// Frees shared memory.
    ///
    /// # Safety
    ///
    /// `memory` came from this device's [`allocate_shared`](Self::allocate_shared), and is not used
    /// again.
    unsafe fn free_shared(&self, memory: SharedMemory);

    /// How the device wakes the host. It is the same each time. A device without one is polled.
    fn signal(&self) -> Option<&dyn Signal> {
        None
    }

    /// Allocates `len` bytes for the device's own use, aligned to 2 MiB.
    fn allocate(&self, _len: u64) -> Result<Addr, PlatformError> {
        Err(NO_HEAP)
    }

    /// Frees what [`allocate`](Self::allocate) gave. Any other address is an error.
    fn free(&self, _address: Addr) -> Result<(), PlatformError> {
        Err(NO_HEAP)
    }
}

const NO_HEAP: PlatformError =
    PlatformError::new("allocate", PlatformError::UNSUPPORTED, "the device has no heap");

/// Code that is loaded on a device, and stays so while this value lives.
///
/// Two images whose clients have one address in one [address space](Device::address_space) are
/// taken for the same.
///
/// # Safety
///
/// - [`device`](Self::device) is the same each time.
/// - A span that [`find`](Self::find) returns can be written, at least until this value moves.
/// - A server's ports are freed when the image is detached, and its client may still point to them.
///   So safe code cannot have a kernel use the client then, or while it is being written.
pub unsafe trait Image: Send + Sync {
    /// The device that it is loaded on.
    fn device(&self) -> &dyn Device;

    /// The lanes in its waves. By default it is the device's [`width`](Device::width).
    fn wave_width(&self) -> Result<u32, PlatformError> {
        Ok(self.device().width())
    }

    /// Where the global variable `name` is, if the image has one.
    fn find(&self, name: &CStr) -> Result<Option<Span>, PlatformError>;

    /// Copies `bytes` from the device, or returns `false` if that cannot be done, as by default.
    ///
    /// With this, a server refuses an image whose client another library's server has set up, and
    /// clears its own at the end.
    ///
    /// # Safety
    ///
    /// The bytes fall within the image's memory.
    unsafe fn read(&self, _at: Addr, _bytes: &mut [u8]) -> Result<bool, PlatformError> {
        Ok(false)
    }

    /// Copies `bytes` to the device. Kernels that start later see them.
    ///
    /// # Safety
    ///
    /// The bytes fall within a span that [`find`](Self::find) returned, and are a value that the
    /// image's code can safely find there.
    unsafe fn write(&self, at: Addr, bytes: &[u8]) -> Result<(), PlatformError>;
}

macro_rules! image_behind {
    ($pointer:ty) => {
        // SAFETY: the pointer always leads to the same image.
        unsafe impl<I: Image + ?Sized> Image for $pointer {
            fn device(&self) -> &dyn Device {
                I::device(self)
            }

            fn wave_width(&self) -> Result<u32, PlatformError> {
                I::wave_width(self)
            }

            fn find(&self, name: &CStr) -> Result<Option<Span>, PlatformError> {
                I::find(self, name)
            }

            unsafe fn read(&self, at: Addr, bytes: &mut [u8]) -> Result<bool, PlatformError> {
                // SAFETY: the caller's promise.
                unsafe { I::read(self, at, bytes) }
            }

            unsafe fn write(&self, at: Addr, bytes: &[u8]) -> Result<(), PlatformError> {
                // SAFETY: the caller's promise.
                unsafe { I::write(self, at, bytes) }
            }
        }
    };
}

image_behind!(&I);
#[cfg(all(feature = "alloc", target_has_atomic = "ptr"))]
image_behind!(alloc::sync::Arc<I>);

/// Memory that the host and a device both see, each at an address of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SharedMemory {
    host: NonNull<u8>,
    address: Addr,
    len: usize,
}

// SAFETY: this only describes the memory.
unsafe impl Send for SharedMemory {}
// SAFETY: as above.
unsafe impl Sync for SharedMemory {}

#[allow(clippy::len_without_is_empty, reason = "no one shares zero bytes")]
impl SharedMemory {
    /// `len` bytes that the host sees at `host`, and the device at `address`.
    pub const fn new(host: NonNull<u8>, address: Addr, len: usize) -> Self {
        Self { host, address, len }
    }

    /// Where the host sees it.
    pub const fn host(self) -> NonNull<u8> {
        self.host
    }

    /// Where the device sees it.
    pub const fn address(self) -> Addr {
        self.address
    }

    /// Its length in bytes.
    pub const fn len(self) -> usize {
        self.len
    }
}

/// A doorbell with a 64-bit count, which any number of devices may share.
///
/// [`wait`](Doorbell::wait) sleeps while the count is zero. [`ring`](Doorbell::ring) adds one and
/// wakes the sleeper. A wave that opens a port does the same, but wakes it only if the count was
/// zero.
pub trait Signal: Doorbell + Send + Sync {
    /// The count.
    fn count(&self) -> i64;

    /// Takes `amount` off the count, atomically, and wakes no one.
    fn subtract(&self, amount: i64);

    /// What a device needs in order to ring. Two signals with equal wiring in one
    /// [address space](Device::address_space) are the same.
    fn wiring(&self) -> Wiring;
}

/// Where a device finds a [`Signal`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Wiring {
    pub(crate) count: Addr,
    pub(crate) interrupt: Option<(Addr, u32)>,
}

impl Wiring {
    /// A signal whose count is at `count`, and which raises no interrupt. It is polled.
    pub const fn new(count: Addr) -> Self {
        Self { count, interrupt: None }
    }

    /// Adds the interrupt that a device raises by storing `event_id` at `mailbox`, which is what
    /// HSA calls a signal's event mailbox. A null `mailbox` means that there is no interrupt.
    pub const fn interrupt(self, mailbox: Addr, event_id: u32) -> Self {
        Self { interrupt: if mailbox.is_null() { None } else { Some((mailbox, event_id)) }, ..self }
    }
}
