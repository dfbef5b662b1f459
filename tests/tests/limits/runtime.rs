//! What a function may have.

use std::panic::catch_unwind;

use jitport::runtime::{CacheKind, FrameState, Key, Runtime};
use jitport_tests::cases;
use jitport_tests::harness::Outcome;

use crate::cap::*;
use crate::host::MIB;

cases![a_function_has_65535_inlined_calls, a_spill_area_has_1_gib, a_cache_has_1_to_4_ways];

fn a_function_has_65535_inlined_calls() -> Outcome {
    let runtime = Runtime::new(()).unwrap();
    cap_data(8 * MIB)?;
    let (mut builder, callee) = (runtime.builder("deep").unwrap(), Key::new(1).unwrap());
    let innermost = (0..65_535)
        .fold(FrameState::OUTERMOST, |caller, at| builder.inline(caller, at, callee).unwrap());
    assert_eq!(
        refusal(|| builder.inline(innermost, 0, callee)),
        "too large: a function has over 65,535 inlined calls"
    );

    builder.location(0, innermost, u32::MAX).unwrap();
    let function = builder.publish(runtime.heap().publish(&[0; 64]).unwrap()).unwrap();
    let lookup = runtime.lookup();
    let position = lookup.at(function.code().start()).unwrap();
    assert_eq!((position.frames().count(), position.bytecode_offset()), (65_536, Some(u32::MAX)));
    Ok(())
}

fn a_spill_area_has_1_gib() -> Outcome {
    let runtime = Runtime::new(()).unwrap();
    cap_data(8 * MIB)?;
    let mut builder = runtime.builder("wide").unwrap();
    assert_eq!(
        refusal(|| builder.generator(GIB as u32 + 1, 0)),
        "too large: a generator's spill area is over 1 GiB"
    );
    assert_eq!(builder.generator(GIB as u32, 0).unwrap(), GIB as u32);

    let function = builder.publish(runtime.heap().publish(&[0; 64]).unwrap()).unwrap();
    let guard = runtime.enter().unwrap();
    assert!(refusal(|| guard.generator(&function, None)).contains("data-size limit"));
    Ok(())
}

fn a_cache_has_1_to_4_ways() -> Outcome {
    let runtime = Runtime::new(()).unwrap();
    let mut builder = runtime.builder("cached").unwrap();
    for ways in [1, 4] {
        builder.cache_pool(CacheKind::new(0, ways), 1).unwrap();
    }
    let function = builder.cache(CacheKind::new(0, 4)).and_then(|_| {
        assert!(refusal(|| builder.cache(CacheKind::new(0, 4))).ends_with("is exhausted"));
        builder.publish(runtime.heap().publish(&[0; 64])?)
    });
    let (function, guard) = (function.unwrap(), runtime.enter().unwrap());
    let (cache, keys) = (function.caches().next().unwrap(), [1, 2, 3, 4, 5].map(Key::new));
    keys.iter().for_each(|key| _ = cache.fill(key.unwrap(), || Some(7)));
    let hits = keys.map(|key| cache.get(&guard, key.unwrap()).is_some());
    assert_eq!(hits, [true, true, true, true, false]);

    // A backtrace would take longer than all the rest.
    std::panic::set_hook(Box::new(|_| {}));
    let panics = [0, 5].map(|ways| catch_unwind(|| CacheKind::new(0, ways)).err());
    drop(std::panic::take_hook());
    for panic in panics {
        assert_eq!(panic.unwrap().downcast_ref(), Some(&"a cache has 1 to 4 ways"));
    }
    Ok(())
}
