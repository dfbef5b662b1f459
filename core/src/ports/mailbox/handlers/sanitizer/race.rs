//! ConcurrencySanitizer's packet.
//!
//! ```text
//! byte  0   8        16       24    28     32    36       48        54    55, 56, 57
//!       pc  peer pc  address  size  flags  kind  block*3  thread*3  lane  peer's lane, flags, size
//! ```

use core::fmt;

use crate::platform::Addr;

const ATOMIC: u32 = 1;
const COMPOUND: u32 = 2;
const WRITE: u32 = 4;

/// Two accesses to one address with nothing to order them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DataRace {
    /// The address that was raced for.
    pub address: Addr,
    /// The access that noticed.
    pub access: RacingAccess,
    /// Its block, as x, y and z.
    pub block: [u32; 3],
    /// Its thread in that block.
    pub thread: [u16; 3],
    /// Its lane.
    pub lane: u8,
    /// What is known of the other access.
    pub peer: Peer,
}

/// One side of a [`DataRace`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RacingAccess {
    /// Where the code called the sanitizer.
    pub pc: Addr,
    /// How many bytes it touches.
    pub size: u32,
    /// Whether it reads. A compound access, such as `+=`, both reads and writes.
    pub reads: bool,
    /// Whether it writes.
    pub writes: bool,
    /// Whether it is atomic.
    pub atomic: bool,
}

/// The other side of a [`DataRace`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Peer {
    /// An access that the sanitizer saw.
    Access(RacingAccess),
    /// The same instruction, in this other lane of the wave.
    Lane(u8),
    /// Something that the sanitizer did not see, such as code built without it.
    Unseen,
    /// A kind of race that this version does not know, by its number.
    Unknown(u32),
}

impl DataRace {
    pub(super) fn decode(packet: &[u64; 8]) -> Self {
        let &[pc, peer_pc, address, ..] = packet;
        let half = |offset: usize| (packet[offset / 8] >> (offset % 8 * 8)) as u32;
        let byte = |offset| half(offset) as u8;
        let peer = match half(32) {
            _ if peer_pc != 0 => {
                Peer::Access(RacingAccess::new(peer_pc, byte(57).into(), byte(56).into()))
            }
            0 | 1 => Peer::Unseen,
            2 => Peer::Lane(byte(55)),
            kind => Peer::Unknown(kind),
        };
        Self {
            address: Addr::new(address),
            access: RacingAccess::new(pc, half(24), half(28)),
            block: [36, 40, 44].map(half),
            thread: [48, 50, 52].map(|offset| half(offset) as u16),
            lane: byte(54),
            peer,
        }
    }
}

impl RacingAccess {
    fn new(pc: u64, size: u32, flags: u32) -> Self {
        let writes = flags & WRITE != 0;
        let reads = !writes || flags & COMPOUND != 0;
        Self { pc: Addr::new(pc), size, reads, writes, atomic: flags & ATOMIC != 0 }
    }
}

impl fmt::Display for DataRace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { address, access, block, thread, lane, peer } = self;
        write!(f, "data race at {address}: {access} ")?;
        write!(f, "in block {block:?}, thread {thread:?}, lane {lane}, against ")?;
        match peer {
            Peer::Access(access) => access.fmt(f),
            Peer::Lane(lane) => write!(f, "lane {lane} of the same wave"),
            Peer::Unseen => f.write_str("an access that was not seen"),
            Peer::Unknown(kind) => write!(f, "an access of kind {kind}"),
        }
    }
}

impl fmt::Display for RacingAccess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let atomic = if self.atomic { "atomic " } else { "" };
        let verb = match (self.reads, self.writes) {
            (true, true) => "update",
            (false, true) => "write",
            (_, false) => "read",
        };
        write!(f, "{}-byte {atomic}{verb} at pc {}", self.size, self.pc)
    }
}

#[cfg(test)]
mod tests {
    use std::string::ToString;

    use super::*;

    fn decode(peer_pc: u64, kind: u64) -> DataRace {
        DataRace::decode(&[
            0x100,
            peer_pc,
            0x7000,
            0x0000_0004_0000_0008,
            0x0000_0001_0000_0000 | kind,
            0x0000_0003_0000_0002,
            0x1f07_0006_0005_0004,
            0xdead_dead_dead_0207,
        ])
    }

    #[test]
    fn every_field_of_a_race_is_read_from_its_place() {
        assert_eq!(
            decode(0x200, 0).to_string(),
            "data race at 0x7000: 8-byte write at pc 0x100 in block [1, 2, 3], thread [4, 5, 6], \
             lane 7, against 2-byte atomic update at pc 0x200"
        );
    }

    #[test]
    fn a_peer_without_a_pc_is_told_by_the_kind() {
        let peers = [0, 1, 2, 3].map(|kind| decode(0, kind).peer);
        assert_eq!(peers, [Peer::Unseen, Peer::Unseen, Peer::Lane(31), Peer::Unknown(3)]);
    }
}
