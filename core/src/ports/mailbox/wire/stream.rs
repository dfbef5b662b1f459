//! Byte streams, LLVM's `send_n` and `recv_n`: a byte string for each lane, in as many packets as
//! the longest needs.
//!
//! A lane's first packet holds its length and 56 bytes, and each later one 64 bytes. The packet of
//! a lane that has finished is left alone.

#[cfg(feature = "alloc")]
use alloc::vec::Vec;
use core::array;

use super::{Exchange, Mask, Packet};
#[cfg(feature = "alloc")]
use crate::ports::mailbox::TooLongError;

const PACKET: usize = size_of::<Packet>();
const LENGTH: usize = size_of::<u64>();
const FIRST_PIECE: usize = PACKET - LENGTH;

impl Exchange<'_> {
    /// Receives a byte string from each lane, and gives `each` its pieces as they come.
    ///
    /// Returns the lanes that announced more than [`max_stream`](Self::max_stream) bytes. Their
    /// packets are still received, because the wave will send them anyway, and are discarded.
    pub async fn recv_stream(&mut self, mut each: impl FnMut(usize, &[u8])) -> Mask {
        let (mut left, mut longest, mut too_long) = ([0; 64], 0, 0);
        let mut deliver = |lane, left: &mut u32, bytes: &[u8]| {
            let len = bytes.len().min(*left as usize);
            *left -= len as u32;
            if len > 0 {
                each(lane, &bytes[..len]);
            }
        };

        self.wait_for_packets().await;
        for lane in self.lanes {
            let packet @ [len, ..] = self.load(lane);
            longest = longest.max(len);
            match u32::try_from(len) {
                Ok(len) if len <= self.context.limits.max_stream => left[lane] = len,
                _ => too_long |= 1 << lane,
            }
            deliver(lane, &mut left[lane], &bytes_of(packet)[LENGTH..]);
        }
        for _ in 0..longest.saturating_sub(FIRST_PIECE as u64).div_ceil(PACKET as u64) {
            self.wait_for_packets().await;
            for lane in self.lanes {
                if left[lane] > 0 {
                    deliver(lane, &mut left[lane], &bytes_of(self.load(lane)));
                }
            }
        }
        Mask::from_bits(too_long)
    }

    /// Receives a byte string from each lane. The result is indexed by lane, and an idle lane's
    /// string is empty.
    ///
    /// The strings count against the server's [budget](Self::claim) while they arrive. A lane that
    /// exceeds it gets an error and its bytes are freed, so that the other lanes can finish.
    #[cfg(feature = "alloc")]
    pub async fn recv_bytes(&mut self) -> Vec<Result<Vec<u8>, TooLongError>> {
        let (mut strings, mut claim) = (alloc::vec![Ok(Vec::new()); self.width()], self.claim());
        let keep = |lane: usize, piece: &[u8]| {
            let Ok(string) = &mut strings[lane] else { return };
            match claim.grow(piece.len()) {
                Ok(()) => string.extend_from_slice(piece),
                Err(error) => {
                    claim.shrink(string.len());
                    strings[lane] = Err(error);
                }
            }
        };
        for lane in self.recv_stream(keep).await {
            strings[lane] = Err(TooLongError { limit: self.max_stream(), is_shared: false });
        }
        strings
    }

    /// Sends each lane the byte string that `bytes` returns for it. `bytes` is called again for
    /// each packet.
    pub async fn send_stream<'b>(&mut self, bytes: impl Fn(usize) -> &'b [u8]) {
        let mut longest = 0;
        self.send(|lane| {
            let bytes = bytes(lane);
            longest = longest.max(bytes.len());
            let [a, b, c, d, e, f, g, _] = packet_of(bytes);
            [bytes.len() as u64, a, b, c, d, e, f, g]
        })
        .await;
        for offset in (FIRST_PIECE..longest).step_by(PACKET) {
            self.wait_for_ownership().await;
            for lane in self.lanes {
                if let Some(rest @ [_, ..]) = bytes(lane).get(offset..) {
                    self.store(lane, packet_of(rest));
                }
            }
            self.hand_over();
        }
    }
}

fn bytes_of(packet: Packet) -> [u8; PACKET] {
    let mut bytes = [0; PACKET];
    bytes.copy_from_slice(packet.map(u64::to_le_bytes).as_flattened());
    bytes
}

/// The first 64 of `bytes`, padded with zeros.
fn packet_of(bytes: &[u8]) -> Packet {
    let (mut padded, len) = ([0; PACKET], bytes.len().min(PACKET));
    padded[..len].copy_from_slice(&bytes[..len]);
    array::from_fn(|index| u64::from_le_bytes(padded.as_chunks().0[index]))
}
