//! The callback interface of LLVM's liboffload, in both directions: [`answer_callback`] runs one of
//! our handlers for its server, and [`Callback`] runs one of its callbacks in ours.
//!
//! A callback is given a pointer to an open C++ `rpc::Server::Port`, and leaves it for its caller
//! to close.

#![allow(unsafe_code, reason = "shares C++ objects with foreign code")]

use core::ffi::c_void;
use core::slice;

use super::event::Log;
use super::wire::{Buffer, Geometry, PortContext, PortState, PortStateCell, Side};
use super::{EventKind, Exchange, Handler, Layout, Limits};
use crate::platform::Addr;
use crate::ports::Handled;
use crate::ports::copy::WORD;
use crate::sync::AtomicUsize;

const SUCCESS: u32 = 0;

/// The status with which a [`CallbackFn`] leaves a request to the next.
pub const UNHANDLED: u32 = 0x1001;

/// What `olPlatformRegisterRPCCallback` and `__tgt_register_rpc_callback` take. It is given a port
/// and the lanes in a wave, and returns 0, or `0x1001` to leave the request to the next.
pub type CallbackFn = unsafe extern "C" fn(port: *mut c_void, width: u32) -> u32;

/// LLVM's `rpc::Server::Port`.
#[repr(C)]
struct Port {
    server: u64,
    /// The server's own lanes. The wave's are in the header.
    lanes: u64,
    width: u32,
    index: u32,
    flag: u32,
    has_read: u8,
    owns: u8,
}

const _: () = assert!(size_of::<Port>() == 32 && core::mem::offset_of!(Port, owns) == 29);

impl Port {
    fn state(&self) -> PortState {
        let (flag, owns, has_read) = (self.flag != 0, self.owns != 0, self.has_read != 0);
        PortState { flag, owns, has_read, waits_for_peer: false }
    }

    fn set_state(&mut self, state: PortState) {
        (self.flag, self.owns) = (state.flag.into(), state.owns.into());
        self.has_read = state.has_read.into();
    }

    /// The buffer, if the server object has one of the known layouts.
    ///
    /// # Safety
    ///
    /// `server` is the address of a live `rpc::Server`, whose buffer outlives `'a`.
    unsafe fn buffer<'a>(&self) -> Option<Buffer<'a>> {
        let server = Addr::new(self.server).as_ptr::<u64>();
        // SAFETY: in either layout the object extends past these fields, which are never written.
        let field = |index: usize| unsafe { server.add(index).read() };
        // SAFETY: likewise. The rest of this first field is padding, which may be uninitialised.
        let ports = unsafe { server.cast::<u32>().read() };
        Layout::ALL.into_iter().find_map(|layout| {
            let geometry = Geometry::new(layout, ports, self.width).ok()?;
            // The outbox is the third field from the end, and the first array in the buffer.
            let outbox = field(layout.fields() - 3);
            let base = Addr::new(outbox.checked_sub((layout.doorbell_words() * WORD) as u64)?);
            let expected = geometry.rpc_object(Side::Server, base);
            let mut pointers =
                expected.bytes().as_chunks().0[..layout.fields()].iter().enumerate().skip(1);
            pointers
                .all(|(index, &bytes)| u64::from_le_bytes(bytes) == field(index))
                .then_some(())?;
            // SAFETY: the object's own pointers span this buffer.
            let words =
                unsafe { slice::from_raw_parts(base.as_ptr(), geometry.buffer_len() / WORD) };
            Buffer::new(words, geometry).ok()
        })
    }
}

/// The body of a [`CallbackFn`]: gives the port to `serve`, and returns the status for liboffload.
///
/// `serve` must run one handler to the end. A port of an unknown layout is left unhandled.
///
/// # Safety
///
/// `port` is what liboffload has just given to the callback.
pub unsafe fn answer_callback(
    port: *mut c_void,
    limits: Limits,
    log: &Log<'_>,
    serve: impl FnOnce(&mut Exchange<'_>) -> Handled,
) -> u32 {
    // SAFETY: the caller's promise. liboffload does not touch the port until the callback returns.
    let port = unsafe { &mut *port.cast::<Port>() };
    let index = port.index as usize;
    // SAFETY: an open port's server and buffer are live.
    let Some(buffer) = unsafe { port.buffer() }.filter(|buffer| index < buffer.geometry.ports)
    else {
        return UNHANDLED;
    };
    // liboffload has one exchange open at a time, so this one has the whole budget.
    let buffered = AtomicUsize::new(0);
    let buffered = Some(&buffered);
    let context = &PortContext { buffer, side: Side::Server, limits, buffered, log, image: None };
    let (port_state, (opcode, lanes)) = (&PortStateCell::new(port.state()), buffer.header(index));
    let handled = serve(&mut Exchange { context, port_state, port: index, opcode, lanes });
    let is_untouched = port_state.get() == port.state();
    port.set_state(port_state.get());
    match handled {
        Handled::No if is_untouched => return UNHANDLED,
        // The handler declined after it had used the port, so no other can take the request.
        Handled::No => context.report(opcode, EventKind::Unhandled),
        Handled::Yes => {}
    }
    SUCCESS
}

/// A callback that was written for liboffload, as a [`Handler`].
///
/// It blocks: while it waits for its wave, no other port is served.
#[derive(Clone, Copy, Debug)]
pub struct Callback(CallbackFn);

impl Callback {
    /// Wraps `callback`.
    ///
    /// # Safety
    ///
    /// `callback` must be sound to call, on any thread, for any exchange that this handler is
    /// offered. That means that it was built for the layout of the attached images, and that it
    /// validates what devices send or the devices are trusted.
    pub const unsafe fn new(callback: CallbackFn) -> Self {
        Self(callback)
    }

    fn call(&self, exchange: &Exchange<'_>) -> u32 {
        let Buffer { geometry, words, .. } = exchange.context.buffer;
        let mut server = geometry.rpc_object(Side::Server, Addr::from_ptr(words));
        let (width, index) = (geometry.width as u32, exchange.port as u32);
        let server = Addr::from_ptr(&raw mut server).get();
        let mut port = Port { server, lanes: 1, width, index, flag: 0, has_read: 0, owns: 0 };
        port.set_state(exchange.port_state.get());
        // SAFETY: this is such a port as `new` was promised, and it outlives the call.
        let status = unsafe { self.0((&raw mut port).cast(), width) };
        exchange.port_state.set(port.state());
        status
    }
}

impl Handler for Callback {
    async fn handle(&self, exchange: &mut Exchange<'_>) -> Handled {
        match self.call(exchange) {
            UNHANDLED => return Handled::No,
            SUCCESS => {}
            status => exchange.complain(format_args!("the callback failed with {status:#x}")),
        }
        Handled::Yes
    }
}
