//! The reports that LLVM's sanitizers send from a GPU. Each is one lane's packet, with no reply.
//!
//! Any 64 bytes decode: a kind from a later LLVM keeps its number. Addresses are the device's.

mod race;
mod undefined;

use core::fmt;

pub use race::{DataRace, Peer, RacingAccess};
pub use undefined::{Check, UndefinedBehavior};

/// What a sanitizer found. It displays as one line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finding {
    /// From UndefinedBehaviorSanitizer.
    UndefinedBehavior(UndefinedBehavior),
    /// From ConcurrencySanitizer.
    DataRace(DataRace),
}

/// The opcode of an [`UndefinedBehavior`].
pub const UNDEFINED_BEHAVIOR: u32 = 0x7300_0000;
/// The opcode of a [`DataRace`].
pub const DATA_RACE: u32 = 0x7300_0001;

/// What `packet` reports, if `opcode` is a sanitizer's.
pub fn decode(opcode: u32, packet: &[u64; 8]) -> Option<Finding> {
    match opcode {
        UNDEFINED_BEHAVIOR => Some(Finding::UndefinedBehavior(UndefinedBehavior::decode(packet))),
        DATA_RACE => Some(Finding::DataRace(DataRace::decode(packet))),
        _ => None,
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::UndefinedBehavior(finding) => finding.fmt(f),
            Self::DataRace(finding) => finding.fmt(f),
        }
    }
}
