//! Who owns a port, and who is served when.

use core::cell::Cell;
use core::sync::atomic::Ordering::Relaxed;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::vec;

use proptest::prelude::*;

use super::super::server::scan::Scan;
use super::super::wire::Side;
use super::*;
use crate::platform::Signal;
use crate::sync::AtomicU32;
use crate::testing::seeded;

#[test]
fn the_flags_and_the_count_follow_llvms_trace() {
    let mut rig = Rig::new();
    let reply = async |exchange: &mut Exchange<'_>| {
        exchange.recv_and_send(|_, _| ()).await;
        Handled::Yes
    };
    rig.server.register(reply).unwrap();
    let (image, signal) = (rig.load(1, 1), rig.signal.clone());
    let trace =
        || (image.words()[17].load(Relaxed), image.words()[16].load(Relaxed), signal.count());

    let client = image.client();
    let mut call = client.try_open(UNKNOWN, LANE_0).unwrap();
    assert_eq!((rig.server.poll(), trace()), (false, (0, 0, 1)));
    send_first(&mut call, 0);
    assert_eq!(trace(), (1, 0, 1));
    assert_eq!((rig.server.poll(), trace()), (true, (1, 1, 1)));
    rig.run(call.exchange().recv(|_, _| ()));
    drop(call);
    assert_eq!((rig.server.drain(None, &*signal), trace()), (Ok(()), (1, 1, 0)));

    post(&image, NOTE, 0);
    assert_eq!(trace(), (0, 1, 1));
    assert!(client.try_open(NOTE, LANE_0).is_none());
    assert_eq!((rig.server.drain(None, &*signal), trace()), (Ok(()), (0, 0, 0)));
}

#[test]
fn the_doorbell_has_the_count_the_mailbox_and_the_event() {
    let mut rig = Rig::new();
    let count = rig.signal.wiring().count.get();
    let image = rig.load(1, 1);
    let doorbell = image.words()[..6].iter().map(|word| word.load(Relaxed));
    assert_eq!(Vec::from_iter(doorbell), [count as u32, (count >> 32) as u32, 8, 0, 9, 0]);
}

#[test]
fn a_stream_takes_as_many_packets_as_in_llvm() {
    let mut rig = Rig::new();
    let image = rig.load(1, 32);
    let client = image.client();
    for (len, packets) in [(0, 1), (56, 1), (57, 2), (120, 2), (121, 3), (1024, 17)] {
        let (bytes, mut call) = (vec![1; len], client.try_open(SINK, Mask::from_bits(6)).unwrap());
        let rounds = rig.run(call.exchange().send_stream(|lane| &bytes[..len / lane]));
        assert_eq!((rounds + 1, rig.server.poll(), rig.server.poll()), (packets, true, false));
    }
}

#[test]
fn lanes_beyond_the_width_are_ignored() {
    let mut rig = Rig::new();
    let image = rig.load(2, 32);
    post(&image, NOTE, 7);
    let [low, high] = [20, 21].map(|word| &image.words()[word]);
    assert_eq!((low.swap(1 << 31 | 1, Relaxed), high.swap(!0, Relaxed)), (1, 0));
    rig.server.poll();
    assert_eq!(rig.take_seen(), [(0, vec![7]), (0, vec![0])]);
}

/// LLVM's server, which scans from 0, never reaches the others.
#[test]
fn a_port_that_is_always_refilled_starves_no_other() {
    const PORTS: usize = 200;
    let mut rig = Rig::new();
    let (image, hogs_turns) = (rig.load(PORTS as u32, 1), Rc::new(Cell::new(0)));
    let (own_image, turns) = (image.clone(), hogs_turns.clone());
    let hog = async move |exchange: &mut Exchange<'_>| {
        exchange.recv_and_send(|_, _| turns.update(|turns| turns + 1)).await;
        post(&own_image, UNKNOWN, 0);
        Handled::Yes
    };
    rig.server.register(hog).unwrap();
    post(&image, UNKNOWN, 0);
    (1..PORTS).for_each(|port| post(&image, NOTE, port as u64));

    rig.server.poll();
    assert_eq!(rig.take_seen(), Vec::from_iter((1..PORTS).map(|port| (port, vec![port as u8]))));
    // With nothing else to do, it gets a turn after each block of 64, and at the end.
    rig.server.poll();
    hogs_turns.set(0);
    rig.server.poll();
    assert_eq!(hogs_turns.get(), PORTS / 64 + 1);
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn each_lane_gets_its_own_bytes(
        width in prop::sample::select(vec![1, 32, 64]),
        lanes: u64,
        strings in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..200), 64),
    ) {
        let mut rig = Rig::new();
        let image = rig.load(1, width);
        let client = image.client();
        let mut call = client.try_open(SINK, Mask::from_bits(lanes)).unwrap();
        rig.run(call.exchange().send_stream(|lane| &strings[lane]));
        rig.server.poll();

        let mut received = vec![Vec::new(); 64];
        rig.take_seen().into_iter().for_each(|(lane, piece)| received[lane].extend(piece));
        for (lane, (received, sent)) in received.iter().zip(&strings).enumerate() {
            let is_active = lane < width as usize && lanes >> lane & 1 == 1;
            prop_assert_eq!(received, if is_active { &sent[..] } else { &[] });
        }
    }

    #[test]
    fn a_scan_finds_just_the_flags_that_differ_with_vectors_or_without(
        flags in prop::collection::vec(
            (prop::sample::select(vec![0, 0, 0, 0, 1, 1, 0x100, 0x1_0000, 1 << 31, !0]), prop::bool::weighted(0.1)),
            1..300,
        ),
        last_busy: prop::sample::Index,
        has_vectors: bool,
    ) {
        let theirs = Vec::from_iter(flags.iter().map(|&(theirs, _)| AtomicU32::new(theirs)));
        let mut scan = Scan::new(&Fake::with_page_size(4096), flags.len()).unwrap();
        scan.last_busy = last_busy.index(flags.len());
        scan.vectors = scan.vectors.filter(|_| has_vectors);
        flags.iter().enumerate().for_each(|(port, &(_, ours))| scan.flags.set(port, ours));

        let found = BTreeSet::from_iter(core::iter::from_fn(|| scan.next(&theirs)).flatten());
        let differing = (0..flags.len()).filter(|&port| (flags[port].0 != 0) != flags[port].1);
        prop_assert_eq!(found, differing.collect());
    }
}

#[test]
fn the_server_does_not_believe_its_own_flags_in_the_buffer() {
    let mut rig = Rig::new();
    let image = rig.load(64, 1);
    let flags = Geometry::new(Layout::V2, 64, 1).unwrap().flags(Side::Server);
    image.words()[flags..][..64].iter().for_each(|flag| flag.store(1, Relaxed));
    assert!(!rig.server.poll());
}
