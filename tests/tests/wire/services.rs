//! Memory reads and writes, running functions, and dynamic libraries.

use jitport_tests::{
    emulator,
    harness::{Outcome, Trial},
    tests,
};

use crate::controller::{
    Channel, Executor,
    requests::*,
    sps::{Expected, decode},
};

pub(crate) fn tests() -> Vec<Trial> {
    tests![for Channel::ALL =>
        each_write_stores_its_own_width,
        each_read_loads_its_own_width,
        buffers_and_strings_are_read_in_order,
        a_string_may_end_where_readable_memory_does,
        int_functions_run,
        main_gets_exactly_the_arguments_sent,
        surplus_arguments_are_ignored,
        a_look_up_answers_each_name_in_order,
        an_opened_library_joins_the_global_scope,
        a_failed_open_says_why,
        libstdcxx_is_loaded_only_when_needed,
    ]
}

fn each_write_stores_its_own_width(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    let base = executor.reserve(PAGE).unwrap();
    executor.write(base, &[b'.'; 42]);

    executor.call::<()>(&access("write_uint8s"), [(base, b'a'), (base + 2, b'b')]);
    executor.call::<()>(&access("write_uint16s"), [(base + 4, u16::from_le_bytes(*b"cd"))]);
    executor.call::<()>(&access("write_uint32s"), [(base + 8, u32::from_le_bytes(*b"efgh"))]);
    executor.call::<()>(&access("write_uint64s"), [(base + 13, u64::from_le_bytes(*b"ijklmnop"))]);
    executor.call::<()>(&access("write_pointers"), [(base + 24, u64::from_le_bytes(*b"qrstuvwx"))]);
    executor.call::<()>(
        &access("write_buffers"),
        [(base + 33, "yz"), (base + 36, ""), (base + 38, "!?!")],
    );

    assert_eq!(executor.read(base, 42), b"a.b.cd..efgh.ijklmnop...qrstuvwx.yz...!?!.");
    executor.close_cleanly();
    Ok(())
}

fn each_read_loads_its_own_width(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    let base = executor.reserve(PAGE).unwrap();
    executor.write(base, &[1, 2, 3, 4, 5, 6, 7, 8, 9]);
    let both = [base + 1, base];

    assert_eq!(executor.call::<Vec<u8>>(&access("read_uint8s"), both), [2, 1]);
    assert_eq!(executor.call::<Vec<u16>>(&access("read_uint16s"), both), [0x0302, 0x0201]);
    assert_eq!(
        executor.call::<Vec<u32>>(&access("read_uint32s"), both),
        [0x0504_0302, 0x0403_0201]
    );
    for read in ["read_uint64s", "read_pointers"] {
        let words = [0x0908_0706_0504_0302, 0x0807_0605_0403_0201];
        assert_eq!(executor.call::<Vec<u64>>(&access(read), both), words);
        assert_eq!(executor.call::<Vec<u64>>(&access(read), [0u64; 0]), [0u64; 0]);
    }
    executor.close_cleanly();
    Ok(())
}

fn buffers_and_strings_are_read_in_order(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    let base = executor.reserve(3 * PAGE).unwrap();
    let long = "long ".repeat(2000);
    executor.write(base, format!("one\0{long}\0").as_bytes());

    let ranges = [(base + 4, base + 8), (base, base), (base, base + 4)];
    assert_eq!(
        executor.call::<Vec<String>>(&access("read_buffers"), ranges),
        ["long", "", "one\0"]
    );
    let starts = [base + 4, base + 3, base];
    assert_eq!(executor.call::<Vec<String>>(&access("read_strings"), starts), [&long, "", "one"]);
    executor.close_cleanly();
    Ok(())
}

fn a_string_may_end_where_readable_memory_does(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    let place = executor.load_wrappers()?.place_before_guard;
    let string: u64 = decode(&executor.call_with_bytes(place, b"edge\0"));
    assert_eq!(executor.call::<Vec<String>>(&access("read_strings"), [string]), ["edge"]);
    executor.close_cleanly();
    Ok(())
}

fn int_functions_run(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    let library = executor.load_wrappers()?.library;
    let negate = executor.address_of(library, "negate");
    assert_eq!(executor.call::<i32>(RUN_AS_INT, (negate, i32::MAX)), -i32::MAX);
    assert_eq!(executor.call::<i32>(RUN_AS_INT, (negate, -5i32)), 5);

    let base = executor.reserve(PAGE).unwrap();
    executor.assert_runs_code_at(base, i32::MIN);
    executor.close_cleanly();
    Ok(())
}

fn main_gets_exactly_the_arguments_sent(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    let library = executor.load_wrappers()?.library;
    let main = executor.address_of(library, "list_arguments");
    assert_eq!(executor.call::<i64>(RUN_AS_MAIN, (main, ["x", "", "two words"])), -3);
    assert_eq!(executor.call::<i64>(RUN_AS_MAIN, (main, [""; 0])), 0);
    executor.close_cleanly().assert_stdout("[x][][two words]");
    Ok(())
}

/// LLVM's executor does the same.
fn surplus_arguments_are_ignored(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    let base = executor.reserve(PAGE).unwrap();
    executor.assert_runs_code_at(base, 42);
    assert_eq!(executor.call::<i32>(RUN_AS_VOID, (base, "surplus")), 42);
    executor.close_cleanly();
    Ok(())
}

fn a_look_up_answers_each_name_in_order(channel: Channel) -> Outcome {
    const EXPORTED: u8 = 0x10;
    let mut executor = Executor::start(channel);
    let process = executor.open("").unwrap();
    let getpid = executor.address_of(process, "getpid");
    assert_eq!(executor.run(getpid), executor.id() as i32);

    let names = [("no such name", false), ("getpid", false), ("no such name", true), ("", false)];
    let answers = [Some((0, EXPORTED, 0)), Some((getpid, EXPORTED, 0)), None, None];
    assert_eq!(executor.resolve(process, &names), answers);
    executor.close_cleanly();
    Ok(())
}

fn an_opened_library_joins_the_global_scope(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    let process = executor.open("").unwrap();
    assert_eq!(executor.resolve(process, &[("raise_flag", true)]), [None]);
    let wrappers = executor.load_wrappers()?;
    assert_eq!(executor.address_of(process, "raise_flag"), wrappers.raise_flag);
    executor.close_cleanly();
    Ok(())
}

fn a_failed_open_says_why(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    let reason = executor.open("/no/such/library.so").unwrap_err();
    assert!(reason.contains("/no/such/library.so"), "{reason}");

    let with_mode = (executor.symbol(DYLIB_MANAGER), "", 1u64);
    let reason = executor.call::<Expected<u64>>(OPEN, with_mode).unwrap_err();
    assert!(reason.contains("mode"), "{reason}");
    executor.close_cleanly();
    Ok(())
}

fn libstdcxx_is_loaded_only_when_needed(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    assert!(!executor.mappings().contains("libstdc++"));

    let process = executor.open("").unwrap();
    for name in ["_ZSt9terminatev", "__cxa_throw", "tgamma", "__register_frame"] {
        let function = executor.address_of(process, name);
        assert_eq!(executor.access_at(function), emulator::access_to_code(), "{name}");
    }
    assert!(executor.mappings().contains("libstdc++"));
    executor.close_cleanly();
    Ok(())
}
