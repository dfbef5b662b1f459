//! The floor: two processes that take turns at one word, with no protocol at all.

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

const LEN: usize = size_of::<AtomicU64>();

/// The word is odd while it holds a request.
pub(crate) fn round_trips(cores: Cores) -> Latencies {
    let file = memfd_create("bare", MemfdFlags::CLOEXEC).unwrap();
    ftruncate(&file, LEN as u64).unwrap();
    let word = map(&file);
    let _server = cores.start_peer(ROLE, file);
    Latencies::of(|number| {
        word.store(number << 1 | 1, Release);
        await_parity(word, 0) >> 1
    })
}

pub(crate) fn serve() {
    let word = map(&peer::input());
    for _ in 0..WARM_UP + TIMED {
        word.store(await_parity(word, 1) + 1, Release);
    }
}

fn await_parity(word: &AtomicU64, parity: u64) -> u64 {
    loop {
        let value = word.load(Acquire);
        if value & 1 == parity {
            return value;
        }
        hint::spin_loop();
    }
}

fn map(file: &OwnedFd) -> &'static AtomicU64 {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the mapping is new, aligned and never unmapped, and the file holds the word.
    unsafe { &*mmap(ptr::null_mut(), LEN, access, MapFlags::SHARED, file, 0).unwrap().cast() }
}
