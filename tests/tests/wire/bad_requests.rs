//! A request that makes no sense fails that call alone.
//!
//! LLVM 22 has no way to hear why, so the result is empty and the reason goes to standard error.

use jitport_tests::{
    emulator,
    harness::{Outcome, Trial},
    tests,
};

use crate::controller::{
    Channel, Executor, UNMAPPED,
    requests::*,
    sps::{Encode, decode, encode},
};

pub(crate) fn tests() -> Vec<Trial> {
    tests![for Channel::ALL =>
        arguments_cut_short,
        a_count_beyond_the_arguments,
        a_wrong_instance,
        a_null_or_unmapped_wrapper,
        a_null_or_unmapped_function_to_run,
        a_read_of_unmapped_memory,
        a_read_that_runs_off_the_end_of_memory,
        a_read_of_a_backward_range,
        an_out_of_band_error,
    ]
}

/// Asserts that a fresh executor fails the call that `request` describes, and carries on.
#[track_caller]
fn assert_fails_alone(channel: Channel, request: impl FnOnce(&mut Executor) -> (u64, Vec<u8>)) {
    let mut executor = Executor::start(channel);
    let (function, arguments) = request(&mut executor);
    assert_eq!(executor.call_with_bytes(function, &arguments), b"", "for {arguments:x?}");
    executor.assert_works();
    executor.close().assert_status(0).assert_complained();
}

#[track_caller]
fn assert_service_refuses(channel: Channel, name: &str, arguments: impl Encode) {
    assert_fails_alone(channel, |executor| (executor.symbol(name), encode(arguments)));
}

fn arguments_cut_short(channel: Channel) -> Outcome {
    for length in [0, 8, 15] {
        assert_fails_alone(channel, |executor| {
            let whole = encode((executor.symbol(MEMORY_MANAGER), PAGE));
            (executor.symbol(RESERVE), whole[..length].into())
        });
    }
    for name in
        [INITIALIZE, DEINITIALIZE, RELEASE, OPEN, RESOLVE, SHARED_RESERVE, RUN_AS_MAIN, RUN_AS_INT]
    {
        assert_service_refuses(channel, name, 0u8);
    }
    Ok(())
}

fn a_count_beyond_the_arguments(channel: Channel) -> Outcome {
    for count in [1, 1 << 61, u64::MAX] {
        assert_service_refuses(channel, &access("read_uint64s"), count);
        assert_fails_alone(channel, |executor| {
            (executor.symbol(RELEASE), encode((executor.symbol(MEMORY_MANAGER), count)))
        });
    }
    Ok(())
}

fn a_wrong_instance(channel: Channel) -> Outcome {
    assert_service_refuses(channel, RESERVE, (0u64, PAGE));
    assert_service_refuses(channel, RESERVE, (UNMAPPED, PAGE));
    assert_service_refuses(channel, SHARED_RESERVE, (UNMAPPED, PAGE));
    assert_service_refuses(channel, OPEN, (UNMAPPED, "", 0u64));
    assert_fails_alone(channel, |executor| {
        (executor.symbol(RESERVE), encode((executor.symbol(DYLIB_MANAGER), PAGE)))
    });
    Ok(())
}

fn a_null_or_unmapped_wrapper(channel: Channel) -> Outcome {
    for function in [0, UNMAPPED, u64::MAX] {
        assert_fails_alone(channel, |_| (function, Vec::new()));
    }
    Ok(())
}

fn a_null_or_unmapped_function_to_run(channel: Channel) -> Outcome {
    for function in [0, UNMAPPED] {
        assert_service_refuses(channel, RUN_AS_VOID, function);
        assert_service_refuses(channel, RUN_AS_INT, (function, 1i32));
        assert_service_refuses(channel, RUN_AS_MAIN, (function, ["program"]));
    }
    Ok(())
}

fn a_read_of_unmapped_memory(channel: Channel) -> Outcome {
    for read in [
        "read_uint8s",
        "read_uint16s",
        "read_uint32s",
        "read_uint64s",
        "read_pointers",
        "read_strings",
    ] {
        assert_service_refuses(channel, &access(read), [UNMAPPED]);
    }
    assert_service_refuses(channel, &access("read_uint64s"), [u64::MAX]);
    assert_service_refuses(channel, &access("read_buffers"), [(UNMAPPED, UNMAPPED + 8)]);
    assert_service_refuses(channel, &access("read_buffers"), [(UNMAPPED, u64::MAX)]);
    Ok(())
}

fn a_read_that_runs_off_the_end_of_memory(channel: Channel) -> Outcome {
    emulator::rule_out("the kernel to tell what may be accessed")?;
    let mut executor = Executor::start(channel);
    let place = executor.load_wrappers()?.place_before_guard;
    let start: u64 = decode(&executor.call_with_bytes(place, b"no NUL"));
    for (read, arguments) in [
        ("read_strings", encode([start])),
        ("read_uint64s", encode([start])),
        ("read_buffers", encode([(start, start + 7)])),
    ] {
        let read = executor.symbol(&access(read));
        assert_eq!(executor.call_with_bytes(read, &arguments), b"");
    }
    assert_eq!(executor.read(start, 6), b"no NUL");
    executor.close().assert_status(0).assert_complained();
    Ok(())
}

fn a_read_of_a_backward_range(channel: Channel) -> Outcome {
    assert_fails_alone(channel, |executor| {
        let base = executor.reserve(PAGE).unwrap();
        (executor.symbol(&access("read_buffers")), encode([(base + 8, base)]))
    });
    Ok(())
}

fn an_out_of_band_error(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    let wrappers = executor.load_wrappers()?;
    assert_eq!(executor.call_with_bytes(wrappers.fail_out_of_band, b"out of cheese"), b"");
    executor.assert_works();
    executor.close().assert_status(0).assert_complained_of("out of cheese");
    Ok(())
}
