//! Detecting stack overflows.
//!
//! A thread that has run out of stack can handle the fault only on an alternate signal stack
//! (`sigaltstack`). It tells an overflow from another fault by the bounds of its ordinary stack.

use std::cell::{Cell, OnceCell};
use std::ffi::{c_int, c_void};
use std::{mem, ptr};

use jitport_core::platform::{Addr, Pages};
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect, munmap};
use rustix::process::{Resource, getrlimit};

use crate::Os;

/// Room for the kernel's frame with the largest vector registers, and for our handler.
const SMALLEST_SIGNAL_STACK: usize = 64 * 1024;

/// Under a limit on address space or data, one signal stack takes at most one part in this many.
const SHARE_OF_LIMIT: u64 = 128;

/// The inaccessible pages below a signal stack. The kernel keeps as many below a main thread's
/// stack, since a large frame can step over a single page.
const SIGNAL_STACK_GUARD: usize = 1 << 20;

/// How far below its stack a thread may touch when it overflows.
const GUARD_LEN: u64 = 64 * 1024;

/// A stack pointer that is further below the stack than this is on some other stack.
const LARGEST_FRAME: u64 = 1 << 30;

thread_local! {
    /// The lowest address of this thread's stack, once it is prepared.
    static STACK_LIMIT: Cell<u64> = const { Cell::new(0) };
    static SIGNAL_STACK: OnceCell<Option<SignalStack>> = const { OnceCell::new() };
}

/// Lets a worker report a stack overflow. Its signal stack is never freed: a worker never exits, and
/// registering a thread-local destructor would take the loader's lock.
pub(in crate::executor) fn prepare_worker() {
    if STACK_LIMIT.get() == 0 {
        mem::forget(SignalStack::install(note_stack_limit()));
    }
}

/// Lets a thread that JIT'd code has started report a stack overflow.
pub(in crate::executor) fn prepare_thread() {
    let stack_len = note_stack_limit();
    SIGNAL_STACK.with(|stack| _ = stack.get_or_init(|| SignalStack::install(stack_len)));
}

/// Records this thread's [`STACK_LIMIT`], and returns the length of its stack.
fn note_stack_limit() -> usize {
    // SAFETY: the attributes are initialised before they are read.
    unsafe {
        let (mut attributes, mut lowest, mut len) = (mem::zeroed(), ptr::null_mut(), 0);
        if libc::pthread_getattr_np(libc::pthread_self(), &raw mut attributes) == 0 {
            libc::pthread_attr_getstack(&raw const attributes, &raw mut lowest, &raw mut len);
            libc::pthread_attr_destroy(&raw mut attributes);
        }
        STACK_LIMIT.set(Addr::from_ptr(lowest).get().max(1));
        len
    }
}

/// The lowest address of this thread's stack.
pub(in crate::executor) fn stack_limit() -> Addr {
    Addr::new(STACK_LIMIT.get())
}

/// Whether a fault at `address` means that this thread is out of stack. Async-signal-safe.
pub(super) fn is_overflow(address: Addr, stack_pointer: Option<u64>) -> bool {
    let limit = STACK_LIMIT.get();
    // A frame larger than the guard leaves the stack pointer below the limit. One that is far below
    // is on another stack, such as a coroutine's.
    let in_large_frame =
        |pointer: &u64| (limit.saturating_sub(LARGEST_FRAME)..limit).contains(pointer);
    let lowest = stack_pointer.filter(in_large_frame).unwrap_or(limit).saturating_sub(GUARD_LEN);
    (lowest..limit).contains(&address.get())
}

struct SignalStack {
    mapping: *mut c_void,
    guard_len: usize,
    len: usize,
}

impl SignalStack {
    /// The program's `SA_ONSTACK` handlers run on this stack too, whereas natively they would run on
    /// the thread's own. So it is as long as that one. Only the pages that get used take memory.
    fn install(stack_len: usize) -> Option<Self> {
        let limits = [Resource::As, Resource::Data].map(|resource| getrlimit(resource).current);
        let share = limits.into_iter().flatten().min().map(|limit| limit / SHARE_OF_LIMIT);
        let most = share.and_then(|share| share.try_into().ok()).unwrap_or(usize::MAX);
        let len = stack_len.min(most).max(SMALLEST_SIGNAL_STACK).next_multiple_of(Os.page_size());
        let guard_len = len.min(SIGNAL_STACK_GUARD);
        // Under a limit, extra room is mapped and given back. A stack that only just fit would make
        // the next `malloc` fail and abort the process.
        let room = if share.is_some() { SIGNAL_STACK_GUARD } else { 0 };
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::STACK;
        // SAFETY: the pages are new, and stay until they are uninstalled.
        unsafe {
            let total = guard_len + len + room;
            let mapping = mmap_anonymous(ptr::null_mut(), total, ProtFlags::empty(), flags).ok()?;
            let stack = Self { mapping, guard_len, len };
            if room > 0 {
                let _ = munmap(mapping.byte_add(guard_len + len), room);
            }
            let writable = MprotectFlags::READ | MprotectFlags::WRITE;
            mprotect(mapping.byte_add(guard_len), len, writable).ok()?;
            stack.sigaltstack(0);
            Some(stack)
        }
    }

    /// # Safety
    ///
    /// The pages are committed, or `flags` disables them.
    unsafe fn sigaltstack(&self, flags: c_int) -> bool {
        let (ss_sp, ss_size) = (self.mapping.wrapping_byte_add(self.guard_len), self.len);
        // SAFETY: the caller's promise.
        unsafe {
            libc::sigaltstack(&libc::stack_t { ss_sp, ss_flags: flags, ss_size }, ptr::null_mut())
                == 0
        }
    }
}

impl Drop for SignalStack {
    fn drop(&mut self) {
        // SAFETY: the kernel refuses while a handler runs on the pages, as when one calls `exit`.
        // Otherwise nothing uses them any more.
        unsafe {
            if self.sigaltstack(libc::SS_DISABLE) {
                let _ = munmap(self.mapping, self.guard_len + self.len);
            }
        }
    }
}
