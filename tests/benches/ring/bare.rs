//! The floor: two processes that take turns, with no protocol at all.

#![allow(unsafe_code, reason = "maps a file")]

use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::{hint, ptr};

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap};

use crate::latency::{Latencies, TIMED, WARM_UP};
use crate::peer::{self, Cores};

pub(crate) const ROLE: &str = "bare";
pub(crate) const RINGS_ROLE: &str = "bare-rings";

/// As many as in jitport's default ring.
const LINES: usize = (512 << 10) / 64;

/// A ring of requests and a ring of replies. Only the first word of a line is used.
type Rings = [[[AtomicU64; 8]; LINES]; 2];

/// One word, which is odd while it holds a request.
pub(crate) fn round_trips(cores: Cores) -> Latencies {
    with_peer(cores, ROLE, |[[[word, ..], ..], _], number| {
        word.store(number << 1 | 1, Release);
        await_value(word, |value| value & 1 == 0) >> 1
    })
}

pub(crate) fn serve() {
    let [[[word, ..], ..], _] = map(&peer::input());
    for _ in 0..WARM_UP + TIMED {
        word.store(await_value(word, |value| value & 1 == 1) + 1, Release);
    }
}

/// A new line for each request and each reply.
pub(crate) fn round_trips_over_rings(cores: Cores) -> Latencies {
    with_peer(cores, RINGS_ROLE, |rings, number| {
        let [request, reply] = words_of(rings, number);
        request.store(number + 1, Release);
        await_value(reply, |value| value > number)
    })
}

pub(crate) fn serve_rings() {
    let rings = map(&peer::input());
    for number in 0..WARM_UP + TIMED {
        let [request, reply] = words_of(rings, number);
        reply.store(await_value(request, |value| value > number), Release);
    }
}

fn words_of(rings: &Rings, number: u64) -> [&AtomicU64; 2] {
    rings.each_ref().map(|ring| &ring[number as usize % LINES][0])
}

fn with_peer(cores: Cores, role: &str, call: impl Fn(&Rings, u64) -> u64) -> Latencies {
    let file = memfd_create("bare", MemfdFlags::CLOEXEC).unwrap();
    ftruncate(&file, size_of::<Rings>() as u64).unwrap();
    let rings = map(&file);
    let _server = cores.start_peer(role, file);
    Latencies::of(|number| call(rings, number))
}

fn await_value(word: &AtomicU64, is_new: impl Fn(u64) -> bool) -> u64 {
    loop {
        let value = word.load(Acquire);
        if is_new(value) {
            return value;
        }
        hint::spin_loop();
    }
}

fn map(file: &OwnedFd) -> &'static Rings {
    let (len, access) = (size_of::<Rings>(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the mapping is new, aligned and never unmapped, and the file holds the rings.
    unsafe { &*mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, 0).unwrap().cast() }
}
