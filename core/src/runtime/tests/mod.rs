//! The runtime on the fake platform. No code runs here.

mod assumptions;
mod batches;
mod caches;
mod failures;
mod fork;
mod generators;
mod globals;
mod lifetimes;
mod model;
mod panics;
mod patches;
mod positions;

use std::boxed::Box;
use std::collections::BTreeMap;
use std::format;
use std::string::String;
use std::sync::{Arc, Mutex};
use std::vec::Vec;

use super::*;
use crate::memory::heap::{Heap, HeapOptions, Section};
use crate::platform::fake::Fake;
use crate::platform::{Addr, PlatformError};

const FALLBACK: Addr = Addr::new(0xfa11);

fn key(word: usize) -> Key {
    Key::new(word).unwrap()
}

type Hook = Arc<dyn Fn() + Send + Sync>;

/// A language, and an observer, that record what they are asked.
#[derive(Clone, Default)]
struct Spy(Arc<Mutex<Log>>);

#[derive(Default)]
struct Log {
    references: BTreeMap<usize, usize>,
    events: Vec<String>,
    /// Runs after each release and each invalidation.
    hook: Option<Hook>,
}

impl Spy {
    fn count(&self, object: usize) -> usize {
        self.0.lock().unwrap().references.get(&object).copied().unwrap_or(0)
    }

    fn take_events(&self) -> Vec<String> {
        core::mem::take(&mut self.0.lock().unwrap().events)
    }

    fn set_hook(&self, hook: Option<Hook>) {
        self.0.lock().unwrap().hook = hook;
    }

    fn note(&self, event: String) {
        let hook = {
            let mut log = self.0.lock().unwrap();
            log.events.push(event);
            log.hook.clone()
        };
        hook.into_iter().for_each(|hook| hook());
    }
}

impl Language<Fake> for Spy {
    fn retain(&self, object: Key) {
        *self.0.lock().unwrap().references.entry(object.get()).or_default() += 1;
    }

    fn release(&self, object: Key) {
        let count = self.count(object.get()).checked_sub(1).expect("it was released too often");
        self.0.lock().unwrap().references.insert(object.get(), count);
        self.note(format!("release {}", object.get()));
    }

    fn invalidated(&self, function: &Function<Fake>) {
        self.note(format!("invalidated {}", function.name()));
    }

    fn guard_failed(&self, function: &Function<Fake>, exit: u32, count: u32) {
        self.note(format!("{} failed exit {exit} x{count}", function.name()));
    }
}

struct Listed(Box<dyn FnMut() + Send>);

impl Drop for Listed {
    fn drop(&mut self) {
        self.0();
    }
}

/// Notes the first byte of the code at both ends of a registration, and refuses the name "refused".
impl Observer for (Spy, Fake) {
    type Registration = Listed;

    unsafe fn register(&self, listing: &Listing<'_>) -> Result<Listed, PlatformError> {
        if listing.name == "refused" {
            return Err(PlatformError::new("register", 5, "refused"));
        }
        let ((spy, fake), code) = (self.clone(), listing.code);
        spy.note(format!("list {} {:?} {:?}", listing.name, fake.read(code), listing.unwind_table));
        Ok(Listed(Box::new(move || spy.note(format!("unlist {:?}", fake.read(code))))))
    }
}

/// A runtime that must leave nothing behind: no page, no record and no reference.
struct Rig {
    runtime: Runtime<Fake>,
    thread: Thread<Fake>,
    leak_check: LeakCheck,
}

struct LeakCheck {
    fake: Fake,
    spy: Spy,
}

impl Drop for LeakCheck {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.fake.assert_nothing_held();
            assert!(self.spy.0.lock().unwrap().references.values().all(|&count| count == 0));
        }
    }
}

impl LeakCheck {
    fn new() -> Self {
        Self { fake: Fake::with_page_size(4096), spy: Spy::default() }
    }

    fn heap(&self, options: HeapOptions) -> Heap<Fake> {
        Heap::on(&self.fake, options.size(4 << 20)).unwrap()
    }

    fn rig(self, runtime: Runtime<Fake>) -> Rig {
        Rig { thread: runtime.register_thread().unwrap(), runtime, leak_check: self }
    }
}

impl Rig {
    fn new() -> Self {
        Self::with_options(HeapOptions::new())
    }

    fn with_options(options: HeapOptions) -> Self {
        let leak_check = LeakCheck::new();
        let runtime = Runtime::new(leak_check.heap(options), leak_check.spy.clone()).unwrap();
        leak_check.rig(runtime)
    }

    fn observed() -> Self {
        let leak_check = LeakCheck::new();
        let (heap, spy) = (leak_check.heap(HeapOptions::new()), leak_check.spy.clone());
        let runtime = Runtime::observed(heap, spy.clone(), (spy, leak_check.fake.clone())).unwrap();
        leak_check.rig(runtime)
    }

    fn spy(&self) -> &Spy {
        &self.leak_check.spy
    }

    fn fake(&self) -> &Fake {
        &self.leak_check.fake
    }

    fn enter(&self) -> Guard<'_, Fake> {
        self.runtime.enter_as(&self.thread).unwrap()
    }

    fn try_publish(
        &self,
        name: &str,
        len: usize,
        describe: impl FnOnce(&mut Builder<'_, Fake>) -> Result<(), RuntimeError>,
    ) -> Result<Hold<Fake>, RuntimeError> {
        let mut builder = self.runtime.builder(name)?;
        describe(&mut builder)?;
        builder.publish(self.runtime.heap().publish(&std::vec![7; len])?)
    }

    /// A function of 100 bytes.
    fn publish(
        &self,
        name: &str,
        describe: impl FnOnce(&mut Builder<'_, Fake>) -> Result<(), RuntimeError>,
    ) -> Hold<Fake> {
        self.try_publish(name, 100, describe).unwrap()
    }

    fn name_at(&self, addr: Addr) -> Option<String> {
        self.runtime.lookup().at(addr).map(|position| position.function().name().into())
    }

    /// How many retired functions are left after reclaiming.
    fn reclaim(&self) -> usize {
        self.runtime.reclaim().functions
    }
}

fn plus(addr: Addr, offset: u64) -> Addr {
    Addr::new(addr.get() + offset)
}

fn collect(visit: impl FnOnce(&mut dyn FnMut(Key))) -> Vec<usize> {
    let mut all = Vec::new();
    visit(&mut |object| all.push(object.get()));
    all
}
