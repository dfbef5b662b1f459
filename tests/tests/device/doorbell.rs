//! Sleeping and waking.

use jitport::device::{Layout, Signal};
use jitport_tests::c_device::{CDevice, SignalKind};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::process::wait_until;
use jitport_tests::tests;

use crate::rig::{Kernel, Rig, options, wait_for_sleep};

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        an_interrupt_alone_wakes_the_server_for_any_image,
        the_host_wakes_the_server_and_leaves_no_count,
        requests_are_served_with_half_a_doorbell_or_none,
        requests_are_served_when_every_interrupt_is_dropped,
        an_unhandled_request_of_two_packets_loses_no_later_wake_up,
        a_wave_that_rings_and_never_sends_is_forgotten_with_its_image,
        an_image_that_cannot_ring_is_served_beside_one_that_can,
        signals_at_one_address_in_two_address_spaces_are_both_heard,
    ]
}

fn an_interrupt_alone_wakes_the_server_for_any_image() -> Outcome {
    let (rig, kernel) = (Rig::new(options()), Kernel::build(Layout::V2)?);
    let device = CDevice::new(32, 8, SignalKind::InterruptOnly);
    let images = [rig.load(&device, Layout::V2).0, rig.load(&device, Layout::V2).0];
    for image in images.iter().cycle().take(4) {
        wait_for_sleep(&device);
        kernel.run(image, "calls", 3);
    }
    wait_until("the count is back at zero", || device.count() == 0);
    Ok(())
}

fn the_host_wakes_the_server_and_leaves_no_count() -> Outcome {
    let (rig, device) = (Rig::new(options()), CDevice::new(1, 1, SignalKind::InterruptOnly));
    rig.load(&device, Layout::V2);
    for _ in 0..3 {
        wait_for_sleep(&device);
        rig.server.flush().unwrap();
        assert_eq!(device.count(), 0);
    }
    wait_for_sleep(&device);
    rig.server.stop().unwrap();
    assert_eq!(device.count(), 0);
    Ok(())
}

/// The kernel stores to the mailbox without a look at its address.
fn requests_are_served_with_half_a_doorbell_or_none() -> Outcome {
    let kernel = Kernel::build(Layout::V2)?;
    for (signal_kind, rings) in [(SignalKind::Absent, 0), (SignalKind::CountOnly, 1)] {
        let (rig, device) = (Rig::new(options()), CDevice::new(32, 8, signal_kind));
        let (image, _) = rig.load(&device, Layout::V2);
        kernel.run(&image, "calls", 6);
        kernel.run(&image, "open", 0);
        rig.server.flush().unwrap();
        assert_eq!(device.count(), rings, "with {signal_kind:?}");
    }
    Ok(())
}

fn requests_are_served_when_every_interrupt_is_dropped() -> Outcome {
    let (rig, kernel) = (Rig::new(options()), Kernel::build(Layout::V2)?);
    let device = CDevice::new(32, 8, SignalKind::Interrupt);
    let (image, _) = rig.load(&device, Layout::V2);
    wait_for_sleep(&device);
    kernel.run_without_interrupts(&image, "calls", 6);
    Ok(())
}

/// LLVM's server closes twice, which leaves the count at -1 and the next ring unheard.
fn an_unhandled_request_of_two_packets_loses_no_later_wake_up() -> Outcome {
    let (rig, kernel) = (Rig::new(options()), Kernel::build(Layout::V2)?);
    let device = CDevice::new(32, 8, SignalKind::InterruptOnly);
    let (image, _) = rig.load(&device, Layout::V2);
    kernel.run(&image, "unknown", 0);
    wait_for_sleep(&device);
    assert_eq!((device.count(), rig.server.unhandled()), (0, 2));
    assert_eq!(rig.log.take(), ["opcode 0x7f000001: no handler knows it"; 2]);
    kernel.run(&image, "calls", 3);
    Ok(())
}

fn a_wave_that_rings_and_never_sends_is_forgotten_with_its_image() -> Outcome {
    let (rig, kernel) = (Rig::new(options()), Kernel::build(Layout::V2)?);
    let device = CDevice::new(32, 8, SignalKind::InterruptOnly);
    let (image, id) = rig.load(&device, Layout::V2);
    kernel.run(&image, "open", 0);
    kernel.run(&image, "calls", 3);
    rig.server.detach(id).unwrap();
    rig.load(&device, Layout::V2);
    wait_for_sleep(&device);
    Ok(())
}

fn an_image_that_cannot_ring_is_served_beside_one_that_can() -> Outcome {
    let (rig, device) = (Rig::new(options()), CDevice::new(32, 8, SignalKind::InterruptOnly));
    rig.load(&device, Layout::V2);
    wait_for_sleep(&device);
    let (image, id) = rig.load(&device, Layout::V1);
    Kernel::build(Layout::V1)?.run(&image, "calls", 3);
    rig.server.detach(id).unwrap();
    wait_for_sleep(&device);
    Ok(())
}

fn signals_at_one_address_in_two_address_spaces_are_both_heard() -> Outcome {
    let rig = Rig::new(options());
    let devices = [(); 2].map(|()| CDevice::new(32, 8, SignalKind::InterruptOnly));
    assert_eq!(devices[0].wiring(), devices[1].wiring());
    let images = devices.each_ref().map(|device| rig.load(device, Layout::V2).0);
    let kernel = Kernel::build(Layout::V2)?;
    images.iter().rev().for_each(|image| kernel.run(image, "calls", 3));
    Ok(())
}
