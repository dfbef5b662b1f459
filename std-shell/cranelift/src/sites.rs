//! A function's trap codes and stack maps, as one sorted table of bytes.
//!
//! Reading takes no lock and allocates nothing, so a signal handler may do it.

use std::num::NonZeroU8;

use cranelift_codegen::CompiledCode;
use cranelift_codegen::ir::{TrapCode, Type, types};

/// `[code offset: 4] [lane: 1] [detail: 1] [stack offset: 4]`. For a stack slot, the lane is an
/// index into [`LANES`] and the detail is the logarithm of the lane count. For a trap they are
/// [`TRAP`] and its code.
type Record = [u8; 10];

const TRAP: u8 = u8::MAX;

const LANES: [Type; 9] = {
    use types::{F16, F32, F64, F128, I8, I16, I32, I64, I128};
    [I8, I16, I32, I64, I128, F16, F32, F64, F128]
};

pub(crate) fn encode(code: &CompiledCode) -> Box<[u8]> {
    let record = |at: u32, lane: u8, detail: u8, stack_offset: u32| -> Record {
        let ([a, b, c, d], [w, x, y, z]) = (at.to_le_bytes(), stack_offset.to_le_bytes());
        [a, b, c, d, lane, detail, w, x, y, z]
    };
    let traps = code.buffer.traps().iter();
    let mut records: Vec<_> =
        traps.map(|trap| record(trap.offset, TRAP, trap.code.as_raw().get(), 0)).collect();
    for (return_offset, _, map) in code.buffer.user_stack_maps() {
        records.extend(map.entries().map(|(ty, stack_offset)| {
            let lane = LANES.iter().position(|&lane| lane == ty.lane_type());
            let lane = lane.expect("a value is a number, or a vector of them");
            record(*return_offset, lane as u8, ty.log2_lane_count() as u8, stack_offset)
        }));
    }
    records.sort_by_key(code_offset);
    records.into_flattened().into()
}

/// Why the instruction at `offset` may trap.
pub(crate) fn trap_code(table: &[u8], offset: u32) -> Option<TrapCode> {
    let record = records_at(table, offset).find(|record| record[4] == TRAP)?;
    NonZeroU8::new(record[5]).map(TrapCode::from_raw)
}

/// The references that are live in the call that returns to `offset`: each type, and offset from
/// the stack pointer.
pub(crate) fn stack_map(table: &[u8], offset: u32) -> impl Iterator<Item = (Type, u32)> {
    records_at(table, offset).filter_map(|&[.., lane, log2_count, w, x, y, z]| {
        let ty = LANES.get(usize::from(lane))?.by(1u32.checked_shl(log2_count.into())?)?;
        Some((ty, u32::from_le_bytes([w, x, y, z])))
    })
}

fn records_at(table: &[u8], offset: u32) -> impl Iterator<Item = &Record> {
    let records: &[Record] = table.as_chunks().0;
    let first = records.partition_point(|record| code_offset(record) < offset);
    records[first..].iter().take_while(move |record| code_offset(record) == offset)
}

fn code_offset(&[a, b, c, d, ..]: &Record) -> u32 {
    u32::from_le_bytes([a, b, c, d])
}
