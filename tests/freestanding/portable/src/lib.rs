//! The core on a region without protections, for any target. It is compiled and never run.
//!
//! Nearly all of the core is generic. Building it alone makes no machine code, and evaluates none of
//! its assertions about layout.

#![no_std]

use core::convert::Infallible;
use core::mem::MaybeUninit;
use core::time::Duration;

use jitport_core::connection::llvm::bare_services;
use jitport_core::connection::{Channel, Limits};
use jitport_core::memory::buffer::{Buffer, Code, Sealed};
use jitport_core::memory::heap::{Heap, HeapOptions};
use jitport_core::platform::{Addr, Doorbell, FixedRegion, Span};
use jitport_core::ports::ring::{Client, Port, Request, Server, Word};
use jitport_core::ports::{Handled, Wait};
use jitport_core::runtime::Runtime;

/// What the rest of the firmware supplies.
#[derive(Clone, Copy)]
pub struct Host {
    pub sync_instruction_cache: fn(Span),
    pub exports: fn(&[u8]) -> Option<Addr>,
    pub receive: fn(&mut [u8]) -> usize,
    pub send: fn(&[u8]),
    pub now: fn() -> Duration,
}

impl Channel for Host {
    type Error = Infallible;

    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, Infallible> {
        Ok((self.receive)(buffer))
    }

    fn write_all(&mut self, bytes: &[u8]) -> Result<(), Infallible> {
        (self.send)(bytes);
        Ok(())
    }
}

/// Both sides poll.
impl Doorbell for Host {
    fn ring(&self) {}

    fn wait(&self, _timeout: Duration) {}

    fn now(&self) -> Duration {
        (self.now)()
    }
}

#[unsafe(no_mangle)]
pub fn make_region(host: Host, memory: &'static mut [MaybeUninit<u8>]) -> Option<FixedRegion> {
    FixedRegion::new(memory, 256, host.sync_instruction_cache)
}

#[unsafe(no_mangle)]
pub fn seal_code(region: FixedRegion, code: &[u8]) -> Option<Sealed<Code, FixedRegion>> {
    let mut buffer = Buffer::with_reservation(&region, code.len()).ok()?;
    buffer.append(code).ok()?;
    buffer.seal().ok()
}

/// Publishes `code` in a runtime of its own, and gives its address to `run` under a guard.
#[unsafe(no_mangle)]
pub fn run_function(region: FixedRegion, code: &[u8], run: fn(Addr)) -> Option<()> {
    let heap = Heap::on(&region, HeapOptions::new().size(256 << 10)).ok()?;
    let runtime = Runtime::new(heap, ()).ok()?;
    let block = runtime.heap().publish(code).ok()?;
    let function = runtime.builder("function").ok()?.publish(block).ok()?;
    let thread = runtime.register_thread().ok()?;
    let _guard = runtime.enter_as(&thread)?;
    run(function.code().start());
    Some(())
}

/// Returns whether the connection ended cleanly.
///
/// # Safety
///
/// As for [`Services::serve`](jitport_core::connection::Services::serve).
#[unsafe(no_mangle)]
pub unsafe fn serve_controller(region: FixedRegion, host: Host, triple: &str) -> Option<bool> {
    let services = bare_services(&region, host.exports).ok()?;
    // SAFETY: the caller's promise.
    let outcome = unsafe { services.serve(triple, host, Limits::new()) };
    Some(outcome.ok()?.is_clean())
}

/// Acknowledges every request until the client goes.
#[unsafe(no_mangle)]
pub fn serve_ring(region: FixedRegion, host: Host, words: &[Word]) -> Option<()> {
    let mut server = Server::new(&region);
    server.register(|_: &mut Request| Handled::Yes).ok()?;
    server.attach(Port::open(words).ok()?, host).ok()?;
    while server.clients() > 0 {
        server.serve(&host, Wait::Forever).ok()?;
    }
    Some(())
}

#[unsafe(no_mangle)]
pub fn call_ring(region: FixedRegion, host: Host, words: &[Word], request: &[u8]) -> Option<()> {
    let mut client = Client::new(&region, Port::open(words).ok()?, host);
    client.call(1, request, Wait::Forever).ok().map(drop)
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {
        core::hint::spin_loop();
    }
}
