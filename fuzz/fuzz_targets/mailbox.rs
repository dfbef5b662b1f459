//! A server whose device owns the buffer and the signal, and writes any word of them at any time.
//! Nothing may panic, hang or leak, no lane exceeds the limit, and another image is always served.

#![no_main]

use std::cell::RefCell;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use arbitrary::Arbitrary;
use jitport_core::internal::fake::Fake;
use jitport_core::internal::mailbox::{FakeImage, FakeSignal, Geometry, block_on};
use jitport_core::platform::{Doorbell, Signal};
use jitport_core::ports::Handled;
use jitport_core::ports::mailbox::{
    Exchange, Handler, ImageId, Layout, Limits, Mailbox, Mask, Server,
};
use libfuzzer_sys::fuzz_target;

const MAX_STREAM: usize = 300;
const LIMITS: Limits =
    Limits::new().max_stream(MAX_STREAM as u32).patience(Duration::from_micros(200));

const INCREMENT: u32 = 0;

#[derive(Arbitrary, Debug)]
enum Scribble {
    Anywhere { word: u32, value: u32 },
    Flip { port: u8 },
    Header { port: u8, opcode: u8, lanes: u64 },
    Length { port: u8, lane: u8, len: i16 },
    Count(i32),
}

#[derive(Arbitrary, Debug)]
enum Step {
    Scribble(Scribble),
    Poll,
    Rest,
    Drain,
    Reattach,
}

#[derive(Arbitrary, Debug)]
struct Input {
    has_doorbell: bool,
    ports: u8,
    width: u8,
    /// One of these lands each time that the handler sees a packet.
    meanwhile: Vec<Scribble>,
    steps: Vec<Step>,
}

struct Vandal {
    image: FakeImage,
    signal: Arc<FakeSignal>,
    /// The words before the flags, the ports, and the lanes in each.
    shape: [usize; 3],
    meanwhile: RefCell<Vec<Scribble>>,
}

impl Vandal {
    fn scribble(&self, scribble: &Scribble) {
        let ([start, ports, width], words) = (self.shape, self.image.words());
        let store = |at: usize, values: &[u32]| {
            words[at..].iter().zip(values).for_each(|(word, &value)| word.store(value, Relaxed));
        };
        match *scribble {
            Scribble::Anywhere { word, value } => store(word as usize % words.len(), &[value]),
            Scribble::Flip { port } => {
                words[start + ports + usize::from(port) % ports].fetch_xor(1, Relaxed);
            }
            Scribble::Header { port, opcode, lanes } => store(
                start + 2 * ports + 4 * (usize::from(port) % ports),
                &[lanes as u32, (lanes >> 32) as u32, u32::from(opcode % 8)],
            ),
            Scribble::Length { port, lane, len } => store(
                start
                    + 6 * ports
                    + 16 * (usize::from(port) % ports * width + usize::from(lane) % width),
                &[len as u32, (len >> 15) as u32],
            ),
            Scribble::Count(amount) => self.signal.subtract(amount.into()),
        }
    }

    fn strike(&self) {
        if let Some(scribble) = self.meanwhile.borrow_mut().pop() {
            self.scribble(&scribble);
        }
    }
}

/// Uses each operation, waits for the host, and declines both early and late.
struct Busy(Rc<Vandal>);

impl Handler for Busy {
    async fn handle(&self, exchange: &mut Exchange<'_>) -> Handled {
        let (vandal, lanes) = (&self.0, exchange.lanes());
        assert!(lanes.into_iter().all(|lane| lane < exchange.width()));
        match exchange.opcode() {
            INCREMENT => exchange.recv_and_send(|_, it| it[0] = it[0].wrapping_add(1)).await,
            1 => exchange.recv(|_, _| vandal.strike()).await,
            2 => {
                let mut strings = vec![Vec::new(); 64];
                let stream = exchange.recv_stream(|lane, piece| {
                    vandal.strike();
                    strings[lane].extend(piece);
                });
                let too_long = stream.await;
                for (lane, string) in strings.iter().enumerate() {
                    let is_taken = lanes.contains(lane) && !too_long.contains(lane);
                    assert!(string.len() <= if is_taken { MAX_STREAM } else { 0 });
                }
                exchange.send_stream(|lane| &strings[lane]).await;
            }
            3 => {
                exchange.recv_and_send(|_, _| vandal.strike()).await;
                let mut polls = 0..3;
                poll_fn(|_| polls.next().map_or(Poll::Ready(()), |_| Poll::Pending)).await;
                exchange.send(|_| [0; 8]).await;
            }
            4 => {
                exchange.recv_bytes().await;
                return Handled::No;
            }
            _ => return Handled::No,
        }
        Handled::Yes
    }
}

fn attach(server: &mut Server<Fake, FakeImage>, platform: &Fake, image: &FakeImage) -> ImageId {
    let mailbox = Mailbox::plant(platform, image.clone(), LIMITS, |_| false).unwrap().unwrap();
    let id = mailbox.id();
    server.attach(mailbox).unwrap();
    id
}

/// One poll answers a call from the image that behaves.
fn poll(server: &mut Server<Fake, FakeImage>, honest: &FakeImage, clock: &impl Doorbell) {
    let client = honest.client();
    let mut call = client.try_open(INCREMENT, Mask::first(1)).unwrap();
    let wave = async |wave: &mut Exchange<'_>| {
        wave.send(|_| [41; 8]).await;
        assert!(server.poll());
        wave.recv(|_, packet| assert_eq!(packet[0], 42)).await;
    };
    block_on(&mut call.exchange(), clock, wave).unwrap();
}

fuzz_target!(|input: Input| {
    let (layout, start) = if input.has_doorbell { (Layout::V2, 16) } else { (Layout::V1, 0) };
    let width = [1, 32, 64][usize::from(input.width) % 3];
    let ports = 1 + u32::from(input.ports) % if width == 1 { 200 } else { 4 };
    let signal = Arc::new(FakeSignal::default());
    let image = |geometry: Result<_, _>| FakeImage::new(geometry.unwrap(), Some(signal.clone()));
    let honest = image(Geometry::new(Layout::V2, 1, 1));
    let vandal = Rc::new(Vandal {
        image: image(Geometry::new(layout, ports, width)),
        signal: signal.clone(),
        shape: [start, ports as usize, width as usize],
        meanwhile: input.meanwhile.into(),
    });

    let platform = Fake::with_page_size(4096);
    let mut server = Server::new(&platform, LIMITS, |event| drop(event.to_string())).unwrap();
    server.register(Busy(vandal.clone())).unwrap();
    let mut id = attach(&mut server, &platform, &vandal.image);
    attach(&mut server, &platform, &honest);
    for step in &input.steps {
        match step {
            Step::Scribble(scribble) => vandal.scribble(scribble),
            Step::Poll => poll(&mut server, &honest, &*signal),
            Step::Rest => {
                server.rest(&*signal, |_, _| false);
                assert!(signal.count() >= 0);
            }
            Step::Drain => drop(server.drain(Some(id), &*signal)),
            Step::Reattach => {
                server.detach(id).unwrap();
                id = attach(&mut server, &platform, &vandal.image);
            }
        }
    }
    drop(server);
    assert!(!vandal.image.has_buffer());
    platform.assert_nothing_held();
});
