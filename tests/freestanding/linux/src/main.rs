//! A static Linux program without a C library. It publishes code, calls it, and serves a ring.
//!
//! It is built for `x86_64-unknown-none`, which has no library to link by mistake.

#![no_std]
#![no_main]

mod kernel;

use core::fmt::Write;
use core::mem::MaybeUninit;
use core::time::Duration;

use jitport_core::memory::heap::{Heap, HeapOptions};
use jitport_core::platform::FixedRegion;
use jitport_core::ports::ring::{Client, Limits, Port, Request, Server, Word};
use jitport_core::ports::{Handled, Wait};

use kernel::{Child, Futexes, Mprotect, Stdout};

type Function = extern "C" fn(u32) -> u32;
/// `lea eax, [rdi + rdi]; ret`
const DOUBLE: [u8; 4] = [0x8d, 0x04, 0x3f, 0xc3];
/// `mov eax, edi; imul eax, edi; ret`
const SQUARE: [u8; 6] = [0x89, 0xf8, 0x0f, 0xaf, 0xc7, 0xc3];

const APPLY: u32 = 1;
const LIMITS: Limits = Limits::new().ring_len(1024);
const PATIENCE: Wait = Wait::For(Duration::from_secs(60));

core::arch::global_asm!(".global _start", "_start: call {}", sym main);

macro_rules! say {
    ($($message:tt)*) => { writeln!(Stdout, $($message)*).unwrap_or_else(|_| kernel::exit(1)) };
}

extern "C" fn main() -> ! {
    let words = kernel::shared_words(LIMITS.region_len().unwrap());
    let port = Port::create(words, LIMITS).unwrap();
    // A fixed region does not expect forks, so each process makes its own afterwards.
    // SAFETY: once in each process.
    let (client, vandal, region) = unsafe {
        (Child::spawn(|| ask(region(), words)), Child::spawn(|| vandalise(region())), region())
    };
    let heap = heap_on(region);

    let double = heap.publish(&DOUBLE).unwrap();
    // SAFETY: that is its type, and it stays published meanwhile.
    say!("21 doubled is {}", unsafe { double.entry::<Function>() }(21));
    drop(double);
    let square = heap.publish(&SQUARE).unwrap();
    // SAFETY: the same.
    let function = unsafe { square.entry::<Function>() };
    say!("12 squared is {}", function(12));
    say!("a write to code ends with signal {}", vandal.wait());

    let calls = serve(region, Futexes::of(&port, words), port, function);
    say!("the client made {calls} calls, and ended with status {}", client.wait());
    kernel::exit(0)
}

/// # Safety
///
/// A process calls it once.
unsafe fn region() -> FixedRegion {
    static mut MEMORY: [MaybeUninit<u8>; 1 << 20] = [MaybeUninit::uninit(); _];
    let memory = &raw mut MEMORY;
    // SAFETY: by the caller's promise this is the only reference.
    FixedRegion::with_mmu(unsafe { &mut *memory }, &Mprotect).unwrap()
}

fn heap_on(region: FixedRegion) -> Heap<FixedRegion> {
    Heap::on(&region, HeapOptions::new().size(256 << 10)).unwrap()
}

fn vandalise(region: FixedRegion) {
    let code = heap_on(region);
    let block = code.publish(&DOUBLE).unwrap();
    // SAFETY: nothing else uses the block, and the process ends here if all is well.
    unsafe { block.addr().as_ptr::<u8>().write_volatile(0) };
}

/// Answers with `function` until the client goes, and counts its calls.
fn serve(region: FixedRegion, bell: Futexes, port: Port<&[Word]>, function: Function) -> u32 {
    let mut calls = 0;
    let mut server = Server::new(&region);
    let apply = |request: &mut Request| match request.bytes().try_into() {
        Ok(number) if request.opcode() == APPLY => {
            calls += 1;
            request.reply(&function(u32::from_ne_bytes(number)).to_ne_bytes());
            Handled::Yes
        }
        _ => Handled::No,
    };
    server.register(apply).unwrap();
    server.attach(port, bell).unwrap();
    while server.clients() > 0 {
        server.serve(&bell, PATIENCE).unwrap();
    }
    drop(server);
    calls
}

fn ask(region: FixedRegion, words: &'static [Word]) {
    let port = Port::open(words).unwrap();
    let bell = Futexes::of(&port, words);
    let mut client = Client::new(&region, port, bell);
    for number in 0..1000u32 {
        let reply = client.call(APPLY, &number.to_ne_bytes(), PATIENCE).unwrap();
        assert_eq!(reply, (number * number).to_ne_bytes());
    }
}

#[panic_handler]
fn panic(panic: &core::panic::PanicInfo) -> ! {
    say!("{panic}");
    kernel::exit(101)
}
