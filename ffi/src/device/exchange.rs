//! One exchange with a wave, as a handler in C sees it.

use core::ffi::c_void;
use std::vec::Vec;

use jitport::device::{Blocking, Handled, StallError, TooLongError};

use crate::arguments::{array, not_null, required};
use crate::status::*;

/// The most lanes in a wave. An array of one entry for each lane is indexed by the lane's number,
/// and only the entries of active lanes are used.
pub const JITPORT_MAX_LANES: usize = 64;

/// A wave's call. The wave and the handler take turns to own a packet for each lane, and each of
/// the handler's operations must match one of the wave's. It lives until the handler returns.
pub struct jitport_exchange<'a, 'b, 'c> {
    exchange: &'a mut Blocking<'b, 'c>,
    received: Vec<core::result::Result<Vec<u8>, TooLongError>>,
    stalled: Option<StallError>,
}

/// What one lane sends or receives in a turn.
#[repr(C)]
pub struct jitport_packet {
    /// Its 64 bytes.
    pub words: [u64; 8],
}

/// A byte string of one lane.
#[repr(C)]
pub struct jitport_bytes {
    /// Where it starts.
    pub bytes: *const c_void,
    /// Its length.
    pub len: usize,
}

impl<'a, 'b, 'c> jitport_exchange<'a, 'b, 'c> {
    pub(super) fn lend(
        exchange: &'a mut Blocking<'b, 'c>,
        handler: impl FnOnce(*mut Self) -> bool,
    ) -> core::result::Result<Handled, StallError> {
        let mut this = Self { exchange, received: Vec::new(), stalled: None };
        let is_known = handler(&raw mut this);
        this.stalled.map_or(Ok(if is_known { Handled::Yes } else { Handled::No }), Err)
    }

    /// After a stall the two sides are out of step, so nothing more is tried.
    fn step<T>(
        &mut self,
        operation: impl FnOnce(&mut Blocking<'b, 'c>) -> core::result::Result<T, StallError>,
    ) -> Result<T> {
        self.stalled.map_or_else(|| operation(self.exchange), Err).map_err(|stalled| {
            self.stalled = Some(stalled);
            Failure::new(JITPORT_ERROR_TIMED_OUT, stalled)
        })
    }
}

/// Waits for the wave's turn to end, and copies each lane's packet.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_exchange_recv(
    exchange: Option<&mut jitport_exchange<'_, '_, '_>>,
    packets: *mut jitport_packet,
) -> jitport_status {
    guard(|| {
        not_null(packets, "packets")?;
        // SAFETY: C1.
        let store = |lane, words| unsafe { packets.add(lane).write(jitport_packet { words }) };
        required(exchange, "exchange")?.step(|it| it.recv(store))
    })
}

/// Sends each lane its packet.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_exchange_send(
    exchange: Option<&mut jitport_exchange<'_, '_, '_>>,
    packets: *const jitport_packet,
) -> jitport_status {
    guard(|| {
        not_null(packets, "packets")?;
        // SAFETY: C1.
        required(exchange, "exchange")?
            .step(|it| it.send(|lane| unsafe { (*packets.add(lane)).words }))
    })
}

/// Receives a byte string from each lane. They stay valid until the next such call, or until the
/// handler returns. One that is too long is left empty: the result is `JITPORT_ERROR_OVER_LIMIT`,
/// and the exchange goes on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_exchange_recv_bytes(
    exchange: Option<&mut jitport_exchange<'_, '_, '_>>,
    strings: *mut jitport_bytes,
) -> jitport_status {
    guard(|| {
        not_null(strings, "strings")?;
        let this = required(exchange, "exchange")?;
        this.received = this.step(|it| it.recv_bytes())?;
        for lane in this.exchange.lanes() {
            let string = this.received[lane].as_deref().unwrap_or_default();
            let string = jitport_bytes { bytes: string.as_ptr().cast(), len: string.len() };
            // SAFETY: C1.
            unsafe { strings.add(lane).write(string) };
        }
        let too_long = this.received.iter().find_map(|string| string.as_ref().err());
        too_long.map_or(Ok(()), |error| Err(Failure::new(JITPORT_ERROR_OVER_LIMIT, error)))
    })
}

/// Sends each lane its byte string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_exchange_send_bytes(
    exchange: Option<&mut jitport_exchange<'_, '_, '_>>,
    strings: *const jitport_bytes,
) -> jitport_status {
    guard(|| {
        not_null(strings, "strings")?;
        let (this, mut checked) = (required(exchange, "exchange")?, [&[][..]; JITPORT_MAX_LANES]);
        for lane in this.exchange.lanes() {
            // SAFETY: C1.
            checked[lane] = unsafe {
                let jitport_bytes { bytes, len } = strings.add(lane).read();
                array(bytes.cast(), len, "a lane's string")?
            };
        }
        this.step(|it| it.send_stream(|lane| checked[lane]))
    })
}
