//! The protocol as both sides see it: the layout of the shared buffer, who owns a port, and the
//! operations of an exchange.

mod client;
mod exchange;
mod layout;
mod mask;
mod port;
mod stream;

pub use client::{Call, Client};
pub use exchange::{Exchange, Packet};
pub(super) use layout::{Buffer, RpcObject, Side};
pub use layout::{CLIENT_SYMBOL, Geometry, Layout};
pub use mask::{Mask, MaskIter};
pub(super) use port::{PortContext, PortState, PortStateCell};
