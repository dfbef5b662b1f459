//! Deferred freeing, for the sake of *orphans*: calls that nobody waits for any more.
//!
//! An orphan runs on until it is stopped, but its owner may free what it uses at once. So each free
//! waits until the calls that were orphans at that time have ended, as in an RCU grace period.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Mutex;

use crate::os::lock;

#[derive(Default)]
pub(in crate::controller) struct Orphans(Mutex<State>);

#[derive(Default)]
struct State {
    /// How many there have been. Each has the count before it as its number.
    count: u64,
    running: BTreeSet<u64>,
    /// Each with the count at the time that it was put off.
    postponed: VecDeque<(u64, Box<dyn FnOnce() + Send>)>,
}

impl Orphans {
    pub(super) fn add(&self) -> u64 {
        let State { count, running, .. } = &mut *lock(&self.0);
        running.insert(*count);
        *count += 1;
        *count - 1
    }

    pub(super) fn remove(&self, number: u64) {
        let mut state = lock(&self.0);
        state.running.remove(&number);
        let oldest = state.running.first().copied().unwrap_or(u64::MAX);
        let due = state.postponed.partition_point(|(count, _)| *count <= oldest);
        let due = Vec::from_iter(state.postponed.drain(..due));
        drop(state);
        due.into_iter().for_each(|(_, free)| free());
    }

    /// Runs `free` once the present orphans have ended, which may be now.
    pub(in crate::controller) fn after(&self, free: impl FnOnce() + Send + 'static) {
        let mut state = lock(&self.0);
        if state.running.is_empty() {
            drop(state);
            return free();
        }
        let count = state.count;
        state.postponed.push_back((count, Box::new(free)));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_free_waits_for_the_earlier_orphans_and_no_later_one() {
        let (orphans, (sender, freed)) = (Orphans::default(), mpsc::channel());
        let free = |name: char| {
            let sender = sender.clone();
            orphans.after(move || sender.send(name).unwrap());
        };
        free('a');
        let (first, second) = (orphans.add(), orphans.add());
        free('b');
        let third = orphans.add();
        free('c');
        orphans.remove(second);
        assert_eq!(String::from_iter(freed.try_iter()), "a");
        orphans.remove(first);
        assert_eq!(String::from_iter(freed.try_iter()), "b");
        orphans.remove(third);
        assert_eq!(String::from_iter(freed.try_iter()), "c");
    }
}
