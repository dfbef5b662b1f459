//! The bytes on the wire, against the C client.

use std::thread;

use jitport::device::{HostOptions, Layout, Mask};
use jitport_tests::c_device::{CDevice, SignalKind};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::tests;

use crate::rig::{IMPATIENT, Kernel, Rig, STREAM, options};

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = tests![
        images_of_both_layouts_on_several_devices_run_at_once,
        the_last_of_the_most_ports_is_served,
        a_stream_over_the_limit_is_skipped_and_the_exchange_stays_in_step,
        waves_that_stall_hold_up_only_their_own_ports,
        more_threads_than_ports_take_turns,
    ];
    tests.extend(tests![for [1, 32, 64] => sparse_lanes_and_uneven_streams_are_answered]);
    tests
}

/// The kernel checks each answer, and that the packets of idle lanes are untouched.
fn sparse_lanes_and_uneven_streams_are_answered(width: u32) -> Outcome {
    let rig = Rig::new(options());
    for layout in [Layout::V1, Layout::V2] {
        let kernel = Kernel::build(layout)?;
        // Packets lie across cache lines with 1 and 3 ports, and 70 is a block and a part.
        for ports in [1, 3, 70] {
            let (image, _) = rig.load(&CDevice::new(width, ports, SignalKind::Interrupt), layout);
            kernel.run(&image, "calls", 30);
            rig.server.stop().unwrap();
        }
    }
    assert_eq!(rig.log.take(), [""; 0]);
    Ok(())
}

fn images_of_both_layouts_on_several_devices_run_at_once() -> Outcome {
    let rig = Rig::new(options());
    let devices =
        [CDevice::new(32, 2, SignalKind::Absent), CDevice::new(64, 2, SignalKind::Interrupt)];
    let kernels =
        [(Layout::V1, Kernel::build(Layout::V1)?), (Layout::V2, Kernel::build(Layout::V2)?)];
    thread::scope(|scope| {
        for device in &devices {
            for (layout, kernel) in &kernels {
                let (image, _) = rig.load(device, *layout);
                scope.spawn(move || kernel.run(&image, "calls", 15));
            }
        }
    });
    assert_eq!((rig.server.stop(), rig.log.len()), (Ok(()), 0));
    Ok(())
}

fn the_last_of_the_most_ports_is_served() -> Outcome {
    for (layout, most) in [(Layout::V1, 4096), (Layout::V2, 16384)] {
        let rig = Rig::new(options());
        let (image, _) = rig.load(&CDevice::new(64, 100_000, SignalKind::Interrupt), layout);
        assert_eq!(image.ports(), most);
        Kernel::build(layout)?.run(&image, "post", most.into());
        rig.server.flush().unwrap();
        rig.assert_notes(most.into());
    }
    Ok(())
}

fn a_stream_over_the_limit_is_skipped_and_the_exchange_stays_in_step() -> Outcome {
    let (rig, kernel) = (Rig::new(options().max_stream(200)), Kernel::build(Layout::V2)?);
    let (image, _) = rig.load(&CDevice::new(32, 1, SignalKind::Interrupt), Layout::V2);
    kernel.run(&image, "overrun", 200);
    kernel.run(&image, "calls", 1);
    assert_eq!(rig.server.unhandled(), 0);
    Ok(())
}

fn waves_that_stall_hold_up_only_their_own_ports() -> Outcome {
    let (rig, kernel) = (Rig::new(options().patience(IMPATIENT)), Kernel::build(Layout::V2)?);
    let (image, _) = rig.load(&CDevice::new(32, 4, SignalKind::InterruptOnly), Layout::V2);
    kernel.run(&image, "stall", 57);
    kernel.run(&image, "stall", u64::MAX);
    kernel.run(&image, "open", 0);
    kernel.run(&image, "calls", 9);
    Ok(())
}

fn more_threads_than_ports_take_turns() -> Outcome {
    for layout in [Layout::V1, Layout::V2] {
        let rig = Rig::new(options());
        let (image, _) =
            &rig.load_host(HostOptions::new().width(64).resident_waves(3).layout(layout));
        thread::scope(|scope| {
            for seed in 0..6 {
                scope.spawn(move || {
                    let mut random = fastrand::Rng::with_seed(seed);
                    for _ in 0..10 {
                        let lanes = Mask::from_bits(random.u64(..));
                        let sent: Vec<_> = (0..64)
                            .map(|lane| {
                                vec![
                                    random.u8(..);
                                    random.usize(..200) * usize::from(lanes.contains(lane))
                                ]
                            })
                            .collect();
                        let echoed = image.call(STREAM, lanes, |wave| {
                            wave.send_stream(|lane| &sent[lane])?;
                            wave.recv_bytes()
                        });
                        assert_eq!(echoed.unwrap(), Vec::from_iter(sent.into_iter().map(Ok)));
                    }
                });
            }
        });
    }
    Ok(())
}
