//! Flushing, detaching and stopping lose nothing that was sent.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier, Mutex, mpsc};
use std::thread;

use jitport::device::{
    Device, DeviceError, Exchange, Handled, Handler, HostDevice, HostOptions, ImageId, Layout,
    Server, StallError, blocking,
};
use jitport_tests::c_device::{CDevice, SignalKind};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::process::{self, PATIENCE, wait_until};
use jitport_tests::sanitizer;
use jitport_tests::tests;
use rustix::process::{Pid, WaitOptions, waitpid};

use crate::rig::{
    IMPATIENT, INCREMENT, Kernel, LANE_0, NOTE, Rig, STREAM, ask, in_role, options, post,
    server_threads, wait_for_sleep,
};

pub(crate) const ROLE: &str = "forking-server";

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = tests![
        a_flush_waits_for_an_exchange_that_has_begun,
        a_flush_ends_though_waves_keep_calling,
        a_stalled_wave_is_given_up_and_its_ports_are_freed,
        a_wave_that_waits_is_released_when_its_image_is_detached,
        stops_race_starts_and_every_message_is_handled_once,
        a_handler_may_drop_its_server_but_not_wait_for_it,
        a_stop_joins_the_thread_and_a_forked_child_starts_its_own,
    ];
    tests.extend(tests![
        for ["flush", "detach", "stop", "drop"] => the_last_messages_of_a_kernel_are_handled_once
    ]);
    tests
}

/// The server sleeps through the whole kernel, whose interrupt is dropped.
fn the_last_messages_of_a_kernel_are_handled_once(ending: &str) -> Outcome {
    let (mut rig, kernel) = (Rig::new(options()), Kernel::build(Layout::V2)?);
    let device = CDevice::new(32, 130, SignalKind::InterruptOnly);
    let (image, id) = rig.load(&device, Layout::V2);
    wait_for_sleep(&device);
    kernel.run_without_interrupts(&image, "post", 130);

    match ending {
        "flush" => rig.server.flush().unwrap(),
        "detach" => rig.server.detach(id).unwrap(),
        "stop" => rig.server.stop().unwrap(),
        _ => rig.server = Server::new(options()),
    }
    rig.assert_notes(130);
    assert_eq!(device.buffers.load(SeqCst), usize::from(ending == "flush"));
    Ok(())
}

fn a_flush_waits_for_an_exchange_that_has_begun() -> Outcome {
    let rig = Rig::new(options());
    let (image, _) = rig.load_host(HostOptions::new());
    thread::scope(|scope| {
        let flush = image.call(STREAM, LANE_0, |wave| {
            wave.send(|_| [57; 8])?;
            let flush = scope.spawn(|| rig.server.flush());
            // Others are served meanwhile.
            (0..50).for_each(|value| assert_eq!(ask(&image, INCREMENT, value), Ok(value + 1)));
            assert!(!flush.is_finished());
            wave.send(|_| [0; 8])?;
            wave.recv_bytes().map(|_| flush)
        });
        assert_eq!(flush.unwrap().join().unwrap(), Ok(()));
    });
    Ok(())
}

fn a_flush_ends_though_waves_keep_calling() -> Outcome {
    let rig = Rig::new(options());
    let (image, _) = rig.load_host(HostOptions::new());
    thread::scope(|scope| {
        scope.spawn(|| (0..).try_for_each(|number| post(&image, NOTE, number)));
        wait_until("messages flow", || rig.notes.len() > 0);
        (0..10).for_each(|_| rig.server.flush().unwrap());
        rig.server.stop().unwrap();
    });
    Ok(())
}

fn a_stalled_wave_is_given_up_and_its_ports_are_freed() -> Outcome {
    let (rig, kernel) = (Rig::new(options().patience(IMPATIENT)), Kernel::build(Layout::V2)?);
    let device = CDevice::new(32, 8, SignalKind::InterruptOnly);
    let [(stalled, stalled_id), (_, healthy_id), _] =
        [(); 3].map(|()| rig.load(&device, Layout::V2));
    kernel.run(&stalled, "stall", 1000);
    kernel.run(&stalled, "post", 5);

    let gave_up = Err(DeviceError::Stalled(StallError::default()));
    assert_eq!((rig.server.flush(), rig.log.len()), (gave_up, 0));
    rig.assert_notes(5);
    assert_eq!((rig.server.detach(healthy_id), rig.server.detach(stalled_id)), (Ok(()), gave_up));
    assert_eq!(rig.log.take(), ["opcode 0x63008002: detached in the middle of the exchange"]);
    assert_eq!(device.buffers.load(SeqCst), 1);
    wait_for_sleep(&device);
    Ok(())
}

fn a_wave_that_waits_is_released_when_its_image_is_detached() -> Outcome {
    let rig = Rig::new(options());
    let (image, id) = rig.load_host(HostOptions::new());
    let outcome = image.call(INCREMENT, LANE_0, |wave| {
        rig.server.detach(id).unwrap();
        wave.send(|_| [0; 8])?;
        wave.recv(|_, _| ())
    });
    assert_eq!(outcome, Err(DeviceError::Stalled(StallError::default())));
    Ok(())
}

fn stops_race_starts_and_every_message_is_handled_once() -> Outcome {
    let (rig, together) = (Rig::new(options()), Barrier::new(2));
    let image = HostDevice::new(HostOptions::new()).image();
    for _ in 0..20 {
        rig.server.attach(image.clone()).unwrap();
        (0..64).for_each(|number| post(&image, NOTE, number).unwrap());
        thread::scope(|scope| {
            for act in [Server::start, Server::stop] {
                let (rig, together) = (&rig, &together);
                scope.spawn(move || (together.wait(), act(&rig.server).unwrap()));
            }
        });
        rig.assert_notes(64);
    }
    Ok(())
}

fn a_handler_may_drop_its_server_but_not_wait_for_it() -> Outcome {
    let (server, device) = (Server::new(options()), CDevice::new(1, 1, SignalKind::Absent));
    let image = HostDevice::new(HostOptions::new()).image();
    let (slot, (told, outcomes)) =
        (Arc::new(Mutex::new(None::<(Server, ImageId)>)), mpsc::channel());
    let own_server = slot.clone();
    let handler = blocking(move |_| {
        let (server, id) = own_server.lock().unwrap().take().unwrap();
        told.send([server.flush(), server.detach(id), server.stop()]).unwrap();
        Ok(Handled::Yes)
    });
    server.register(Arc::new(handler)).unwrap();
    server.attach(device.image(Some(Layout::V1.client_len()))).unwrap();
    let id = server.attach(image.clone()).unwrap().id().unwrap();
    *slot.lock().unwrap() = Some((server, id));

    post(&image, NOTE, 0).unwrap();
    assert_eq!(outcomes.recv().unwrap(), [Err(DeviceError::InsideHandler); 3]);
    wait_until("the server has let its images go", || Arc::strong_count(&device) == 1);
    assert_eq!(device.buffers.load(SeqCst), 0);
    Ok(())
}

fn a_stop_joins_the_thread_and_a_forked_child_starts_its_own() -> Outcome {
    sanitizer::rule_out_thread("to start threads after a fork")?;
    process::run(&mut in_role(ROLE)).assert_status(0);
    Ok(())
}

#[expect(unsafe_code, reason = "forks")]
pub(crate) fn forking_server() {
    let (rig, device) = (Rig::new(options()), CDevice::new(1, 1, SignalKind::InterruptOnly));
    let (_, id) = rig.load(&device, Layout::V2);
    rig.load(&device, Layout::V2);
    assert_eq!(server_threads(), 1);
    wait_for_sleep(&device);
    // SAFETY: the only other thread is asleep, and holds no lock.
    match Pid::from_raw(unsafe { libc::fork() }) {
        None => {
            assert_eq!(
                (rig.server.flush(), rig.server.detach(id)),
                (Ok(()), Err(DeviceError::NotAttached))
            );
            assert_eq!(ask(&rig.load_host(HostOptions::new()).0, INCREMENT, 1), Ok(2));
            assert_eq!((rig.server.stop(), device.buffers.load(SeqCst)), (Ok(()), 2));
            // SAFETY: it only skips what runs at exit. A leak checker would find there what the
            // parent's thread owned.
            unsafe { libc::_exit(0) }
        }
        child => {
            let (_, status) = waitpid(child, WaitOptions::empty()).unwrap().unwrap();
            assert_eq!((status.exit_status(), rig.server.stop()), (Some(0), Ok(())));
            fork_during_a_detach();
            wait_until("the kernel has removed the thread", || server_threads() == 0);
        }
    }
}

/// Holds its server's thread, and so the thread that detaches, between two waits.
struct Lingering(Barrier);

impl Handler for Lingering {
    async fn handle(&self, _: &mut Exchange<'_>) -> Handled {
        Handled::No
    }

    fn detached(&self, _: ImageId, _: &dyn Device) {
        (0..2).for_each(|_| _ = self.0.wait());
    }
}

#[expect(unsafe_code, reason = "forks")]
fn fork_during_a_detach() {
    let (rig, lingering) = (Rig::new(options()), Arc::new(Lingering(Barrier::new(2))));
    rig.server.register(lingering.clone()).unwrap();
    let (_, id) = rig.load_host(HostOptions::new());
    thread::scope(|scope| {
        scope.spawn(|| rig.server.detach(id).unwrap());
        lingering.0.wait();
        // SAFETY: the other threads wait, and hold no lock but the server's.
        let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
            // SAFETY: these only end the child, the first if it hangs.
            unsafe {
                libc::alarm(PATIENCE.as_secs() as u32 / 4);
                libc::_exit(rig.server.stop().is_err().into());
            }
        };
        lingering.0.wait();
        let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(status.exit_status(), Some(0));
    });
}
