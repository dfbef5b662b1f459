//! What a signal means for the thread's innermost call.

use std::ffi::{c_int, c_void};

use super::call::Call;
use super::cpu::{self, Context};
use super::thread::{Caught, Thread};
use super::walk::{Backtrace, Frame, Stack};
use super::{TrapKind, host_frames, install, sanitizers, timer};
use crate::Addr;

/// How far below its stack a thread may touch when it overflows. The kernel keeps this much free
/// below a main thread's.
const GUARD_LEN: u64 = 1 << 20;

/// Does what jitport's signal handler does, and returns whether the signal was jitport's. If so,
/// the calling handler must return at once.
///
/// Only a handler that has replaced jitport's, and does not pass signals on to it, needs this.
///
/// # Safety
///
/// The arguments are those of a handler with `SA_SIGINFO` that is running on this thread.
pub unsafe fn handle_signal(signal: c_int, info: *mut c_void, context: *mut c_void) -> bool {
    // SAFETY: the caller's promise.
    let arguments =
        unsafe { info.cast::<libc::siginfo_t>().as_ref().zip(context.cast::<Context>().as_mut()) };
    let Some((info, context)) = arguments else { return false };
    let is_tick = timer::is_tick(signal, info);
    let running = Thread::in_handler().and_then(|thread| Some((thread, thread.innermost()?)));
    let Some((thread, call)) = running.filter(|(_, call)| call.stack_pointer.get() != 0) else {
        return is_tick;
    };
    if is_tick && sanitizers::has_thread_sanitizer() && !call.code.contains(context.frame().addr())
    {
        // This may have interrupted the sanitizer itself, which intercepts our calls to libc.
        return true;
    }
    let mut is_ours = is_tick;
    if is_tick || install::is_from_cpu(signal, info) {
        // SAFETY: each thread has its own.
        let (errno, saved) = unsafe { (libc::__errno_location(), *libc::__errno_location()) };
        let mut event = Event { thread, call, context };
        thread.on_signal_stack(|| match is_tick {
            true => event.on_tick(),
            false => is_ours = event.on_fault(signal, info),
        });
        // SAFETY: as above.
        unsafe { *errno = saved };
    }
    is_ours
}

/// A signal that has interrupted a call.
struct Event<'a> {
    thread: &'a Thread,
    call: &'a Call<'a>,
    context: &'a mut Context,
}

impl Event<'_> {
    fn on_tick(&mut self) {
        let Some(kind) = self.call.reason_to_stop() else { return };
        let frame = self.context.frame();
        if self.call.code.contains(frame.addr()) {
            self.end_call(kind, frame, true);
        } else if self.call.limits.redirects_returns {
            self.redirect_return(frame);
        }
    }

    /// Makes the host code that is running fault as it returns to compiled code. Without this, a
    /// loop that spends nearly all its time in host functions might never be found in compiled code.
    fn redirect_return(&mut self, frame: Frame) {
        let (stack, link) = (self.stack(frame), self.context.link_register());
        if let Ok(Some((caller, slot))) =
            host_frames::compiled_caller(self.call, &stack, frame, link)
            && caller.pc != cpu::redirect_target()
            && self.call.code.may_redirect(caller.addr())
        {
            // SAFETY: the unwind table says that this word of the stack or of the context holds the
            // return address. If it differs, it has been signed, and cannot be replaced.
            unsafe {
                if slot.read_volatile() == caller.pc {
                    self.call.redirected.set(Some(caller.addr()));
                    slot.write_volatile(cpu::redirect_target());
                }
            }
        }
    }

    /// Returns whether it was caught.
    fn on_fault(&mut self, signal: c_int, info: &libc::siginfo_t) -> bool {
        let mut frame = self.context.frame();
        if frame.pc == cpu::redirect_target()
            && let Some(return_address) = self.call.redirected.get()
            && let Some(kind) = self.call.reason_to_stop()
        {
            self.end_call(kind, Frame { pc: return_address.get(), ..frame }, false);
            return true;
        }
        if signal == libc::SIGTRAP {
            let Some(len) = cpu::advance_by_breakpoint(info.si_code) else { return false };
            frame.pc = frame.pc.wrapping_sub(len);
        }
        let has_address =
            matches!(signal, libc::SIGSEGV | libc::SIGBUS) && info.si_code != libc::SI_KERNEL;
        // SAFETY: such a signal has an address.
        let address = has_address.then(|| Addr::from_ptr(unsafe { info.si_addr() }));
        if address == Some(frame.addr())
            && let Some(call_site) = self.call_site(frame)
        {
            frame = call_site;
        }
        if !self.call.code.contains(frame.addr()) {
            return false;
        }
        let may_trap = self.call.code.may_trap(frame.addr());
        if signal == libc::SIGSEGV
            && address.is_some_and(|address| self.is_overflow(address.get(), frame, may_trap))
        {
            self.end_call(TrapKind::StackOverflow, frame, true);
        } else if may_trap {
            self.end_call(TrapKind::Fault { signal, address }, frame, false);
        } else {
            return false;
        }
        true
    }

    /// The compiled frame that has just called `callee`, whose first instruction could not be
    /// fetched. Its `pc` is the last byte of the call.
    fn call_site(&mut self, callee: Frame) -> Option<Frame> {
        let (return_address, sp) = match self.context.link_register() {
            // SAFETY: it is a word of the signal's context.
            Some(link) => (unsafe { link.read() } & cpu::ADDRESS_BITS, callee.sp),
            None => (self.stack(callee).load(callee.sp)?, callee.sp + 8),
        };
        let site = Frame { pc: return_address.wrapping_sub(1), sp, ..callee };
        self.call.code.contains(site.addr()).then_some(site)
    }

    fn is_overflow(&self, address: u64, frame: Frame, may_trap: bool) -> bool {
        // All of this is stack, unless the stack has run out. That needs no bounds, so it holds for
        // a coroutine's stack too.
        let in_use = frame.sp.saturating_sub(cpu::RED_ZONE)..self.call.stack_pointer.get();
        let is_near = address.abs_diff(frame.sp) < GUARD_LEN;
        // A probe for a large frame may touch the guard long before the stack pointer gets there.
        // A wild access is the better guess where one is expected.
        let limit = self.thread.stack.start;
        let guard =
            limit.saturating_sub(if may_trap { cpu::LARGEST_PAGE } else { GUARD_LEN })..limit;
        in_use.contains(&address) && is_near || guard.contains(&address)
    }

    /// Records the trap, and makes the thread resume in `catch` when the handler returns.
    fn end_call(&mut self, kind: TrapKind, frame: Frame, may_be_in_prologue: bool) {
        let stack = self.stack(frame);
        // SAFETY: the instruction was about to run, or faulted on the stack, so it is mapped.
        let frameless =
            may_be_in_prologue.then(|| unsafe { self.context.frameless_caller(&stack) });
        let caller = frameless.flatten().or_else(|| self.caller_of(frame, &stack));
        let backtrace = Backtrace::new(self.call, &stack, caller);
        self.thread.skipped.set((stack.0.start, stack.0.end));
        self.thread.caught.set(Some(Caught { kind, pc: frame.addr(), backtrace }));
        self.context.resume_in_call(self.call.stack_pointer.get());
    }

    /// Once a function has a frame, the link register is either saved there, or left over from one
    /// of the function's own calls. Any other value is the return address of a leaf that has none.
    fn caller_of(&mut self, frame: Frame, stack: &Stack) -> Option<Frame> {
        let saved = stack.caller_of(frame);
        if let Some(link) = self.context.link_register()
            // SAFETY: it is a word of the signal's context.
            && let pc = unsafe { link.read() } & cpu::ADDRESS_BITS
            && pc != cpu::redirect_target()
            && saved.is_none_or(|saved| saved.pc != pc)
            && let Some(function) = self.call.code.function_at(frame.addr())
            && !function.contains(Addr::new(pc.wrapping_sub(1)))
        {
            return Some(Frame { pc, ..frame });
        }
        saved
    }

    /// The part of the stack that the call has used, and that is known to be readable.
    fn stack(&self, frame: Frame) -> Stack {
        let (lowest, top) = (frame.sp.saturating_sub(cpu::RED_ZONE), self.call.stack_pointer.get());
        Stack(match self.thread.stack.contains(&top) {
            true => lowest.max(self.thread.stack.start)..top,
            // A coroutine's stack has unknown bounds, so a pointer far below is on another one.
            false if top.wrapping_sub(frame.sp) < GUARD_LEN => frame.sp..top,
            false => top..top,
        })
    }
}
