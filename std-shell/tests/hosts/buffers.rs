//! Code and data buffers.

use jitport::Addr;
use jitport::buffer::{BufferError, CodeBuffer, DataBuffer};

use crate::code::{call, returning};
use crate::{MIB, page};

#[test]
fn sealed_code_runs_on_every_page() {
    let mut buffer = CodeBuffer::new().unwrap();
    for value in 0..5 {
        let code = returning(value);
        buffer.append_zeroed(page()).unwrap()[..code.len()].copy_from_slice(&code);
    }
    let code = buffer.seal().unwrap();
    assert!(code.chunks(page()).map(|piece| call(Addr::from_ptr(piece.as_ptr()))).eq(0..5));
}

#[test]
fn data_keeps_its_bytes_when_it_outgrows_its_reservation() {
    let mut buffer = DataBuffer::with_reservation(1).unwrap();
    assert_eq!(buffer.reservation(), page());
    (1..=9).for_each(|index| buffer.append_zeroed(MIB + 1).unwrap()[0] = index);
    let data = buffer.seal().unwrap();
    assert!(data.chunks(MIB + 1).map(|piece| piece[0]).eq(1..=9));
    assert!(data.chunks(MIB + 1).all(|piece| piece[MIB] == 0));
}

#[test]
fn code_does_not_outgrow_its_reservation() {
    let mut buffer = CodeBuffer::with_reservation(1).unwrap();
    assert!(matches!(buffer.reserve(page() + 1), Err(BufferError::Full { .. })));
    assert!(buffer.seal().unwrap().is_empty());
}

#[test]
fn an_impossible_reservation_is_a_want_of_memory() {
    let refused = DataBuffer::with_reservation(1 << 62);
    assert!(matches!(refused, Err(BufferError::Platform(error)) if error.is_out_of_memory()));
}
