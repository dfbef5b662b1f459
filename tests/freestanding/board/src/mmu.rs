//! Page tables that map each address to itself, and never let a page be both written and run.

use core::arch::asm;
use core::mem::MaybeUninit;
use core::ops::Range;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use jitport_core::platform::{Access, Mmu, PlatformError, Span};

use crate::Uart;
use crate::boot::{STACK_LEN, register};

const PAGE: usize = 4 << 10;
/// What one table of pages covers.
const BLOCK: usize = 512 * PAGE;
const RAM: Range<usize> = 0x4000_0000..0x4100_0000;

// The bits of an entry.
const VALID: usize = 1;
const PAGE_OR_TABLE: usize = 1 << 1;
const DEVICE: usize = 1 << 2;
const READ_ONLY: usize = 1 << 7;
const SHARED_AND_ACCESSED: usize = 7 << 8;
/// At either level. With only one of the bits, a CPU may still fetch ahead from a device.
const NEVER_RUN: usize = 3 << 53;

unsafe extern "C" {
    // The parts of the image, from `link.ld`.
    safe static CODE: [u8; 0];
    safe static CONSTANTS: [u8; 0];
    safe static VARIABLES: [u8; 0];
    safe static STACKS: [u8; 0];
}

/// The tables of one level, end to end.
#[repr(align(4096))]
pub struct Level<const N: usize>([AtomicUsize; N]);

pub static ROOT: Level<2> = Level([const { AtomicUsize::new(0) }; _]);
static BLOCKS: Level<1024> = Level([const { AtomicUsize::new(0) }; _]);
static PAGES: Level<{ (RAM.end - RAM.start) / PAGE }> = Level([const { AtomicUsize::new(0) }; _]);

fn entry_of(addr: usize) -> Option<&'static AtomicUsize> {
    PAGES.0.get(addr.checked_sub(RAM.start)? / PAGE)
}

fn set_access(pages: Range<usize>, access: Access) {
    let bit_if = |condition, bit| if condition { bit } else { 0 };
    let bits = bit_if(!access.is_empty(), VALID)
        | bit_if(!access.contains(Access::WRITE), READ_ONLY)
        | bit_if(!access.contains(Access::EXECUTE), NEVER_RUN);
    for page in pages.step_by(PAGE) {
        let entry = entry_of(page).expect("the page is in RAM");
        entry.store(page | PAGE_OR_TABLE | SHARED_AND_ACCESSED | bits, Relaxed);
    }
}

/// Fills the tables, before the MMU is on.
pub extern "C" fn map_memory() {
    let link = |entries: &[AtomicUsize], next_level: &[AtomicUsize]| {
        for (entry, table) in entries.iter().zip(next_level.chunks(512)) {
            entry.store(table.as_ptr().addr() | PAGE_OR_TABLE | VALID, Relaxed);
        }
    };
    link(&ROOT.0, &BLOCKS.0);
    link(&BLOCKS.0[RAM.start / BLOCK..], &PAGES.0);
    let uart = Uart::BASE | VALID | DEVICE | SHARED_AND_ACCESSED | NEVER_RUN;
    BLOCKS.0[Uart::BASE / BLOCK].store(uart, Relaxed);

    let [code, constants, variables, stacks] =
        [&CODE, &CONSTANTS, &VARIABLES, &STACKS].map(|part| part.as_ptr().addr());
    set_access(code..constants, Access::READ_EXECUTE);
    set_access(constants..variables, Access::READ);
    set_access(variables..RAM.end, Access::READ_WRITE);
    for guard in [stacks, stacks + STACK_LEN] {
        set_access(guard..guard + PAGE, Access::empty());
    }
}

/// The RAM above the image and its stacks.
///
/// # Safety
///
/// It is called once.
pub unsafe fn spare_memory() -> &'static mut [MaybeUninit<u8>] {
    let start = STACKS.as_ptr().addr() + 2 * STACK_LEN;
    // SAFETY: it is mapped, and nothing else lies there.
    unsafe { core::slice::from_raw_parts_mut(start as _, RAM.end - start) }
}

fn addresses(span: Span) -> Range<usize> {
    span.start().get() as usize..span.end().get() as usize
}

pub struct Tables;

// SAFETY: both CPUs use these tables, and the maintenance of TLBs and caches is broadcast.
unsafe impl Mmu for Tables {
    fn page_size(&self) -> usize {
        PAGE
    }

    unsafe fn protect(&self, span: Span, access: Access) -> Result<(), PlatformError> {
        if access.contains(Access::WRITE | Access::EXECUTE) {
            let reason = "no page may be both writable and executable";
            return Err(PlatformError::new("protect", PlatformError::UNSUPPORTED, reason));
        }
        set_access(addresses(span), access);
        // SAFETY: this only makes the CPUs read the tables again.
        unsafe { asm!("dsb ishst", "tlbi vmalle1is", "dsb ish", "isb") };
        Ok(())
    }

    fn permits(&self, span: Span, access: Access) -> bool {
        let allows = |entry: usize| {
            entry & VALID != 0
                && !(access.contains(Access::WRITE) && entry & READ_ONLY != 0)
                && !(access.contains(Access::EXECUTE) && entry & NEVER_RUN != 0)
        };
        let permits = |page| entry_of(page).is_some_and(|entry| allows(entry.load(Relaxed)));
        span.round_out(PAGE).is_some_and(|pages| addresses(pages).step_by(PAGE).all(permits))
    }

    unsafe fn sync_instruction_cache(&self, span: Span) {
        let line_len = 4 << (register!("ctr_el0") >> 16 & 0xf);
        let Range { start, end } = addresses(span);
        // SAFETY: the span is readable, and neither cache loses anything.
        unsafe {
            for line in (start & !(line_len - 1)..end).step_by(line_len) {
                asm!("dc cvau, {}", in(reg) line);
            }
            asm!("dsb ish", "ic ialluis", "dsb ish", "isb");
        }
    }

    fn sync_cores(&self) -> Result<(), PlatformError> {
        // The second CPU is off while code is loaded, and the first has just run an `isb`.
        Ok(())
    }
}
