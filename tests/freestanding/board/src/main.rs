//! A bare-metal executor for QEMU's AArch64 `virt` machine. `docs/porting.md` walks through it.

#![no_std]
#![no_main]

mod boot;
mod console;
mod mmu;
mod second_cpu;

use core::convert::Infallible;

use jitport_core::connection::llvm::bare_services;
use jitport_core::connection::{Channel, Limits};
use jitport_core::platform::{Addr, FixedRegion};

use console::{or_fail, say};

/// Every nested call takes some of the one stack.
const LIMITS: Limits = Limits::new().max_calls(16);

/// What JIT'd code can link to. `programs/board.h` declares it.
fn exports(name: &[u8]) -> Option<Addr> {
    let function = match name {
        b"board_print" => console::print as *const (),
        b"board_cpu" => boot::cpu as *const (),
        b"board_run_beside" => second_cpu::run_beside as *const (),
        b"board_call_first_cpu" => second_cpu::call_first_cpu as *const (),
        _ => return None,
    };
    Some(Addr::from_ptr(function))
}

extern "C" fn main() -> ! {
    // SAFETY: `main` runs once.
    let region = FixedRegion::with_mmu(unsafe { mmu::spare_memory() }, &mmu::Tables);
    let region = or_fail(region.ok_or("the image leaves no memory"));
    second_cpu::share(region);

    let mut services = or_fail(bare_services(&region, exports));
    or_fail(services.set_reporter(say));
    // SAFETY: whoever holds the serial line owns the board. The second CPU never calls them.
    let outcome = unsafe { services.serve("aarch64-unknown-none-elf", Uart, LIMITS) };
    let outcome = or_fail(outcome);
    say(&outcome);
    console::power_off(outcome.is_clean())
}

/// The PL011, as QEMU leaves it at reset.
struct Uart;

impl Uart {
    const BASE: usize = 0x0900_0000;
    const DATA: *mut u32 = Self::BASE as _;
    const FLAGS: *mut u32 = (Self::BASE + 0x18) as _;
    const NOTHING_RECEIVED: u32 = 1 << 4;
    const NO_ROOM_TO_SEND: u32 = 1 << 5;

    fn wait_while(flag: u32) {
        // SAFETY: the register is mapped, and reading it changes nothing.
        while unsafe { Self::FLAGS.read_volatile() } & flag != 0 {
            core::hint::spin_loop();
        }
    }
}

impl Channel for Uart {
    type Error = Infallible;

    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, Infallible> {
        Self::wait_while(Self::NOTHING_RECEIVED);
        // SAFETY: the register is mapped, and holds a byte.
        buffer[0] = unsafe { Self::DATA.read_volatile() } as u8;
        Ok(1)
    }

    fn write_all(&mut self, bytes: &[u8]) -> Result<(), Infallible> {
        for &byte in bytes {
            Self::wait_while(Self::NO_ROOM_TO_SEND);
            // SAFETY: the register is mapped, and has room.
            unsafe { Self::DATA.write_volatile(byte.into()) };
        }
        Ok(())
    }
}
