//! A process-wide lock on each image's client object, so that only one server attaches an image.
//!
//! A second server would point the client at ports of its own, and could free them while the image
//! is still attached to the first, and so may be running kernels.

use std::collections::BTreeSet;
use std::sync::Arc;

use jitport_core::platform::{Addr, Image};

use crate::fork_locks::PerProcess;

/// An address space, and where a client is in it.
type ClientAddress = (Addr, Addr);

static LOCKED: PerProcess<BTreeSet<ClientAddress>> = PerProcess::for_static(BTreeSet::new());

/// The exclusive right to write an image's client.
pub(super) struct ClientLock {
    client: ClientAddress,
    /// Keeps the image alive until the lock is released. Otherwise a new image could be loaded at
    /// the same address, and be refused.
    _image: Arc<dyn Image>,
}

impl ClientLock {
    /// Takes the client at `address`, unless someone has it.
    pub(super) fn take(image: &Arc<dyn Image>, address: Addr) -> Option<Self> {
        let client = (image.device().address_space(), address);
        LOCKED.lock().insert(client).then(|| Self { client, _image: image.clone() })
    }
}

impl Drop for ClientLock {
    fn drop(&mut self) {
        LOCKED.lock().remove(&self.client);
    }
}
