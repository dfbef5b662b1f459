//! A device whose waves are this process's threads, for testing handlers without a GPU.

#![allow(unsafe_code, reason = "stands in for a driver, which deals in raw memory")]

mod allocation;
mod image;
mod signal;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Release;

pub use image::HostImage;

use crate::device::{Device, Layout, SharedMemory, Signal};
use crate::fork_locks::PerProcess;
use crate::{Addr, PlatformError};
use allocation::Allocation;
use signal::HostSignal;

/// What a [`HostDevice`] passes for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct HostOptions {
    width: u32,
    resident_waves: u32,
    layout: Layout,
}

impl HostOptions {
    /// Waves of 32 lanes, 64 of them resident, and images of layout 2.
    pub const fn new() -> Self {
        Self { width: 32, resident_waves: 64, layout: Layout::V2 }
    }

    /// Sets the lanes in a wave: 1, 32 or 64.
    pub const fn width(self, width: u32) -> Self {
        Self { width, ..self }
    }

    /// Sets the number of waves for which each image gets a port. More than that take turns.
    pub const fn resident_waves(self, resident_waves: u32) -> Self {
        Self { resident_waves, ..self }
    }

    /// Sets the layout of the device's images.
    pub const fn layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }
}

impl Default for HostOptions {
    fn default() -> Self {
        Self::new()
    }
}

/// A [`Device`] whose waves are threads of this process. Clones are the same device.
#[derive(Clone)]
pub struct HostDevice(Arc<DeviceState>);

struct DeviceState {
    options: HostOptions,
    signal: HostSignal,
    shared: PerProcess<HashMap<Addr, Arc<SharedBuffer>>>,
    heap: PerProcess<HashMap<Addr, Allocation>>,
}

/// Shared memory. Waves that are still running keep it mapped when it is freed.
struct SharedBuffer {
    block: Allocation,
    is_freed: AtomicBool,
}

impl HostDevice {
    /// A device without images.
    pub fn new(options: HostOptions) -> Self {
        let (signal, shared, heap) = Default::default();
        Self(Arc::new(DeviceState { options, signal, shared, heap }))
    }

    /// A new image on this device, to attach to a server.
    pub fn image(&self) -> HostImage {
        HostImage::new(self.clone())
    }

    /// How many blocks have been [allocated](Device::allocate) and not freed.
    pub fn allocations(&self) -> usize {
        self.0.heap.lock().len()
    }
}

// SAFETY: a buffer is a block of its own, which waves use only atomically.
unsafe impl Device for HostDevice {
    fn width(&self) -> u32 {
        self.0.options.width
    }

    fn resident_waves(&self) -> u32 {
        self.0.options.resident_waves
    }

    fn allocate_shared(&self, len: usize) -> Result<SharedMemory, PlatformError> {
        let block = Allocation::new(len as u64, 64)?;
        let memory = SharedMemory::new(block.start(), block.address(), len);
        let buffer = Arc::new(SharedBuffer { block, is_freed: AtomicBool::new(false) });
        self.0.shared.lock().insert(memory.address(), buffer);
        Ok(memory)
    }

    unsafe fn free_shared(&self, memory: SharedMemory) {
        if let Some(buffer) = self.0.shared.lock().remove(&memory.address()) {
            buffer.is_freed.store(true, Release);
        }
    }

    fn signal(&self) -> Option<&dyn Signal> {
        Some(&self.0.signal)
    }

    fn allocate(&self, len: u64) -> Result<Addr, PlatformError> {
        let block = Allocation::new(len, super::SLAB as usize)?;
        let address = block.address();
        self.0.heap.lock().insert(address, block);
        Ok(address)
    }

    fn free(&self, address: Addr) -> Result<(), PlatformError> {
        let block = self.0.heap.lock().remove(&address);
        block.map(drop).ok_or(super::NOT_LIVE)
    }
}

impl fmt::Debug for HostDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("HostDevice").field(&self.0.options).finish()
    }
}
