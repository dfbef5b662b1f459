//! The trait that handlers implement, and the parts of LLVM's own requests that need no operating
//! system: libc's opcodes, `printf`, and the sanitizers' reports.

pub mod opcode;
pub mod printf;
pub mod sanitizer;

use super::{Exchange, ImageId};
use crate::platform::Device;
use crate::ports::Handled;

/// Serves some opcodes. Any `async |exchange: &mut Exchange<'_>| -> Handled` is one.
///
/// The server's thread runs all handlers, and turns to other ports whenever one is pending. One that
/// waits for its wave is polled when the wave has answered. One that waits for anything else is
/// polled on every round, so it needs no waker. An exchange that is still open when its image is
/// detached is dropped.
pub trait Handler {
    /// Carries out the server's half of `exchange`, if its opcode is one of this handler's.
    ///
    /// For any other opcode it returns [`Handled::No`] at once. The server closes the port.
    fn handle(&self, exchange: &mut Exchange<'_>) -> impl Future<Output = Handled>;

    /// Called after a [drain](super::Server::drain), which usually means that a kernel has ended.
    fn drained(&self) {}

    /// Called when an image is detached, after its last exchange. `device` can still free memory.
    fn detached(&self, _image: ImageId, _device: &dyn Device) {}
}

impl<F: AsyncFn(&mut Exchange<'_>) -> Handled> Handler for F {
    #[inline]
    fn handle(&self, exchange: &mut Exchange<'_>) -> impl Future<Output = Handled> {
        self(exchange)
    }
}
