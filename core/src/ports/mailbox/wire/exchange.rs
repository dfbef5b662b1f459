//! One call on an open port: the operations that move packets between the two sides.

use core::task::Poll;
use core::{array, fmt, future, mem};

use super::layout::{load_u64, store_u64};
use super::{Mask, PortContext, PortState, PortStateCell};
use crate::platform::Device;
use crate::ports::mailbox::{EventKind, ImageId};
use crate::sync::AtomicU32;

/// What one lane sends or receives in one turn.
pub type Packet = [u64; 8];

/// One call, from either side: an open port, and the lanes that take part.
///
/// The client begins with a send and the server with a receive. From then on each operation of one
/// side must meet its opposite on the other, as the opcode prescribes. Nothing can check that.
///
/// Each operation visits the active lanes in ascending order. Its future never uses the waker, so
/// whoever runs it must poll again.
pub struct Exchange<'a> {
    pub(crate) context: &'a PortContext<'a>,
    pub(crate) port_state: &'a PortStateCell,
    pub(crate) port: usize,
    pub(crate) opcode: u32,
    pub(crate) lanes: Mask,
}

impl<'a> Exchange<'a> {
    /// What the wave asks for.
    #[inline]
    pub fn opcode(&self) -> u32 {
        self.opcode
    }

    /// The lanes that take part. There may be gaps, or none at all.
    #[inline]
    pub fn lanes(&self) -> Mask {
        self.lanes
    }

    /// The lanes in a wave. Every active lane's number is less.
    #[inline]
    pub fn width(&self) -> usize {
        self.context.buffer.geometry.width
    }

    /// The port's index in its buffer.
    pub fn port(&self) -> usize {
        self.port
    }

    /// The most bytes that are taken from one lane in one stream.
    pub fn max_stream(&self) -> usize {
        self.context.limits.max_stream as usize
    }

    /// The image that made the call. It is `None` on the client's side, and in a handler that
    /// liboffload's server runs.
    pub fn image(&self) -> Option<ImageId> {
        self.context.image.map(|(id, _)| id)
    }

    /// The device of that [`image`](Self::image).
    pub fn device(&self) -> Option<&'a dyn Device> {
        self.context.image.map(|(_, device)| device)
    }

    /// Logs something that is wrong with this exchange.
    pub fn complain(&self, message: impl fmt::Display) {
        self.context.report(self.opcode, EventKind::Complaint(format_args!("{message}")));
    }

    /// Receives a packet from each lane.
    #[inline]
    pub async fn recv(&mut self, mut each: impl FnMut(usize, Packet)) {
        self.wait_for_packets().await;
        self.lanes.into_iter().for_each(|lane| each(lane, self.load(lane)));
    }

    /// Sends each lane a packet.
    #[inline]
    pub async fn send(&mut self, mut each: impl FnMut(usize) -> Packet) {
        self.wait_for_ownership().await;
        self.lanes.into_iter().for_each(|lane| self.store(lane, each(lane)));
        self.hand_over();
    }

    /// Receives a packet from each lane, and sends it back as `edit` leaves it.
    #[inline]
    pub async fn recv_and_send(&mut self, mut edit: impl FnMut(usize, &mut Packet)) {
        self.wait_for_packets().await;
        for lane in self.lanes {
            let words = self.words(lane);
            let request = words.map(load_u64);
            let mut reply = request;
            edit(lane, &mut reply);
            // Only changed words are stored, so the compiler can drop the stores of words that
            // `edit` never touches.
            for index in (0..words.len()).filter(|&index| reply[index] != request[index]) {
                store_u64(words[index], reply[index]);
            }
        }
        self.hand_over();
    }

    /// Waits for packets that this side has not read yet. If it has read the ones that it owns, it
    /// first hands the port over, so that the peer can send more.
    #[inline]
    pub(crate) async fn wait_for_packets(&self) {
        if self.port_state.get().has_read {
            self.hand_over();
        }
        self.wait_for_ownership().await;
        self.port_state.set(PortState { has_read: true, ..self.port_state.get() });
    }

    /// Waits until this side owns the port.
    ///
    /// After a hand-over it is pending at least once, so that a quick peer cannot keep the server
    /// from the other ports.
    #[inline]
    pub(crate) fn wait_for_ownership(&self) -> impl Future<Output = ()> {
        future::poll_fn(|_| {
            let mut state = self.port_state.get();
            if state.owns {
                return Poll::Ready(());
            }
            state.owns =
                mem::take(&mut state.waits_for_peer) && self.context.owns(self.port, state.flag);
            self.port_state.set(PortState { waits_for_peer: !state.owns, ..state });
            if state.owns { Poll::Ready(()) } else { Poll::Pending }
        })
    }

    #[inline]
    pub(crate) fn hand_over(&self) {
        self.context.hand_over(self.port, self.port_state);
    }

    #[inline]
    pub(crate) fn load(&self, lane: usize) -> Packet {
        self.words(lane).map(load_u64)
    }

    #[inline]
    pub(crate) fn store(&self, lane: usize, packet: Packet) {
        self.words(lane).into_iter().zip(packet).for_each(|(to, value)| store_u64(to, value));
    }

    #[inline]
    fn words(&self, lane: usize) -> [[&'a AtomicU32; 2]; 8] {
        let words = self.context.buffer.packet(self.port, lane).as_chunks().0;
        array::from_fn(|index| words[index].each_ref())
    }
}

impl fmt::Debug for Exchange<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exchange")
            .field("port", &self.port)
            .field("opcode", &format_args!("{:#x}", self.opcode))
            .field("lanes", &self.lanes)
            .finish_non_exhaustive()
    }
}
