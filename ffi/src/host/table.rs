//! The table of callbacks that is the host when there is no `std`.

use core::cell::UnsafeCell;
use core::ffi::{c_char, c_int, c_void};
use core::mem::MaybeUninit;
use core::panic::PanicInfo;
use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::{Acquire, Release};

use crate::error::{jitport_error, with_c_string};

/// What the freestanding library needs of its host. The first five callbacks are required.
///
/// Spans are whole pages inside one reservation, unless it says otherwise. A callback that fails
/// for want of memory returns 12. None may call into the library, whose locks spin.
#[repr(C)]
pub struct jitport_platform {
    /// `sizeof(jitport_platform)`.
    pub size: usize,
    /// The first argument of every callback.
    pub context: *mut c_void,
    /// A power of two, at least 256.
    pub page_size: usize,
    /// Sets address space aside, on a page boundary and never at zero.
    pub reserve: Option<
        unsafe extern "C" fn(context: *mut c_void, len: usize, start: *mut *mut c_void) -> c_int,
    >,
    /// Makes pages readable, writable, not executable, and zero, whatever they were.
    pub commit:
        Option<unsafe extern "C" fn(context: *mut c_void, start: *mut c_void, len: usize) -> c_int>,
    /// Gives committed pages the `JITPORT_ACCESS_` bits, and keeps their contents.
    pub protect: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            start: *mut c_void,
            len: usize,
            access: u32,
        ) -> c_int,
    >,
    /// Takes back the memory of pages, or of views, and leaves them reserved.
    pub discard:
        Option<unsafe extern "C" fn(context: *mut c_void, start: *mut c_void, len: usize) -> c_int>,
    /// Ends a whole reservation, with whatever is in it.
    pub release:
        Option<unsafe extern "C" fn(context: *mut c_void, start: *mut c_void, len: usize) -> c_int>,
    /// Makes instruction fetches see what was stored in any span of bytes. Only x86 can do without.
    pub sync_instruction_cache:
        Option<unsafe extern "C" fn(context: *mut c_void, start: *mut c_void, len: usize)>,
    /// Makes every core drop the instructions that it has fetched ahead. One core can do without.
    pub sync_cores: Option<unsafe extern "C" fn(context: *mut c_void) -> c_int>,
    /// Maps the same zeroed memory at `view` with `access`, and writable at `alias`. With it a heap
    /// packs its blocks; without, each block of code or constants takes whole pages.
    pub map_views: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            view: *mut c_void,
            alias: *mut c_void,
            len: usize,
            access: u32,
        ) -> c_int,
    >,
    /// Where the calling thread's last error is kept. One thread can do without.
    pub thread_error: Option<unsafe extern "C" fn(context: *mut c_void) -> *mut jitport_error>,
    /// Nanoseconds since any fixed moment. Rings need it.
    pub now: Option<unsafe extern "C" fn(context: *mut c_void) -> u64>,
    /// Sleeps until a `wake`, or for at most `timeout_ns`. It may return early. Without it, rings
    /// spin.
    pub wait: Option<unsafe extern "C" fn(context: *mut c_void, timeout_ns: u64)>,
    /// Ends every `wait`, and the next one of any core that is not waiting yet, as `sev` does.
    pub wake: Option<unsafe extern "C" fn(context: *mut c_void)>,
    /// Hears of a fault in jitport, and does not return. Without it the thread spins for ever.
    pub panic: Option<unsafe extern "C" fn(context: *mut c_void, message: *const c_char)>,
    /// Not zero if `reserve` takes memory and not only addresses, as on a board. A slab map then
    /// reserves nothing ahead of need. Give heaps and buffers a size that suits such a host.
    pub reserving_takes_memory: usize,
}

const UNSET: u8 = 0;
const BEING_SET: u8 = 1;
const SET: u8 = 2;

/// A value that the library's callers keep from being raced for.
struct Global<T>(UnsafeCell<T>);

// SAFETY: `STATE` orders the uses of `TABLE`, and a host with threads gives each its own error.
unsafe impl<T> Sync for Global<T> {}

static STATE: AtomicU8 = AtomicU8::new(UNSET);
static TABLE: Global<MaybeUninit<jitport_platform>> =
    Global(UnsafeCell::new(MaybeUninit::uninit()));
static ERROR: Global<jitport_error> = Global(UnsafeCell::new(jitport_error::NONE));

/// Makes `table` the host, unless there is one.
///
/// # Safety
///
/// C3.
pub(crate) unsafe fn set_table(table: jitport_platform) -> bool {
    let is_first = STATE.compare_exchange(UNSET, BEING_SET, Acquire, Acquire).is_ok();
    if is_first {
        // SAFETY: only this thread got here, and none reads the table before it is `SET`.
        unsafe { (*TABLE.0.get()).write(table) };
        STATE.store(SET, Release);
    }
    is_first
}

pub(crate) fn table_if_set() -> Option<&'static jitport_platform> {
    // SAFETY: the table was written before it was `SET`, and never is again.
    (STATE.load(Acquire) == SET).then(|| unsafe { (*TABLE.0.get()).assume_init_ref() })
}

/// The table, for the body of an exported function.
pub(crate) fn table() -> &'static jitport_platform {
    table_if_set().expect("every way in checks for the table")
}

pub(crate) fn thread_error() -> *mut jitport_error {
    // SAFETY: C3.
    let own = table_if_set().and_then(|table| Some(unsafe { table.thread_error?(table.context) }));
    own.filter(|slot| !slot.is_null()).unwrap_or(ERROR.0.get())
}

#[panic_handler]
fn panic(info: &PanicInfo<'_>) -> ! {
    if let Some(&jitport_platform { panic: Some(panic), context, .. }) = table_if_set() {
        // SAFETY: C3.
        with_c_string(info, |message| unsafe { panic(context, message) });
    }
    loop {
        core::hint::spin_loop();
    }
}

// Where the target could unwind, its ready-made `core` names a personality routine. Nothing here
// unwinds, so any address will do. It is weak, and gives way to that of other Rust in the program.
#[cfg(target_os = "linux")]
core::arch::global_asm!(
    ".pushsection .text.rust_eh_personality, \"ax\"",
    ".weak rust_eh_personality",
    "rust_eh_personality: .zero 4",
    ".popsection",
);
