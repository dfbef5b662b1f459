//! The second CPU runs JIT'd code, which calls the first over a ring.

use core::arch::asm;
use core::time::Duration;

use jitport_core::platform::{Doorbell, FixedRegion, Lock, SpinLock};
use jitport_core::ports::ring::{Client, Limits, Port, Request, Server, Word};
use jitport_core::ports::{Handled, Wait};

use crate::boot::register;
use crate::console::or_fail;

// Calls to the firmware (PSCI), and the answer of the last for a CPU that is off.
const CPU_OFF: usize = 0x8400_0002;
const CPU_ON: usize = 0xc400_0003;
const AFFINITY_INFO: usize = 0xc400_0004;
const IS_OFF: usize = 1;

const ASK: u32 = 1;
const LIMITS: Limits = Limits::new().ring_len(256).max_message(8);

#[repr(align(64))]
struct Words([Word; 192]);

static PORT: Words = Words([const { Word::new(0) }; _]);
static REGION: SpinLock<Option<FixedRegion>> = SpinLock::new(None);

type Ring = Client<FixedRegion, &'static [Word], Events>;
type Job = extern "C" fn(&mut Ring);

/// Lets both CPUs take their records from `region`.
pub fn share(region: FixedRegion) {
    REGION.with(|shared| *shared = Some(region));
}

fn region() -> FixedRegion {
    REGION.with(|shared| shared.expect("it is shared before any code is loaded"))
}

/// Runs `job` on the second CPU, and gives its calls to `answer` on this one until it has returned.
/// Fails if that CPU is busy or absent.
pub extern "C" fn run_beside(job: Job, answer: extern "C" fn(i64) -> i64) -> bool {
    unsafe extern "C" {
        fn _start_second();
    }
    let is_off = || firmware(AFFINITY_INFO, [0, 0]) == IS_OFF;
    if !is_off() {
        return false;
    }
    let mut server = Server::new(&region());
    or_fail(server.register(|request: &mut Request| match request.bytes().try_into() {
        Ok(question) if request.opcode() == ASK => {
            request.reply(&answer(i64::from_ne_bytes(question)).to_ne_bytes());
            Handled::Yes
        }
        _ => Handled::No,
    }));
    or_fail(server.attach(or_fail(Port::create(&PORT.0[..], LIMITS)), Events));
    if firmware(CPU_ON, [_start_second as *const () as usize, job as usize]) != 0 {
        return false;
    }
    while server.clients() > 0 {
        or_fail(server.serve(&Events, Wait::Forever));
    }
    while !is_off() {
        core::hint::spin_loop();
    }
    true
}

/// Where the second CPU enters Rust.
pub extern "C" fn main(job: Job) -> ! {
    job(&mut Client::new(&region(), or_fail(Port::open(&PORT.0[..])), Events));
    loop {
        firmware(CPU_OFF, [0, 0]);
    }
}

pub extern "C" fn call_first_cpu(ring: &mut Ring, question: i64) -> i64 {
    let reply = or_fail(ring.call(ASK, &question.to_ne_bytes(), Wait::Forever));
    i64::from_ne_bytes(or_fail(reply.try_into()))
}

/// Asks the firmware about the second CPU.
fn firmware(function: usize, [first, second]: [usize; 2]) -> usize {
    let result;
    // SAFETY: the second CPU has a stack of its own, and is off when nothing is left on it.
    unsafe {
        asm!("dsb ish", "hvc #0", inout("x0") function => result, in("x1") 1, in("x2") first,
            in("x3") second, clobber_abi("C"));
    }
    result
}

/// The doorbell of both CPUs.
pub struct Events;

impl Doorbell for Events {
    fn ring(&self) {
        // SAFETY: this only wakes the other CPU.
        unsafe { asm!("dsb ish", "sev") };
    }

    fn wait(&self, _timeout: Duration) {
        // SAFETY: this only sleeps, and the timer's events end it in about a millisecond.
        unsafe { asm!("wfe") };
    }

    fn now(&self) -> Duration {
        let (ticks, per_second) = (register!("cntvct_el0"), register!("cntfrq_el0"));
        Duration::new(ticks / per_second, (ticks % per_second * 1_000_000_000 / per_second) as u32)
    }
}
