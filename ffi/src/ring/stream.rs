//! A port as a byte stream.

use core::ffi::{c_int, c_void};
use core::slice;
use std::io;
use std::os::unix::net::UnixStream;

use jitport::ring::RingStream;
use jitport::{Transport, internal};

use super::tsan::STREAMS;
use crate::arguments::{array, output, required};
use crate::descriptor::unix_socket;
use crate::owned::{free_handle, into_handle};
use crate::status::*;

/// A pair of rings that is used like a connected socket, with no system call while both sides are
/// awake. One thread may read while another writes.
pub struct jitport_stream(RingStream);

fn new(
    socket: c_int,
    stream: Option<&mut *mut jitport_stream>,
    open: fn(UnixStream) -> io::Result<RingStream>,
) -> jitport_status {
    guard(|| {
        let handle = output(stream, "stream")?;
        *handle = into_handle(jitport_stream(open(unix_socket(socket, "socket")?)?))?;
        Ok(())
    })
}

/// Makes a stream and offers its other end on a Unix socket, without waiting.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_stream_offer(
    socket: c_int,
    stream: Option<&mut *mut jitport_stream>,
) -> jitport_status {
    new(socket, stream, RingStream::offer)
}

/// Waits for an offer on a Unix socket, or for the socket's read timeout.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_stream_accept(
    socket: c_int,
    stream: Option<&mut *mut jitport_stream>,
) -> jitport_status {
    new(socket, stream, RingStream::accept)
}

/// Waits for at least one byte. `*len` is zero once the peer has gone and all that it wrote has
/// been read, and after an interrupt.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_stream_read(
    stream: Option<&jitport_stream>,
    buffer: *mut c_void,
    capacity: usize,
    len: Option<&mut usize>,
) -> jitport_status {
    guard(|| {
        let (len, stream) = (output(len, "len")?, required(stream, "stream")?);
        // SAFETY: C1. The bytes are only written, and no other reference to them is left.
        let buffer = match unsafe { array(buffer.cast::<u8>(), capacity, "buffer") }?.len() {
            0 => return Err(Failure::invalid("the buffer has no room")),
            // SAFETY: as above.
            capacity => unsafe { slice::from_raw_parts_mut(buffer.cast(), capacity) },
        };
        // The sanitizer does not see the locks that readers, and writers, share.
        let read = internal::unchecked_for_races(|| stream.0.read(buffer));
        STREAMS.acquire();
        *len = read?;
        Ok(())
    })
}

/// Writes all of the bytes with no other writer's between them, and waits while the ring is full.
/// If the peer has gone, the result is `JITPORT_ERROR_CLOSED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_stream_write(
    stream: Option<&jitport_stream>,
    bytes: *const c_void,
    len: usize,
) -> jitport_status {
    guard(|| {
        // SAFETY: C1.
        let bytes = unsafe { array(bytes.cast(), len, "bytes") }?;
        let stream = required(stream, "stream")?;
        STREAMS.release();
        Ok(internal::unchecked_for_races(|| stream.0.write_all(bytes))?)
    })
}

/// Ends a read that waits, and every later one. Writes go on for as long as the peer reads.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_stream_interrupt(stream: Option<&jitport_stream>) -> jitport_status {
    STREAMS.release();
    guard(|| required(stream, "stream").map(|stream| stream.0.interrupt()))
}

/// Closes the stream, and frees it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_stream_free(stream: *mut jitport_stream) -> jitport_status {
    STREAMS.release();
    // SAFETY: C2.
    guard(|| unsafe { free_handle(stream) })
}
