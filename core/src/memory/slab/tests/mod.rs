//! The slab map on the fake platform: stories here, and a model in [`model`].

mod model;

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::vec;
use std::vec::Vec;

use super::*;
use crate::platform::fake::{Event, Fake, Features};
use crate::platform::{Access, PlatformError};

const PAGE: usize = 4096;

/// Notes each action's function, and fails those that have arguments.
#[derive(Clone, Default)]
struct Journal(Rc<RefCell<Vec<u64>>>);

impl ActionRunner for Journal {
    type Error = ();

    fn run(&self, action: Action<'_>) -> Result<(), ()> {
        self.0.borrow_mut().push(action.function.get());
        if action.args.is_empty() { Ok(()) } else { Err(()) }
    }
}

fn action(function: u64, fails: bool) -> Option<Action<'static>> {
    Some(Action { function: Addr::new(function), args: if fails { b"!" } else { b"" } })
}

fn pair(finalize: u64, dealloc: u64) -> ActionPair<'static> {
    ActionPair { finalize: action(finalize, false), dealloc: action(dealloc, false) }
}

fn at(slab: Span, offset: usize, len: usize) -> Span {
    Span::new(Addr::new(slab.start().get() + offset as u64), len).unwrap()
}

fn code(span: Span) -> Segment<'static> {
    Segment::new(span, Access::READ_EXECUTE, b"code")
}

fn listed<T: core::fmt::Debug, E: Clone>(result: Result<T, Errors<E, Fake>>) -> Vec<E> {
    result.unwrap_err().iter().cloned().collect()
}

fn fixture() -> (Fake, Journal, SlabMap<Fake, Journal>) {
    let (fake, journal) = (Fake::with_page_size(PAGE), Journal::default());
    let map = SlabMap::new(&fake, journal.clone());
    (fake, journal, map)
}

#[test]
fn code_is_written_protected_and_synchronised_before_its_actions_run() {
    struct Witness(Fake, RefCell<Vec<Event>>);
    impl ActionRunner for &Witness {
        type Error = ();
        fn run(&self, _: Action<'_>) -> Result<(), ()> {
            self.1.replace(self.0.take_events());
            Ok(())
        }
    }
    let fake = Fake::with_page_size(PAGE);
    let witness = Witness(fake.clone(), RefCell::default());
    let map = SlabMap::with_pages(&Fake::with_page_size(PAGE), &witness, fake.clone(), 0);
    let slab = map.reserve(2 * PAGE).unwrap();
    let scratch = Segment::new(at(slab, 0, 1), Access::READ_WRITE, b"x");
    fake.take_events();

    let segments = [scratch.with_lifetime(Lifetime::FinalizeOnly), code(at(slab, PAGE, 10))];
    assert_eq!(map.initialize(&segments, &[pair(1, 2)]).unwrap(), at(slab, PAGE, 0).start());

    let mut before_action = vec![
        Event::Protect(at(slab, PAGE, PAGE), Access::READ_EXECUTE),
        Event::SyncInstructionCache(at(slab, PAGE, 10)),
    ];
    before_action.extend((!fake.fetch_is_coherent()).then_some(Event::SyncCores));
    assert_eq!(*witness.1.borrow(), before_action);
    assert_eq!(fake.take_events(), [Event::Commit(at(slab, 0, PAGE))]);
}

#[test]
fn the_platform_says_whether_new_code_needs_a_barrier() {
    for is_coherent in [false, true] {
        let (fake, _, map) = fixture();
        let mut features = Features::all();
        features.set(Features::COHERENT_FETCH, is_coherent);
        fake.set_features(features);
        map.initialize(&[code(map.reserve(PAGE).unwrap())], &[]).unwrap();
        assert_eq!(fake.take_events().contains(&Event::SyncCores), !is_coherent);
    }
}

#[test]
fn a_malformed_request_touches_nothing() {
    let (fake, journal, map) = fixture();
    let (neighbour, slab) = (map.reserve(PAGE).unwrap(), map.reserve(4 * PAGE).unwrap());
    let (good, taken) = (code(at(slab, 0, 4)), at(slab, 2 * PAGE, PAGE));
    map.initialize(&[code(taken)], &[]).unwrap();
    let before = fake.read(slab);

    let (straddling, odd, short) =
        (at(slab, 3 * PAGE, PAGE + 1), at(slab, 8, 4), at(slab, PAGE, 3));
    let topmost = Span::new(Addr::new(u64::MAX - 4095), 4095).unwrap();
    let refusals = [
        (code(straddling), SlabError::OutsideSlab(straddling)),
        (code(neighbour), SlabError::OutsideSlab(neighbour)),
        (code(topmost), SlabError::OutsideSlab(topmost)),
        (code(odd), SlabError::Misaligned(odd)),
        (code(short), SlabError::ContentTooLong { segment: short, content_len: 4 }),
        (good, SlabError::Overlap { segment: at(slab, 0, PAGE), other: at(slab, 0, PAGE) }),
        (
            code(at(slab, PAGE, PAGE + 1)),
            SlabError::Overlap { segment: at(slab, PAGE, 2 * PAGE), other: taken },
        ),
    ];
    for (bad, error) in refusals {
        assert_eq!(listed(map.initialize(&[good, bad], &[pair(1, 2)])), [error]);
    }
    for keyless in [&[][..], &[good.with_lifetime(Lifetime::FinalizeOnly)]] {
        assert_eq!(listed(map.initialize(keyless, &[pair(1, 2)])), [SlabError::NoStandardSegment]);
    }
    assert_eq!(fake.read(slab), before);
    assert_eq!(fake.access_at(slab.start()), Some(Access::READ_WRITE));
    assert_eq!(journal.0.take(), []);
}

#[test]
fn what_lli_sends_is_accepted() {
    let (_, _, map) = fixture();
    let slab = map.reserve(PAGE).unwrap();
    let empty_at_the_end = Segment::new(at(slab, PAGE, 0), Access::READ_WRITE, &[]);
    assert_eq!(map.initialize(&[code(slab), empty_at_the_end], &[]).unwrap(), slab.start());
    assert_eq!(map.reserve(0).unwrap().start(), Addr::NULL);
    map.release(&[slab.start(), Addr::NULL]).unwrap();
}

#[test]
fn long_zero_fills_are_fresh_pages_and_short_ones_erase_what_was_there() {
    let (fake, _, map) = fixture();
    let slab = map.reserve(40 * PAGE).unwrap();
    // SAFETY: a slab is writable.
    unsafe { slab.start().as_ptr::<u8>().write_bytes(0xff, slab.len()) };
    let (long, short) = (at(slab, 0, 30 * PAGE + 5), at(slab, 32 * PAGE, 2 * PAGE));

    map.initialize(&[code(long), code(short)], &[]).unwrap();

    assert!(fake.take_events().contains(&Event::Commit(at(slab, PAGE, 29 * PAGE))));
    for span in [long, short] {
        assert!(fake.read(span)[4..].iter().all(|&byte| byte == 0));
    }
}

#[test]
fn a_failed_action_undoes_the_earlier_ones_and_reports_every_error() {
    let (fake, journal, map) = fixture();
    let slab = map.reserve(PAGE).unwrap();
    let actions = [
        pair(1, 11),
        ActionPair { finalize: None, dealloc: action(12, true) },
        ActionPair { finalize: action(3, false), dealloc: None },
        ActionPair { finalize: action(4, true), dealloc: action(14, false) },
        pair(5, 15),
    ];

    let failed = |function| SlabError::Action { function: Addr::new(function), error: () };
    assert_eq!(listed(map.initialize(&[code(slab)], &actions)), [failed(4), failed(12)]);
    assert_eq!(journal.0.take(), [1, 3, 4, 12, 11]);
    assert_eq!(fake.access_at(slab.start()), Some(Access::READ_WRITE));
    map.initialize(&[code(slab)], &[]).unwrap();
}

#[test]
fn pages_that_the_platform_would_not_reset_are_reset_before_they_are_written() {
    let (fake, _, map) = fixture();
    let slab = map.reserve(PAGE).unwrap();
    let key = map.initialize(&[code(slab)], &[]).unwrap();
    fake.fail_after(0, 5);
    assert!(matches!(listed(map.deinitialize(&[key]))[..], [SlabError::Platform(_)]));

    map.initialize(&[Segment::new(slab, Access::READ_WRITE, b"data")], &[]).unwrap();
    assert_eq!(fake.access_at(key), Some(Access::READ_WRITE));
}

#[test]
fn detach_keeps_everything_and_shutdown_goes_from_newest_to_oldest() {
    let (fake, journal, map) = fixture();
    let (high, low) = (map.reserve(PAGE).unwrap(), map.reserve(2 * PAGE).unwrap());
    for (span, name) in [(at(low, PAGE, 4), 1), (high, 2), (at(low, 0, 4), 3)] {
        map.initialize(&[code(span)], &[pair(name, 10 + name)]).unwrap();
    }

    map.detach();
    assert_eq!(map.reserve(1), Err(SlabError::Detached));
    assert_eq!(listed(map.deinitialize(&[high.start()])), [SlabError::Detached]);
    assert_eq!(listed(map.release(&[high.start()])), [SlabError::Detached]);
    assert_eq!(fake.access_at(high.start()), Some(Access::READ_EXECUTE));
    assert_eq!(journal.0.take(), [1, 2, 3]);

    fake.take_events();
    map.shutdown().unwrap();
    assert_eq!(journal.0.take(), [13, 12, 11]);
    assert_eq!(fake.take_events()[..2], [Event::Discard(high), Event::Discard(low)]);
    fake.assert_nothing_held();
}

#[test]
fn an_action_may_use_the_map_but_not_pull_its_own_slab_away() {
    struct Releases(Weak<SlabMap<Fake, Releases>>);
    impl ActionRunner for Releases {
        type Error = Vec<SlabError<()>>;
        fn run(&self, action: Action<'_>) -> Result<(), Self::Error> {
            let outcome = self.0.upgrade().unwrap().release(&[action.function]);
            let busy = |error: &SlabError<_>| match error {
                SlabError::Busy(base) => SlabError::Busy(*base),
                other => panic!("{other:?}"),
            };
            outcome.map_err(|errors| errors.iter().map(busy).collect())
        }
    }
    let fake = Fake::with_page_size(PAGE);
    let map = Rc::new_cyclic(|map| SlabMap::new(&fake, Releases(map.clone())));
    let (own, other) = (map.reserve(PAGE).unwrap(), map.reserve(PAGE).unwrap());

    map.initialize(&[code(own)], &[pair(other.start().get(), own.start().get())]).unwrap();
    assert_eq!(fake.access_at(other.start()), None);

    let error = vec![SlabError::Busy(own.start())];
    let refusal = SlabError::Action { function: own.start(), error };
    assert_eq!(listed(map.deinitialize(&[own.start()])), [refusal]);
}

#[test]
fn the_range_shrinks_under_a_limit_fills_up_and_joins_its_gaps() {
    let (records, pages) = (Fake::with_page_size(PAGE), Fake::with_page_size(PAGE));
    pages.limit_address_space(200 * PAGE);
    let map = SlabMap::with_pages(&records, Journal::default(), pages.clone(), DEFAULT_RANGE);

    let slabs: Vec<Span> = (0..96).map(|_| map.reserve(1).unwrap()).collect();
    let range = at(slabs[95], 0, 96 * PAGE);
    assert!(slabs.iter().all(|&slab| range.covers(slab)));
    assert_eq!(map.reserve(1), Err(SlabError::OutOfReach { wanted: PAGE, range }));
    assert!(!map.reserve(13 * PAGE).unwrap().overlaps(range), "a large slab stands alone");

    map.release(&[7, 5, 6, 20].map(|index| slabs[index].start())).unwrap();
    assert_eq!(map.reserve(PAGE).unwrap(), slabs[20]);
    assert_eq!(map.reserve(3 * PAGE).unwrap().start(), slabs[7].start());
    drop(map);
    pages.assert_nothing_held();
}

#[test]
fn a_spare_becomes_the_next_slab_of_its_length_and_is_otherwise_given_back() {
    let (records, pages) = (Fake::with_page_size(PAGE), Fake::with_page_size(PAGE));
    let map = SlabMap::with_pages(&records, Journal::default(), pages.clone(), 64 * PAGE);

    let spare = map.slabs.prepare_spare(PAGE).unwrap();
    assert_eq!(listed(map.release(&[spare.start()])), [SlabError::UnknownSlab(spare.start())]);
    pages.take_events();
    assert_eq!(map.reserve(1), Ok(spare));
    assert_eq!(pages.take_events(), []);

    let spare = map.slabs.prepare_spare(PAGE).unwrap();
    assert_eq!(pages.access_at(spare.start()), Some(Access::READ_WRITE));
    assert!(!map.reserve(2 * PAGE).unwrap().overlaps(spare));
    assert_eq!(pages.access_at(spare.start()), None);

    map.slabs.prepare_spare(PAGE).unwrap();
    map.detach();
    assert_eq!(map.reserve(1), Err(SlabError::Detached));
    map.shutdown().unwrap();
    pages.assert_nothing_held();
}

#[test]
fn a_hundred_thousand_slabs_come_and_go() {
    let fake = Fake::with_page_size(256);
    fake.limit_address_space(256 << 20);
    let map = SlabMap::new(&fake, Journal::default());
    let bases: Vec<Addr> = (0..100_000).map(|_| map.reserve(1).unwrap().start()).collect();
    assert!(bases.iter().rev().is_sorted());
    map.release(&bases).unwrap();
    assert_eq!(map.reserve(usize::MAX), Err(PlatformError::TOO_LARGE.into()));
    drop(map);
    fake.assert_nothing_held();
}
