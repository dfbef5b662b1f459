//! The byte layout of the shared buffer, and of the client object through which an image finds it.
//!
//! With N ports and L lanes, all little-endian:
//!
//! | Bytes | Hold |
//! |---|---|
//! | 64, in layout 2 only | the doorbell: the addresses of a count and an event mailbox, and an event id |
//! | 4N | the server's flags |
//! | 4N | the client's flags |
//! | 16N | headers: the active lanes, and the opcode |
//! | 64NL | packets |

use core::ffi::CStr;
use core::sync::atomic::Ordering::Relaxed;

use super::Mask;
use crate::platform::{Addr, Wiring};
use crate::ports::copy::{WORD, load_word};
use crate::ports::mailbox::DeviceError;
use crate::prefetch::will_load;
use crate::sync::AtomicU32;

/// The variable through which an image finds its ports.
pub const CLIENT_SYMBOL: &CStr = c"__llvm_rpc_client";

const HEADER_WORDS: usize = 4;
pub(crate) const PACKET_WORDS: usize = 16;

/// The offset of an unused word in the doorbell's padding. It serves as the event mailbox of a
/// signal that has none, because a client of early LLVM 23 stores there without checking for null.
const SPARE_EVENT_MAILBOX: u64 = 32;

/// A version of LLVM's protocol. Nothing tells them apart but the size of `__llvm_rpc_client`.
///
/// That size is 552 bytes in layout 1 and 2,096 in layout 2, and any other is refused. LLVM
/// promises its layout only within a major version, and these were taken from development
/// snapshots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layout {
    /// That of LLVM 20 to 22, which has no doorbell.
    V1,
    /// That of LLVM 23.
    V2,
}

impl Layout {
    pub(crate) const ALL: [Self; 2] = [Self::V1, Self::V2];

    pub(crate) fn of_client(len: usize) -> Result<Self, DeviceError> {
        let mut known = Self::ALL.into_iter();
        known.find(|layout| layout.client_len() == len).ok_or(DeviceError::ClientSize(len))
    }

    /// The size of `__llvm_rpc_client`, the variable through which an image finds its ports.
    pub const fn client_len(self) -> usize {
        self.fields() * size_of::<u64>() + self.max_ports() as usize / 8
    }

    /// The most ports in a buffer.
    pub const fn max_ports(self) -> u32 {
        match self {
            Self::V1 => 4096,
            Self::V2 => 16384,
        }
    }

    /// How many 64-bit fields the client object has. A lock bit for each port follows them.
    pub(crate) const fn fields(self) -> usize {
        match self {
            Self::V1 => 5,
            Self::V2 => 6,
        }
    }

    #[inline]
    pub(crate) const fn doorbell_words(self) -> usize {
        match self {
            Self::V1 => 0,
            Self::V2 => 16,
        }
    }
}

/// One of the two ends of a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Server,
    Client,
}

impl Side {
    #[inline]
    pub(crate) const fn other(self) -> Self {
        match self {
            Self::Server => Self::Client,
            Self::Client => Self::Server,
        }
    }
}

/// The shape of a buffer, which the buffer itself does not record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    pub(crate) layout: Layout,
    pub(crate) ports: usize,
    pub(crate) width: usize,
}

impl Geometry {
    /// `ports` ports, for waves of `width` lanes.
    pub const fn new(layout: Layout, ports: u32, width: u32) -> Result<Self, DeviceError> {
        if !matches!(width, 1 | 32 | 64) {
            Err(DeviceError::Width(width))
        } else if ports == 0 || ports > layout.max_ports() {
            Err(DeviceError::Ports { ports, most: layout.max_ports() })
        } else {
            Ok(Self { layout, ports: ports as usize, width: width as usize })
        }
    }

    /// The bytes in the buffer.
    ///
    /// With N ports and L lanes that is 24N + 64NL, and 64 more in layout 2. For 4,096 waves of 64
    /// lanes it is 16.1 MiB.
    pub const fn buffer_len(self) -> usize {
        (self.packets() + self.ports * self.width * PACKET_WORDS) * WORD
    }

    pub(crate) const fn flags(self, side: Side) -> usize {
        self.layout.doorbell_words() + side as usize * self.ports
    }

    const fn headers(self) -> usize {
        self.flags(Side::Client) + self.ports
    }

    const fn packets(self) -> usize {
        self.headers() + self.ports * HEADER_WORDS
    }

    /// LLVM's `rpc::Client` or `rpc::Server` for a buffer at `base`, with every port unlocked.
    pub(crate) fn rpc_object(self, side: Side, base: Addr) -> RpcObject {
        let at = |word: usize| base.get().wrapping_add((word * WORD) as u64);
        let doorbell = (self.layout == Layout::V2).then_some(0);
        let arrays = [self.flags(side.other()), self.flags(side), self.headers(), self.packets()];
        let pointers = doorbell.into_iter().chain(arrays).map(at);

        let mut object = RpcObject::blank(self.layout);
        let fields = [self.ports as u64].into_iter().chain(pointers);
        for (bytes, field) in object.bytes.as_chunks_mut().0.iter_mut().zip(fields) {
            *bytes = field.to_le_bytes();
        }
        object
    }
}

/// The bytes of a client or a server, as LLVM's C++ lays them out.
#[repr(C, align(8))]
pub(crate) struct RpcObject {
    bytes: [u8; Layout::V2.client_len()],
    len: usize,
}

impl RpcObject {
    /// The object as an image is loaded with it.
    pub(crate) const fn blank(layout: Layout) -> Self {
        Self { bytes: [0; _], len: layout.client_len() }
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[..self.len]
    }

    /// Whether this client points to ports: its outbox follows an inbox with a word for each.
    pub(crate) fn points_to_ports(&self, layout: Layout) -> bool {
        let field = |index: usize| u64::from_le_bytes(self.bytes.as_chunks().0[index]);
        let (ports, inbox) = (u64::from(field(0) as u32), layout.fields() - 4);
        ports > 0 && field(inbox + 1).wrapping_sub(field(inbox)) == ports * WORD as u64
    }
}

/// A shared buffer, split into its arrays.
#[derive(Clone, Copy)]
pub(crate) struct Buffer<'a> {
    pub(crate) geometry: Geometry,
    pub(crate) words: &'a [AtomicU32],
    flags: [&'a [AtomicU32]; 2],
    headers: &'a [[AtomicU32; HEADER_WORDS]],
    packets: &'a [[AtomicU32; PACKET_WORDS]],
}

impl<'a> Buffer<'a> {
    pub(crate) fn new(words: &'a [AtomicU32], geometry: Geometry) -> Result<Self, DeviceError> {
        let words = words.get(..geometry.buffer_len() / WORD).ok_or(DeviceError::Memory)?;
        let flags = |side| &words[geometry.flags(side)..][..geometry.ports];
        Ok(Self {
            geometry,
            words,
            flags: [Side::Server, Side::Client].map(flags),
            headers: words[geometry.headers()..geometry.packets()].as_chunks().0,
            packets: words[geometry.packets()..].as_chunks().0,
        })
    }

    /// The flags that `side` writes, one for each port.
    #[inline]
    pub(crate) fn flags(&self, side: Side) -> &'a [AtomicU32] {
        self.flags[side as usize]
    }

    #[inline]
    pub(crate) fn packet(&self, port: usize, lane: usize) -> &'a [AtomicU32; PACKET_WORDS] {
        &self.packets[port * self.geometry.width + lane]
    }

    /// A hint that a port's header and first packet will be read.
    #[inline]
    pub(crate) fn prefetch(&self, port: usize) {
        will_load(self.headers.as_ptr().wrapping_add(port));
        will_load(self.packets.as_ptr().wrapping_add(port * self.geometry.width));
    }

    /// A port's opcode and active lanes.
    #[inline]
    pub(crate) fn header(&self, port: usize) -> (u32, Mask) {
        let [low, high, opcode, _] = &self.headers[port];
        (load_word(opcode), self.within_width(load_u64([low, high])))
    }

    pub(crate) fn set_header(&self, port: usize, opcode: u32, lanes: Mask) {
        let [low, high, opcode_word, _] = &self.headers[port];
        store_u64([low, high], lanes.bits());
        opcode_word.store(opcode, Relaxed);
    }

    #[inline]
    pub(crate) fn within_width(&self, lanes: u64) -> Mask {
        Mask::from_bits(lanes & Mask::first(self.geometry.width).bits())
    }

    /// Fills in the doorbell of a layout that has one. The device sees the buffer at `base`.
    pub(crate) fn write_doorbell(&self, wiring: Wiring, base: Addr) {
        let spare = Addr::new(base.get().wrapping_add(SPARE_EVENT_MAILBOX));
        let (mailbox, event_id) = wiring.interrupt.unwrap_or((spare, 0));
        let fields = [wiring.count.get(), mailbox.get(), event_id.into()];
        let doorbell = self.words[..self.geometry.layout.doorbell_words()].as_chunks().0;
        for (words, field) in doorbell.iter().zip(fields) {
            store_u64(words.each_ref(), field);
        }
    }
}

#[inline]
pub(crate) fn load_u64([low, high]: [&AtomicU32; 2]) -> u64 {
    u64::from(load_word(low)) | u64::from(load_word(high)) << 32
}

#[inline]
pub(crate) fn store_u64([low, high]: [&AtomicU32; 2], value: u64) {
    low.store(value as u32, Relaxed);
    high.store((value >> 32) as u32, Relaxed);
}

#[cfg(test)]
mod tests {
    use std::vec::Vec;

    use super::*;

    /// The byte offsets of the server's flags, the client's, the headers, the packets and the end.
    fn offsets(layout: Layout, ports: u32, width: u32) -> [usize; 5] {
        let at = Geometry::new(layout, ports, width).unwrap();
        let words = [at.flags(Side::Server), at.flags(Side::Client), at.headers(), at.packets()];
        let [server, client, headers, packets] = words.map(|word| word * WORD);
        [server, client, headers, packets, at.buffer_len()]
    }

    #[test]
    fn the_arrays_lie_where_llvm_puts_them() {
        use Layout::{V1, V2};
        assert_eq!(offsets(V1, 1, 1), [0, 4, 8, 24, 88]);
        assert_eq!(offsets(V2, 1, 1), [64, 68, 72, 88, 152]);
        assert_eq!(offsets(V1, 3, 1), [0, 12, 24, 72, 264]);
        assert_eq!(offsets(V2, 3, 1), [64, 76, 88, 136, 328]);
        assert_eq!(offsets(V1, 8, 32), [0, 32, 64, 192, 16576]);
        assert_eq!(offsets(V2, 8, 32), [64, 96, 128, 256, 16640]);
        assert_eq!(offsets(V1, 64, 64), [0, 256, 512, 1536, 263_680]);
        assert_eq!(offsets(V2, 64, 64), [64, 320, 576, 1600, 263_744]);
        assert_eq!(offsets(V1, 4096, 64), [0, 16384, 32768, 98304, 16_875_520]);
        assert_eq!(offsets(V2, 4096, 64), [64, 16448, 32832, 98368, 16_875_584]);
        assert_eq!(offsets(V2, 16384, 64), [64, 65600, 131_136, 393_280, 67_502_144]);
        assert_eq!(
            Geometry::new(V1, 16384, 64),
            Err(DeviceError::Ports { ports: 16384, most: 4096 })
        );
    }

    #[test]
    fn the_client_has_llvms_fields_and_no_lock_held() {
        let client = |layout| -> Vec<u64> {
            let object =
                Geometry::new(layout, 3, 1).unwrap().rpc_object(Side::Client, Addr::new(1000));
            object.bytes().as_chunks().0.iter().copied().map(u64::from_le_bytes).collect()
        };
        assert_eq!(client(Layout::V1), [&[3, 1000, 1012, 1024, 1072][..], &[0; 512 / 8]].concat());
        assert_eq!(
            client(Layout::V2),
            [&[3, 1000, 1064, 1076, 1088, 1136][..], &[0; 2048 / 8]].concat()
        );
    }

    #[test]
    fn only_two_sizes_of_client_are_known() {
        let known = (0..5000).filter_map(|len| Some((len, Layout::of_client(len).ok()?)));
        assert_eq!(known.collect::<Vec<_>>(), [(552, Layout::V1), (2096, Layout::V2)]);
    }
}
