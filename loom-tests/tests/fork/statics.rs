//! Locks and atomics for statics. loom's own belong to one run of a model and have no `const`
//! constructors, so each of these finds its loom twin by its address.

use std::any::Any;
use std::cell::RefCell;
use std::collections::HashMap;
use std::ptr;
use std::sync::atomic::Ordering;

pub(crate) use loom::sync::MutexGuard;
use loom::sync::atomic;

std::thread_local! {
    // loom runs all the threads of a model on the test's own.
    static TWINS: RefCell<HashMap<usize, &'static dyn Any>> = RefCell::default();
    /// Made before any thread starts, since loom takes making an atomic for a plain write.
    static UNUSED_FLAGS: RefCell<Vec<atomic::AtomicBool>> = RefCell::default();
}

/// The value that belongs to `key` in this run. It is leaked.
pub(crate) fn per_run<K, T: Any>(key: &K, make: impl FnOnce() -> T) -> &'static T {
    let twin = TWINS.with_borrow_mut(|twins| {
        *twins.entry(ptr::from_ref(key).addr()).or_insert_with(|| Box::leak(Box::new(make())))
    });
    twin.downcast_ref().unwrap()
}

pub(crate) fn model(story: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(2);
    builder.check(move || {
        TWINS.take();
        UNUSED_FLAGS.set(vec![false.into(), false.into()]);
        story();
    });
}

/// It holds the way to make its first value.
pub(crate) struct Mutex<T>(fn() -> T);

impl<T> Mutex<T> {
    pub(crate) const fn with(make: fn() -> T) -> Self {
        Self(make)
    }

    /// Each of the shipped file's starts with the default value.
    pub(crate) const fn new(_default: T) -> Self
    where
        T: Copy + Default,
    {
        Self(T::default)
    }
}

pub(crate) fn lock<T>(mutex: &'static Mutex<T>) -> MutexGuard<'static, T> {
    per_run(mutex, || loom::sync::Mutex::new(mutex.0())).lock().unwrap()
}

/// It holds its first value.
pub(crate) struct AtomicBool(bool);

impl AtomicBool {
    pub(crate) const fn new(value: bool) -> Self {
        Self(value)
    }

    pub(crate) fn load(&self, order: Ordering) -> bool {
        self.twin().load(order) != self.0
    }

    pub(crate) fn store(&self, value: bool, order: Ordering) {
        self.twin().store(value != self.0, order);
    }

    /// Whether the value differs from the first.
    fn twin(&self) -> &atomic::AtomicBool {
        per_run(self, || UNUSED_FLAGS.with_borrow_mut(Vec::pop).unwrap())
    }
}
