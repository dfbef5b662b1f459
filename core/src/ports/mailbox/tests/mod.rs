//! A server and its waves on one thread, taking single steps.

mod idling;
mod installing;
mod memory;
mod ownership;

use core::pin::pin;
use core::task::{Context, Poll, Waker};
use core::time::Duration;
use std::sync::{Arc, Mutex};
use std::vec::Vec;

use super::fake::{FakeImage, FakeSignal};
use super::wire::{Call, Geometry};
use super::*;
use crate::platform::Doorbell;
use crate::platform::fake::Fake;
use crate::ports::Handled;

/// One packet, and no reply.
const NOTE: u32 = 1;
/// A stream, and no reply.
const SINK: u32 = 2;
const UNKNOWN: u32 = 3;

const LANE_0: Mask = Mask::first(1);

/// What the handler has been sent: by which port or lane, and the bytes.
type Seen = Arc<Mutex<Vec<(usize, Vec<u8>)>>>;

struct Recorder(Seen);

impl Handler for Recorder {
    async fn handle(&self, exchange: &mut Exchange<'_>) -> Handled {
        let see = |by, bytes: &[u8]| self.0.lock().unwrap().push((by, bytes.to_vec()));
        match (exchange.opcode(), exchange.port()) {
            (NOTE, port) => exchange.recv(|_, packet| see(port, &[packet[0] as u8])).await,
            (SINK, _) => drop(exchange.recv_stream(see).await),
            _ => return Handled::No,
        }
        Handled::Yes
    }
}

struct Rig {
    server: Server<Fake, FakeImage>,
    platform: Fake,
    signal: Arc<FakeSignal>,
    seen: Seen,
}

impl Rig {
    fn new() -> Self {
        let (platform, seen) = (Fake::with_page_size(4096), Seen::default());
        let mut server = Server::new(&platform, Limits::new(), |_| ()).unwrap();
        server.register(Recorder(seen.clone())).unwrap();
        Self { server, platform, signal: Arc::default(), seen }
    }

    fn image(&self, ports: u32, width: u32) -> FakeImage {
        FakeImage::new(Geometry::new(Layout::V2, ports, width).unwrap(), Some(self.signal.clone()))
    }

    fn attach(&mut self, image: &FakeImage) -> Result<ImageId, DeviceError> {
        let mailbox = Mailbox::plant(&self.platform, image.clone(), Limits::new(), |_| false)?;
        let mailbox = mailbox.unwrap();
        let id = mailbox.id();
        self.server.attach(mailbox).map(|()| id).map_err(|(error, _)| error)
    }

    fn load(&mut self, ports: u32, width: u32) -> FakeImage {
        let image = self.image(ports, width);
        self.attach(&image).unwrap();
        image
    }

    fn take_seen(&self) -> Vec<(usize, Vec<u8>)> {
        core::mem::take(&mut self.seen.lock().unwrap())
    }

    /// Runs a wave's `work`, and polls the server whenever that waits. Returns how often it did.
    fn run(&mut self, work: impl Future<Output = ()>) -> usize {
        let mut work = pin!(work);
        let mut rounds = 0;
        // After a hand-over, a wave's future is always pending once before it checks the flag.
        while (0..2).all(|_| step(work.as_mut()).is_pending()) {
            assert!(self.server.poll(), "the wave waits for an idle server");
            rounds += 1;
        }
        rounds
    }
}

fn step<F: Future>(work: core::pin::Pin<&mut F>) -> Poll<F::Output> {
    work.poll(&mut Context::from_waker(Waker::noop()))
}

/// Sends the first packet of `call`, with `value` in every word.
fn send_first(call: &mut Call<'_>, value: u64) {
    assert!(step(pin!(call.exchange().send(|_| [value; 8]))).is_ready());
}

fn post(image: &FakeImage, opcode: u32, value: u64) {
    send_first(&mut image.client().try_open(opcode, LANE_0).unwrap(), value);
}
