//! The slabs that a device's `malloc` asks the host for.

use std::collections::{HashMap, HashSet};

use jitport_core::platform::{Addr, Device};

use super::call::LibcCall;
use super::error::CallError;
use crate::device::ImageId;
use crate::fork_locks::PerProcess;

/// Each image's live allocations, so that it can free no others, and the rest are freed at detach.
#[derive(Default)]
pub(super) struct Allocations(PerProcess<HashMap<ImageId, HashSet<Addr>>>);

impl Allocations {
    pub(super) async fn malloc(&self, mut call: LibcCall<'_, '_>) {
        let lens = call.words().await;
        let mut addresses = call.per_lane(0);
        for lane in call.exchange.lanes().into_iter().filter(|&lane| lens[lane] > 0) {
            let address = self.allocate(&call, lens[lane]);
            addresses[lane] = call.ok_or_log(address).map_or(0, Addr::get);
        }
        call.send(&addresses).await;
    }

    pub(super) async fn free(&self, mut call: LibcCall<'_, '_>) {
        for address in call.words().await.into_iter().filter(|&address| address != 0) {
            let freed = self.release(&call, Addr::new(address));
            call.ok_or_log(freed);
        }
    }

    pub(super) fn free_all_of(&self, image: ImageId, device: &dyn Device) {
        let held = self.0.lock().remove(&image);
        for address in held.into_iter().flatten() {
            // A device that has faulted refuses, and its memory goes with its context.
            let _ = device.free(address);
        }
    }

    fn allocate(&self, call: &LibcCall, len: u64) -> Result<Addr, CallError> {
        let (image, device) = owner(call)?;
        let address = device.allocate(len)?;
        self.0.lock().entry(image).or_default().insert(address);
        Ok(address)
    }

    fn release(&self, call: &LibcCall, address: Addr) -> Result<(), CallError> {
        let (image, device) = owner(call)?;
        if !self.0.lock().get_mut(&image).is_some_and(|held| held.remove(&address)) {
            return Err(CallError::NotAllocated(address.get()));
        }
        Ok(device.free(address)?)
    }
}

fn owner<'a>(call: &'a LibcCall) -> Result<(ImageId, &'a dyn Device), CallError> {
    call.exchange.image().zip(call.exchange.device()).ok_or(CallError::Expected)
}
