//! The chain of handlers, and what each may do.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Poll;
use std::thread;

use jitport::device::{
    Device, DeviceError, Exchange, Handled, Handler, HostDevice, HostOptions, ImageId, Layout,
    Libc, Options, Server, blocking,
};
use jitport::{Addr, PlatformError};
use jitport_tests::c_device::{CDevice, SignalKind};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::process::{self, wait_until};
use jitport_tests::tests;

use crate::rig::{
    IMPATIENT, INCREMENT, Kept, Kernel, LANE_0, NOTE, Rig, STREAM, ask, in_role, options, post,
};

pub(crate) const ROLE: &str = "noisy-server";

const OWN: u32 = 99;

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        the_first_handler_that_knows_the_opcode_takes_it,
        a_handler_that_is_registered_twice_is_asked_once,
        a_handler_that_waits_for_the_host_holds_up_no_other_port,
        a_handler_that_blocks_serves_the_c_client,
        a_handler_that_blocks_gives_up_on_a_stalled_wave,
        a_handler_reaches_its_device_and_hears_of_the_detach,
        panics_and_unknown_opcodes_are_logged_and_the_server_goes_on,
    ]
}

/// Answers `opcode` with `answer`.
fn constant(opcode: u32, answer: u64) -> Arc<impl Handler> {
    Arc::new(async move |exchange: &mut Exchange<'_>| {
        if exchange.opcode() != opcode {
            return Handled::No;
        }
        exchange.recv_and_send(|_, packet| packet[0] = answer).await;
        Handled::Yes
    })
}

fn the_first_handler_that_knows_the_opcode_takes_it() -> Outcome {
    let rig = Rig::new(options());
    let (image, _) = rig.load_host(HostOptions::new());
    assert_eq!((ask(&image, OWN, 5), rig.server.unhandled()), (Ok(5), 1));
    for (opcode, answer) in [(INCREMENT, 100), (OWN, 200), (OWN, 300)] {
        rig.server.register(constant(opcode, answer)).unwrap();
    }
    for _ in 0..2 {
        assert_eq!([INCREMENT, OWN].map(|opcode| ask(&image, opcode, 5)), [Ok(6), Ok(200)]);
        rig.server.stop().unwrap();
        rig.server.attach(image.clone()).unwrap();
    }
    Ok(())
}

fn a_handler_that_is_registered_twice_is_asked_once() -> Outcome {
    let (rig, (asked, asking)) = (Rig::new(options()), Kept::pair());
    let bystander = Arc::new(blocking(move |exchange| {
        asking.push(exchange.opcode());
        Ok(Handled::No)
    }));
    rig.server.register(bystander.clone()).unwrap();
    rig.server.register(bystander.clone()).unwrap();
    let (image, _) = rig.load_host(HostOptions::new());
    (0..29).for_each(|_| rig.server.register(constant(0, 0)).unwrap());
    assert_eq!(rig.server.register(bystander), Ok(()));
    assert!(matches!(rig.server.register(constant(OWN, 0)), Err(DeviceError::ChainFull(_))));
    assert_eq!((ask(&image, OWN, 5), asked.take()), (Ok(5), vec![OWN]));
    Ok(())
}

fn a_handler_that_waits_for_the_host_holds_up_no_other_port() -> Outcome {
    let (rig, is_open) = (Rig::new(options()), Arc::new(AtomicBool::new(false)));
    let (gate, (stages, reached)) = (is_open.clone(), Kept::pair());
    let handler = async move |exchange: &mut Exchange<'_>| {
        let pass =
            || poll_fn(|_| if gate.swap(false, SeqCst) { Poll::Ready(()) } else { Poll::Pending });
        reached.push("owns the port");
        pass().await;
        exchange.recv_and_send(|_, packet| packet[0] = 42).await;
        pass().await;
        reached.push("done");
        Handled::Yes
    };
    rig.server.register(Arc::new(handler)).unwrap();
    let (image, _) = rig.load_host(HostOptions::new());
    thread::scope(|scope| {
        let waiting = scope.spawn(|| ask(&image, OWN, 0));
        wait_until("the handler waits", || stages.len() == 1);
        assert_eq!(ask(&image, INCREMENT, 1), Ok(2));
        is_open.store(true, SeqCst);
        assert_eq!(waiting.join().unwrap(), Ok(42));
    });

    // The wave has finished, and puts a message on the port that the handler still has open.
    post(&image, NOTE, 0).unwrap();
    is_open.store(true, SeqCst);
    rig.server.flush().unwrap();
    assert_eq!(stages.take(), ["owns the port", "done"]);
    rig.assert_notes(1);
    Ok(())
}

fn blocking_echo() -> Arc<impl Handler> {
    Arc::new(blocking(|exchange| {
        match exchange.opcode() {
            INCREMENT => {
                exchange.recv_and_send(|_, packet| packet[0] = packet[0].wrapping_add(1))?
            }
            STREAM => {
                let mut strings = vec![Vec::new(); exchange.width()];
                exchange.recv_stream(|lane, piece| strings[lane].extend(piece))?;
                exchange.send_stream(|lane| &strings[lane])?;
            }
            _ => return Ok(Handled::No),
        }
        Ok(Handled::Yes)
    }))
}

fn a_handler_that_blocks_serves_the_c_client() -> Outcome {
    let server = Server::new(options());
    server.register(blocking_echo()).unwrap();
    server.register(Arc::new(Libc::new())).unwrap();
    let image = CDevice::new(64, 3, SignalKind::InterruptOnly).image(Some(Layout::V2.client_len()));
    server.attach(image.clone()).unwrap();
    Kernel::build(Layout::V2)?.run(&image, "calls", 15);
    Ok(())
}

fn a_handler_that_blocks_gives_up_on_a_stalled_wave() -> Outcome {
    let (log, logged) = Kept::pair();
    let options = options().patience(IMPATIENT).log(move |event| logged.push(event.to_string()));
    let (server, image) = (Server::new(options), HostDevice::new(HostOptions::new()).image());
    server.register(blocking_echo()).unwrap();
    let id = server.attach(image.clone()).unwrap().id().unwrap();
    let stalls = image.call(STREAM, LANE_0, |wave| {
        wave.send(|_| [57; 8])?;
        Ok(ask(&image, INCREMENT, 1))
    });
    assert_eq!((stalls, server.flush()), (Ok(Ok(2)), Ok(())));
    let complaint = "opcode 0x63008002: gave up waiting for the other side of a port";
    assert_eq!(log.take(), [format!("{id}, {complaint}")]);
    Ok(())
}

/// Gives out device memory, and frees it when its image goes.
struct Lender(Kept<(Option<ImageId>, Addr)>, Kept<(ImageId, Result<(), PlatformError>)>);

impl Handler for Lender {
    async fn handle(&self, exchange: &mut Exchange<'_>) -> Handled {
        let block = exchange.device().unwrap().allocate(10).unwrap();
        self.0.push((exchange.image(), block));
        exchange.recv_and_send(|_, packet| packet[0] = block.get()).await;
        Handled::Yes
    }

    fn detached(&self, image: ImageId, device: &dyn Device) {
        for (owner, block) in self.0.take() {
            assert_eq!(owner, Some(image));
            self.1.push((image, device.free(block)));
        }
    }
}

fn a_handler_reaches_its_device_and_hears_of_the_detach() -> Outcome {
    let (rig, device) = (Rig::new(options()), HostDevice::new(HostOptions::new()));
    let (image, (freed, freeing)) = (device.image(), Kept::pair());
    rig.server.register(Arc::new(Lender(Kept::pair().0, freeing))).unwrap();
    let id = rig.server.attach(image.clone()).unwrap().id().unwrap();
    let block = ask(&image, OWN, 0).unwrap();
    assert_eq!((block % (2 << 20), device.allocations()), (0, 1));

    rig.server.stop().unwrap();
    assert_eq!((freed.take(), device.allocations()), (vec![(id, Ok(()))], 0));
    assert!(device.free(Addr::new(block)).is_err() && device.allocate(u64::MAX).is_err());
    Ok(())
}

fn panics_and_unknown_opcodes_are_logged_and_the_server_goes_on() -> Outcome {
    let finished = process::run(&mut in_role(ROLE));
    let logged =
        finished.assert_status(0).stderr.lines().filter(|line| line.starts_with("jitport"));
    assert_eq!(
        Vec::from_iter(logged),
        [
            "jitport: image 0, opcode 0x63: its handler panicked",
            "jitport: image 0, opcode 0x64: no handler knows it",
        ]
    );
    Ok(())
}

pub(crate) fn noisy_server() {
    let (server, image) =
        (Server::new(Options::new()), HostDevice::new(HostOptions::new()).image());
    let faulty = blocking(|it| if it.opcode() == OWN { panic!() } else { Ok(Handled::No) });
    server.register(Arc::new(faulty)).unwrap();
    server.register(Arc::new(Libc::new())).unwrap();
    server.attach(image.clone()).unwrap();
    // As a program does that prints a kernel's results while it waits for them.
    let _held = std::io::stderr().lock();
    let answers = [OWN, OWN + 1, INCREMENT].map(|opcode| ask(&image, opcode, 5).unwrap());
    assert_eq!((answers, server.unhandled()), ([5, 5, 6], 1));
}
