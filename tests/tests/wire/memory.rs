//! The memory manager: reserve, initialize, deinitialize and release.

use jitport_tests::{
    emulator,
    harness::{Outcome, Trial},
    process::wait_until,
    tests,
};

use crate::controller::{Channel, Executor, UNMAPPED, requests::*, sps::encode};

pub(crate) fn tests() -> Vec<Trial> {
    tests![for Channel::ALL =>
        reserved_memory_is_zero_and_writable,
        any_size_can_be_reserved,
        a_reservation_costs_no_memory_until_it_is_used,
        an_impossible_reservation_is_an_error,
        small_reservations_stay_within_branch_reach,
        segments_get_their_content_zeros_and_protection,
        an_empty_segment_may_sit_at_the_end,
        a_segment_outside_its_slab_is_refused,
        overlapping_segments_are_refused,
        a_segment_over_a_live_region_is_refused,
        content_longer_than_its_segment_is_refused,
        a_request_with_no_standard_segment_is_refused,
        a_deinitialized_range_can_be_used_again,
        the_place_of_a_failed_link_can_be_deinitialized,
        deinitialize_gives_memory_back,
        release_goes_on_past_an_unknown_base,
        a_released_slab_is_gone_for_the_next_call_and_also_without_one,
    ]
}

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const DATA: u8 = READ | WRITE;

fn reserved_memory_is_zero_and_writable(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    // A round may get pages that an earlier one dirtied, or that were made ready in advance.
    for _ in 0..4 {
        let base = executor.reserve(2 * PAGE).unwrap();
        assert_eq!(executor.read(base, 2 * PAGE), [0; 2 * PAGE as usize]);
        executor.write(base + PAGE - 3, b"across");
        assert_eq!(executor.read(base + PAGE - 3, 6), b"across");
        executor.release(&[base]).unwrap();
    }
    executor.close_cleanly();
    Ok(())
}

fn any_size_can_be_reserved(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    executor.reserve(0).expect("lli asks for nothing at the end of each run");
    for size in [1, PAGE - 1, PAGE, PAGE + 1, 65 * 1024, 17 * MIB + 5] {
        let base = executor.reserve(size).unwrap();
        assert_eq!(base % PAGE, 0);
        executor.write(base + size - 1, b"!");
        assert_eq!(executor.read(base + size - 1, 1), b"!");
    }
    executor.close_cleanly();
    Ok(())
}

fn a_reservation_costs_no_memory_until_it_is_used(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    let base = executor.reserve(GIB).unwrap();
    executor.assert_runs_code_at(base + GIB - PAGE, 42);
    assert!(executor.resident_bytes() < 64 * MIB);
    executor.close_cleanly();
    Ok(())
}

fn an_impossible_reservation_is_an_error(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    for size in [1 << 62, u64::MAX] {
        executor.reserve(size).unwrap_err();
    }
    executor.assert_works();
    executor.close_cleanly();
    Ok(())
}

fn small_reservations_stay_within_branch_reach(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    let wrappers = executor.load_wrappers()?;
    let mut bases = Vec::new();
    for _ in 0..10 {
        bases.extend((0..100).map(|_| executor.reserve(2 * PAGE).unwrap()));
        executor.call_with_bytes(wrappers.crowd_address_space, &[]);
        executor.reserve(GIB).unwrap();
    }
    bases.sort_unstable();
    assert!(bases.windows(2).all(|pair| pair[1] - pair[0] >= 2 * PAGE), "two of them overlap");
    let span = bases[999] + 2 * PAGE - bases[0];
    assert!(i32::try_from(span).is_ok(), "they span {span:#x} bytes");
    executor.close_cleanly();
    Ok(())
}

/// Reserves `pages` and fills them with 0xaa.
fn dirty_slab(executor: &mut Executor, pages: u64) -> u64 {
    let base = executor.reserve(pages * PAGE).unwrap();
    executor.write(base, &vec![0xaa; (pages * PAGE) as usize]);
    base
}

fn segments_get_their_content_zeros_and_protection(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    let base = dirty_slab(&mut executor, 4);
    let [constants, code, data] = [0, 1, 2].map(|page| base + page * PAGE);
    let segments: [Segment<'_>; 3] = [
        (READ | EXECUTE, code, 12, &returning(-7)),
        (DATA, data, PAGE + 10, b"data"),
        (READ, constants, 8, b"const"),
    ];
    assert_eq!(executor.initialize(&segments, &[]), Ok(constants), "the key is the lowest segment");

    assert_eq!(executor.run(code), -7);
    assert_eq!(executor.read(constants, 8), b"const\0\0\0");
    assert_eq!(executor.read(data, 4), b"data");
    assert_eq!(executor.read(data + 4, PAGE + 6), [0; PAGE as usize + 6]);
    assert_eq!(
        [constants, code, data].map(|at| executor.access_at(at)),
        ["r--", emulator::access_to_code(), "rw-"]
    );
    executor.close_cleanly();
    Ok(())
}

/// lli sends one.
fn an_empty_segment_may_sit_at_the_end(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    let base = executor.reserve(PAGE).unwrap();
    let segments: [Segment<'_>; 2] =
        [(READ | EXECUTE, base, 12, &returning(42)), (DATA, base + PAGE, 0, b"")];
    assert_eq!(executor.initialize(&segments, &[]), Ok(base));
    assert_eq!(executor.run(base), 42);
    executor.close_cleanly();
    Ok(())
}

/// A slab of two dirty pages, to which nothing may happen.
struct Untouchable {
    executor: Executor,
    base: u64,
}

impl Untouchable {
    fn new(channel: Channel) -> Self {
        let mut executor = Executor::start(channel);
        let base = dirty_slab(&mut executor, 2);
        Self { executor, base }
    }

    /// A segment that would be accepted by itself.
    fn first_page(&self) -> Segment<'static> {
        (READ, self.base, PAGE, b"overwritten")
    }

    #[track_caller]
    fn assert_refuses(&mut self, segments: &[Segment<'_>]) {
        let Self { executor, base } = self;
        let reason = executor.initialize(segments, &[]).unwrap_err();
        assert!(!reason.is_empty());
        assert!(
            executor.read(*base, 2 * PAGE).iter().all(|&byte| byte == 0xaa),
            "after {reason:?}"
        );
        assert_eq!([*base, *base + PAGE].map(|at| executor.access_at(at)), ["rw-"; 2]);
    }

    #[track_caller]
    fn assert_still_usable(mut self) {
        self.executor.assert_runs_code_at(self.base, 42);
        self.executor.close_cleanly();
    }
}

fn a_segment_outside_its_slab_is_refused(channel: Channel) -> Outcome {
    let mut slab = Untouchable::new(channel);
    let (good, second) = (slab.first_page(), slab.base + PAGE);
    slab.assert_refuses(&[(DATA, UNMAPPED, 8, b"stray")]);
    slab.assert_refuses(&[good, (DATA, slab.base - PAGE, PAGE, b"before")]);
    slab.assert_refuses(&[good, (DATA, second + PAGE, PAGE, b"after")]);
    slab.assert_refuses(&[good, (DATA, second, PAGE + 1, b"straddles")]);
    slab.assert_refuses(&[good, (DATA, second, u64::MAX, b"wraps around")]);
    slab.assert_still_usable();
    Ok(())
}

fn overlapping_segments_are_refused(channel: Channel) -> Outcome {
    let mut slab = Untouchable::new(channel);
    let good = slab.first_page();
    slab.assert_refuses(&[good, good]);
    slab.assert_refuses(&[
        (DATA, slab.base + PAGE, 8, b"inner"),
        (READ, slab.base, 2 * PAGE, b"outer"),
    ]);
    slab.assert_still_usable();
    Ok(())
}

fn a_segment_over_a_live_region_is_refused(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    let base = dirty_slab(&mut executor, 2);
    let live = base + PAGE;
    executor.assert_runs_code_at(live, 1);

    executor.initialize(&[(READ | EXECUTE, live, PAGE, &returning(2))], &[]).unwrap_err();
    executor.initialize(&[(DATA, base, 2 * PAGE, b"wider")], &[]).unwrap_err();
    assert_eq!(executor.run(live), 1);
    assert_eq!(executor.read(base, PAGE), [0xaa; PAGE as usize]);
    executor.close_cleanly();
    Ok(())
}

fn content_longer_than_its_segment_is_refused(channel: Channel) -> Outcome {
    let mut slab = Untouchable::new(channel);
    slab.assert_refuses(&[slab.first_page(), (DATA, slab.base + PAGE, 4, b"12345")]);
    slab.assert_still_usable();
    Ok(())
}

fn a_request_with_no_standard_segment_is_refused(channel: Channel) -> Outcome {
    let mut slab = Untouchable::new(channel);
    slab.assert_refuses(&[]);
    slab.assert_refuses(&[(READ | FINALIZE_ONLY, slab.base, PAGE, b"fleeting")]);
    slab.assert_still_usable();
    Ok(())
}

fn a_deinitialized_range_can_be_used_again(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    let base = executor.reserve(2 * PAGE).unwrap();
    let neighbour = base + PAGE;
    executor.assert_runs_code_at(neighbour, 100);
    for value in 1..=3 {
        executor.assert_runs_code_at(base, value);
        executor.deinitialize(&[base]).unwrap();
        assert!(!executor.access_at(base).contains('x'));
        executor.deinitialize(&[base]).expect_err("the key is forgotten");
    }
    assert_eq!(executor.run(neighbour), 100);
    executor.close_cleanly();
    Ok(())
}

fn the_place_of_a_failed_link_can_be_deinitialized(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    let base = executor.reserve(3 * PAGE).unwrap();
    executor.initialize(&[(DATA, base, 2 * PAGE, b"live")], &[]).unwrap();
    executor.deinitialize(&[base + 2 * PAGE]).unwrap();
    for key in [base + PAGE, base + 2 * PAGE + 8, UNMAPPED] {
        executor.deinitialize(&[key]).expect_err("no link can have been there");
    }
    assert_eq!(executor.read(base, 4), b"live");
    executor.close_cleanly();
    Ok(())
}

fn deinitialize_gives_memory_back(channel: Channel) -> Outcome {
    const SIZE: u64 = 32 * MIB;
    let mut executor = Executor::start(channel);
    let base = executor.reserve(SIZE).unwrap();
    executor.initialize(&[(DATA, base, SIZE, b"")], &[]).unwrap();
    let each_page: Vec<_> = (0..SIZE / PAGE).map(|page| (base + page * PAGE, 1u8)).collect();
    executor.call::<()>(&access("write_uint8s"), &each_page[..]);

    let before = executor.resident_bytes();
    executor.deinitialize(&[base]).unwrap();
    let after = executor.resident_bytes();
    assert!(after + SIZE * 3 / 4 < before, "from {before} bytes to {after}");
    executor.close_cleanly();
    Ok(())
}

fn release_goes_on_past_an_unknown_base(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    let [first, last] = [PAGE; 2].map(|size| executor.reserve(size).unwrap());
    executor.assert_runs_code_at(first, 1);
    executor.assert_runs_code_at(last, 2);

    executor.release(&[first, UNMAPPED, last]).unwrap_err();
    for base in [first, last] {
        assert!(!executor.access_at(base).contains('x'));
        executor.release(&[base]).expect_err("it is gone already");
    }
    executor.close_cleanly();
    Ok(())
}

/// A small slab's pages go only after the reply, which is not written while more calls are buffered.
fn a_released_slab_is_gone_for_the_next_call_and_also_without_one(channel: Channel) -> Outcome {
    emulator::rule_out("the kernel to tell what may be accessed")?;
    let mut executor = Executor::start(channel);
    let first = executor.reserve(PAGE).unwrap();
    executor.assert_runs_code_at(first, 1);
    executor.release(&[first]).unwrap();
    wait_until("the slab has gone", || executor.access_at(first) == "---");

    // On a busy machine a second worker may run the read beside the release, so there are many tries.
    let mut is_refused = || {
        let base = executor.reserve(PAGE).unwrap();
        let release = (RELEASE.into(), encode((executor.symbol(MEMORY_MANAGER), [base])));
        let calls = [release, (access("read_uint8s"), encode([base]))]
            .map(|(name, arguments)| executor.new_call(executor.symbol(&name), &arguments));
        executor.send(&calls);
        executor.receive_sorted(2)[1].payload.is_empty()
    };
    assert!((0..20).filter(|_| is_refused()).count() >= 15);
    Ok(())
}
