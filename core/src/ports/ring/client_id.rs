//! The server's name for a client.

/// Names one client. No name is given again in a process until 2³² clients later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClientId {
    pub(super) serial: u32,
    pub(super) slot: u32,
}

impl ClientId {
    /// The name as a number, which is never below 2³².
    pub fn to_bits(self) -> u64 {
        u64::from(self.serial) << 32 | u64::from(self.slot)
    }

    /// The inverse of [`to_bits`](Self::to_bits).
    pub fn from_bits(bits: u64) -> Self {
        Self { serial: (bits >> 32) as u32, slot: bits as u32 }
    }
}
