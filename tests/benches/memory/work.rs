//! jitport's side of the benchmark. `driver.cpp` does the same work with the same random numbers.

#![allow(unsafe_code, reason = "calls the code that it publishes")]

use std::time::Instant;
use std::{fs, iter, thread};

use jitport::buffer::DataBuffer;
use jitport::heap::{Block, CodeHeap};

const FUNCTIONS: usize = 20_000;
const MILLION: usize = 1_000_000;
const CHURNS: usize = 100_000;
/// These make 20 MB of code.
const TO_RUN: usize = 36_800;
const CALLS: usize = 1_000_000;
const MIB: usize = 1 << 20;

/// Does one round of `work`, and returns its cost.
pub(crate) fn measure(work: &str) -> f64 {
    let mut compiler = Compiler::new(1);
    let (memory_before, mappings_before) = (resident_memory(), mappings());
    let heap = CodeHeap::new().unwrap();
    match work {
        "publish" => seconds(|| compiler.publish_all(&heap, FUNCTIONS)) / FUNCTIONS as f64,
        "publish-million" => seconds(|| compiler.publish_all(&heap, MILLION)) / MILLION as f64,
        "churn" => churn(&heap, FUNCTIONS),
        "churn-million" => churn(&heap, MILLION),
        "run" => run_in_random_order(&heap),
        "patch" => patch(&heap),
        "threads" => two_threads(&heap),
        "one" => {
            let _function = compiler.publish(&heap);
            resident_memory() - memory_before
        }
        "memory" => {
            compiler.publish_all(&heap, FUNCTIONS).into_iter().for_each(std::mem::forget);
            resident_memory() - memory_before
        }
        "mappings" => {
            let mut live = compiler.publish_all(&heap, FUNCTIONS);
            let mut keep = [false, true].into_iter().cycle();
            live.retain(|_| keep.next().unwrap());
            mappings() - mappings_before
        }
        "grow" => grow(),
        _ => panic!("no such work: {work}"),
    }
}

/// The bytes of code that "memory" publishes.
pub(crate) fn code_len() -> f64 {
    let mut compiler = Compiler::new(1);
    (0..FUNCTIONS).map(|_| len_of(compiler.random()) as f64).sum()
}

fn len_of(value: u32) -> usize {
    64 + value as usize % 961
}

/// Makes functions of 64 to 1,024 bytes that return a random number, and calls each.
struct Compiler {
    state: u32,
    code: [u8; 1024],
}

impl Compiler {
    fn new(seed: u32) -> Self {
        let mut code = [0x90; 1024];
        (code[0], code[5]) = (0xb8, 0xc3); // mov eax, ...; ret
        Self { state: seed, code }
    }

    fn random(&mut self) -> u32 {
        self.state ^= self.state << 13;
        self.state ^= self.state >> 17;
        self.state ^= self.state << 5;
        self.state
    }

    fn publish<'heap>(&mut self, heap: &'heap CodeHeap) -> Block<'heap> {
        let value = self.random();
        self.code[1..5].copy_from_slice(&value.to_le_bytes());
        let block = heap.publish(&self.code[..len_of(value)]).unwrap();
        assert_eq!(call(&block), value);
        block
    }

    fn publish_all<'heap>(&mut self, heap: &'heap CodeHeap, count: usize) -> Vec<Block<'heap>> {
        iter::repeat_with(|| self.publish(heap)).take(count).collect()
    }
}

fn call(block: &Block) -> u32 {
    // SAFETY: every block here is a function of this type, and outlives the call.
    let function = unsafe { block.entry::<extern "C" fn() -> u32>() };
    function()
}

/// The time that `work` takes. What it returns is never freed, as in `driver.cpp`. Freeing it would
/// split large pages, and the next round would wait for the hypervisor to back others.
fn seconds<T>(work: impl FnOnce() -> T) -> f64 {
    let start = Instant::now();
    std::mem::forget(work());
    start.elapsed().as_secs_f64()
}

fn churn(heap: &CodeHeap, count: usize) -> f64 {
    let mut compiler = Compiler::new(1);
    let mut live: Vec<_> = compiler.publish_all(heap, count).into_iter().map(Some).collect();
    let churn = || {
        for _ in 0..CHURNS {
            let victim = &mut live[compiler.random() as usize % count];
            *victim = None;
            *victim = Some(compiler.publish(heap));
        }
    };
    seconds(churn) / CHURNS as f64
}

fn patch(heap: &CodeHeap) -> f64 {
    let mut compiler = Compiler::new(1);
    let live = compiler.publish_all(heap, FUNCTIONS);
    let patch = || {
        for _ in 0..CHURNS {
            let value = compiler.random();
            let block = &live[value as usize % FUNCTIONS];
            let operand = block.span().split_at(1).1.start();
            // SAFETY: the block stays, and no thread is running it.
            unsafe { heap.patch(operand, &value.to_le_bytes()) }.unwrap();
            assert_eq!(call(block), value);
        }
    };
    seconds(patch) / CHURNS as f64
}

fn run_in_random_order(heap: &CodeHeap) -> f64 {
    let mut compiler = Compiler::new(1);
    let functions: Vec<_> = (0..TO_RUN).map(|_| (compiler.publish(heap), compiler.state)).collect();
    let run = || {
        for _ in 0..CALLS {
            let (block, value) = &functions[compiler.random() as usize % TO_RUN];
            assert_eq!(call(block), *value);
        }
    };
    seconds(run) / CALLS as f64
}

fn two_threads(heap: &CodeHeap) -> f64 {
    let publish = |seed| Compiler::new(seed).publish_all(heap, FUNCTIONS);
    let both = || {
        thread::scope(|scope| {
            let other = scope.spawn(|| publish(2));
            (publish(1), other.join().unwrap())
        })
    };
    seconds(both) / (2 * FUNCTIONS) as f64
}

fn grow() -> f64 {
    let (mut piece, mut buffer) = (vec![7; MIB], DataBuffer::new().unwrap());
    let cost = seconds(|| {
        for index in 0..64 {
            piece[0] = index;
            buffer.append(&piece).unwrap();
        }
    });
    let ends = buffer.chunks(MIB).map(|piece| (piece[0], piece[MIB - 1]));
    assert!(ends.eq((0..64).map(|index| (index, 7))));
    cost
}

/// RSS without the program's and the libraries' own files. A page with two views counts twice.
fn resident_memory() -> f64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let lines =
        status.lines().filter(|line| line.starts_with("RssAnon:") || line.starts_with("RssShmem:"));
    lines.map(|line| line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() * 1024.0).sum()
}

fn mappings() -> f64 {
    fs::read_to_string("/proc/self/maps").unwrap().lines().count() as f64
}
