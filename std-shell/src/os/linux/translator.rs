//! Telling a binary translator that code has changed.
//!
//! Valgrind and qemu-user run translations of the code, and keep each until they see a write to
//! its addresses. They miss one that goes through an alias. Valgrind has a request for this. For
//! any other, the first heap rewrites a function of its own to find out what is needed.

use std::mem::transmute;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use jitport_core::platform::{Access, Pages, PlatformError, Span};
use rustix::io::Errno;

use super::shared::SharedMemory;
use super::views::Pair;
use super::{Os, refused};
use crate::os::unix::mapping;

/// One of the values below. Threads that race to set it find the same answer, and a thread learns
/// of it with the heap that it uses. It is no `LazyLock`, since a failed probe is repeated.
static HOST: AtomicU8 = AtomicU8::new(UNKNOWN);

const UNKNOWN: u8 = 0;
const SEES_WRITES: u8 = 1;
/// It drops the translations of a page that becomes writable, as QEMU does.
const SEES_PROTECTIONS: u8 = 2;
const SEES_NEITHER: u8 = 3;

const RUNS_STALE_CODE: PlatformError = PlatformError::new(
    "rewriting code",
    Errno::NOTSUP.raw_os_error(),
    "this emulator does not notice a write through a second view",
);

/// Has Valgrind drop its translations of `code`. To a CPU these instructions do nothing. On
/// AArch64, Valgrind takes cache maintenance for the same request.
#[cfg(target_arch = "x86_64")]
#[inline]
pub(super) fn tell_valgrind(code: Span) {
    const DISCARD_TRANSLATIONS: u64 = 0x1002;
    let request = [DISCARD_TRANSLATIONS, code.start().get(), code.len() as u64, 0, 0, 0];
    // SAFETY: the rotations add up to two whole turns. Valgrind reads the request and sets `rdx`.
    unsafe {
        std::arch::asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") request.as_ptr(), inout("rdx") 0usize => _, options(nostack, readonly),
        );
    }
}

/// # Safety
///
/// As for [`SecondView::sync_views`](jitport_core::platform::SecondView::sync_views).
#[inline]
pub(super) unsafe fn report_write_through_alias(main: Span) -> Result<(), PlatformError> {
    if HOST.load(Relaxed) != SEES_PROTECTIONS {
        return Ok(());
    }
    // SAFETY: the caller's promise.
    unsafe { make_writable_for_a_moment(main) }
}

/// The pages stay executable throughout, since other threads may be running them.
///
/// # Safety
///
/// As for [`report_write_through_alias`].
#[cold]
unsafe fn make_writable_for_a_moment(main: Span) -> Result<(), PlatformError> {
    let pages = main.round_out(Os.page_size()).expect("a view is whole pages");
    // SAFETY: the pages lose no access, and end with what they had.
    unsafe {
        mapping::protect(pages, Access::all()).and(mapping::protect(pages, Access::READ_EXECUTE))
    }
    .map_err(refused("mprotect"))
}

/// Succeeds if code that is rewritten through an alias can be made to run.
pub(super) fn check_host() -> Result<(), PlatformError> {
    if HOST.load(Relaxed) == UNKNOWN {
        let both = Os.reserve(2 * Os.page_size())?;
        let (main, alias) = both.split_at(Os.page_size());
        // SAFETY: the reservation is new, and nothing uses it afterwards.
        let (answer, released) = unsafe { (probe(main, alias), Os.release(both)) };
        HOST.store(released.and(answer)?, Relaxed);
    }
    if HOST.load(Relaxed) == SEES_NEITHER { Err(RUNS_STALE_CODE) } else { Ok(()) }
}

/// # Safety
///
/// Each span is a page that is owned, in the sense of [`Pages`].
unsafe fn probe(main: Span, alias: Span) -> Result<u8, PlatformError> {
    let rewrite = |value| {
        // SAFETY: this runs once both views are mapped.
        returning(value).map(|code| unsafe {
            alias.start().as_ptr::<[u8; 12]>().write_volatile(code);
            Os.sync_instruction_cache(main);
        })
    };
    // SAFETY: this runs once a function of this type is there.
    let call = || unsafe { transmute::<*mut u8, extern "C" fn() -> u32>(main.start().as_ptr()) }();

    let access = Access::READ_EXECUTE;
    let (memory, _) = SharedMemory::new(main.len(), 0, access)?;
    // SAFETY: the caller's promise.
    unsafe { Pair { main, access, alias, guarded: false }.map(memory) }?;
    if rewrite(1).is_none() {
        return Ok(SEES_WRITES);
    }
    call();
    rewrite(2);
    if call() == 2 {
        return Ok(SEES_WRITES);
    }
    // SAFETY: `main` is an executable view.
    match unsafe { make_writable_for_a_moment(main) } {
        Err(error) if error.is_out_of_memory() => Err(error),
        Ok(()) if call() == 2 => Ok(SEES_PROTECTIONS),
        _ => Ok(SEES_NEITHER),
    }
}

/// A function that returns `value`, on the CPUs that jitport knows.
fn returning(value: u8) -> Option<[u8; 12]> {
    if cfg!(target_arch = "x86_64") {
        // endbr64; mov eax, value; ret
        Some([0xf3, 0x0f, 0x1e, 0xfa, 0xb8, value, 0, 0, 0, 0xc3, 0xcc, 0xcc])
    } else if cfg!(target_arch = "aarch64") {
        // bti c; mov w0, value; ret
        let words = [0xd503_245f, 0x5280_0000 | u32::from(value) << 5, 0xd65f_03c0];
        words.map(u32::to_le_bytes).as_flattened().try_into().ok()
    } else {
        None
    }
}
