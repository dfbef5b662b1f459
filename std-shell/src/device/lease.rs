//! Which images are attached, to any server of this process.
//!
//! A second server would point an image's client at ports of its own, and could free them while the
//! first says that its kernels may run.

use std::collections::BTreeSet;
use std::sync::Arc;

use jitport_core::platform::{Addr, Image};

use crate::fork_locks::PerProcess;

/// An address space, and where a client is in it.
type Client = (Addr, Addr);

static LEASED: PerProcess<BTreeSet<Client>> = PerProcess::for_static(BTreeSet::new());

/// The sole right to an image's client.
pub(super) struct Lease {
    client: Client,
    /// Outlives the lease, so that no new image is refused for lying where this one did.
    _image: Arc<dyn Image>,
}

impl Lease {
    /// Takes the client at `address`, unless someone has it.
    pub(super) fn take(image: &Arc<dyn Image>, address: Addr) -> Option<Self> {
        let client = (image.device().address_space(), address);
        LEASED.lock().insert(client).then(|| Self { client, _image: image.clone() })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        LEASED.lock().remove(&self.client);
    }
}
