//! Device memory, exits, shell commands, host calls and LLVM's test opcodes.

#![allow(unsafe_code, reason = "prints through C's buffer, as a C host does")]

use std::io;

use jitport::device::{Exit, Libc, Mask};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::process::{run, run_with_input};
use jitport_tests::tests;
use jitport_tests::workshop::Workshop;
use rustix::process::{Resource, Rlimit, Signal, setrlimit};

use crate::kernel::{
    ABORT, EXIT, FREE, HOST_CALL, Kernel, MALLOC, NOOP, STDERR, STDIN, STDOUT, SYSTEM, packet,
    results,
};
use crate::rig::{LIMIT, Notes, Rig, child};

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = tests![
        each_lane_gets_its_own_aligned_slab,
        small_blocks_share_a_slab_and_are_aligned_to_their_size,
        an_image_frees_only_its_own_memory_and_leaves_none,
        exit_ends_the_process_after_its_output,
        abort_ends_the_process_after_its_output,
        the_embedder_may_take_exits_instead,
        a_shell_command_fails_unless_the_embedder_takes_it,
        increments_and_echoes_are_each_lanes_own,
        a_wave_without_lanes_does_nothing,
        an_opcode_of_a_later_library_is_left_to_other_handlers,
    ];
    tests.extend(tests![for [0x6300_0000 + HOST_CALL, 0x6f00_0000] =>
        a_host_call_fails_unless_the_embedder_takes_it]);
    tests.extend(tests![for [false, true] => the_interface_test_shares_one_count]);
    tests
}

fn free(kernel: &Kernel, address: i64) {
    kernel.call(FREE, |wave| wave.send(|_| packet(&[address as u64])));
}

fn each_lane_gets_its_own_aligned_slab() -> Outcome {
    let (rig, lens) = (Rig::new(|libc| libc), [2 << 20, 0, u64::MAX, 1]);
    let addresses = rig.lanes(0b1111).call(MALLOC, |wave| {
        wave.send(|lane| packet(&[lens[lane]]))?;
        results(wave)
    });
    rig.assert_logged("malloc: allocate failed: out of memory");
    let [first, 0, 0, last] = addresses[..] else { panic!("{addresses:?}") };
    assert_eq!([first, last].map(|address| address % (2 << 20)), [0, 0]);
    assert_eq!(rig.device.allocations(), 2);

    rig.lanes(0b1111).call(FREE, |wave| wave.send(|lane| packet(&[addresses[lane] as u64])));
    rig.assert_quiet();
    assert_eq!(rig.device.allocations(), 0);
    Ok(())
}

/// LLVM 20 asks the host for every block.
fn small_blocks_share_a_slab_and_are_aligned_to_their_size() -> Outcome {
    let (rig, len) = (Rig::of_width(64, |libc| libc), |lane: usize| 16 << (lane % 9));
    let kernel = rig.lanes(u64::MAX);
    let addresses = kernel.call(MALLOC, |wave| {
        wave.send(|lane| packet(&[len(lane) as u64]))?;
        results(wave)
    });
    assert_eq!(rig.device.allocations(), 1);
    let mut blocks: Vec<_> = (0..64).map(|lane| (addresses[lane], len(lane))).collect();
    blocks.sort_unstable();
    assert!(blocks.iter().all(|&(start, len): &(i64, i64)| start != 0 && start % len == 0));
    assert!(blocks.is_sorted_by(|(start, len), (next, _)| start + len <= *next));

    kernel.call(FREE, |wave| wave.send(|lane| packet(&[addresses[lane] as u64])));
    rig.assert_quiet();
    assert_eq!(rig.device.allocations(), 0);
    Ok(())
}

fn an_image_frees_only_its_own_memory_and_leaves_none() -> Outcome {
    let rig = Rig::new(|libc| libc);
    let (id, other) = rig.another_image();
    let [freed, mine, theirs] = [&rig, &rig, &other].map(|it: &Kernel| it.ask(MALLOC, &[64]));
    free(&rig, freed);
    rig.assert_quiet();
    for address in [freed, mine + 8, theirs] {
        free(&rig, address);
        rig.assert_logged(&format!("free: {address:#x} is not a live allocation of this image"));
    }
    assert_eq!(rig.device.allocations(), 2);
    rig.server.detach(id).unwrap();
    assert_eq!(rig.device.allocations(), 1);
    rig.server.stop().unwrap();
    assert_eq!(rig.device.allocations(), 0);
    Ok(())
}

/// A role: a kernel on the default handler copies a line of input and ends with `how`.
pub(crate) fn ending(how: u32) {
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
    // SAFETY: it is a C string.
    let say = |text: &std::ffi::CStr| unsafe { libc::puts(text.as_ptr()) };
    let rig = Rig::serving(32, Libc::new());
    let _held_while_the_kernel_runs = (io::stdout().lock(), io::stderr().lock());
    say(c"before");
    rig.fwrite(STDOUT, rig.fgets(STDIN, 80).unwrap_or_default());
    rig.fwrite(STDERR, "aside");
    say(c"after");
    rig.end(how, 42);
    rig.server.flush().unwrap();
}

fn exit_ends_the_process_after_its_output() -> Outcome {
    let finished = run_with_input(&mut child("exit"), "typed\nunread\n");
    finished.assert_status(42).assert_stdout("before\ntyped\nafter\n");
    assert_eq!(finished.stderr, "aside");
    Ok(())
}

fn abort_ends_the_process_after_its_output() -> Outcome {
    run(&mut child("abort")).assert_killed_by(Signal::ABORT).assert_stdout("before\nafter\n");
    Ok(())
}

fn the_embedder_may_take_exits_instead() -> Outcome {
    let exits = Notes::new();
    let notes = exits.clone();
    let rig = Rig::new(|libc| libc.on_exit(move |image, exit| notes.push((image, exit))));
    for (call, exit) in [(EXIT, Exit::Status(-7)), (ABORT, Exit::Abort)] {
        rig.lanes(0b1100).end(call, -9);
        rig.assert_quiet();
        assert_eq!(exits.take(), [(Some(rig.id), exit)]);
    }
    Ok(())
}

fn a_shell_command_fails_unless_the_embedder_takes_it() -> Outcome {
    let workshop = Workshop::new();
    let mark = workshop.path().join("mark");
    let command = format!("touch {}", mark.display());
    let rig = Rig::new(|libc| libc);
    assert_eq!(rig.name(SYSTEM, &[&command]), -1);
    rig.assert_logged(&format!("system: \"{command}\" is not run, since Libc::on_system"));
    assert!(!mark.exists());

    let rig = Rig::new(|libc| libc.on_system(|command| -(command.len() as i32)));
    assert_eq!(rig.name(SYSTEM, &["true"]), -4);
    assert_eq!(rig.name(SYSTEM, &[&"x".repeat(LIMIT)]), -1);
    rig.assert_logged("system: more than 40000 bytes");
    Ok(())
}

fn a_host_call_fails_unless_the_embedder_takes_it(opcode: u32) -> Outcome {
    let call = |rig: &Rig| {
        let answers = rig.image.call(opcode, Mask::from_bits(0b110), |wave| {
            wave.send_stream(|lane| &[1, 0, 2][..=lane])?;
            wave.send(|lane| packet(&[0x100 * lane as u64]))?;
            results(wave)
        });
        answers.unwrap()
    };
    let rig = Rig::new(|libc| libc);
    assert_eq!(call(&rig), [-1, -1]);
    rig.assert_logged("host call: 0x100 is not called, since Libc::on_host_call");

    let sum = |function, bytes: &[u8]| function + u64::from(bytes.iter().sum::<u8>());
    assert_eq!(call(&Rig::new(|libc| libc.on_host_call(sum))), [0x101, 0x203]);
    Ok(())
}

fn increments_and_echoes_are_each_lanes_own() -> Outcome {
    let rig = Rig::of_width(64, |libc| libc);
    let kernel = rig.lanes(1 << 63 | 0b101);
    kernel.call(NOOP, |wave| wave.send(|_| packet(&[])));
    let sums = kernel.call(0x8000, |wave| {
        wave.send(|lane| packet(&[u64::MAX - lane as u64]))?;
        results(wave)
    });
    assert_eq!(sums, [0, -2, -63]);

    let data: Vec<_> = (0..1000).map(|index| index as u8).collect();
    let echoes = kernel.call(0x8002, |wave| {
        wave.send_stream(|lane| &data[lane..16 * lane - lane / 2])?;
        wave.recv_bytes()
    });
    assert_eq!(
        [0, 2, 63].map(|lane| echoes[lane].as_deref().unwrap()),
        [&[], &data[2..31], &data[63..977]]
    );
    rig.assert_quiet();
    Ok(())
}

fn the_interface_test_shares_one_count(ends_with_send: bool) -> Outcome {
    let rig = Rig::new(|libc| libc);
    rig.lanes(0b11).call(0x8001, |wave| {
        wave.send(|_| packet(&[ends_with_send.into()]))?;
        wave.send(|lane| packet(&[10 + lane as u64]))?;
        assert_eq!(results(wave)?, [12, 13]);
        wave.send(|_| packet(&[20]))?;
        assert_eq!(results(wave)?, [21, 22]);
        wave.send(|_| packet(&[0]))?;
        wave.send(|_| packet(&[30]))?;
        assert_eq!([results(wave)?, results(wave)?], [[31, 32], [33, 34]]);
        if ends_with_send {
            return wave.send(|_| packet(&[0]));
        }
        results(wave).map(|counts| assert_eq!(counts, [35, 36]))
    });
    // A handler that is a step out stalls the flush, or takes the next request for its own.
    rig.assert_quiet();
    assert_eq!(rig.ask(0x8000, &[1]), 2);
    Ok(())
}

fn a_wave_without_lanes_does_nothing() -> Outcome {
    let rig = Rig::new(|libc| libc);
    rig.lanes(0).end(EXIT, 1);
    assert_eq!(rig.lanes(0).write_each(|_| STDOUT, |_| b"x").len(), 0);
    rig.assert_quiet();
    Ok(())
}

fn an_opcode_of_a_later_library_is_left_to_other_handlers() -> Outcome {
    let rig = Rig::new(|libc| libc);
    rig.call(30, |wave| wave.send(|_| packet(&[])));
    rig.assert_logged("no handler knows it");
    Ok(())
}
