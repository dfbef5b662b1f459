//! Code and data buffers.

use std::io::{ErrorKind, Write};

use jitport::buffer::{BufferError, CodeBuffer, DataBuffer};
use jitport::{Addr, Span};
use jitport_tests::harness::Outcome;
use jitport_tests::sanitizer;
use rustix::param::page_size;

use crate::host::*;
use crate::machine_code::returning;

cases![
    sealed_code_runs_and_keeps_only_its_pages,
    sealed_code_runs_where_memory_cannot_become_executable,
    growth_within_the_reservation_moves_nothing,
    data_outgrows_its_reservation_and_code_does_not,
    empty_buffers_seal_and_leave_nothing_mapped,
];

fn sealed_code_runs_and_keeps_only_its_pages() -> Outcome {
    let mut buffer = CodeBuffer::new().unwrap();
    let reservation = Span::new(buffer.addr(), buffer.reservation()).unwrap();
    buffer.reserve(5 * MIB).unwrap();
    buffer.write_all(&returning(1, page_size())).unwrap();
    buffer.write_all(&returning(2, 12)).unwrap();
    assert_eq!(mapping_at(buffer.addr()).unwrap().access, "rw-p");

    let code = buffer.seal().unwrap();
    // SAFETY: functions of this type start there, and the buffer outlives the calls.
    let entry = |offset| unsafe { code.entry::<extern "C" fn() -> u32>(offset) };
    assert_eq!([entry(0)(), entry(page_size())()], [1, 2]);
    assert_eq!(mapping_at(reservation.start()).unwrap().access, "r-xp");
    assert_eq!(mapping_at(reservation.split_at(2 * page_size()).1.start()), None);
    drop(code);
    assert_eq!(mapping_at(reservation.start()), None);
    assert_eq!(mapping_at(Addr::new(reservation.start().get() - 1)), None);
    Ok(())
}

fn sealed_code_runs_where_memory_cannot_become_executable() -> Outcome {
    deny_write_execute()?;
    sealed_code_runs_and_keeps_only_its_pages()
}

fn growth_within_the_reservation_moves_nothing() -> Outcome {
    let mut buffer = DataBuffer::new().unwrap();
    let addr = buffer.addr();
    (0..20).for_each(|index| buffer.append_zeroed(MIB + 1).unwrap()[0] = index);
    let weights = buffer.seal().unwrap();
    assert_eq!(Addr::from_ptr(weights.as_ptr()), addr);
    assert!(weights.chunks(MIB + 1).map(|piece| piece[0]).eq(0..20));
    assert_eq!(mapping_at(addr).unwrap().access, "r--p");
    Ok(())
}

fn data_outgrows_its_reservation_and_code_does_not() -> Outcome {
    let mut data = DataBuffer::with_reservation(32 * MIB).unwrap();
    data.append(b"first").unwrap();
    let before = resident_bytes();
    (0..300).for_each(|_| _ = data.append_zeroed(MIB).unwrap());
    data.append(b"last").unwrap();
    assert!(data.starts_with(b"first\0") && data.ends_with(b"\0last"));
    // Copying would have touched all those zeros. A sanitizer touches its shadow of them.
    assert!(sanitizer::is_in_use() || resident_bytes() < before + 16 * MIB);

    let mut code = CodeBuffer::with_reservation(1).unwrap();
    let error = code.write_all(&vec![0; page_size() + 1]).unwrap_err();
    assert_eq!((error.kind(), code.len()), (ErrorKind::StorageFull, 0));
    assert!(matches!(error.downcast(), Ok(BufferError::Full { .. })));
    Ok(())
}

fn empty_buffers_seal_and_leave_nothing_mapped() -> Outcome {
    let (code, data) = (CodeBuffer::new().unwrap(), DataBuffer::with_reservation(0).unwrap());
    let addr = code.addr();
    let (code, data) = (code.seal().unwrap(), data.seal().unwrap());
    assert!(code.is_empty() && data.is_empty());
    assert_eq!(mapping_at(addr), None);
    Ok(())
}
