//! Taking turns at one port.
//!
//! Each side has a flag that only it writes. The client owns the port while the two are equal, and
//! the server while they differ. A side hands the port over by flipping its flag with a release
//! store, and touches packets only after an acquire load has shown that it is the owner.

use core::cell::Cell;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Acquire, Release};
use core::task::Poll;
use core::{array, fmt, future, mem};

use super::layout::{Buffer, Side, load_long, store_long};
use super::{Event, EventKind, ImageId, Limits, Log, Mask};
use crate::platform::Device;
use crate::sync::AtomicU32;

/// What one lane sends or receives in one turn.
pub type Packet = [u64; 8];

/// What all the exchanges of one side of a buffer share.
pub(super) struct Link<'a> {
    pub(super) buffer: Buffer<'a>,
    pub(super) side: Side,
    pub(super) limits: Limits,
    /// The bytes that count against [`Limits::max_buffered`].
    pub(super) buffered: &'a AtomicUsize,
    pub(super) log: &'a Log<'a>,
    pub(super) image: Option<(ImageId, &'a dyn Device)>,
}

impl Link<'_> {
    /// Whether this side, whose own flag is `flag`, owns `port`.
    #[inline]
    pub(super) fn owns(&self, port: usize, flag: bool) -> bool {
        let theirs = self.buffer.flags(self.side.other())[port].load(Acquire) != 0;
        (theirs != flag) == (self.side == Side::Server)
    }

    #[inline]
    pub(super) fn hand_over(&self, port: usize, turn: &Turn) {
        let flag = !turn.get().flag;
        self.buffer.flags(self.side)[port].store(flag.into(), Release);
        turn.set(State { flag, owns: false, has_read: false, waits: false });
    }

    #[cold]
    pub(super) fn report(&self, opcode: u32, kind: EventKind<'_>) {
        (self.log)(Event { image: self.image.map(|(id, _)| id), opcode, kind });
    }
}

/// What a side knows about a port that it has open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct State {
    /// A private copy of its own flag, which the peer could overwrite in the buffer.
    pub(super) flag: bool,
    pub(super) owns: bool,
    /// It has read the packets that it owns, so its next receive must first give them back.
    pub(super) has_read: bool,
    /// It is waiting for the peer, and not for anything else.
    pub(super) waits: bool,
}

impl State {
    #[inline]
    pub(super) fn opened(flag: bool) -> Self {
        Self { flag, owns: true, has_read: false, waits: false }
    }
}

/// A port's state, shared by the exchange and by whoever will close the port.
///
/// It is one byte. Fields of their own get stored singly and loaded together, which stalls the CPU.
#[derive(Default)]
pub(super) struct Turn(Cell<u8>);

impl Turn {
    pub(super) fn new(state: State) -> Self {
        let turn = Self::default();
        turn.set(state);
        turn
    }

    #[inline(always)]
    pub(super) fn get(&self) -> State {
        let bit = |number: u8| self.0.get() >> number & 1 != 0;
        State { flag: bit(0), owns: bit(1), has_read: bit(2), waits: bit(3) }
    }

    #[inline(always)]
    pub(super) fn set(&self, State { flag, owns, has_read, waits }: State) {
        let bit = |number: u8, value: bool| u8::from(value) << number;
        self.0.set(bit(0, flag) | bit(1, owns) | bit(2, has_read) | bit(3, waits));
    }
}

/// One call, from either side: an open port, and the lanes that take part.
///
/// The client begins with a send and the server with a receive. From then on each operation of one
/// side must meet its opposite on the other, as the opcode prescribes. Nothing can check that.
///
/// The operations touch the active lanes only, in order. They use no waker: poll them again.
pub struct Exchange<'a> {
    pub(super) link: &'a Link<'a>,
    pub(super) turn: &'a Turn,
    pub(super) port: usize,
    pub(super) opcode: u32,
    pub(super) lanes: Mask,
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
        self.link.buffer.geometry.width
    }

    /// The port's index in its buffer.
    pub fn port(&self) -> usize {
        self.port
    }

    /// The most bytes that are taken from one lane in one stream.
    pub fn max_stream(&self) -> usize {
        self.link.limits.max_stream as usize
    }

    /// The image that calls. A client, and a handler that liboffload runs, are not told.
    pub fn image(&self) -> Option<ImageId> {
        self.link.image.map(|(id, _)| id)
    }

    /// The device of that [`image`](Self::image).
    pub fn device(&self) -> Option<&'a dyn Device> {
        self.link.image.map(|(_, device)| device)
    }

    /// Logs something that is wrong with this exchange.
    pub fn complain(&self, message: impl fmt::Display) {
        self.complainer()(format_args!("{message}"));
    }

    /// A function that [complains](Self::complain), for use while the exchange is borrowed.
    #[doc(hidden)] // For the shell, which logs a handler's panic.
    #[inline]
    pub fn complainer(&self) -> impl Fn(fmt::Arguments<'_>) + use<'a> {
        let (link, opcode) = (self.link, self.opcode);
        move |message| link.report(opcode, EventKind::Complaint(message))
    }

    /// Receives a packet from each lane.
    #[inline]
    pub async fn recv(&mut self, mut each: impl FnMut(usize, Packet)) {
        self.receive_turn().await;
        self.lanes.into_iter().for_each(|lane| each(lane, self.load(lane)));
    }

    /// Sends each lane a packet.
    #[inline]
    pub async fn send(&mut self, mut each: impl FnMut(usize) -> Packet) {
        self.own().await;
        self.lanes.into_iter().for_each(|lane| self.store(lane, each(lane)));
        self.hand_over();
    }

    /// Receives a packet from each lane, and sends it back as `edit` leaves it.
    #[inline]
    pub async fn recv_and_send(&mut self, mut edit: impl FnMut(usize, &mut Packet)) {
        self.receive_turn().await;
        for lane in self.lanes {
            let words = self.words(lane);
            let request = words.map(load_long);
            let mut reply = request;
            edit(lane, &mut reply);
            // The compiler drops the stores that it can see are not needed.
            for index in (0..words.len()).filter(|&index| reply[index] != request[index]) {
                store_long(words[index], reply[index]);
            }
        }
        self.hand_over();
    }

    /// Waits for packets that this side has not read yet.
    #[inline]
    pub(super) async fn receive_turn(&self) {
        if self.turn.get().has_read {
            self.hand_over();
        }
        self.own().await;
        self.turn.set(State { has_read: true, ..self.turn.get() });
    }

    /// Waits until this side owns the port.
    ///
    /// After a hand-over it is pending at least once, so that a quick peer cannot keep the server
    /// from the other ports.
    #[inline]
    pub(super) fn own(&self) -> impl Future<Output = ()> {
        future::poll_fn(|_| {
            let mut state = self.turn.get();
            if state.owns {
                return Poll::Ready(());
            }
            state.owns = mem::take(&mut state.waits) && self.link.owns(self.port, state.flag);
            self.turn.set(State { waits: !state.owns, ..state });
            if state.owns { Poll::Ready(()) } else { Poll::Pending }
        })
    }

    #[inline]
    pub(super) fn hand_over(&self) {
        self.link.hand_over(self.port, self.turn);
    }

    #[inline]
    pub(super) fn load(&self, lane: usize) -> Packet {
        self.words(lane).map(load_long)
    }

    #[inline]
    pub(super) fn store(&self, lane: usize, packet: Packet) {
        self.words(lane).into_iter().zip(packet).for_each(|(to, value)| store_long(to, value));
    }

    #[inline]
    fn words(&self, lane: usize) -> [[&'a AtomicU32; 2]; 8] {
        let words = self.link.buffer.packet(self.port, lane).as_chunks().0;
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
