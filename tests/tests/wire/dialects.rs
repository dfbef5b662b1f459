//! The names and forms of other versions than 22. For 23 and the development line, which have no
//! packaged controller, these frames are the only test.

use std::process::Command;

use jitport_tests::{
    binaries, emulator,
    harness::{Outcome, Trial},
    process::wait_until,
    tests,
    workshop::Workshop,
};

use crate::controller::{
    Channel, Executor, UNMAPPED,
    frame::{Frame, HANGUP},
    requests::*,
    sps::{Error, Expected, decode, encode},
    unwind::throwing_page,
};

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        llvm_19_loads_and_frees_code,
        llvm_19_looks_symbols_up,
        llvm_23_loads_and_frees_code,
        llvm_23_and_22_share_one_name_for_look_ups,
        the_development_line_creates_its_managers,
        the_development_line_accesses_memory,
        the_development_line_runs_functions,
        the_development_line_registers_tables_and_debug_objects,
        the_development_line_gets_out_of_band_errors,
        the_development_line_may_answer_with_an_error,
        the_development_line_must_end_with_a_hangup,
        either_half_of_the_evidence_leaves_the_old_rules,
        a_stripped_executor_has_every_name_that_is_looked_up,
    ]
}

const MAP_23: &str = "orc_rt_ci_SimpleNativeMemoryMap_Instance";
const DYLIBS_23: &str = "orc_rt_ci_NativeDylibManager_Instance";
const OUT_OF_BAND: u64 = 1;
const NO_ACTIONS: [(Action<'_>, Action<'_>); 0] = [];

fn renamed(function: &str) -> String {
    format!("orc_rt_ci_sps_{function}")
}

fn adopted() -> Executor {
    Executor::launch(Command::new(binaries::executor()), Channel::Socket, |[socket, _]| {
        vec![format!("socket:adopt={socket}")]
    })
}

fn use_a_development_name(executor: &mut Executor) {
    executor.call::<Vec<u8>>(&renamed("mem_read_uint8s"), [0u64; 0]);
}

/// An executor that knows its controller for one of the development line.
fn development() -> Executor {
    let mut executor = adopted();
    use_a_development_name(&mut executor);
    executor
}

fn hang_up(mut executor: Executor) {
    executor.send([&Frame::bare(HANGUP, &[0])]);
    executor.wait().assert_status(0);
}

fn llvm_19_loads_and_frees_code() -> Outcome {
    let mut executor = Executor::start(Channel::Pipes);
    let manager = executor.symbol(MEMORY_MANAGER);
    let finalize = |executor: &mut Executor, segments: &[Segment<'_>]| {
        let name = "SimpleExecutorMemoryManager_finalize_wrapper";
        executor.call_fallible(name, (manager, segments, NO_ACTIONS))
    };
    let base = executor.reserve(PAGE).unwrap();
    finalize(&mut executor, &[]).unwrap();
    finalize(&mut executor, &[(READ | EXECUTE, base, PAGE, &returning(19))]).unwrap();
    assert_eq!(executor.run(base), 19);
    let deallocate = "SimpleExecutorMemoryManager_deallocate_wrapper";
    executor.call_fallible(deallocate, (manager, [base])).unwrap();
    wait_until("the slab has gone", || executor.access_at(base) == "---");

    // The controller forgets a reservation that fails to load.
    let base = executor.reserve(PAGE).unwrap();
    finalize(&mut executor, &[(READ, base, 1, b"too long")]).unwrap_err();
    assert_eq!(executor.access_at(base), "---");
    executor.close_cleanly();
    Ok(())
}

fn llvm_19_looks_symbols_up() -> Outcome {
    let mut executor = Executor::start(Channel::Pipes);
    let (manager, process) = (executor.symbol(DYLIB_MANAGER), executor.open("").unwrap());
    let getpid = executor.address_of(process, "getpid");
    let mut look_up = |names: &[(&str, bool)]| -> Expected<Vec<Definition>> {
        executor.call("SimpleExecutorDylibManager_lookup_wrapper", (manager, process, names))
    };
    let error = look_up(&[("getpid", true), ("no_such_name", true)]).unwrap_err();
    assert!(error.contains("no_such_name"), "{error}");
    let answers = look_up(&[("getpid", true), ("no_such_name", false), ("", false)]);
    assert_eq!(answers, Ok(vec![(getpid, 0x10, 0), (0, 0x10, 0), (0, 0, 0)]));
    Ok(())
}

fn llvm_23_loads_and_frees_code() -> Outcome {
    let mut executor = Executor::start(Channel::Pipes);
    let map = executor.symbol(MAP_23);
    let name = |operation| renamed(&format!("SimpleNativeMemoryMap_{operation}"));
    let base = executor.call::<Expected<u64>>(&name("reserve"), (map, PAGE)).unwrap();
    for value in [23, 24] {
        let segments: [Segment<'_>; 1] = [(READ | EXECUTE, base, PAGE, &returning(value))];
        let key: Expected<u64> = executor.call(&name("initialize"), (map, segments, NO_ACTIONS));
        assert_eq!((key, executor.run(base)), (Ok(base), value));
        executor.call_fallible(&name("deinitializeMultiple"), (map, [base])).unwrap();
    }
    executor.call_fallible(&name("releaseMultiple"), (map, [base])).unwrap();
    wait_until("the slab has gone", || executor.access_at(base) == "---");
    executor.close_cleanly();
    Ok(())
}

fn llvm_23_and_22_share_one_name_for_look_ups() -> Outcome {
    let mut executor = Executor::start(Channel::Pipes);
    let (load, look_up) =
        (renamed("NativeDylibManager_load"), renamed("NativeDylibManager_lookup"));
    for (instance, open, resolve) in [(DYLIB_MANAGER, OPEN, RESOLVE), (DYLIBS_23, &load, &look_up)]
    {
        let instance = executor.symbol(instance);
        let process = executor.call::<Expected<u64>>(open, (instance, "", 0u64)).unwrap();
        let getpid = executor.address_of(process, "getpid");
        let names = [("getpid", true), ("absent", false), ("absent", true), ("", false)];
        let answers: Expected<Vec<Option<u64>>> =
            executor.call(resolve, (instance, process, names));
        assert_eq!(answers, Ok(vec![Some(getpid), Some(0), None, None]));
    }
    executor.close_cleanly();
    Ok(())
}

fn the_development_line_creates_its_managers() -> Outcome {
    let mut executor = development();
    let mut call = |name, args: &[u8]| {
        let function = executor.symbol(&renamed(name));
        decode::<Expected<u64>>(&executor.call_with_bytes(function, args)).unwrap()
    };
    let map = call("SimpleNativeMemoryMap_create", &[]);
    let dylibs = call("NativeDylibManager_create", &[]);
    let base = call("SimpleNativeMemoryMap_reserve", &encode((map, PAGE)));
    let process = call("NativeDylibManager_load", &encode((dylibs, "", 0u64)));
    assert_ne!(executor.address_of(process, "getpid"), 0);
    let release = renamed("SimpleNativeMemoryMap_releaseMultiple");
    executor.call_fallible(&release, (map, [base])).unwrap();
    hang_up(executor);
    Ok(())
}

fn the_development_line_accesses_memory() -> Outcome {
    let mut executor = development();
    let base = executor.reserve(PAGE).unwrap();
    let name = |operation: &str| renamed(&format!("mem_{operation}"));
    executor.call::<()>(&name("write_uint8s"), [(base, b'a')]);
    executor.call::<()>(&name("write_uint16s"), [(base + 1, u16::from_le_bytes(*b"bc"))]);
    executor.call::<()>(&name("write_uint32s"), [(base + 3, u32::from_le_bytes(*b"defg"))]);
    executor.call::<()>(&name("write_uint64s"), [(base + 7, u64::from_le_bytes(*b"hijklmno"))]);
    executor.call::<()>(&name("write_pointers"), [(base + 15, u64::from_le_bytes(*b"pqrstuvw"))]);
    executor.call::<()>(&name("write_buffers"), [(base + 23, "xyz")]);

    let strings: Vec<String> = executor.call(&name("read_strings"), [base]);
    assert_eq!(strings, ["abcdefghijklmnopqrstuvwxyz"]);
    assert_eq!(executor.call::<Vec<String>>(&name("read_buffers"), [(base, base + 3)]), ["abc"]);
    for (read, len) in
        [("uint8s", 1), ("uint16s", 2), ("uint32s", 4), ("uint64s", 8), ("pointers", 8)]
    {
        let function = executor.symbol(&name(&format!("read_{read}")));
        let result = executor.call_with_bytes(function, &encode([base]));
        assert_eq!(result, [&encode(1u64), &b"abcdefgh"[..len]].concat());
    }
    hang_up(executor);
    Ok(())
}

fn the_development_line_runs_functions() -> Outcome {
    let mut executor = development();
    let library = executor.load_wrappers()?.library;
    let [negate, main] = ["negate", "list_arguments"].map(|it| executor.address_of(library, it));
    let print = executor.load_habits()?.print_with_printf;
    assert_eq!(executor.call::<i64>(&renamed("call_main"), (main, ["a", "b"])), -2);
    assert_eq!(executor.call::<i32>(&renamed("call_int32_int32"), (negate, 4i32)), -4);
    assert_eq!(executor.call::<i32>(&renamed("call_int32_void"), print), 1);
    executor.call::<()>(&renamed("call_void_void"), print);
    executor.send([&Frame::bare(HANGUP, &[0])]);
    executor.wait().assert_status(0).assert_quiet().assert_stdout("[a][b]xx");
    Ok(())
}

fn the_development_line_registers_tables_and_debug_objects() -> Outcome {
    let mut executor = development();
    let habits = executor.load_habits()?;
    let base = executor.reserve(PAGE).unwrap();
    let (page, table) = throwing_page(0);
    let range = encode((base + table.start, base + table.end));
    let [register, deregister, announce, retract] = [
        "DWARFEHFrameRegistrar_registerSection",
        "DWARFEHFrameRegistrar_deregisterSection",
        "GDBJITRegistrar_register",
        "GDBJITRegistrar_deregister",
    ]
    .map(|name| (executor.symbol(&format!("orc_rt_ci_aa_sps_{name}")), &range[..]));
    let actions = [(register, deregister), (announce, retract)];
    executor.initialize(&[(READ | EXECUTE, base, PAGE, &page)], &actions).unwrap();
    assert_eq!(executor.catch_through(&habits, base), 42);
    assert_eq!(executor.debug_objects(), [base + table.start]);
    executor.release(&[base]).unwrap();
    assert_eq!(executor.debug_objects(), [0u64; 0]);
    hang_up(executor);
    Ok(())
}

fn the_development_line_gets_out_of_band_errors() -> Outcome {
    let mut executor = development();
    let fail = executor.load_wrappers()?.fail_out_of_band;
    let write = executor.symbol(&renamed("mem_write_buffers"));
    let lost = encode([(UNMAPPED, "lost")]);
    for (function, arguments, text) in [(fail, &b"no luck"[..], "no luck"), (write, &lost, "0x800")]
    {
        let call = executor.new_call(function, arguments);
        executor.send([&call]);
        let result = executor.receive();
        assert_eq!((result.sequence, result.tag), (call.sequence, OUT_OF_BAND));
        assert!(decode::<String>(&result.payload).contains(text), "{result:?}");
    }
    executor.assert_works();
    hang_up(executor);
    Ok(())
}

fn the_development_line_may_answer_with_an_error() -> Outcome {
    let mut executor = development();
    let relay = executor.load_wrappers()?.relay;
    for (payload, text) in [(encode("no handler"), "no handler"), (vec![1], "cannot be decoded")] {
        let (_, theirs) = executor.start_relay(relay, b"?");
        executor.send([&Frame { tag: OUT_OF_BAND, ..theirs.result(&payload) }]);
        let result = executor.receive();
        assert!(decode::<String>(&result.payload).contains(text), "{result:?}");
    }
    let (_, theirs) = executor.start_relay(relay, b"?");
    executor.send([&Frame { tag: 2, ..theirs.result(b"") }]);
    executor.wait().assert_status(1).assert_complained_of("unknown kind 2");
    Ok(())
}

fn the_development_line_must_end_with_a_hangup() -> Outcome {
    hang_up(development());
    development().close().assert_status(1).assert_complained_of("without a Hangup");
    let mut executor = development();
    executor.send_bytes(&[32]);
    executor.close().assert_status(1).assert_complained_of("inside a frame");

    let failure = encode((true, "gave up"));
    for (payload, complaint) in
        [(&[][..], "well-formed"), (&[1], "well-formed"), (&failure, "gave up")]
    {
        let mut executor = development();
        executor.send([&Frame::bare(HANGUP, payload)]);
        executor.wait().assert_status(1).assert_complained_of(complaint);
    }
    Ok(())
}

/// The new names came weeks before the new result kind, which is fatal to an older controller.
fn either_half_of_the_evidence_leaves_the_old_rules() -> Outcome {
    let mut old_launch = Executor::start(Channel::Socket);
    use_a_development_name(&mut old_launch);
    for mut executor in [old_launch, adopted()] {
        assert_eq!(executor.call_with_bytes(executor.symbol(RESERVE), b""), b"");
        executor.close().assert_status(0).assert_complained_of("cannot decode");
    }
    Ok(())
}

fn a_stripped_executor_has_every_name_that_is_looked_up() -> Outcome {
    emulator::rule_out("strip")?;
    let workshop = Workshop::new();
    let stripped = Command::new(workshop.stripped(binaries::executor())?);
    let mut executor = Executor::start_from(stripped, Channel::Pipes);
    let process = executor.open("").unwrap();
    assert_eq!(executor.resolve(process, &[("__clang_Interpreter_SetValueNoAlloc", true)]), [None]);
    for name in ["__jit_debug_descriptor", "__jit_debug_register_code", "__register_frame", "cbrt"]
    {
        executor.address_of(process, name);
    }
    for suffix in ["JITLoaderGDBWrapper", "JITLoaderGDBAllocAction", "JITLoaderPerfImpl"] {
        let function = executor.address_of(process, &format!("llvm_orc_register{suffix}"));
        let refusal: Error = decode(&executor.call_with_bytes(function, b""));
        assert!(refusal.is_some(), "{suffix}");
    }
    executor.close_cleanly();
    Ok(())
}
