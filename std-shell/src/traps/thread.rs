//! What a thread needs in order to catch traps. It is made at the first call, and freed with the
//! thread.

use std::cell::Cell;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::OnceLock;
use std::{mem, ptr};

use rustix::io::Errno;
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect, munmap};

use super::call::Call;
use super::timer::Timer;
use super::walk::Backtrace;
use super::{Trap, TrapKind, cpu, install};
use crate::fork_locks::locked;
use crate::os::{last_errno, refused};
use crate::signals::Mask;
use crate::{Addr, PlatformError};

/// The program's own handlers may run on it too. Only the pages that get used take memory.
const SIGNAL_STACK_LEN: usize = 256 * 1024;
const GUARD_LEN: usize = 64 * 1024;

/// The handler finds the thread by this key, since the first use of a thread-local in a library
/// that `dlopen` loaded may allocate. The key's destructor also runs after those of thread-locals,
/// which may still make calls.
static KEY: OnceLock<libc::pthread_key_t> = OnceLock::new();

thread_local! {
    /// The key's value, where it is quicker to read.
    static CURRENT: Cell<*const Thread> = const { Cell::new(ptr::null()) };
}

pub(super) struct Thread {
    /// A [`Call`], or null.
    pub(super) innermost: Cell<*const ()>,
    /// The bounds of its ordinary stack. They are empty if libc does not know them.
    pub(super) stack: Range<u64>,
    /// What the handler leaves for the call that it ends.
    pub(super) caught: Cell<Option<Caught>>,
    /// The bounds of the frames that it skipped. They are read while AddressSanitizer still has that
    /// stack poisoned, so they lie apart from `caught`, whose copy would be a checked `memcpy`.
    pub(super) skipped: Cell<(u64, u64)>,
    signal_stack: SignalStack,
    timer: Cell<Option<Timer>>,
}

/// A [`Trap`] in the form that needs no allocation.
#[derive(Clone, Copy)]
pub(super) struct Caught {
    pub(super) kind: TrapKind,
    pub(super) pc: Addr,
    pub(super) backtrace: Backtrace,
}

impl Thread {
    /// The result is not `Sync`, and is freed only once the thread has left all its frames.
    #[inline]
    pub(super) fn current() -> Result<&'static Self, PlatformError> {
        Self::if_prepared().map_or_else(Self::prepare, Ok)
    }

    #[inline]
    pub(super) fn if_prepared() -> Option<&'static Self> {
        // SAFETY: it is null or this thread's.
        unsafe { CURRENT.get().as_ref() }
    }

    /// [`if_prepared`](Self::if_prepared), for a signal handler.
    pub(super) fn in_handler() -> Option<&'static Self> {
        // SAFETY: the key exists, and its value is null or this thread's.
        unsafe { libc::pthread_getspecific(*KEY.get()?).cast::<Self>().as_ref() }
    }

    #[cold]
    fn prepare() -> Result<&'static Self, PlatformError> {
        if !cpu::IS_SUPPORTED {
            return Err(PlatformError::new("catch", libc::ENOSYS, "not supported on this CPU"));
        }
        let key = key()?;
        let thread = Box::new(Self {
            innermost: Cell::new(ptr::null()),
            stack: stack_bounds(),
            caught: Cell::new(None),
            skipped: Cell::new((0, 0)),
            signal_stack: SignalStack::new()?,
            timer: Cell::new(None),
        });
        install::fault_handlers();
        // The kernel kills a thread that causes a fault which it has blocked.
        Mask::of(install::FAULTS).unblock();
        let thread = Box::into_raw(thread);
        // SAFETY: the key's destructor takes the box. Without one, the box is still ours.
        unsafe {
            check("pthread_setspecific", libc::pthread_setspecific(key, thread.cast()))
                .inspect_err(|_| drop(Box::from_raw(thread)))?;
            CURRENT.set(thread);
            Ok(&*thread)
        }
    }

    #[inline]
    pub(super) fn innermost<'a>(&self) -> Option<&'a Call<'a>> {
        // SAFETY: a call is unlinked before it ends, and whoever asks runs inside it.
        unsafe { self.innermost.get().cast::<Call<'a>>().as_ref() }
    }

    pub(super) fn timer(&self) -> Result<Timer, PlatformError> {
        if let Some(timer) = self.timer.get().filter(|timer| timer.is_of_this_process()) {
            return Ok(timer);
        }
        install::tick_handler();
        Timer::for_this_thread().inspect(|&timer| self.timer.set(Some(timer)))
    }

    pub(super) fn skipped_stack(&self) -> Range<u64> {
        let (low, high) = self.skipped.get();
        low..high
    }

    pub(super) fn last_trap(&self) -> Trap {
        let Caught { kind, pc, backtrace } =
            self.caught.take().expect("the handler has left a record");
        let (callers, skipped_host_frames) =
            (backtrace.callers().into(), backtrace.has_host_frames);
        Trap { kind, pc: Some(pc), callers, skipped_host_frames }
    }

    /// Runs `work` on our signal stack. A handler may have been started on the program's, and the
    /// one that Rust gives its threads has only a few kilobytes to spare.
    pub(super) fn on_signal_stack<F: FnMut()>(&self, mut work: F) {
        unsafe extern "C" fn run<F: FnMut()>(work: *mut c_void) {
            // SAFETY: it is the closure below.
            unsafe { (*work.cast::<F>())() }
        }
        let bounds = self.signal_stack.bounds();
        // A signal that came meanwhile would start at the top of the stack that we have left. Our
        // handler has them blocked already, but not when another one has called it.
        let before = Mask::block_all();
        // SAFETY: this thread is not on that stack, so nothing is using it.
        unsafe {
            if bounds.contains(&cpu::stack_pointer()) {
                work();
            } else {
                cpu::call_on_stack((&raw mut work).cast(), run::<F>, bounds.end);
            }
        }
        before.install();
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.timer.get().into_iter().for_each(Timer::delete);
    }
}

fn key() -> Result<libc::pthread_key_t, PlatformError> {
    unsafe extern "C" fn free(thread: *mut c_void) {
        CURRENT.set(ptr::null());
        // SAFETY: it is the box that `prepare` gave the key, whose value is now null.
        drop(unsafe { Box::from_raw(thread.cast::<Thread>()) });
    }
    locked(&install::LOCK, |()| {
        let mut key = 0;
        if KEY.get().is_none() {
            // SAFETY: the destructor suits the values that the key gets.
            check("pthread_key_create", unsafe {
                libc::pthread_key_create(&raw mut key, Some(free))
            })?;
        }
        Ok(*KEY.get_or_init(|| key))
    })
}

fn check(call: &'static str, code: i32) -> Result<(), PlatformError> {
    if code == 0 { Ok(()) } else { Err(refused(call)(Errno::from_raw_os_error(code))) }
}

fn stack_bounds() -> Range<u64> {
    // SAFETY: the attributes are initialised before they are read.
    unsafe {
        let (mut attributes, mut lowest, mut len) = (mem::zeroed(), ptr::null_mut(), 0);
        if libc::pthread_getattr_np(libc::pthread_self(), &raw mut attributes) == 0 {
            libc::pthread_attr_getstack(&raw const attributes, &raw mut lowest, &raw mut len);
            libc::pthread_attr_destroy(&raw mut attributes);
        }
        let lowest = Addr::from_ptr(lowest).get();
        lowest..lowest + len as u64
    }
}

/// A guard and a stack. It is the thread's alternate signal stack, unless that has one already.
struct SignalStack(*mut c_void);

impl SignalStack {
    fn new() -> Result<Self, PlatformError> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::STACK;
        let writable = MprotectFlags::READ | MprotectFlags::WRITE;
        // SAFETY: the pages are new, and stay until they are uninstalled.
        unsafe {
            let len = GUARD_LEN + SIGNAL_STACK_LEN;
            let mapping = mmap_anonymous(ptr::null_mut(), len, ProtFlags::empty(), flags);
            let stack = Self(mapping.map_err(refused("mmap"))?);
            mprotect(stack.lowest(), SIGNAL_STACK_LEN, writable).map_err(refused("mprotect"))?;
            if installed_stack().is_none() && !stack.sigaltstack(0) {
                return Err(refused("sigaltstack")(last_errno()));
            }
            Ok(stack)
        }
    }

    fn lowest(&self) -> *mut c_void {
        self.0.wrapping_byte_add(GUARD_LEN)
    }

    fn bounds(&self) -> Range<u64> {
        let lowest = Addr::from_ptr(self.lowest()).get();
        lowest..lowest + SIGNAL_STACK_LEN as u64
    }

    fn sigaltstack(&self, ss_flags: i32) -> bool {
        let stack = libc::stack_t { ss_sp: self.lowest(), ss_flags, ss_size: SIGNAL_STACK_LEN };
        // SAFETY: the pages are uninstalled before they are unmapped.
        unsafe { libc::sigaltstack(&raw const stack, ptr::null_mut()) == 0 }
    }
}

impl Drop for SignalStack {
    fn drop(&mut self) {
        // The kernel refuses while a handler runs on the pages, and they then stay.
        if installed_stack() != Some(self.lowest()) || self.sigaltstack(libc::SS_DISABLE) {
            // SAFETY: nothing uses them any more.
            let _ = unsafe { munmap(self.0, GUARD_LEN + SIGNAL_STACK_LEN) };
        }
    }
}

/// The lowest address of this thread's alternate signal stack.
fn installed_stack() -> Option<*mut c_void> {
    let mut stack =
        libc::stack_t { ss_sp: ptr::null_mut(), ss_flags: libc::SS_DISABLE, ss_size: 0 };
    // SAFETY: this only fills the struct.
    unsafe { libc::sigaltstack(ptr::null(), &raw mut stack) };
    (stack.ss_flags & libc::SS_DISABLE == 0).then_some(stack.ss_sp)
}
