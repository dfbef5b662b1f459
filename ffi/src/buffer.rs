//! Buffers that are filled, sealed once, and released whole.

use core::ffi::c_void;
use core::mem;

use jitport_core::memory::buffer::{Buffer, BufferError, Code, Contents, Data, Sealed};

use crate::arguments::{Growing, array, output, required};
use crate::heap::draft::{JITPORT_SECTION_CODE, JITPORT_SECTION_READ_ONLY, jitport_section};
use crate::host::{HOST, Host};
use crate::owned::{free_handle, into_handle};
use crate::status::*;

/// Code or constants that are filled, sealed once, and released whole. Growth copies nothing. Code
/// never moves, and constants move only when they outgrow their reservation.
pub struct jitport_buffer(State);

enum State {
    Code(Buffer<Code, Host>),
    Data(Buffer<Data, Host>),
    SealedCode(Sealed<Code, Host>),
    SealedData(Sealed<Data, Host>),
    /// Sealing failed.
    Released,
}

/// How to make a buffer.
#[repr(C)]
pub struct jitport_buffer_options {
    /// `sizeof(jitport_buffer_options)`.
    pub size: usize,
    /// The address space to take. The default is 1 GiB: less where that is short, and 16 MiB on a
    /// 32-bit host.
    pub reservation: usize,
}

// SAFETY: it is `repr(C)`, and starts with its size.
unsafe impl Growing for jitport_buffer_options {}

impl jitport_buffer_options {
    fn buffer<C: Contents>(&self) -> Result<Buffer<C, Host>> {
        Ok(match self.reservation {
            0 => Buffer::new(&HOST),
            len => Buffer::with_reservation(&HOST, len),
        }?)
    }
}

impl From<BufferError> for Failure {
    fn from(error: BufferError) -> Self {
        match error {
            BufferError::Platform(cause) => cause.into(),
            _ => Self::new(JITPORT_ERROR_OVER_LIMIT, error),
        }
    }
}

fn sealed() -> Failure {
    Failure::new(JITPORT_ERROR_SEALED, "the buffer has been sealed")
}

impl jitport_buffer {
    fn append_zeroed(&mut self, len: usize) -> Result<&mut [u8]> {
        match &mut self.0 {
            State::Code(buffer) => Ok(buffer.append_zeroed(len)?),
            State::Data(buffer) => Ok(buffer.append_zeroed(len)?),
            _ => Err(sealed()),
        }
    }

    fn bytes(&self) -> Result<&[u8]> {
        match &self.0 {
            State::Code(buffer) => Ok(buffer),
            State::Data(buffer) => Ok(buffer),
            State::SealedCode(buffer) => Ok(buffer),
            State::SealedData(buffer) => Ok(buffer),
            State::Released => {
                Err(Failure::new(JITPORT_ERROR_NOT_LIVE, "sealing failed, and released the buffer"))
            }
        }
    }
}

/// Makes an empty buffer for `JITPORT_SECTION_CODE` or `JITPORT_SECTION_READ_ONLY`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_buffer_new(
    section: jitport_section,
    options: *const jitport_buffer_options,
    buffer: Option<&mut *mut jitport_buffer>,
) -> jitport_status {
    guard(|| {
        let handle = output(buffer, "buffer")?;
        // SAFETY: C1.
        let options = unsafe { jitport_buffer_options::read(options, "options") }?;
        *handle = into_handle(jitport_buffer(match section {
            JITPORT_SECTION_CODE => State::Code(options.buffer()?),
            JITPORT_SECTION_READ_ONLY => State::Data(options.buffer()?),
            _ => return Err(Failure::invalid("a buffer holds code or read-only data")),
        }))?;
        Ok(())
    })
}

/// Adds bytes at the end: all of them, or none. They may be a part of the buffer itself.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_buffer_append(
    buffer: Option<&mut jitport_buffer>,
    bytes: *const c_void,
    len: usize,
) -> jitport_status {
    guard(|| {
        let buffer = required(buffer, "buffer")?;
        // SAFETY: C1.
        let bytes: *const [u8] = unsafe { array(bytes.cast(), len, "bytes") }?;
        // Growing may move the buffer, and with it a source that lies inside.
        let held = buffer
            .bytes()
            .map_or(0..0, |held| held.as_ptr_range().start.addr()..held.as_ptr_range().end.addr());
        let room = buffer.append_zeroed(len)?.as_mut_ptr();
        let from = if held.contains(&bytes.addr()) {
            room.wrapping_sub(held.end - bytes.addr())
        } else {
            bytes.cast()
        };
        // SAFETY: both have `len` bytes.
        unsafe { room.copy_from(from, len) };
        Ok(())
    })
}

/// Adds `len` zero bytes at the end, to be filled in place at `*room`. That stays valid until the
/// buffer moves or is sealed.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_buffer_extend(
    buffer: Option<&mut jitport_buffer>,
    len: usize,
    room: Option<&mut *mut c_void>,
) -> jitport_status {
    guard(|| {
        let room = output(room, "room")?;
        *room = required(buffer, "buffer")?.append_zeroed(len)?.as_mut_ptr().cast();
        Ok(())
    })
}

/// Gives back the unused pages and forbids writing. Code becomes fit to run on every core. A
/// failure releases the bytes, and the buffer is still to be freed.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_buffer_seal(buffer: Option<&mut jitport_buffer>) -> jitport_status {
    guard(|| {
        let state = &mut required(buffer, "buffer")?.0;
        *state = match mem::replace(state, State::Released) {
            State::Code(buffer) => State::SealedCode(buffer.seal()?),
            State::Data(buffer) => State::SealedData(buffer.seal()?),
            other => {
                *state = other;
                return Err(sealed());
            }
        };
        Ok(())
    })
}

/// Where the buffer's bytes are, or will be, and how many it has.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_buffer_bytes(
    buffer: Option<&jitport_buffer>,
    bytes: Option<&mut *const c_void>,
    len: Option<&mut usize>,
) -> jitport_status {
    guard(|| {
        let (bytes, len) = (output(bytes, "bytes"), output(len, "len"));
        let (bytes, len, held) = (bytes?, len?, required(buffer, "buffer")?.bytes()?);
        (*bytes, *len) = (held.as_ptr().cast(), held.len());
        Ok(())
    })
}

/// Frees the buffer and its bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_buffer_free(buffer: *mut jitport_buffer) -> jitport_status {
    // SAFETY: C2.
    guard(|| unsafe { free_handle(buffer) })
}
