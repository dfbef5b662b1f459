//! The device's side of the ports, for host threads that stand in for waves.

use core::fmt;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::time::Duration;

use super::{Buffer, Exchange, Geometry, Mask, PortContext, PortState, PortStateCell, Side};
use crate::platform::Signal;
use crate::ports::mailbox::{DeviceError, Limits};
use crate::sync::AtomicU32;

/// Opens ports as LLVM's `rpc::Client` does. Any number of threads, each a wave, can share one.
pub struct Client<'a> {
    context: PortContext<'a>,
    locks: &'a [AtomicU32],
    signal: Option<&'a dyn Signal>,
}

impl<'a> Client<'a> {
    /// A client of the ports in `buffer`.
    ///
    /// `locks` has a bit for each port, at first zero. All the clients of a buffer share it.
    pub fn new(
        buffer: &'a [AtomicU32],
        geometry: Geometry,
        locks: &'a [AtomicU32],
    ) -> Result<Self, DeviceError> {
        let buffer = Buffer::new(buffer, geometry)?;
        let locks = locks.get(..geometry.ports.div_ceil(32)).ok_or(DeviceError::Memory)?;
        let limits =
            Limits::new().max_stream(u32::MAX).max_buffered(usize::MAX).patience(Duration::MAX);
        let context = PortContext {
            buffer,
            side: Side::Client,
            limits,
            buffered: None,
            log: &|_| (),
            image: None,
        };
        Ok(Self { context, locks, signal: None })
    }

    /// Rings `signal` whenever a port is opened, as a client of layout 2 does.
    pub fn ringing(self, signal: &'a dyn Signal) -> Self {
        Self { signal: Some(signal), ..self }
    }

    /// Opens the first free port, if there is one. Lanes beyond the wave's width are left out.
    pub fn try_open(&self, opcode: u32, lanes: Mask) -> Option<Call<'_>> {
        let buffer = &self.context.buffer;
        let lanes = buffer.within_width(lanes.bits());
        let (lock, flag) = (0..buffer.geometry.ports).find_map(|port| {
            let lock = PortLock::try_take(self.locks, port)?;
            let flag = buffer.flags(Side::Client)[port].load(Relaxed) != 0;
            self.context.owns(port, flag).then_some((lock, flag))
        })?;
        buffer.set_header(lock.port, opcode, lanes);
        if let Some(signal) = self.signal {
            signal.ring();
        }
        Some(Call {
            context: &self.context,
            port_state: PortStateCell::new(PortState::opened(flag)),
            lock,
            opcode,
            lanes,
        })
    }
}

/// A port that a [`Client`] has opened. Dropping it closes the port, and sends nothing.
pub struct Call<'a> {
    context: &'a PortContext<'a>,
    port_state: PortStateCell,
    lock: PortLock<'a>,
    opcode: u32,
    lanes: Mask,
}

impl Call<'_> {
    /// The exchange on this port. It continues from where the last one that this returned stopped.
    pub fn exchange(&mut self) -> Exchange<'_> {
        let Self { context, ref port_state, ref lock, opcode, lanes } = *self;
        Exchange { context, port_state, port: lock.port, opcode, lanes }
    }
}

/// Keeps the other waves off a port.
struct PortLock<'a> {
    word: &'a AtomicU32,
    port: usize,
}

impl<'a> PortLock<'a> {
    fn try_take(locks: &'a [AtomicU32], port: usize) -> Option<Self> {
        let (word, bit) = (&locks[port / 32], 1 << (port % 32));
        (word.fetch_or(bit, Acquire) & bit == 0).then(|| Self { word, port })
    }
}

impl Drop for PortLock<'_> {
    fn drop(&mut self) {
        self.word.fetch_and(!(1 << (self.port % 32)), Release);
    }
}

impl fmt::Debug for Call<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").field("port", &self.lock.port).finish_non_exhaustive()
    }
}
