//! A port as a byte stream.

#![allow(unsafe_code, reason = "reads in place")]

use proptest::prelude::*;

use super::*;
use crate::testing::seeded;

fn one_way(limits: Limits) -> (Sender<Words, Bell>, Receiver<Words, Bell>) {
    let words = words_for(limits);
    let (near, far) = (Port::create(words.clone(), limits).unwrap(), Port::open(words).unwrap());
    let into_stream = |port: Port<Words>| port.into_stream(Bell::default(), Bell::default());
    (into_stream(near).0, into_stream(far).1)
}

#[test]
fn a_read_takes_all_that_is_there_and_the_end_comes_last() {
    let (mut sender, mut receiver) = one_way(SMALL);
    let mut buffer = [0; 16];
    assert_eq!(receiver.read(&mut buffer, Wait::Never), Err(RingError::WouldBlock));
    for part in ["one", "", "two"] {
        assert_eq!(sender.write(part.as_bytes(), Wait::Never), Ok(part.len()));
    }
    drop(sender);
    assert_eq!(receiver.read(&mut buffer, Wait::Never), Ok(6));
    assert_eq!(&buffer[..6], b"onetwo");
    assert_eq!(receiver.read(&mut buffer, Wait::Forever), Err(RingError::Closed));
}

#[test]
fn a_write_fails_once_the_receiver_is_dropped() {
    let (mut sender, receiver) = one_way(SMALL);
    sender.write(b"lost", Wait::Never).unwrap();
    drop(receiver);
    assert_eq!(sender.write(b"refused", Wait::Forever), Err(RingError::Closed));
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn bytes_arrive_in_order_however_they_are_cut(
        ring_len in prop::sample::select(&[128, 1024, 4096][..]),
        steps in prop::collection::vec((0..4u8, 1..700usize), 1..100),
    ) {
        let (mut sender, mut receiver) = one_way(Limits::new().ring_len(ring_len));
        let (all, mut written, mut read) = (pattern(70_000), 0, Vec::<u8>::new());
        let mut buffer = [0; 700];
        for (choice, len) in steps {
            let _ = match choice {
                0 | 1 => sender.write(&all[written..][..len], Wait::Never).map(|len| written += len),
                2 => receiver.read(&mut buffer[..len], Wait::Never).map(|len| read.extend(&buffer[..len])),
                // SAFETY: the sender is on this thread.
                _ => unsafe { receiver.read_in_place(Wait::Never, |bytes| read.extend(bytes)) },
            };
        }
        while let Ok(len) = receiver.read(&mut buffer, Wait::Never) {
            read.extend(&buffer[..len]);
        }
        prop_assert_eq!(read.as_slice(), &all[..written]);
    }
}

/// A region that gives as many of its words as it is told to.
#[derive(Clone)]
struct Shrinking(Words, Rc<Cell<usize>>);

impl core::ops::Deref for Shrinking {
    type Target = [AtomicU32];

    fn deref(&self) -> &[AtomicU32] {
        &self.0[..self.1.get()]
    }
}

#[test]
#[should_panic = "out of range"]
#[expect(unsafe_code, reason = "reads in place")]
fn nothing_is_lent_from_beyond_a_region_that_has_shrunk() {
    let words = words_for(SMALL);
    let len = Rc::new(Cell::new(words.len()));
    let stream = |port: Port<Shrinking>| port.into_stream(Bell::default(), Bell::default());
    let region = Shrinking(words, len.clone());
    let (mut sender, _) = stream(Port::create(region.clone(), SMALL).unwrap());
    let (_, mut receiver) = stream(Port::open(region).unwrap());
    sender.write(&[1; 56], Wait::Never).unwrap();
    // The first record is in the region's last line.
    len.update(|len| len - 1);
    // SAFETY: the sender writes no more.
    let _ = unsafe { receiver.read_in_place(Wait::Never, <[u8]>::len) };
}
