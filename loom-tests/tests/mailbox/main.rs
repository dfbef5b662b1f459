//! The mailbox ports and the server's thread as they ship, on loom's atomics. Each model's comment
//! names the part of the code without which it fails.

#![cfg(loom)]

mod signal;
mod threads;
#[path = "../../../std-shell/src/device/server/worker.rs"]
mod worker;

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};

use jitport_core::internal::fake::Fake;
use jitport_core::internal::mailbox::{FakeImage, Geometry, block_on};
use jitport_core::platform::{Doorbell, Signal};
use jitport_core::ports::Handled;
use jitport_core::ports::mailbox::{Exchange, ImageId, Layout, Limits, Mailbox, Mask, Server};
use loom::sync::atomic::AtomicBool;
use loom::thread::{self, JoinHandle};

use signal::{Interrupt, Yield};
use worker::Worker;

/// One packet, and no reply.
const NOTE: u32 = 1;
/// Two packets, and their sum in reply.
const ADD: u32 = 2;

/// The notes that have been handled. The lock is not loom's, so it orders nothing.
type Notes = Arc<Mutex<Vec<u64>>>;

/// Runs `story` under every schedule with at most three preemptions.
fn model(story: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    builder.max_branches = 10_000;
    builder.check(move || spawn(story).join().unwrap());
}

fn spawn(run: impl FnOnce() + Send + 'static) -> JoinHandle<()> {
    threads::spawn(run).unwrap()
}

/// An image of one port.
struct Rig {
    image: FakeImage,
    id: ImageId,
    notes: Notes,
}

impl Rig {
    /// The rig, and what makes its server.
    fn new(
        signal: Option<Arc<dyn Signal>>,
    ) -> (Self, impl FnOnce() -> Server<Fake, FakeImage> + Send + 'static) {
        let (platform, notes) = (Fake::with_page_size(256), Notes::default());
        let image = FakeImage::new(Geometry::new(Layout::V2, 1, 1).unwrap(), signal);
        let mailbox = Mailbox::plant(&platform, image.clone(), Limits::new(), |_| false);
        let mailbox = mailbox.unwrap().unwrap();
        let rig = Self { image, id: mailbox.id(), notes: notes.clone() };
        let handler = async move |exchange: &mut Exchange<'_>| {
            let mut first = 0;
            exchange.recv(|_, packet| first = packet[0]).await;
            match exchange.opcode() {
                NOTE => notes.lock().unwrap().push(first),
                _ => exchange.recv_and_send(|_, packet| packet[0] += first).await,
            }
            Handled::Yes
        };
        (rig, move || {
            let mut server = Server::new(&platform, Limits::new(), |_| ()).unwrap();
            server.register(handler).unwrap();
            server.attach(mailbox).unwrap();
            server
        })
    }

    /// The rig, with its server on the thread that ships.
    fn started() -> (Self, Worker<Fake, FakeImage>, Arc<Interrupt>) {
        let signal = Arc::new(Interrupt::default());
        let (rig, build) = Self::new(Some(signal.clone()));
        (rig, Worker::start(|| Ok(build())).unwrap(), signal)
    }

    fn notes(&self) -> Vec<u64> {
        self.notes.lock().unwrap().clone()
    }
}

fn call(image: &FakeImage, opcode: u32, work: impl AsyncFnOnce(&mut Exchange<'_>)) {
    let client = image.client();
    loop {
        match client.try_open(opcode, Mask::first(1)) {
            Some(mut call) => return block_on(&mut call.exchange(), &Yield, work).unwrap(),
            None => thread::yield_now(),
        }
    }
}

fn post(image: &FakeImage, value: u64) {
    call(image, NOTE, async |wave| wave.send(|_| [value; 8]).await);
}

fn add(image: &FakeImage) {
    call(image, ADD, async |wave| {
        wave.send(|_| [3; 8]).await;
        wave.send(|_| [4; 8]).await;
        wave.recv(|_, packet| assert_eq!(packet[0], 7)).await;
    });
}

fn serve_turns(server: &mut Server<Fake, FakeImage>, turns: usize) {
    for _ in 0..turns {
        while !server.poll() {
            thread::yield_now();
        }
    }
}

/// The release store of a flag, and the acquire load of it.
#[test]
fn a_packet_has_one_owner_at_a_time() {
    model(|| {
        let (rig, build) = Rig::new(None);
        let mut server = build();
        let wave = spawn(move || add(&rig.image));
        serve_turns(&mut server, 2);
        wave.join().unwrap();
    });
}

/// The server's hand-over on closing, and the client's look at who owns a port that it has locked.
#[test]
fn a_port_is_not_reopened_before_its_message_is_read() {
    model(|| {
        let (rig, build) = Rig::new(None);
        let (mut server, image) = (build(), rig.image.clone());
        let wave = spawn(move || (1..=2).for_each(|value| post(&image, value)));
        serve_turns(&mut server, 2);
        wave.join().unwrap();
        assert_eq!(rig.notes(), [1, 2]);
    });
}

/// The client's lock, and its orderings.
#[test]
fn two_waves_do_not_both_take_a_port() {
    model(|| {
        let (rig, build) = Rig::new(None);
        let mut server = build();
        let opened = Notes::default();
        let waves = [1, 2].map(|value| {
            let (image, opened) = (rig.image.clone(), opened.clone());
            spawn(move || {
                if let Some(mut call) = image.client().try_open(NOTE, Mask::first(1)) {
                    block_on(&mut call.exchange(), &Yield, async |it| {
                        it.send(|_| [value; 8]).await
                    })
                    .unwrap();
                    opened.lock().unwrap().push(value);
                }
            })
        });
        waves.into_iter().for_each(|wave| wave.join().unwrap());
        server.poll();
        assert_eq!((rig.notes().len(), &rig.notes()), (1, &*opened.lock().unwrap()));
    });
}

/// Subtracting only the rings that were served, and polling instead of sleeping while one is left.
#[test]
fn a_ring_between_the_last_scan_and_the_sleep_is_heard() {
    model(|| {
        let signal = Arc::new(Interrupt::default());
        let (rig, build) = Rig::new(Some(signal.clone()));
        let (mut server, image) = (build(), rig.image.clone());
        let wave = spawn(move || (1..=2).for_each(|value| post(&image, value)));
        while rig.notes().len() < 2 {
            if !server.poll() {
                server.rest(&Yield, |_, timeout| {
                    signal.wait(timeout);
                    false
                });
            }
        }
        wave.join().unwrap();
        assert_eq!((server.drain(None, &Yield), signal.count()), (Ok(()), 0));
    });
}

/// The check for jobs before a sleep, the ring that wakes a sleeper, and the subtraction of that
/// ring.
#[test]
fn a_job_wakes_the_thread_and_leaves_no_count() {
    model(|| {
        let (rig, worker, signal) = Rig::started();
        worker.run(|server, doorbell| server.drain(None, doorbell)).unwrap();
        assert_eq!(signal.count(), 0);
        worker.detach(rig.id).1.unwrap();
        worker.stop(Vec::new()).1.unwrap();
    });
}

/// The drain in a stop.
#[test]
fn a_message_that_was_posted_before_a_stop_is_handled() {
    model(|| {
        let (rig, worker, signal) = Rig::started();
        post(&rig.image, 1);
        worker.stop(vec![rig.id]).1.unwrap();
        assert_eq!((rig.notes(), signal.count(), rig.image.has_buffer()), (vec![1], 0, false));
    });
}

/// The same, and a stop that ends whatever the count is.
#[test]
fn a_message_that_races_a_stop_is_handled_once_or_is_still_in_its_port() {
    model(|| {
        let (rig, worker, _) = Rig::started();
        let (image, has_posted) = (rig.image.clone(), Arc::new(AtomicBool::new(false)));
        let posted = has_posted.clone();
        let wave = spawn(move || {
            post(&image, 1);
            posted.store(true, Release);
        });
        let was_in_time = has_posted.load(Acquire);
        worker.stop(vec![rig.id]).1.unwrap();
        wave.join().unwrap();
        let is_free = rig.image.client().try_open(NOTE, Mask::first(1)).is_some();
        assert!(is_free || !was_in_time);
        assert_eq!(rig.notes(), if is_free { vec![1] } else { vec![] });
    });
}
