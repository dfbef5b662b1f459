//! The memory that a device's `malloc` asks the host for: whole slabs from LLVM 21 on, and every
//! block before that.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use jitport_core::platform::{Addr, Device, PlatformError};

use super::buddy::Buddies;
use super::call::LibcCall;
use super::error::CallError;
use crate::device::ImageId;
use crate::device::backend::SLAB;
use crate::fork_locks::PerProcess;
use crate::os::lock;

const MISALIGNED: PlatformError =
    PlatformError::new("allocate", libc::EINVAL, "it gave memory that is not aligned to 2 MiB");

/// Each image has its own heap, so that it can free no other's blocks, and the rest are freed at
/// detach. Only the image's server takes its lock, so a slow device delays no other server.
#[derive(Default)]
pub(super) struct Allocations(PerProcess<HashMap<ImageId, Arc<Mutex<ImageHeap>>>>);

impl Allocations {
    pub(super) async fn malloc(&self, mut call: LibcCall<'_, '_>) {
        let lens = call.words().await;
        let mut addresses = call.per_lane(0);
        for lane in call.exchange.lanes().into_iter().filter(|&lane| lens[lane] > 0) {
            let address = self.with_heap(&call, |heap, it| Ok(heap.allocate(it, lens[lane])?));
            addresses[lane] = call.ok_or_log(address).unwrap_or(0);
        }
        call.send(&addresses).await;
    }

    pub(super) async fn free(&self, mut call: LibcCall<'_, '_>) {
        for address in call.words().await.into_iter().filter(|&address| address != 0) {
            let freed = self.with_heap(&call, |heap, device| heap.free(device, address));
            call.ok_or_log(freed);
        }
    }

    pub(super) fn free_all_of(&self, image: ImageId, device: &dyn Device) {
        let Some(heap) = self.0.lock().remove(&image) else { return };
        for address in lock(&heap).from_device.drain() {
            // A device that has faulted refuses, and its memory goes with its context.
            let _ = device.free(Addr::new(address));
        }
    }

    fn with_heap<T>(
        &self,
        call: &LibcCall,
        act: impl FnOnce(&mut ImageHeap, &dyn Device) -> Result<T, CallError>,
    ) -> Result<T, CallError> {
        let (image, device) =
            call.exchange.image().zip(call.exchange.device()).ok_or(CallError::Expected)?;
        let heap = self.0.lock().entry(image).or_default().clone();
        act(&mut lock(&heap), device)
    }
}

#[derive(Default)]
struct ImageHeap {
    /// The image's blocks, with the length of each that is part of a slab.
    live: HashMap<u64, Option<u64>>,
    buddies: Buddies,
    /// The large blocks, and the slabs of the small ones.
    from_device: HashSet<u64>,
}

impl ImageHeap {
    fn allocate(&mut self, device: &dyn Device, len: u64) -> Result<u64, PlatformError> {
        let mut ask_device = |len| {
            let start = device.allocate(len)?.get();
            if !start.is_multiple_of(SLAB) {
                let _ = device.free(Addr::new(start));
                return Err(MISALIGNED);
            }
            self.from_device.insert(start);
            Ok(start)
        };
        let block_len = Buddies::block_len(len);
        let address = match block_len {
            Some(len) => self.buddies.take(len, || ask_device(SLAB))?,
            None => ask_device(len)?,
        };
        self.live.insert(address, block_len);
        Ok(address)
    }

    fn free(&mut self, device: &dyn Device, address: u64) -> Result<(), CallError> {
        let block_len = self.live.remove(&address).ok_or(CallError::NotAllocated(address))?;
        if let Some(unused) = block_len.map_or(Some(address), |len| self.buddies.put(address, len))
        {
            self.from_device.remove(&unused);
            device.free(Addr::new(unused))?;
        }
        Ok(())
    }
}
