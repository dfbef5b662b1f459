//! A queue that is threaded through its items, so that joining and leaving it cannot fail.

#![allow(unsafe_code, reason = "links records by address")]

use core::cell::Cell;
use core::ptr::NonNull;

type Link<T> = Option<NonNull<T>>;

/// An item's place in one queue. Only the owner of that queue touches it.
pub(crate) struct Links<T> {
    previous: Cell<Link<T>>,
    next: Cell<Link<T>>,
}

impl<T> Links<T> {
    pub(crate) const fn new() -> Self {
        Self { previous: Cell::new(None), next: Cell::new(None) }
    }
}

/// Items that it does not own, oldest first.
pub(crate) struct Queue<T> {
    first: Link<T>,
    last: Link<T>,
    links: fn(&T) -> &Links<T>,
}

// SAFETY: the queue hands out only addresses, and the links go wherever it goes.
unsafe impl<T> Send for Queue<T> {}

impl<T> Queue<T> {
    /// An empty queue that uses these `links` of its items.
    pub(crate) const fn new(links: fn(&T) -> &Links<T>) -> Self {
        Self { first: None, last: None, links }
    }

    pub(crate) fn first(&self) -> Link<T> {
        self.first
    }

    /// # Safety
    ///
    /// `item` is in this queue.
    pub(crate) unsafe fn after(&self, item: &T) -> Link<T> {
        (self.links)(item).next.get()
    }

    pub(crate) fn last(&self) -> Link<T> {
        self.last
    }

    /// # Safety
    ///
    /// `item` is in this queue.
    pub(crate) unsafe fn before(&self, item: &T) -> Link<T> {
        (self.links)(item).previous.get()
    }

    /// # Safety
    ///
    /// No queue uses these links of `item`, which stays in place until it leaves this one.
    pub(crate) unsafe fn push(&mut self, item: NonNull<T>) {
        // SAFETY: the caller's promise, for this item and for the last.
        unsafe {
            self.join(self.last, Some(item));
            self.join(Some(item), None);
        }
    }

    /// # Safety
    ///
    /// `item` is in this queue.
    pub(crate) unsafe fn remove(&mut self, item: &T) {
        let links = (self.links)(item);
        // SAFETY: its neighbours are in the queue too.
        unsafe { self.join(links.previous.get(), links.next.get()) }
    }

    /// Takes all the items of `other`.
    ///
    /// # Safety
    ///
    /// Both queues use the same links.
    pub(crate) unsafe fn append(&mut self, other: &mut Self) {
        if let Some(first) = other.first.take() {
            // SAFETY: each is in one of the queues.
            unsafe { self.join(self.last, Some(first)) };
            self.last = other.last.take();
        }
    }

    /// Takes the first item, if it is `due`.
    pub(crate) fn pop_if(&mut self, due: impl FnOnce(&T) -> bool) -> Link<T> {
        let first = self.first?;
        // SAFETY: it is in the queue, and so still in place.
        unsafe { due(first.as_ref()).then(|| self.remove(first.as_ref())) }?;
        Some(first)
    }

    pub(crate) fn pop(&mut self) -> Link<T> {
        self.pop_if(|_| true)
    }

    /// Makes `next` follow `previous`. `None` stands for an end of the queue.
    unsafe fn join(&mut self, previous: Link<T>, next: Link<T>) {
        // SAFETY: each caller passes items that are in place.
        let links = |item: NonNull<T>| (self.links)(unsafe { item.as_ref() });
        match previous.map(links) {
            Some(links) => links.next.set(next),
            None => self.first = next,
        }
        match next.map(links) {
            Some(links) => links.previous.set(previous),
            None => self.last = previous,
        }
    }
}

#[cfg(test)]
mod tests {
    use core::iter::successors;
    use std::vec::Vec;

    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(128))]

        #[test]
        fn two_queues_agree_with_two_vectors_in_both_directions(
            steps in prop::collection::vec((0..8u8, 0..8usize, any::<bool>()), 1..60),
        ) {
            let items = [const { Links::<Item>::new() }; 8].map(Item);
            let mut sides = [(); 2].map(|()| (Queue::new(links), Vec::<NonNull<Item>>::new()));
            for (operation, pick, must_swap) in steps {
                sides.swap(0, must_swap.into());
                let ([(queue, model), (other, others)], item) = (&mut sides, &items[pick]);
                // SAFETY: the models say which queue an item is in, and the items outlive both.
                unsafe {
                    match (operation, model.iter().position(|&one| one == item.into())) {
                        (0, _) => {
                            queue.append(other);
                            model.append(others);
                        }
                        (1, _) => {
                            let first = (!model.is_empty()).then(|| model.remove(0));
                            prop_assert_eq!(queue.pop(), first);
                        }
                        (_, Some(at)) => queue.remove(model.remove(at).as_ref()),
                        _ if others.contains(&item.into()) => {}
                        _ => {
                            queue.push(item.into());
                            model.push(item.into());
                        }
                    }
                    for (queue, model) in &sides {
                        let forwards = successors(queue.first(), |one| queue.after(one.as_ref()));
                        let backwards = successors(queue.last(), |one| queue.before(one.as_ref()));
                        prop_assert!(forwards.eq(model.iter().copied()));
                        prop_assert!(backwards.eq(model.iter().rev().copied()));
                    }
                }
            }
        }
    }

    struct Item(Links<Self>);

    fn links(item: &Item) -> &Links<Item> {
        &item.0
    }
}
