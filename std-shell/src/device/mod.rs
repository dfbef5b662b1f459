//! Serves GPU code that calls the host through LLVM's libc or sanitizers, unmodified.
//!
//! ```
//! use std::sync::Arc;
//! use jitport::device::{Exchange, Handled, HostDevice, HostOptions, Mask, Options, Server};
//!
//! const DOUBLE: u32 = 1;
//!
//! let server = Server::new(Options::new());
//! server.register(Arc::new(async |exchange: &mut Exchange<'_>| match exchange.opcode() {
//!     DOUBLE => {
//!         exchange.recv_and_send(|_lane, packet| packet[0] = packet[0].wrapping_mul(2)).await;
//!         Handled::Yes
//!     }
//!     _ => Handled::No,
//! }))?;
//!
//! // Threads stand in for the waves of a GPU.
//! let image = HostDevice::new(HostOptions::new()).image();
//! server.attach(image.clone())?;
//! image.call(DOUBLE, Mask::from_bits(0b1010), |wave| {
//!     wave.send(|lane| [lane as u64; 8])?;
//!     wave.recv(|lane, packet| assert_eq!(packet[0], 2 * lane as u64))
//! })?;
//! server.stop()?;
//! # Ok::<(), jitport::device::DeviceError>(())
//! ```
//!
//! A *wave* of up to 64 *lanes* opens a *port* with an opcode, and then takes turns with the server
//! to own one [`Packet`] for each lane. That is an [`Exchange`]. A [`Handler`] carries out the
//! server's half. It is `async`, so a wave that stalls holds up only its own port.
//!
//! [`Libc`] and [`Sanitizers`] are the handlers for LLVM's own libraries.
//!
//! A back end implements [`Device`] and [`Image`]. [`hsa`] is AMD's, [`cuda`] NVIDIA's,
//! and [`HostDevice`] needs no GPU.

mod backend;
mod libc;
mod sanitizers;
mod server;

pub use backend::{HostDevice, HostImage, HostOptions, LoadError, cuda, hsa};
pub use jitport_core::internal::mailbox::sanitizer::{
    Check, DataRace, Finding, Peer, RacingAccess, UndefinedBehavior,
};
pub use jitport_core::platform::{Device, Doorbell, Image, SharedMemory, Signal, Wiring};
pub use jitport_core::ports::mailbox::{
    Callback, CallbackFn, Claim, DeviceError, Event, EventKind, Exchange, Handler, ImageId, Layout,
    Mask, MaskIter, Packet, StallError, TooLongError,
};
pub use jitport_core::ports::{ChainFullError, Handled};
pub use libc::{Exit, Libc, Paths};
pub use sanitizers::Sanitizers;
pub use server::{Attached, Blocking, Options, Server, blocking};
