//! The floor: two processes that take turns, with no protocol at all.

#![allow(unsafe_code, reason = "maps a file")]

use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::{hint, ptr};

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap};

use crate::latency::{Latencies, TIMED};
use crate::peer::{self, Cores};

pub(crate) const ROLE: &str = "bare";

/// One word, which is odd while it holds a request.
pub(crate) fn round_trips(cores: Cores) -> Latencies {
    let file = memfd_create("bare", MemfdFlags::CLOEXEC).unwrap();
    ftruncate(&file, size_of::<AtomicU64>() as u64).unwrap();
    let word = map(&file);
    let _server = cores.start_peer(ROLE, file);
    Latencies::of(|number| {
        word.store(number << 1 | 1, Release);
        await_value(word, |value| value & 1 == 0) >> 1
    })
}

pub(crate) fn serve() {
    let word = map(&peer::input());
    for _ in 0..TIMED {
        word.store(await_value(word, |value| value & 1 == 1) + 1, Release);
    }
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

fn map(file: &OwnedFd) -> &'static AtomicU64 {
    let (len, access) = (size_of::<AtomicU64>(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the mapping is new, aligned and never unmapped, and the file holds the word.
    unsafe { &*mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, 0).unwrap().cast() }
}
