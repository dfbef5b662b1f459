//! Slabs and regions, and what dropping them frees.

use std::fs;

use jitport::controller::{Controller, ControllerError};
use jitport::slab::{Action, ActionPair, Segment};
use jitport::{Access, Addr, Span};
use jitport_tests::emulator::access_to_code;
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::tests;

use crate::{ALL, INCREMENT, OURS, Pair, Wrappers};

pub(crate) fn tests() -> Vec<Trial> {
    let mut all = tests![for ALL =>
        segments_hold_their_contents_and_can_be_written,
        a_slab_lasts_until_its_last_region_is_dropped,
        release_returns_a_dealloc_actions_error,
    ];
    all.extend(tests![for OURS => a_dropped_region_can_be_made_again]);
    all
}

/// The executor's permissions at `addr`, such as `r-x`.
fn permissions(executor: &Controller, addr: Addr) -> String {
    let maps =
        fs::read_to_string(format!("/proc/{}/maps", executor.process_id().unwrap())).unwrap();
    let holds = |line: &&str| {
        let (start, end) = line.split_once(' ').unwrap().0.split_once('-').unwrap();
        let [start, end] = [start, end].map(|hex| u64::from_str_radix(hex, 16).unwrap());
        (start..end).contains(&addr.get())
    };
    maps.lines().find(holds).map_or("---", |line| &line.split_once(' ').unwrap().1[..3]).into()
}

fn code_at(span: Span) -> Segment<'static> {
    Segment::new(span, Access::READ_EXECUTE, INCREMENT)
}

fn segments_hold_their_contents_and_can_be_written(pair: Pair) -> Outcome {
    let executor = pair.spawn()?;
    let page = executor.page_size() as usize;
    let slab = executor.reserve(page + 1).unwrap();
    let (code, data) = slab.span().split_at(page);
    assert_eq!(data.len(), page);
    let region = slab
        .initialize(&[Segment::new(data, Access::READ_WRITE, b"abc"), code_at(code)], &[])
        .unwrap();

    assert_eq!(region.addr(), code.start());
    assert_eq!(
        [code, data].map(|span| permissions(&executor, span.start())),
        [access_to_code(), "rw-"]
    );
    executor.write(data.start(), b"X").unwrap();
    assert_eq!(executor.read(data.split_at(5).0).unwrap(), b"Xbc\0\0");

    let other = executor.reserve(1).unwrap();
    assert!(matches!(
        slab.initialize(&[code_at(other.span())], &[]),
        Err(ControllerError::Failed(_))
    ));
    Ok(())
}

fn a_slab_lasts_until_its_last_region_is_dropped(pair: Pair) -> Outcome {
    let executor = pair.spawn()?;
    let page = executor.page_size() as usize;
    let slab = executor.reserve(2 * page).unwrap();
    let halves = <[Span; 2]>::from(slab.span().split_at(page));
    let [first, second] = halves.map(|half| slab.initialize(&[code_at(half)], &[]).unwrap());

    drop((slab, first));
    assert_eq!(executor.run_int(second.addr(), 1).unwrap(), 2);
    drop(second);
    assert!(matches!(executor.run_int(halves[1].start(), 1), Err(ControllerError::Failed(_))));
    if OURS.contains(&pair) {
        assert_eq!(permissions(&executor, halves[1].start()), "---");
    }
    Ok(())
}

fn release_returns_a_dealloc_actions_error(pair: Pair) -> Outcome {
    let quiet =
        pair.launcher()?.configure(|command| _ = command.stdout(std::process::Stdio::null()));
    let executor = quiet.spawn().unwrap();
    let function = Wrappers::open(&executor)?.get("note_and_fail");
    let actions =
        [ActionPair { finalize: None, dealloc: Some(Action { function, args: b"farewell" }) }];
    let slab = executor.reserve(1).unwrap();
    let region = slab.initialize(&[code_at(slab.span())], &actions).unwrap();

    let error = region.release().unwrap_err();
    assert!(matches!(&error, ControllerError::Failed(why) if why.contains("farewell")), "{error}");
    slab.release().unwrap();
    Ok(())
}

fn a_dropped_region_can_be_made_again(pair: Pair) -> Outcome {
    let executor = pair.spawn()?;
    let slab = executor.reserve(1).unwrap();
    for _ in 0..2 {
        let region = slab.initialize(&[code_at(slab.span())], &[]).unwrap();
        assert_eq!(executor.run_int(region.addr(), 1).unwrap(), 2);
        assert!(
            slab.initialize(&[code_at(slab.span())], &[])
                .unwrap_err()
                .to_string()
                .contains("overlaps")
        );
        drop(region);
        assert_eq!(permissions(&executor, slab.span().start()), "rw-");
    }
    Ok(())
}
