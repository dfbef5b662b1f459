//! The core with 32-bit pointers and Thumb code, on QEMU's `mps2-an386`, a Cortex-M4.

#![no_std]
#![no_main]

use core::arch::asm;
use core::fmt::{self, Write};
use core::mem::MaybeUninit;
use core::time::Duration;

use jitport_core::Bytes;
use jitport_core::connection::llvm::bare_services;
use jitport_core::connection::sps::{self, Encode};
use jitport_core::connection::{CallError, Ending, Peer, Reply, Services, Setup};
use jitport_core::internal::executor::names;
use jitport_core::memory::buffer::{Buffer, Code};
use jitport_core::memory::heap::{Heap, HeapOptions};
use jitport_core::platform::{Addr, Doorbell, FixedRegion};
use jitport_core::ports::ring::{Client, Limits, Port, Request, Server, Word};
use jitport_core::ports::{Handled, Wait};
use jitport_core::runtime::Runtime;

type Function = extern "C" fn() -> u32;

macro_rules! say {
    ($($message:tt)*) => { writeln!(Console, $($message)*).unwrap_or_else(|_| exit(false)) };
}

#[unsafe(no_mangle)]
extern "C" fn main() -> ! {
    static mut MEMORY: [MaybeUninit<u8>; 1 << 20] = [MaybeUninit::uninit(); _];
    let memory = &raw mut MEMORY;
    // SAFETY: this CPU has no caches, and only needs to drop what it has fetched ahead.
    let sync = |_| unsafe { asm!("dsb", "isb") };
    // SAFETY: `main` runs once.
    let region = FixedRegion::new(unsafe { &mut *memory }, 256, sync).unwrap();
    run_code(region);
    serve_pointers(region);
    use_ring(region);
    exit(true)
}

/// `movs r0, #value; bx lr`
fn returning(value: u8) -> [u8; 4] {
    [value, 0x20, 0x70, 0x47]
}

fn run_code(region: FixedRegion) {
    // The heap below has room only if sealing gives most of this back.
    let mut buffer = Buffer::<Code, _>::with_reservation(&region, 900 << 10).unwrap();
    buffer.append([1, 2].map(returning).as_flattened()).unwrap();
    let code = buffer.seal().unwrap();
    // SAFETY: each is such a function, and stays meanwhile.
    let [first, second] = [0, 4].map(|offset| unsafe { code.entry::<Function>(offset) }());
    say!("a buffer returned {first} and {second}");

    let heap = Heap::on(&region, HeapOptions::new().size(256 << 10)).unwrap();
    assert_eq!(heap.range().len(), 256 << 10);
    let runtime = Runtime::new(heap, ()).unwrap();
    let [three, four] = [3, 4].map(|value| runtime.heap().publish(&returning(value)).unwrap());
    // SAFETY: the same.
    say!("a block returned {}", unsafe { three.entry::<Function>() }());
    let function = runtime.builder("four").unwrap().publish(four).unwrap();
    // SAFETY: the same.
    say!("a function returned {}", unsafe { function.entry::<Function>() }());
}

/// The executor's services, with no controller.
struct Executor(Services<FixedRegion>);

impl Executor {
    fn run(&self, function: names::Renamed, args: impl Encode) -> Reply<FixedRegion> {
        let setup = sps::encode(self.platform(), &self.0.setup("thumbv7em", self))?;
        let mut symbols = sps::decode::<Setup>(&setup)?.symbols;
        let addr = symbols.find(|symbol| symbol.0 == function.released.as_bytes()).unwrap().1;
        // SAFETY: the callers name only their own memory, or what is refused.
        unsafe { self.0.call(addr, &sps::encode(self.platform(), &args)?, self) }
    }
}

impl Peer<FixedRegion> for Executor {
    fn platform(&self) -> &FixedRegion {
        self.0.platform()
    }

    fn call(&self, _: Addr, _: &[u8]) -> Result<Bytes<FixedRegion>, CallError<FixedRegion>> {
        Err(CallError::Ended(Ending::Closed))
    }
}

fn serve_pointers(region: FixedRegion) {
    const WIDE: u64 = 1 << 32;
    let executor = Executor(bare_services(&region, |_| None).unwrap());
    let mut words = [1u32, 2];
    let place = Addr::from_ptr(&raw mut words);

    executor.run(names::WRITE_POINTERS, [(place, 7u64)]).unwrap();
    let reply = executor.run(names::READ_POINTERS, [place]).unwrap();
    assert_eq!((words, sps::decode(&reply)), ([7, 2], Ok((1u64, 7u64))));
    say!("a pointer takes 4 bytes in memory and 8 on the wire");

    let refusal = executor.run(names::WRITE_POINTERS, [(place, 8), (place, WIDE)]).unwrap_err();
    say!("a wide pointer is refused: {refusal}");
    let beyond = Addr::new(place.get() + WIDE);
    let refusal = executor.run(names::WRITE_UINT32S, [(beyond, 9u32)]).unwrap_err();
    say!("a wide address is refused: {refusal}");
    assert_eq!(words, [7, 2]);
}

/// For a ring whose two ends take turns, and never wait.
struct Silent;

impl Doorbell for Silent {
    fn ring(&self) {}

    fn wait(&self, _timeout: Duration) {}

    fn now(&self) -> Duration {
        Duration::ZERO
    }
}

fn use_ring(region: FixedRegion) {
    static WORDS: [Word; 576] = [const { Word::new(0) }; _];
    let mut server = Server::new(&region);
    let echo = |request: &mut Request| {
        let bytes = Bytes::copy_of(&region, request.bytes()).unwrap();
        request.reply(&bytes);
        Handled::Yes
    };
    server.register(echo).unwrap();
    server.attach(Port::create(&WORDS[..], Limits::new().ring_len(1024)).unwrap(), Silent).unwrap();
    let mut client = Client::new(&region, Port::open(&WORDS[..]).unwrap(), Silent);
    let bytes: [u8; 100] = core::array::from_fn(|index| index as u8);
    for len in 0..bytes.len() {
        client.request(1, &bytes[..len], Wait::Never).unwrap();
        assert!(server.poll());
        assert_eq!(client.receive(Wait::Never).unwrap().outcome, Ok(&bytes[..len]));
    }
    say!("a ring carried {} calls", bytes.len());
}

fn ask_host(operation: usize, argument: usize) {
    // SAFETY: semihosting's operations here read at most the byte that the argument points to.
    unsafe { asm!("bkpt #0xab", inout("r0") operation => _, in("r1") argument) };
}

struct Console;

impl Write for Console {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        const WRITE_BYTE: usize = 0x03;
        text.as_bytes().iter().for_each(|byte| ask_host(WRITE_BYTE, byte as *const u8 as usize));
        Ok(())
    }
}

fn exit(all_went_well: bool) -> ! {
    const EXIT: usize = 0x18;
    const APPLICATION_EXIT: usize = 0x20026;
    loop {
        ask_host(EXIT, if all_went_well { APPLICATION_EXIT } else { 0 });
    }
}

#[unsafe(no_mangle)]
extern "C" fn fault() -> ! {
    say!("a hard fault");
    exit(false)
}

#[panic_handler]
fn panic(panic: &core::panic::PanicInfo) -> ! {
    say!("{panic}");
    exit(false)
}
