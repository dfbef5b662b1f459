//! rtrb, a queue between two threads that never sleep.

use std::{hint, thread};

use ::rtrb::RingBuffer;

use crate::peer::Cores;
use crate::work::{self, STREAMED, checksum, streamed};

/// As many bytes as in jitport's default ring.
const CAPACITY: usize = (512 << 10) / 64;

pub(crate) fn stream(cores: Cores) -> f64 {
    let (mut producer, mut consumer) = RingBuffer::<[u8; 64]>::new(CAPACITY);
    let (mut report, mut sums) = RingBuffer::new(2);
    let receive = move || {
        report.push(0).unwrap();
        report.push((0..STREAMED).map(|_| checksum(&retry(|| consumer.pop()))).sum()).unwrap();
    };
    let receiver = cores.start(|| thread::spawn(receive));
    // The receiver has started, as a ring's server has when its client connects.
    retry(|| sums.pop());
    let seconds = work::time_stream(|| {
        for number in 0..STREAMED {
            retry(|| producer.push(streamed(number)));
        }
        retry(|| sums.pop())
    });
    receiver.join().unwrap();
    seconds
}

fn retry<T, E>(mut attempt: impl FnMut() -> Result<T, E>) -> T {
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(_) => hint::spin_loop(),
        }
    }
}
