//! Making a call that a trap or a stop can end.

use std::cell::Cell;
use std::ffi::c_void;
use std::hint::cold_path;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::compiler_fence;
use std::{iter, ptr};

use super::limits::Enforcement;
use super::thread::Thread;
use super::{Code, Limits, Trap, TrapKind, cpu, sanitizers};
use crate::Addr;

/// Runs `body`, and returns its value, or the trap that ended it in `code`. Calls nest, and a trap
/// ends the innermost. A panic passes through.
///
/// # Safety
///
/// A trap skips every frame from the compiled code up to and including `body`, as `longjmp` would.
/// Their destructors do not run, so what they own leaks and what they have locked stays locked.
/// None of them may rely on a destructor for soundness, as scoped threads and pinned values do.
///
/// The exception is a guard from [`Runtime::enter`](crate::runtime::Runtime::enter): those that
/// were taken inside `body` are released. So none may be stored where it outlives a trap.
///
/// `body` must not be left by `longjmp`, nor suspended by a switch to another stack.
#[inline]
pub unsafe fn catch<R>(code: &impl Code, body: impl FnOnce() -> R) -> Result<R, Trap> {
    // SAFETY: the caller's promise.
    unsafe { catch_with(code, Limits::new(), body, |trap| trap) }
}

/// Like [`catch`], with `limits`. `read` makes the error, and runs before the guards that `body`
/// took are released, so the functions on the stack have not been freed.
///
/// # Safety
///
/// As for [`catch`]. With limits, the compiled code may be abandoned at any instruction.
#[inline]
pub unsafe fn catch_with<R, E>(
    code: &impl Code,
    limits: Limits,
    body: impl FnOnce() -> R,
    read: impl FnOnce(Trap) -> E,
) -> Result<R, E> {
    let thread = match Thread::current() {
        Ok(thread) => thread,
        Err(error) => return Err(read(Trap::before_start(TrapKind::Refused(error)))),
    };
    let call = Call {
        stack_pointer: Cell::new(0),
        outer: thread.innermost(),
        code,
        limits: &limits,
        redirected: Cell::new(None),
    };
    let mut enforcement = None;
    if limits.are_set() {
        cold_path();
        match Enforcement::begin(thread, &call) {
            Ok(begun) => enforcement = Some(begun),
            Err(kind) => return Err(read(Trap::before_start(kind))),
        }
    }
    #[cfg(feature = "runtime")]
    let guards = crate::runtime::GuardCounts::now();
    let shadow_depth = sanitizers::shadow_stack_depth();
    let mut job = Job { body: ManuallyDrop::new(body), value: MaybeUninit::uninit() };

    let linked = Linked::new(thread, &call);
    // SAFETY: the function is the one for this job, and the caller allows the skipping.
    let has_trapped =
        unsafe { cpu::call((&raw mut job).cast(), job.function(), call.stack_pointer.as_ptr()) };
    drop(linked);
    if !has_trapped {
        // SAFETY: the body returned, so the value was written.
        return Ok(unsafe { job.value.assume_init() });
    }

    cold_path();
    sanitizers::forget_frames(thread.skipped_stack(), shadow_depth);
    drop(enforcement);
    // SAFETY: the frames that had the newer guards are gone. This acts after `read`, even if that
    // panics.
    #[cfg(feature = "runtime")]
    let _release = unsafe { guards.release_newer_on_drop() };
    Err(read(thread.last_trap()))
}

/// Whether a stop or a deadline is waiting to end a call on this thread. A host function that
/// waits, or works for long, can ask this and return early.
///
/// With [`Limits::redirect_returns`], the call then ends as soon as that function returns.
pub fn should_stop() -> bool {
    let Some(thread) = Thread::if_prepared() else { return false };
    let Some(call) = thread.innermost().filter(|call| call.reason_to_stop().is_some()) else {
        return false;
    };
    if call.limits.redirects_returns
        && let Ok(timer) = thread.timer()
    {
        timer.tick_now();
    }
    true
}

/// What the signal handler knows of a call. It lies in the frame of [`catch_with`].
pub(super) struct Call<'a> {
    /// Where [`cpu::call`] saved the registers. It is zero until then.
    pub(super) stack_pointer: Cell<u64>,
    pub(super) outer: Option<&'a Call<'a>>,
    pub(super) code: &'a dyn Code,
    pub(super) limits: &'a Limits,
    /// The return address that a stop has replaced with [`cpu::redirect_target`].
    pub(super) redirected: Cell<Option<Addr>>,
}

impl Call<'_> {
    /// The limits of this call, and of those that it is nested in.
    pub(super) fn all_limits(&self) -> impl Iterator<Item = &Limits> {
        iter::successors(Some(self), |call| call.outer).map(|call| call.limits)
    }

    pub(super) fn reason_to_stop(&self) -> Option<TrapKind> {
        self.all_limits().find_map(Limits::reason_to_stop)
    }
}

/// Makes a call the thread's innermost until it is dropped.
struct Linked<'a>(&'a Thread, Option<&'a Call<'a>>);

impl<'a> Linked<'a> {
    #[inline]
    fn new(thread: &'a Thread, call: &'a Call<'a>) -> Self {
        // The fences keep the handler from seeing a call that is half written or has ended.
        compiler_fence(SeqCst);
        thread.innermost.set(ptr::from_ref(call).cast());
        Self(thread, call.outer)
    }
}

impl Drop for Linked<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.innermost.set(self.1.map_or(ptr::null(), |outer| ptr::from_ref(outer).cast()));
        compiler_fence(SeqCst);
    }
}

/// A closure and its result, in the form that assembly code can call.
struct Job<F, R> {
    body: ManuallyDrop<F>,
    value: MaybeUninit<R>,
}

impl<F: FnOnce() -> R, R> Job<F, R> {
    #[inline]
    fn function(&self) -> unsafe extern "C-unwind" fn(*mut c_void) {
        Self::run
    }

    /// # Safety
    ///
    /// `job` is a `Self` that has not run.
    unsafe extern "C-unwind" fn run(job: *mut c_void) {
        // SAFETY: the caller's promise.
        let (value, body) = unsafe {
            let Self { body, value } = &mut *job.cast::<Self>();
            (value, ManuallyDrop::take(body))
        };
        value.write(body());
    }
}
