//! The slabs that a device's `malloc` asks the host for.

use std::collections::{HashMap, HashSet};

use jitport_core::platform::{Addr, Device};

use super::fault::Fault;
use super::wave::Wave;
use crate::device::ImageId;
use crate::fork_locks::PerProcess;

/// What each image holds, so that it can free nothing else and leaves nothing behind.
#[derive(Default)]
pub(super) struct Heap(PerProcess<HashMap<ImageId, HashSet<Addr>>>);

impl Heap {
    pub(super) async fn malloc(&self, mut wave: Wave<'_, '_>) {
        let lens = wave.words().await;
        let mut addresses = wave.for_each_lane(0);
        for lane in wave.exchange.lanes().into_iter().filter(|&lane| lens[lane] > 0) {
            let address = self.allocate(&wave, lens[lane]);
            addresses[lane] = wave.note(address).map_or(0, Addr::get);
        }
        wave.send(&addresses).await;
    }

    pub(super) async fn free(&self, mut wave: Wave<'_, '_>) {
        for address in wave.words().await.into_iter().filter(|&address| address != 0) {
            let freed = self.release(&wave, Addr::new(address));
            wave.note(freed);
        }
    }

    pub(super) fn free_all_of(&self, image: ImageId, device: &dyn Device) {
        let held = self.0.lock().remove(&image);
        for address in held.into_iter().flatten() {
            // A device that has faulted refuses, and its memory goes with its context.
            let _ = device.free(address);
        }
    }

    fn allocate(&self, wave: &Wave, len: u64) -> Result<Addr, Fault> {
        let (image, device) = owner(wave)?;
        let address = device.allocate(len)?;
        self.0.lock().entry(image).or_default().insert(address);
        Ok(address)
    }

    fn release(&self, wave: &Wave, address: Addr) -> Result<(), Fault> {
        let (image, device) = owner(wave)?;
        if !self.0.lock().get_mut(&image).is_some_and(|held| held.remove(&address)) {
            return Err(Fault::NotAllocated(address.get()));
        }
        Ok(device.free(address)?)
    }
}

fn owner<'a>(wave: &'a Wave) -> Result<(ImageId, &'a dyn Device), Fault> {
    wave.exchange.image().zip(wave.exchange.device()).ok_or(Fault::Ordinary)
}
