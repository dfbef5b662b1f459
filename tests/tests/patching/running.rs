//! Patching code that another thread runs, which pages that flip do not allow.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread;

use jitport_tests::harness::Outcome;

use crate::machine_code::*;
use crate::rig::*;

cases![for ["guarded", "two_views"] => a_word_changes_at_once_and_for_all_after_the_barrier];

fn a_word_changes_at_once_and_for_all_after_the_barrier(host: &str) -> Outcome {
    const LAST: u32 = 255;
    let (heap, synced) = (heap_on(host)?, AtomicU32::new(0));
    let block = heap.publish(&returning(0, 64)).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut least = 0;
            while least < LAST {
                least = synced.load(Acquire);
                let bytes = call(&block).to_le_bytes();
                assert!(bytes == [bytes[0]; 4] && u32::from(bytes[0]) >= least, "{bytes:?}");
            }
        });
        for value in 1..=LAST {
            patch(&heap, block.addr(), &returning(value * 0x0101_0101, 12)[..8]);
            heap.sync_cores().unwrap();
            synced.store(value, Release);
        }
    });
    Ok(())
}
