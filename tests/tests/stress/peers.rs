//! Ring clients, executors and waves, of which some are killed at random.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use fastrand::Rng;
use jitport::controller::{ControllerError, Launcher};
use jitport::device::{self, Exchange, HostDevice, HostOptions, Mask};
use jitport::ring::{self, Client, ClientId, Handled, Request, RingError, Wait};
use jitport_tests::emulator;
use jitport_tests::process::wait_until;
use rustix::process::{Pid, Signal, kill_process};

use crate::machine_code::returning;

pub(crate) const DOOMED_CLIENT: &str = "--doomed-client";

const ECHO: u32 = 1;

static RING_CLIENTS: AtomicUsize = AtomicUsize::new(0);

/// Takes only whole messages: each is one byte, repeated.
struct Echo;

impl ring::Handler for Echo {
    fn handle(&mut self, request: &mut Request<'_>) -> Handled {
        let bytes = request.bytes();
        assert!(bytes.is_empty() || bytes[1..] == bytes[..bytes.len() - 1]);
        request.reply(bytes);
        Handled::Yes
    }

    fn attached(&mut self, _: ClientId) {
        RING_CLIENTS.fetch_add(1, Relaxed);
    }

    fn detached(&mut self, _: ClientId, why: RingError) {
        assert!(matches!(why, RingError::Closed | RingError::PeerGone), "{why}");
        RING_CLIENTS.fetch_sub(1, Relaxed);
    }
}

pub(crate) struct RingService {
    handle: ring::Handle,
    thread: JoinHandle<()>,
}

impl RingService {
    pub(crate) fn start() -> Self {
        let mut server = ring::Server::new(ring::Options::new().ring_len(16 << 10)).unwrap();
        server.register(Echo).unwrap();
        Self { handle: server.handle(), thread: thread::spawn(move || server.run()) }
    }

    pub(crate) fn call(&self, random: &mut Rng) {
        let mut client = self.handle.client().unwrap();
        (0..20).for_each(|_| echo(&mut client, random));
    }

    pub(crate) fn kill_a_client(&self, random: &mut Rng) {
        let (near, far) = UnixStream::pair().unwrap();
        self.handle.attach(near);
        let mut program = emulator::this_program();
        let mut client = program.arg(DOOMED_CLIENT).stdin(OwnedFd::from(far)).spawn().unwrap();
        drop(program);
        thread::sleep(Duration::from_micros(random.u64(..30_000)));
        client.kill().unwrap();
        assert_eq!(client.wait().unwrap().code(), None);
    }

    pub(crate) fn finish(self) {
        wait_until("every dead client is noticed", || RING_CLIENTS.load(Relaxed) == 0);
        self.handle.stop();
        self.thread.join().unwrap();
    }
}

pub(crate) fn call_until_killed() {
    let socket = io::stdin().as_fd().try_clone_to_owned().unwrap();
    let (mut client, mut random) = (Client::over(socket.into()).unwrap(), Rng::with_seed(0));
    loop {
        echo(&mut client, &mut random);
    }
}

fn echo(client: &mut Client, random: &mut Rng) {
    let longest = 1 << random.u8(..17);
    let message = vec![random.u8(..); random.usize(..longest)];
    assert!(client.call(ECHO, &message, Wait::Forever).unwrap() == message);
}

/// Each call returns the right number or names the death, and none returns after one that did.
pub(crate) fn kill_an_executor(random: &mut Rng) {
    let launcher = Launcher::this_program();
    let executor = if random.bool() { launcher.over_pipes() } else { launcher }.spawn().unwrap();
    let pid = Pid::from_raw(executor.process_id().unwrap().cast_signed()).unwrap();
    let load_and_run = |number: u32| {
        let function = executor.load(&returning(number, 12 + number as usize * 1000))?;
        assert_eq!(executor.run(function.addr())?, number.cast_signed());
        function.release()
    };
    load_and_run(0).unwrap();
    thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                let error = (0..100).cycle().find_map(|number| load_and_run(number).err());
                assert!(matches!(error, Some(ControllerError::Died(_))), "{error:?}");
                assert!(load_and_run(0).is_err());
            });
        }
        thread::sleep(Duration::from_micros(random.u64(..30_000)));
        kill_process(pid, Signal::KILL).unwrap();
    });
}

pub(crate) struct Waves {
    server: device::Server,
    device: HostDevice,
}

impl Waves {
    pub(crate) fn start() -> Self {
        let invert = async |exchange: &mut Exchange<'_>| {
            exchange.recv_and_send(|_, packet| packet[0] = !packet[0]).await;
            Handled::Yes
        };
        let server = device::Server::new(device::Options::new());
        server.register(Arc::new(invert)).unwrap();
        Self { server, device: HostDevice::new(HostOptions::new().width(32)) }
    }

    pub(crate) fn load_run_and_unload(&self, random: &mut Rng) {
        let image = self.device.image();
        let id = self.server.attach(image.clone()).unwrap().id().expect("it has a client");
        for _ in 0..10 {
            let (lanes, word) = (Mask::from_bits(random.u32(1..).into()), random.u64(..));
            let wave = image.call(ECHO, lanes, |exchange| {
                exchange.send(|lane| [word ^ lane as u64; 8])?;
                exchange.recv(|lane, packet| assert_eq!(!packet[0], word ^ lane as u64))
            });
            wave.unwrap();
        }
        self.server.detach(id).unwrap();
    }

    pub(crate) fn finish(self) {
        self.server.stop().unwrap();
        assert_eq!(self.device.allocations(), 0);
    }
}
