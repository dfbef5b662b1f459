//! Addresses among 100,000 functions, against a locked B-tree as Wasmtime keeps.

use std::collections::BTreeMap;
use std::hint::black_box;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, RwLock};
use std::thread;

use jitport::runtime::{FrameState, Hold, Runtime};
use jitport::{Addr, Span};
use jitport_tests::report::{Figure, Report, Target};

use crate::each;

const FUNCTIONS: usize = 100_000;
const QUERIES: usize = 300_000;
/// Each run of this many bytes of code has a location.
const STEP: u32 = 16;

/// The peer's record: code offsets, and their bytecode offsets.
type Locations = Vec<(u32, u32)>;

/// From the end of each function's code to its start and its record.
type Tree = RwLock<BTreeMap<Addr, (Addr, Arc<Locations>)>>;

fn locations(len: usize) -> Locations {
    (0..len as u32).step_by(STEP as usize).map(|offset| (offset, offset / STEP)).collect()
}

fn publish(runtime: &Runtime, len: usize) -> Hold {
    let mut builder = runtime.builder("function").expect("a builder");
    for (offset, bytecode_offset) in locations(len) {
        builder.location(offset, FrameState::OUTERMOST, bytecode_offset).expect("a location");
    }
    builder.publish(runtime.heap().publish(&[0; 512][..len]).expect("code")).expect("a function")
}

fn insert(tree: &Tree, code: Span) {
    let record = Arc::new(locations(code.len()));
    tree.write().expect("a lock").insert(code.end(), (code.start(), record));
}

/// Gives `read` the record of the function at `addr`, and the offset there.
fn find<R>(tree: &Tree, addr: Addr, read: impl FnOnce(&Locations, u32) -> R) -> Option<R> {
    let tree = tree.read().expect("a lock");
    let (_, (start, record)) = tree.range(Addr::new(addr.get() + 1)..).next()?;
    Some(read(record, addr.get().checked_sub(start.get())? as u32))
}

/// Measures `work` while another thread, if there is a `writer`, calls that without a pause.
fn beside(writer: Option<&(dyn Fn() + Sync)>, work: impl FnOnce() -> f64) -> f64 {
    let is_over = &AtomicBool::new(false);
    thread::scope(|scope| {
        if let Some(write) = writer {
            scope.spawn(move || {
                while !is_over.load(Relaxed) {
                    write();
                }
            });
        }
        let cost = work();
        is_over.store(true, Relaxed);
        cost
    })
}

pub(crate) fn measure(report: &mut Report) {
    let (runtime, tree) = (&Runtime::new(()).expect("a runtime"), &Tree::default());
    let mut random = fastrand::Rng::with_seed(1);
    let functions: Vec<_> =
        (0..FUNCTIONS).map(|_| publish(runtime, random.usize(32..512))).collect();
    functions.iter().for_each(|function| insert(tree, function.code()));
    let record_at = |end| Addr::from_ptr(Arc::as_ptr(&tree.read().expect("a lock")[&end].1));
    // An address, and the right answers: our record, the peer's, and the bytecode offset.
    let query = |_| {
        let function = &functions[random.usize(..FUNCTIONS)];
        let (code, offset) = (function.code(), random.u32(..function.code().len() as u32));
        let addr = Addr::new(code.start().get() + u64::from(offset));
        (addr, function.addr(), record_at(code.end()), offset / STEP)
    };
    let queries: Vec<_> = (0..QUERIES).map(query).collect();

    let spare = publish(runtime, 256).code();
    let our_writer = || publish(runtime, 256).retire();
    let their_writer = || {
        insert(tree, spare);
        tree.write().expect("a lock").remove(&spare.end());
    };
    let our_function = |at: usize| {
        let found = black_box(runtime).lookup().at(queries[at].0).map(|it| it.function().addr());
        assert_eq!(found, Some(queries[at].1));
    };
    let their_function = |at: usize| {
        let found = find(black_box(tree), queries[at].0, |record, _| Addr::from_ptr(record));
        assert_eq!(found, Some(queries[at].2));
    };
    let our_offset = |at: usize| {
        let found =
            black_box(runtime).lookup().at(queries[at].0).and_then(|it| it.bytecode_offset());
        assert_eq!(found, Some(queries[at].3));
    };
    let their_offset = |at: usize| {
        let found = find(black_box(tree), queries[at].0, |record, offset| {
            record[record.partition_point(|row| row.0 <= offset) - 1].1
        });
        assert_eq!(found, Some(queries[at].3));
    };

    report.against("RwLock<BTreeMap>");
    for (suffix, is_written) in [("", false), (", beside a writer", true)] {
        let [ours, theirs] =
            [&our_writer as &(dyn Fn() + Sync), &their_writer].map(|one| is_written.then_some(one));
        report.compare(
            Figure::seconds(format!("an address's function{suffix}"), Target::Ratio(3.0)),
            || beside(ours, || each(QUERIES, our_function)),
            || beside(theirs, || each(QUERIES, their_function)),
        );
        report.compare(
            Figure::seconds(format!("its bytecode offset too{suffix}"), Target::Ratio(1.0)),
            || beside(ours, || each(QUERIES, our_offset)),
            || beside(theirs, || each(QUERIES, their_offset)),
        );
    }
}
