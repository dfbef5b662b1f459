//! A server, a client or a stream whose peer owns the region, and writes any word of it at any
//! time. Nothing may panic, hang or leak, and a client on another port is always served.

#![no_main]

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arbitrary::Arbitrary;
use jitport_core::internal::fake::Fake;
use jitport_core::platform::Doorbell;
use jitport_core::ports::ring::{Client, InPlace, Limits, Port, Request, Server, Word};
use jitport_core::ports::{Handled, Wait};
use libfuzzer_sys::fuzz_target;

const LINES: u32 = 16;
const MAX_MESSAGE: usize = 3000;
const LIMITS: Limits =
    Limits::new().ring_len(64 * LINES as usize).max_message(MAX_MESSAGE as u32).loan_len(2048);
const BRIEF: Wait = Wait::For(Duration::from_secs(1));

type Words = Rc<[Word]>;

#[derive(Arbitrary, Debug)]
enum Scribble {
    Anywhere {
        word: u16,
        value: u32,
    },
    Control {
        ring: bool,
        word: u8,
        value: i8,
    },
    /// A record with the right stamp, which chance would not find, and anything after it.
    Record {
        /// The parity of its stamp, if it is in the call line.
        call_line: Option<bool>,
        loan: [u16; 2],
        ring: bool,
        position: u8,
        kind: u8,
        len: u16,
        code: u8,
        ticket: u8,
    },
}

#[derive(Arbitrary, Debug)]
enum Step {
    Scribble(Scribble),
    Post(u16, bool),
    Request(u16, bool),
    Call(u16),
    Receive(u16, bool),
    PostInPlace(u16, bool),
    CallInPlace(u16),
    ReceiveInPlace(bool),
    /// Enough posts for the server to expect more.
    Burst(u8),
    Serve,
    AnswerDeferred(u16),
    WindDown,
    HangUp,
}

#[derive(Arbitrary, Debug)]
struct Input {
    as_stream: bool,
    before_opening: Vec<Scribble>,
    /// One of these lands each time that a handler runs, or a side rings or waits.
    meanwhile: Vec<Scribble>,
    steps: Vec<Step>,
}

/// The peer. As a doorbell, it gets to act in the middle of the other side's operations.
#[derive(Clone)]
struct Vandal {
    words: Words,
    plan: Rc<RefCell<Vec<Scribble>>>,
    now: Rc<Cell<Duration>>,
}

impl Vandal {
    fn new(plan: Vec<Scribble>) -> Self {
        let words = (0..LIMITS.region_len().unwrap() / 4).map(|_| Word::new(0)).collect();
        Self { words, plan: Rc::new(plan.into()), now: Rc::default() }
    }

    fn act(&self) {
        self.plan.borrow_mut().pop().iter().for_each(|scribble| self.scribble(scribble));
    }

    fn scribble(&self, scribble: &Scribble) {
        let store = |word: usize, value| self.words[word % self.words.len()].store(value, Relaxed);
        match *scribble {
            Scribble::Anywhere { word, value } => store(word.into(), value),
            Scribble::Control { ring, word, value } => {
                store(16 * (2 + usize::from(ring)) + usize::from(word % 7), value as u32);
            }
            Scribble::Record { call_line, loan, ring, position, kind, len, code, ticket } => {
                let (position, ring) = (u32::from(position).wrapping_sub(4), u32::from(ring));
                let (cell, stamp) = match call_line {
                    Some(parity) => (4, position << 2 | u32::from(parity) << 1 | ring),
                    None => (4 * (4 + ring * LINES) + position % (4 * LINES), position),
                };
                let description = u32::from(len) << 8 | u32::from(kind);
                let words = [
                    stamp,
                    description,
                    code.into(),
                    ticket.into(),
                    loan[0].into(),
                    loan[1].into(),
                ];
                (4 * cell as usize..).zip(words).for_each(|(word, value)| store(word, value));
            }
        }
    }
}

impl Doorbell for Vandal {
    fn ring(&self) {
        self.act();
    }

    fn wait(&self, timeout: Duration) {
        self.now.update(|now| now + timeout);
        self.act();
    }

    fn now(&self) -> Duration {
        // Time passes even for a side that never gets to sleep.
        self.now.update(|now| now + Duration::from_millis(1));
        self.now.get()
    }

    fn spin(&self, mut ready: impl FnMut() -> bool) -> bool {
        ready()
    }
}

fn bytes(len: u16) -> &'static [u8] {
    &[0x5a; 4096][..usize::from(len) % 4096]
}

fn read_all(message: InPlace<'_>) {
    message.read(0, &mut [0; MAX_MESSAGE][..message.len()]);
}

fn wait(may_wait: bool) -> Wait {
    if may_wait { BRIEF } else { Wait::Never }
}

fn exchange_messages(platform: &Fake, vandal: &Vandal, ends: [Port<Words>; 2], steps: &[Step]) {
    let deferred = RefCell::new(Vec::new());
    let mut server = Server::new(platform);
    let handler = |request: &mut Request<'_>| {
        read_all(request.in_place());
        vandal.act();
        match request.opcode() % 5 {
            0 => request.reply(request.bytes()),
            1 => deferred.borrow_mut().extend(request.defer()),
            2 => request.reply(bytes(2000)),
            3 => request.reply_in_place(1000, |room| room.write(1, bytes(999))),
            _ => return Handled::No,
        }
        Handled::Yes
    };
    server.register(handler).unwrap();
    let [near, far] = ends;
    let id = server.attach(near, vandal.clone()).unwrap();
    let mut client = Client::new(platform, far, vandal.clone());

    let honest = Vandal::new(Vec::new());
    server.attach(Port::create(honest.words.clone(), LIMITS).unwrap(), honest.clone()).unwrap();
    let port = Port::open(honest.words.clone()).unwrap();
    let mut bystander = Some(Client::new(platform, port, honest));

    for step in steps {
        match *step {
            Step::Scribble(ref scribble) => vandal.scribble(scribble),
            Step::Post(len, may_wait) => _ = client.post(len.into(), bytes(len), wait(may_wait)),
            Step::Request(len, may_wait) => {
                _ = client.request(len.into(), bytes(len), wait(may_wait))
            }
            Step::Call(len) => _ = client.call(len.into(), bytes(len), BRIEF),
            Step::Receive(_, may_wait) => _ = client.receive(wait(may_wait)),
            Step::PostInPlace(len, may_wait) => {
                let bytes = bytes(len);
                _ = client.post_in_place(
                    len.into(),
                    bytes.len(),
                    |room| room.write(0, bytes),
                    wait(may_wait),
                );
            }
            Step::CallInPlace(len) => {
                _ = client
                    .call_in_place(len.into(), bytes(len).len(), |_| vandal.act(), BRIEF)
                    .map(read_all);
            }
            Step::ReceiveInPlace(may_wait) => {
                _ = client.receive_in_place(wait(may_wait)).map(|(_, reply)| reply.map(read_all));
            }
            Step::Burst(len) => {
                for _ in 0..64 {
                    _ = client.post(0, bytes(len.into()), Wait::Never);
                    server.poll();
                }
            }
            Step::Serve => _ = server.serve(vandal, BRIEF),
            Step::AnswerDeferred(0) => drop(deferred.take()),
            Step::AnswerDeferred(len) => {
                deferred
                    .take()
                    .into_iter()
                    .for_each(|request| server.answer(request, Ok(bytes(len))));
            }
            Step::WindDown => (_, bystander) = (server.wind_down(vandal, BRIEF), None),
            Step::HangUp => server.hang_up(id),
        }
    }
    if let Some(bystander) = &mut bystander {
        bystander.request(0, b"unharmed", Wait::Never).unwrap();
        server.poll();
        assert_eq!(bystander.receive(Wait::Never).unwrap().outcome, Ok(&b"unharmed"[..]));
    }
    server.stop();
    assert_eq!(server.clients(), 0);
}

fn exchange_bytes(vandal: &Vandal, ends: [Port<Words>; 2], steps: &[Step]) {
    let [(mut sender, _), (_, mut receiver)] =
        ends.map(|end| end.into_stream(vandal.clone(), vandal.clone()));
    for step in steps {
        match *step {
            Step::Scribble(ref scribble) => vandal.scribble(scribble),
            Step::Post(len, may_wait) => _ = sender.write(bytes(len), wait(may_wait)),
            Step::Receive(len, may_wait) => {
                _ = receiver.read(&mut bytes(len).to_vec(), wait(may_wait))
            }
            _ => {}
        }
    }
}

fuzz_target!(|input: Input| {
    let (platform, vandal) = (Fake::with_page_size(4096), Vandal::new(input.meanwhile));
    let near = Port::create(vandal.words.clone(), LIMITS).unwrap();
    input.before_opening.iter().for_each(|scribble| vandal.scribble(scribble));
    let Ok(far) = Port::open(vandal.words.clone()) else { return };
    if input.as_stream {
        exchange_bytes(&vandal, [near, far], &input.steps);
    } else {
        exchange_messages(&platform, &vandal, [near, far], &input.steps);
    }
    platform.assert_nothing_held();
});
