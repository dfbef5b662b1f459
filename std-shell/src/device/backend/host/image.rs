//! An image whose kernels are closures.

use std::ffi::CStr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;
use std::{fmt, mem, slice};

use jitport_core::internal::mailbox::{CLIENT_SYMBOL, Client, Geometry, Word};

use super::{HostDevice, SharedBuffer};
use crate::device::server::PollingDoorbell;
use crate::device::{Blocking, Device, DeviceError, Doorbell, Image, Layout, Mask, StallError};
use crate::fork_locks::PerProcess;
use crate::os::generation;
use crate::{Addr, PlatformError, Span};

/// Between two searches for a free port.
const RETRY_INTERVAL: Duration = Duration::from_micros(50);

/// An [`Image`] on a [`HostDevice`]. Clones are the same image. In the child of a `fork` it is not
/// attached.
#[derive(Clone)]
pub struct HostImage {
    device: HostDevice,
    client: Arc<PerProcess<Option<Arc<InstalledClient>>>>,
}

/// What a server has written to the image's client.
struct InstalledClient {
    buffer: Arc<SharedBuffer>,
    geometry: Geometry,
    locks: Vec<Word>,
}

impl HostImage {
    pub(super) fn new(device: HostDevice) -> Self {
        Self { device, client: Arc::default() }
    }

    /// Acts as a wave: opens a port for `lanes`, has `wave` carry out the device's half of the
    /// exchange, which begins with a send, and closes the port.
    ///
    /// Any number of threads may call at once. As on a GPU, each waits for as long as it takes,
    /// unless the image is detached meanwhile. So a handler must not call an image of its own server.
    ///
    /// # Errors
    ///
    /// If the image is not attached, or is detached before the exchange ends.
    pub fn call<T>(
        &self,
        opcode: u32,
        lanes: Mask,
        wave: impl FnOnce(&mut Blocking<'_, '_>) -> Result<T, StallError>,
    ) -> Result<T, DeviceError> {
        let installed = self.client.lock().clone().ok_or(DeviceError::NotAttached)?;
        let InstalledClient { buffer, geometry, locks } = &*installed;
        let (first, len) = (buffer.block.start().cast().as_ptr(), buffer.block.len() / 4);
        // SAFETY: the server zeroed the block before it installed the client, and uses it only atomically.
        let mut client =
            Client::new(unsafe { slice::from_raw_parts(first, len) }, *geometry, locks)?;
        if self.device.0.options.layout != Layout::V1 {
            client = client.ringing(&self.device.0.signal);
        }

        // `wave` itself may fork, and the child has no server.
        let called_in = generation();
        let server_is_gone = || buffer.is_freed.load(Acquire) || generation() != called_in;
        let doorbell = PollingDoorbell::until(&server_is_gone);
        let mut call = loop {
            if doorbell.peer_is_gone() {
                return Err(DeviceError::NotAttached);
            }
            match client.try_open(opcode, lanes) {
                Some(call) => break call,
                None => doorbell.wait(RETRY_INTERVAL),
            }
        };
        let outcome = wave(&mut Blocking::new(&mut call.exchange(), doorbell));
        if outcome.is_err() {
            // The server may be in the middle of this exchange, so no other wave can have the port.
            mem::forget(call);
        }
        Ok(outcome?)
    }

    /// Reads a client: in either layout, a count of ports and then the address of the buffer.
    fn parse(&self, client: &[u8]) -> Option<InstalledClient> {
        let &[ports, base, ..] = client.as_chunks().0 else { return None };
        let (ports, base) = (u64::from_le_bytes(ports) as u32, u64::from_le_bytes(base));
        let options = self.device.0.options;
        Some(InstalledClient {
            buffer: self.device.0.shared.lock().get(&Addr::new(base))?.clone(),
            geometry: Geometry::new(options.layout, ports, options.width).ok()?,
            locks: (0..ports.div_ceil(32)).map(|_| Word::new(0)).collect(),
        })
    }
}

// SAFETY: the device is a field, and `write` touches no memory at the address that it is given.
unsafe impl Image for HostImage {
    fn device(&self) -> &dyn Device {
        &self.device
    }

    fn find(&self, name: &CStr) -> Result<Option<Span>, PlatformError> {
        let len = self.device.0.options.layout.client_len();
        Ok(Span::new(Addr::from_ptr(&*self.client), len).filter(|_| name == CLIENT_SYMBOL))
    }

    unsafe fn write(&self, _at: Addr, bytes: &[u8]) -> Result<(), PlatformError> {
        let invalid = PlatformError::new("write", libc::EINVAL, "not a client for this device");
        *self.client.lock() = Some(Arc::new(self.parse(bytes).ok_or(invalid)?));
        Ok(())
    }
}

impl fmt::Debug for HostImage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostImage").field("device", &self.device).finish_non_exhaustive()
    }
}
