//! Finalize and dealloc actions. Each prints a word, so standard output is the record of what ran.

use jitport_tests::{
    harness::{Outcome, Trial},
    tests,
    tools::Missing,
};

use crate::controller::{
    Channel, Executor, Wrappers,
    requests::*,
    sps::{Expected, encode},
};

pub(crate) fn tests() -> Vec<Trial> {
    tests![for Channel::ALL =>
        finalize_runs_forwards_and_dealloc_backwards,
        either_half_of_a_pair_may_be_absent,
        a_failed_action_undoes_the_earlier_ones,
        an_out_of_band_or_empty_result_is_a_failure,
        every_dealloc_error_is_reported,
        a_refused_request_runs_no_action,
        release_goes_from_last_to_first,
        a_close_runs_the_remaining_dealloc_actions,
        a_finalize_only_segment_lasts_through_the_actions,
        an_action_can_call_the_memory_manager,
    ]
}

/// An executor with the wrappers loaded and a slab of two pages.
struct Stage {
    executor: Executor,
    wrappers: Wrappers,
    base: u64,
}

impl Stage {
    fn new(channel: Channel) -> Result<Self, Missing> {
        let mut executor = Executor::start(channel);
        let wrappers = executor.load_wrappers()?;
        let base = executor.reserve(2 * PAGE).unwrap();
        Ok(Self { executor, wrappers, base })
    }

    fn note(&self, word: &'static str) -> Action<'static> {
        (self.wrappers.note, word.as_bytes())
    }

    fn fail(&self, word: &'static str) -> Action<'static> {
        (self.wrappers.note_and_fail, word.as_bytes())
    }

    fn initialize(&mut self, page: u64, actions: &[(Action<'_>, Action<'_>)]) -> Expected<u64> {
        self.executor.initialize(&[(READ | EXECUTE, page, PAGE, &returning(1))], actions)
    }

    /// Puts a `|` on the record, to show which request ran an action.
    fn mark(&mut self) {
        self.executor.call_with_bytes(self.wrappers.note, b"|");
    }

    #[track_caller]
    fn assert_record(self, record: &str) {
        self.executor.close_cleanly().assert_stdout(record);
    }
}

fn finalize_runs_forwards_and_dealloc_backwards(channel: Channel) -> Outcome {
    let mut stage = Stage::new(channel)?;
    let actions = [("a", "-a"), ("b", "-b"), ("c", "-c")]
        .map(|(run, undo)| (stage.note(run), stage.note(undo)));
    let key = stage.initialize(stage.base, &actions).unwrap();
    stage.mark();
    stage.executor.deinitialize(&[key]).unwrap();
    stage.mark();
    stage.assert_record("a;b;c;|;-c;-b;-a;|;");
    Ok(())
}

fn either_half_of_a_pair_may_be_absent(channel: Channel) -> Outcome {
    let mut stage = Stage::new(channel)?;
    let actions =
        [(stage.note("a"), NO_ACTION), (NO_ACTION, NO_ACTION), (NO_ACTION, stage.note("-c"))];
    let key = stage.initialize(stage.base, &actions).unwrap();
    stage.mark();
    stage.executor.deinitialize(&[key]).unwrap();
    stage.assert_record("a;|;-c;");
    Ok(())
}

fn a_failed_action_undoes_the_earlier_ones(channel: Channel) -> Outcome {
    let mut stage = Stage::new(channel)?;
    let actions = [
        (stage.note("a"), stage.note("-a")),
        (stage.note("b"), stage.fail("-beta")),
        (stage.fail("gamma"), stage.note("-c")),
        (stage.note("d"), stage.note("-d")),
    ];
    let reason = stage.initialize(stage.base, &actions).unwrap_err();
    assert!(reason.contains("gamma") && reason.contains("-beta"), "{reason}");
    assert!(!stage.executor.access_at(stage.base).contains('x'));
    stage.mark();

    stage.executor.assert_runs_code_at(stage.base, 2);
    stage.assert_record("a;b;gamma;-beta;-a;|;");
    Ok(())
}

fn an_out_of_band_or_empty_result_is_a_failure(channel: Channel) -> Outcome {
    let mut stage = Stage::new(channel)?;
    let out_of_band: Action<'_> = (stage.wrappers.fail_out_of_band, b"out of cheese");
    let empty: Action<'_> = (stage.wrappers.echo, b"");
    let undone = (NO_ACTION, stage.note("undone"));

    let reason = stage.initialize(stage.base, &[undone, (out_of_band, NO_ACTION)]).unwrap_err();
    assert!(reason.contains("out of cheese"), "{reason}");
    stage.initialize(stage.base, &[undone, (empty, NO_ACTION)]).unwrap_err();
    stage.mark();
    stage.assert_record("undone;undone;|;");
    Ok(())
}

fn every_dealloc_error_is_reported(channel: Channel) -> Outcome {
    let mut stage = Stage::new(channel)?;
    let [low, high] = [stage.base, stage.base + PAGE];
    stage
        .initialize(low, &[(NO_ACTION, stage.fail("alpha")), (NO_ACTION, stage.fail("beta"))])
        .unwrap();
    stage.initialize(high, &[(NO_ACTION, stage.fail("gamma"))]).unwrap();

    let reason = stage.executor.deinitialize(&[low, high]).unwrap_err();
    assert!(["alpha", "beta", "gamma"].iter().all(|word| reason.contains(word)), "{reason}");
    stage.mark();
    stage.assert_record("gamma;beta;alpha;|;");
    Ok(())
}

fn a_refused_request_runs_no_action(channel: Channel) -> Outcome {
    let mut stage = Stage::new(channel)?;
    stage.initialize(stage.base, &[(stage.note("first"), NO_ACTION)]).unwrap();
    stage.initialize(stage.base, &[(stage.note("second"), stage.note("-second"))]).unwrap_err();
    stage.assert_record("first;");
    Ok(())
}

fn release_goes_from_last_to_first(channel: Channel) -> Outcome {
    let mut stage = Stage::new(channel)?;
    let [a, b, c] = ["-a", "-b", "-c"].map(|word| {
        let base = stage.executor.reserve(PAGE).unwrap();
        stage.initialize(base, &[(NO_ACTION, stage.note(word))]).unwrap()
    });
    stage.executor.release(&[b, c, a]).unwrap();
    stage.mark();
    stage.assert_record("-a;-c;-b;|;");
    Ok(())
}

fn a_close_runs_the_remaining_dealloc_actions(channel: Channel) -> Outcome {
    let mut stage = Stage::new(channel)?;
    stage.initialize(stage.base, &[(NO_ACTION, stage.note("-older"))]).unwrap();
    stage.initialize(stage.base + PAGE, &[(NO_ACTION, stage.note("-newer"))]).unwrap();
    stage.mark();
    stage.assert_record("|;-newer;-older;");
    Ok(())
}

fn a_finalize_only_segment_lasts_through_the_actions(channel: Channel) -> Outcome {
    let mut stage = Stage::new(channel)?;
    let [fleeting, lasting] = [stage.base, stage.base + PAGE];
    let segments: [Segment<'_>; 2] =
        [(READ | FINALIZE_ONLY, fleeting, PAGE, b"fleeting"), (READ, lasting, PAGE, b"lasting")];
    let print = |address| (stage.wrappers.note_string_at, address);
    let addresses = [encode(fleeting), encode(lasting)];
    let actions = [(print(&addresses[0][..]), print(&addresses[1][..]))];

    assert_eq!(stage.executor.initialize(&segments, &actions), Ok(lasting));
    stage.executor.assert_runs_code_at(fleeting, 42);
    stage.executor.deinitialize(&[lasting]).unwrap();
    stage.assert_record("fleeting;lasting;");
    Ok(())
}

/// This deadlocks if the memory manager holds its lock while it runs an action.
fn an_action_can_call_the_memory_manager(channel: Channel) -> Outcome {
    let mut stage = Stage::new(channel)?;
    let [first, second] = ["-first", "-second"].map(|word| {
        let base = stage.executor.reserve(PAGE).unwrap();
        stage.initialize(base, &[(NO_ACTION, stage.note(word))]).unwrap();
        encode((stage.executor.symbol(MEMORY_MANAGER), [base]))
    });
    let release = stage.executor.symbol(RELEASE);

    let key = stage.initialize(stage.base, &[((release, &first), (release, &second))]).unwrap();
    stage.mark();
    stage.executor.deinitialize(&[key]).unwrap();
    stage.mark();
    stage.assert_record("-first;|;-second;|;");
    Ok(())
}
