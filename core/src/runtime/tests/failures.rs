use super::*;
use crate::memory::heap::HeapError;

const KIND: CacheKind = CacheKind::new(0, 1).of_objects();

/// Uses a little of everything.
fn use_every_feature(rig: &Rig, cell: &EntryCell<Fake>) -> Result<(), RuntimeError> {
    let assumption = rig.runtime.assumption()?;
    let global = rig.runtime.globals().cell(key(1), key(2), Some(key(3)), |_| None)?;
    let function = rig.try_publish("busy", 300_000, |builder| {
        builder.install_in(cell).and_then(|()| builder.assume(&assumption))?;
        builder.reference(key(4)).and_then(|()| builder.reads(&global))?;
        builder.owns(rig.runtime.heap().draft(Section::ReadOnly, 10)?.publish()?)?;
        builder.cache_pool(KIND, 200).and_then(|()| builder.cache(KIND))?;
        (0..3000).try_for_each(|at| builder.location(at, FrameState::OUTERMOST, at))?;
        builder.safepoint(1, &[0; 300]).and_then(|()| builder.generator(2000, 0)).map(drop)
    })?;
    function.caches().for_each(|cache| assert_eq!(cache.fill(key(5), || Some(6)), Some(6)));
    function.retire();
    let guard = rig.runtime.enter_as(&rig.runtime.register_thread()?).unwrap();
    guard.generator(&function, None).map(|frame| guard.recycle(frame))
}

#[test]
fn each_platform_call_can_fail_and_leave_earlier_functions_as_they_were() {
    for successes in 0.. {
        let rig = Rig::observed();
        let cell = rig.runtime.entry_cell(FALLBACK).unwrap();
        let earlier = rig.publish("earlier", |builder| builder.install_in(&cell));
        rig.fake().fail_after(successes, PlatformError::OUT_OF_MEMORY);
        let outcome = use_every_feature(&rig, &cell);
        if rig.fake().recover() {
            assert_eq!((outcome, successes.min(10)), (Ok(()), 10));
            break;
        }
        assert!(matches!(outcome, Ok(()) | Err(RuntimeError::Memory(HeapError::OutOfMemory(_)))));
        let entry = if earlier.is_retired() { FALLBACK } else { earlier.code().start() };
        assert_eq!(cell.load(&rig.enter()), entry);
        assert_eq!(rig.fake().read(earlier.code()), [7; 100]);
        rig.reclaim();
        assert_eq!((rig.runtime.heap().stats().blocks, rig.spy().count(4)), (2, 0));
    }
}

#[test]
fn a_group_with_one_bad_member_publishes_none() {
    let rig = Rig::observed();
    let member =
        |name| (rig.runtime.builder(name).unwrap(), rig.runtime.heap().publish(&[7]).unwrap());
    let refused = rig.runtime.publish_together(["a", "refused", "c"].map(member), |_| panic!());
    assert!(
        matches!(refused, Err(RuntimeError::Memory(HeapError::Refused(why))) if why.code() == 5)
    );
    assert_eq!(rig.spy().take_events(), ["list a [7] []", "unlist [7]"]);
    assert_eq!(rig.runtime.heap().stats().blocks, 0);
}

#[test]
fn only_code_can_be_a_function() {
    let rig = Rig::new();
    for (section, len) in [(Section::Code, 0), (Section::ReadOnly, 1), (Section::Writable, 1)] {
        let block = rig.runtime.heap().draft(section, len).unwrap().publish().unwrap();
        let refused = rig.runtime.builder("f").unwrap().publish(block);
        assert_eq!(refused.unwrap_err(), RuntimeError::NotCode);
    }
    assert_eq!(rig.runtime.heap().stats().blocks, 0);
}

#[test]
fn nothing_of_one_runtime_is_taken_by_another() {
    use RuntimeError::Foreign;
    let (ours, theirs) = (Rig::new(), Rig::new());
    let block = || theirs.runtime.heap().publish(&[7]).unwrap();
    let cell = theirs.runtime.entry_cell(FALLBACK).unwrap();
    let function = theirs.publish("g", |builder| builder.generator(0, 0).map(drop));

    let mut builder = ours.runtime.builder("f").unwrap();
    assert_eq!(builder.install_in(&cell), Err(Foreign("entry cell")));
    assert_eq!(builder.calls_through(&cell), Err(Foreign("entry cell")));
    assert_eq!(builder.calls(&function), Err(Foreign("callee")));
    assert_eq!(builder.assume(&theirs.runtime.assumption().unwrap()), Err(Foreign("assumption")));
    assert_eq!(builder.owns(block()), Err(Foreign("block")));
    assert_eq!(builder.publish(block()).unwrap_err(), Foreign("code"));
    let member = (theirs.runtime.builder("h").unwrap(), block());
    assert_eq!(ours.runtime.publish_together([member], drop), Err(Foreign("builder")));
    assert_eq!(ours.runtime.retire_block(block()), Err(Foreign("block")));

    assert!(ours.runtime.enter_as(&theirs.thread).is_none());
    assert_eq!(ours.enter().generator(&function, None).unwrap_err(), Foreign("function"));
    ours.enter().recycle(theirs.enter().generator(&function, None).unwrap());
}
