//! Any bytes as a function's unwind table. What is accepted goes to the real unwinder, which must
//! survive it, find the function in it, and find nothing else.

#![no_main]

use std::ffi::c_void;
use std::sync::LazyLock;

use arbitrary::Arbitrary;
use jitport::Span;
use jitport::heap::CodeHeap;
use jitport::tools::{Listing, Observer, Registration, Tools};
use libfuzzer_sys::fuzz_target;

const CODE_LEN: usize = 64;

static HEAP: LazyLock<CodeHeap> = LazyLock::new(|| CodeHeap::new().unwrap());
static CODE: LazyLock<Span> = LazyLock::new(|| {
    Span::new(HEAP.publish(&[0xcc; CODE_LEN]).unwrap().into_addr(), CODE_LEN).unwrap()
});

/// Chance alone would never hit on the code's address, so most of a table is made of entries.
#[derive(Arbitrary, Debug)]
enum Piece<'a> {
    Any(&'a [u8]),
    Common { is_long: bool, version: u8, letters: Vec<u8>, data: &'a [u8] },
    Function { is_long: bool, common: u8, is_leb: bool, start: i8, len: u8, rest: &'a [u8] },
}

fn leb(number: u64) -> Vec<u8> {
    (0..8).map(|at| (number >> (7 * at)) as u8 | 0x80).chain([0]).collect()
}

fn table(pieces: &[Piece]) -> Vec<u8> {
    let (mut table, mut starts) = (Vec::new(), Vec::new());
    for piece in pieces {
        starts.push(table.len());
        let (is_long, body) = match *piece {
            Piece::Any(bytes) => {
                table.extend(bytes);
                continue;
            }
            Piece::Common { is_long, version, ref letters, data } => {
                let letters: Vec<_> = letters.iter().map(|at| b"zRPLS"[*at as usize % 5]).collect();
                let rest = [0, 1, 0x78, 16, data.len() as u8];
                (is_long, [&[0, 0, 0, 0, version % 5], &letters[..], &rest, data].concat())
            }
            Piece::Function { is_long, common, is_leb, start, len, rest } => {
                let here = table.len() + if is_long { 12 } else { 4 };
                let link = (here - starts[usize::from(common) % starts.len()]) as u32;
                let range = [CODE.start().get().wrapping_add_signed(start.into()), len.into()];
                let range = range.map(|it| if is_leb { leb(it) } else { it.to_ne_bytes().into() });
                (is_long, [&link.to_ne_bytes(), &range.concat()[..], rest].concat())
            }
        };
        if is_long {
            table.extend([0xff; 4].into_iter().chain((body.len() as u64).to_ne_bytes()));
        } else {
            table.extend((body.len() as u32).to_ne_bytes());
        }
        table.extend(body);
    }
    table
}

/// The offsets in and around the code for which the unwinder has an entry.
fn known_offsets() -> Vec<i64> {
    unsafe extern "C" {
        fn _Unwind_Find_FDE(pc: *const c_void, bases: *mut [usize; 3]) -> *const c_void;
    }
    let is_known = |offset: &i64| {
        let addr = CODE.start().get().wrapping_add_signed(*offset);
        // SAFETY: any address may be asked about.
        !unsafe { _Unwind_Find_FDE(addr as *const c_void, &mut [0; 3]) }.is_null()
    };
    (-1..=CODE_LEN as i64).filter(is_known).collect()
}

fuzz_target!(|input: (Vec<(u8, u8)>, Vec<Piece>)| {
    let mut table = table(&input.1);
    for (at, byte) in input.0 {
        table.get_mut(usize::from(at)).into_iter().for_each(|old| *old = byte);
    }
    table.extend([0; 4]);
    // SAFETY: the code is never run, and the table outlives the registration.
    if let Ok(_linked) = unsafe { Registration::of_linked_table(Span::of(&table), *CODE) } {
        assert!(known_offsets().iter().all(|offset| (0..CODE_LEN as i64).contains(offset)));
    }
    table.truncate(table.len() - 4);
    let tools = Tools::new().unwinder(true).gdb(true);
    // SAFETY: the code is never run, so nothing follows the table's instructions.
    let Ok(registration) = (unsafe { tools.register(&Listing::new("f", *CODE, &table)) }) else {
        return;
    };
    let known = known_offsets();
    assert!(known.iter().all(|offset| (0..CODE_LEN as i64).contains(offset)), "{known:?}");
    assert_eq!(format!("{registration:?}").contains("unwinder: true"), !known.is_empty());
    drop(registration);
    assert!(known.is_empty() || known_offsets().is_empty());
});
