//! Who owns a port: a two-flag handshake, in which each flag has a single writer.
//!
//! The client owns the port while the two flags are equal, and the server while they differ. A side
//! hands the port over by flipping its own flag with a release store, and touches the packets only
//! after an acquire load has shown that it is the owner. Unlike a lock, this needs no atomic
//! read-modify-write, which the bus between a host and a GPU may lack.

use core::cell::Cell;
use core::sync::atomic::Ordering::{Acquire, Release};

use super::{Buffer, Side};
use crate::platform::Device;
use crate::ports::mailbox::event::Log;
use crate::ports::mailbox::{Event, EventKind, ImageId, Limits};
use crate::sync::AtomicUsize;

/// What all the exchanges of one side of a buffer share.
pub(crate) struct PortContext<'a> {
    pub(crate) buffer: Buffer<'a>,
    pub(crate) side: Side,
    pub(crate) limits: Limits,
    /// The bytes that count against [`Limits::max_buffered`]. A client has no such limit.
    pub(crate) buffered: Option<&'a AtomicUsize>,
    pub(crate) log: &'a Log<'a>,
    pub(crate) image: Option<(ImageId, &'a dyn Device)>,
}

impl PortContext<'_> {
    /// Whether this side, whose own flag is `flag`, owns `port`.
    #[inline]
    pub(crate) fn owns(&self, port: usize, flag: bool) -> bool {
        let theirs = self.buffer.flags(self.side.other())[port].load(Acquire) != 0;
        (theirs != flag) == (self.side == Side::Server)
    }

    #[inline]
    pub(crate) fn hand_over(&self, port: usize, port_state: &PortStateCell) {
        let flag = !port_state.get().flag;
        self.buffer.flags(self.side)[port].store(flag.into(), Release);
        port_state.set(PortState { flag, owns: false, has_read: false, waits_for_peer: false });
    }

    #[cold]
    pub(crate) fn report(&self, opcode: u32, kind: EventKind<'_>) {
        (self.log)(Event { image: self.image.map(|(id, _)| id), opcode, kind });
    }
}

/// What a side knows about a port that it has open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PortState {
    /// This side's flag. It is kept here because the peer could overwrite the one in the buffer.
    pub(crate) flag: bool,
    pub(crate) owns: bool,
    /// This side has read the packets that it owns, so its next receive must first hand them back.
    pub(crate) has_read: bool,
    /// The exchange is pending because it waits for the peer, and not for some other future.
    pub(crate) waits_for_peer: bool,
}

impl PortState {
    #[inline]
    pub(crate) fn opened(flag: bool) -> Self {
        Self { flag, owns: true, has_read: false, waits_for_peer: false }
    }
}

/// A [`PortState`] that is shared by the exchange and by whoever will close the port.
///
/// It is packed into one byte. Separate fields would be stored one at a time and then loaded
/// together, which defeats the CPU's store forwarding.
#[derive(Default)]
pub(crate) struct PortStateCell(Cell<u8>);

impl PortStateCell {
    pub(crate) fn new(state: PortState) -> Self {
        let port_state = Self::default();
        port_state.set(state);
        port_state
    }

    #[inline(always)]
    pub(crate) fn get(&self) -> PortState {
        let bit = |number: u8| self.0.get() >> number & 1 != 0;
        PortState { flag: bit(0), owns: bit(1), has_read: bit(2), waits_for_peer: bit(3) }
    }

    #[inline(always)]
    pub(crate) fn set(&self, PortState { flag, owns, has_read, waits_for_peer }: PortState) {
        let bit = |number: u8, value: bool| u8::from(value) << number;
        self.0.set(bit(0, flag) | bit(1, owns) | bit(2, has_read) | bit(3, waits_for_peer));
    }
}
