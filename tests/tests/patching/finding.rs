//! From an address to its block.

use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::{mem, ptr, thread};

use jitport::heap::CodeHeap;
use jitport::{Addr, Span};
use jitport_tests::harness::Outcome;
use jitport_tests::sanitizer;

use crate::host::*;
use crate::rig::*;

cases![for HOSTS =>
    each_byte_of_a_block_leads_to_it_until_it_is_freed,
    a_signal_handler_finds_blocks_while_the_heap_changes,
];

fn each_byte_of_a_block_leads_to_it_until_it_is_freed(host: &str) -> Outcome {
    let heap = heap_on(host)?;
    let find = |addr| heap.find(addr).map(|found| (found.span, found.section));
    for section in SECTIONS {
        for len in [0, 1, 65, 70 * KIB + 1, 3 * MIB + 1] {
            let draft = heap.draft(section, len).unwrap();
            assert_eq!(find(draft.addr()), None);
            for block in [draft.publish().unwrap(), heap.reserve(section, len, 1).unwrap()] {
                let offsets = (0..len).step_by(9973).chain([len.saturating_sub(1)]);
                let inside: Vec<_> = offsets.map(|offset| at(&block, offset)).collect();
                assert!(inside.iter().all(|&addr| find(addr) == Some((block.span(), section))));
                assert_eq!(find(at(&block, len.max(1))), None);
                drop(block);
                assert!(inside.iter().all(|&addr| find(addr).is_none()));
            }
        }
    }
    assert_eq!([Addr::NULL, heap.range().end(), Addr::new(u64::MAX)].map(find), [None; 3]);
    Ok(())
}

/// A heap, and a block that stays in it.
static SAMPLED: OnceLock<(CodeHeap, Span)> = OnceLock::new();
static SAMPLES: AtomicUsize = AtomicUsize::new(0);

/// Every block that comes and goes has a length that leaves this, divided by 64.
const REMAINDER: usize = 13;

extern "C" fn sample(_: c_int) {
    static OFFSET: AtomicU64 = AtomicU64::new(0);
    let (heap, steady) = SAMPLED.get().unwrap();
    assert_eq!(heap.find(Addr::new(steady.end().get() - 1)).map(|it| it.span), Some(*steady));
    for _ in 0..8 {
        let offset = OFFSET.fetch_add(40_961, Relaxed) % (4 << 20);
        let addr = Addr::new(heap.range().start().get() + offset);
        let is_whole = |span: Span| span.contains(addr) && span.len() % 64 == REMAINDER;
        assert!(heap.find(addr).is_none_or(|found| is_whole(found.span)));
    }
    SAMPLES.fetch_add(1, Relaxed);
}

fn a_signal_handler_finds_blocks_while_the_heap_changes(host: &str) -> Outcome {
    sanitizer::rule_out_thread("a signal at once")?;
    let heap = heap_on(host)?;
    let len = 100 * KIB + REMAINDER;
    let steady = Span::new(heap.publish(&vec![1; len]).unwrap().into_addr(), len).unwrap();
    let (heap, _) = SAMPLED.get_or_init(|| (heap, steady));
    let every = libc::timeval { tv_sec: 0, tv_usec: 500 };
    // SAFETY: the handler only finds blocks.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (sample as *const () as usize, libc::SA_RESTART);
        assert_eq!(libc::sigaction(libc::SIGPROF, &action, ptr::null_mut()), 0);
        let timer = libc::itimerval { it_interval: every, it_value: every };
        assert_eq!(libc::setitimer(libc::ITIMER_PROF, &timer, ptr::null_mut()), 0);
    }
    let churn = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        while SAMPLES.load(Relaxed) < 100 {
            let lens = (0..20).map(|_| (64 << random.usize(..15)) + REMAINDER);
            drop(Vec::from_iter(lens.map(|len| heap.reserve(CODE[0], len, 1).unwrap())));
            heap.trim().unwrap();
        }
    };
    thread::scope(|scope| _ = [1, 2].map(|seed| scope.spawn(move || churn(seed))));
    Ok(())
}
