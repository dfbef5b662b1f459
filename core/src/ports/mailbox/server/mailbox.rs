//! Allocating an image's ports, and installing the client object that points to them.

#![allow(unsafe_code, reason = "owns memory that a device shares")]

use core::sync::atomic::Ordering::Relaxed;
use core::{fmt, slice};

use crate::collections::Boxed;
use crate::platform::{Addr, Image, Platform, PlatformError, SharedMemory, Signal};
use crate::ports::copy::{LINE, WORD};
use crate::ports::mailbox::wire::{Buffer, CLIENT_SYMBOL, Geometry, RpcObject, Side};
use crate::ports::mailbox::{DeviceError, Layout, Limits};

/// Names one attachment of an image. No two in a process share a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ImageId(usize);

/// `image` as a number, for the C library.
pub fn image_number(image: ImageId) -> usize {
    image.0
}

/// The inverse of [`image_number`].
pub fn image_id(number: usize) -> ImageId {
    ImageId(number)
}

impl fmt::Display for ImageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "image {}", self.0)
    }
}

/// An image, and the buffer of ports that its client points to.
///
/// Images cannot share a buffer. Their layouts may differ, and each keeps its port locks in its own
/// client object, so two images could both take the same port.
///
/// Making and dropping one call the device's driver, which may wait for kernels. Do neither on a
/// thread that serves. Dropping it frees the buffer, so the image's kernels must have ended.
pub struct Mailbox<P: Platform, I: Image> {
    id: ImageId,
    geometry: Geometry,
    memory: SharedMemory,
    /// The client, if the next server can read it and so must find it blank.
    to_clear: Option<Addr>,
    image: Boxed<I, P>,
}

impl<P: Platform, I: Image> Mailbox<P, I> {
    /// Allocates a port for each resident wave, up to the limits, and points the image's client at
    /// them. Returns `None` if the image has no client.
    ///
    /// `is_taken` is asked first, with the client's address, whether another mailbox has it. Then the
    /// client is [read](Image::read), in case a server that the caller does not know of has it.
    ///
    /// # Errors
    ///
    /// If the client is taken or of an unknown size, the device's waves have no [`Layout`], or the
    /// host or the driver refuses. Nothing stays allocated.
    pub fn plant(
        platform: &P,
        image: I,
        limits: Limits,
        is_taken: impl FnOnce(Addr) -> bool,
    ) -> Result<Option<Self>, DeviceError> {
        #[allow(clippy::disallowed_types, reason = "it orders nothing, and loom has no statics")]
        static NEXT_ID: core::sync::atomic::AtomicUsize = core::sync::atomic::AtomicUsize::new(0);

        // The image is boxed before the look-up, since the client may lie within it and move with
        // it.
        let image = Boxed::new(platform, image)?;
        let Some(client) = image.find(CLIENT_SYMBOL)? else { return Ok(None) };
        if is_taken(client.start()) {
            return Err(DeviceError::AlreadyAttached);
        }
        let layout = Layout::of_client(client.len())?;
        let mut found = RpcObject::blank(layout);
        // SAFETY: the layout was chosen to be as long as the symbol.
        let is_readable = unsafe { image.read(client.start(), found.bytes_mut()) }?;
        if found.points_to_ports(layout) {
            return Err(DeviceError::AlreadyAttached);
        }
        let device = image.device();
        let ports = device.resident_waves().min(limits.max_ports).min(layout.max_ports());
        let geometry = Geometry::new(layout, ports, image.wave_width()?)?;
        let memory = device.allocate_shared(geometry.buffer_len())?;
        let id = ImageId(NEXT_ID.fetch_add(1, Relaxed));
        let to_clear = is_readable.then_some(client.start());
        let mailbox = Self { id, geometry, memory, to_clear, image };

        let alignment = if cfg!(loom) { 1 } else { LINE };
        let is_aligned = (memory.host().addr().get() | memory.address().get() as usize)
            .is_multiple_of(alignment);
        if !is_aligned || memory.len() < geometry.buffer_len() {
            return Err(DeviceError::Memory);
        }
        // SAFETY: the memory is that long, and no one else knows of it yet.
        #[cfg(not(loom))]
        unsafe {
            memory.host().write_bytes(0, geometry.buffer_len());
        }
        if let Some(signal) = mailbox.signal() {
            mailbox.buffer()?.write_doorbell(signal.wiring(), memory.address());
        }
        let object = geometry.rpc_object(Side::Client, memory.address());
        // SAFETY: the object is a client, and its layout was chosen to be as long as the symbol.
        unsafe { mailbox.image.write(client.start(), object.bytes()) }?;
        Ok(Some(mailbox))
    }

    /// The name under which handlers know the image.
    pub fn id(&self) -> ImageId {
        self.id
    }

    /// Clears the image's client, so that another server can have it, and frees the buffer. Dropping
    /// the mailbox does the same, and ignores the error.
    ///
    /// # Errors
    ///
    /// If the driver refuses to write the client. The buffer is freed all the same.
    pub fn release(mut self) -> Result<(), PlatformError> {
        self.clear_client()
    }

    fn clear_client(&mut self) -> Result<(), PlatformError> {
        let Some(client) = self.to_clear.take() else { return Ok(()) };
        // SAFETY: this is the symbol's length and its first value, and the kernels have ended.
        unsafe { self.image.write(client, RpcObject::blank(self.geometry.layout).bytes()) }
    }

    /// The image. It stays in place when the mailbox moves.
    pub(crate) fn image(&self) -> &I {
        &self.image
    }

    /// The signal that the image's waves ring.
    pub(crate) fn signal(&self) -> Option<&dyn Signal> {
        self.image.device().signal().filter(|_| self.geometry.layout != Layout::V1)
    }

    pub(crate) fn buffer(&self) -> Result<Buffer<'_>, DeviceError> {
        let (first, len) = (self.memory.host().cast().as_ptr(), self.geometry.buffer_len() / WORD);
        // SAFETY: `plant` checked and zeroed the memory, and the host uses it only atomically.
        Buffer::new(unsafe { slice::from_raw_parts(first, len) }, self.geometry)
    }
}

impl<P: Platform, I: Image> Drop for Mailbox<P, I> {
    fn drop(&mut self) {
        _ = self.clear_client();
        // SAFETY: the memory came from this device, and every borrow of it has ended.
        unsafe { self.image.device().free_shared(self.memory) };
    }
}

impl<P: Platform, I: Image> fmt::Debug for Mailbox<P, I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mailbox")
            .field("id", &self.id)
            .field("geometry", &self.geometry)
            .finish_non_exhaustive()
    }
}
