//! The loans that the program is using in place, and the copies of them that a forked child gets.
//!
//! The parent goes on after a fork and gives its loans back, and the peer then overwrites them. So
//! they are copied before the fork.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

/// Which words of one port are being read in place, and which written. The two ends of a range
/// share an atomic, so that a thread which forks never sees half of a change.
#[derive(Debug, Default)]
pub(super) struct InUse([AtomicU64; 2]);

impl InUse {
    /// The words of a port that lie in a loan area have indices below 2³⁰.
    pub(super) fn set(&self, is_writing: bool, words: Range<usize>) {
        self.0[usize::from(is_writing)]
            .store((words.start as u64) << 32 | words.end as u64, Relaxed);
    }

    pub(super) fn any(&self) -> bool {
        self.0.iter().any(|range| range.load(Relaxed) != 0)
    }

    /// Copies those words of `port`, or returns `None` for lack of memory.
    pub(super) fn copy(&self, port: &[AtomicU32]) -> Option<Copies> {
        let mut copies = Copies::default();
        for (range, (start, copy)) in self.0.iter().zip(&mut copies.0) {
            let range = range.load(Relaxed);
            *start = (range >> 32) as usize;
            let words = &port[*start..range as u32 as usize];
            copy.try_reserve_exact(words.len()).ok()?;
            copy.extend(words.iter().map(|word| word.load(Relaxed)));
        }
        Some(copies)
    }
}

/// For each range, the index of its first word, and its words.
#[derive(Default)]
pub(super) struct Copies([(usize, Vec<u32>); 2]);

impl Copies {
    pub(super) fn restore(&self, port: &[AtomicU32]) {
        for (start, copy) in &self.0 {
            port[*start..].iter().zip(copy).for_each(|(word, &value)| word.store(value, Relaxed));
        }
    }
}
