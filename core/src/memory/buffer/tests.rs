//! Buffers on the fake platform.

use std::vec;
use std::vec::Vec;

use proptest::prelude::*;

use super::*;
use crate::platform::Span;
use crate::platform::fake::{Event, Fake, Features};
use crate::testing::seeded;

const PAGE: usize = 4096;

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn data_agrees_with_a_vector_and_moves_only_beyond_its_reservation(
        page_size in prop::sample::select(&[4usize << 10, 16 << 10, 64 << 10][..]),
        reservation in 0..200_000usize,
        appends in prop::collection::vec((0..40_000usize, any::<u8>(), 0..12usize), 0..20),
    ) {
        let fake = Fake::with_page_size(page_size);
        let mut buffer = Buffer::<Data, _>::with_reservation(&fake, reservation).unwrap();
        let mut model = Vec::new();
        for (len, byte, successes) in appends {
            let (addr, fits) = (buffer.addr(), buffer.len() + len <= buffer.reservation());
            fake.fail_after(successes, 7);
            let outcome = buffer.append(&vec![byte; len]);
            fake.recover();
            match outcome {
                Ok(()) => model.resize(model.len() + len, byte),
                Err(BufferError::Platform(error)) => prop_assert_eq!(error.code(), 7),
                Err(error) => panic!("{error}"),
            }
            prop_assert!(*buffer == *model);
            prop_assert!(buffer.addr() == addr || !fits && outcome.is_ok());
        }
        prop_assert!(*buffer.seal().unwrap() == *model);
    }
}

#[test]
fn code_stops_at_the_end_of_its_reservation() {
    let fake = Fake::with_page_size(PAGE);
    let mut buffer = Buffer::<Code, _>::with_reservation(&fake, PAGE + 1).unwrap();
    buffer.append(&[1; 2 * PAGE - 1]).unwrap();
    let full = |needed| Err(BufferError::Full { needed, reserved: 2 * PAGE });
    assert_eq!(buffer.append(&[2; 2]), full(2 * PAGE + 1));
    assert_eq!(buffer.reserve(usize::MAX), full(usize::MAX));
    assert_eq!(buffer.append_zeroed(1).unwrap(), [0]);
}

#[test]
fn sealing_code_trims_then_protects_then_flushes_then_fences() {
    let fake = Fake::with_page_size(PAGE);
    fake.set_features(Features::PROTECT);
    let mut buffer = Buffer::<Code, _>::with_reservation(&fake, 8 * PAGE).unwrap();
    buffer.reserve(5 * PAGE).unwrap();
    buffer.append(&[1; PAGE + 1]).unwrap();
    let (used, unused) = Span::new(buffer.addr(), 8 * PAGE).unwrap().split_at(2 * PAGE);
    fake.take_events();

    let sealed = buffer.seal().unwrap();
    let protect = Event::Protect(used, Access::READ_EXECUTE);
    let order =
        [Event::Discard(unused), protect, Event::SyncInstructionCache(used), Event::SyncCores];
    assert_eq!(fake.take_events(), order);
    drop(sealed);
    fake.assert_nothing_held();
}

#[test]
fn an_empty_buffer_seals_to_nothing() {
    let fake = Fake::with_page_size(PAGE);
    let code = Buffer::<Code, _>::new(&fake).unwrap().seal().unwrap();
    let data = Buffer::<Data, _>::with_reservation(&fake, 0).unwrap().seal().unwrap();
    fake.assert_nothing_held();
    assert!(code.is_empty() && data.is_empty());
}

#[test]
fn data_that_moves_or_cannot_leaves_nothing_behind() {
    let fake = Fake::with_page_size(PAGE);
    let mut buffer = Buffer::<Data, _>::with_reservation(&fake, PAGE).unwrap();
    buffer.append(&[1; PAGE]).unwrap();
    buffer.append(&[2]).unwrap();
    assert!(matches!(buffer.reserve(usize::MAX), Err(BufferError::Platform(_))));

    let sealed = buffer.seal().unwrap();
    assert_eq!(fake.access_at(Span::of(&sealed).start()), Some(Access::READ));
    assert_eq!(sealed[PAGE - 1..], [1, 2]);
    drop(sealed);
    fake.assert_nothing_held();
}
