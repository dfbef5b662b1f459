//! Listing the compiled frames of a call: by frame pointers, and by [`host_frames`] between them.

use std::ops::Range;

use super::call::Call;
use super::{MAX_CALLERS, cpu, host_frames};
use crate::Addr;

/// The registers that a walk needs.
#[derive(Clone, Copy)]
pub(super) struct Frame {
    pub(super) pc: u64,
    pub(super) sp: u64,
    pub(super) fp: u64,
}

impl Frame {
    pub(super) fn addr(self) -> Addr {
        Addr::new(self.pc)
    }

    /// Whether `pc`, which is a return address, belongs to compiled code.
    pub(super) fn is_compiled(self, call: &Call<'_>) -> bool {
        // A return address may lie just past its function.
        self.pc == cpu::redirect_target() || call.code.contains(Addr::new(self.pc.wrapping_sub(1)))
    }
}

/// Readable memory. Every load is checked, since code need not keep a frame pointer.
pub(super) struct Stack(pub(super) Range<u64>);

impl Stack {
    pub(super) fn slot(&self, addr: u64) -> Option<*mut u64> {
        (self.0.contains(&addr) && addr.is_multiple_of(8)).then(|| Addr::new(addr).as_ptr())
    }

    pub(super) fn load(&self, addr: u64) -> Option<u64> {
        // SAFETY: it is an aligned word of the stack.
        self.slot(addr).map(|slot| unsafe { slot.read_volatile() })
    }

    /// On both CPUs, a frame pointer points at the caller's, and the return address follows.
    pub(super) fn caller_of(&self, frame: Frame) -> Option<Frame> {
        let fp = self.load(frame.fp).filter(|_| frame.fp >= frame.sp)?;
        Some(Frame { pc: self.load(frame.fp + 8)? & cpu::ADDRESS_BITS, sp: frame.fp + 16, fp })
    }
}

#[derive(Clone, Copy)]
pub(super) struct Backtrace {
    callers: [Addr; MAX_CALLERS],
    len: usize,
    /// Whether there are host frames between compiled ones, if that is known.
    pub(super) has_host_frames: Option<bool>,
}

impl Backtrace {
    /// Walks from `next` up to `call`. Each step raises the stack pointer, so this ends.
    pub(super) fn new(call: &Call<'_>, stack: &Stack, mut next: Option<Frame>) -> Self {
        let mut this = Self { callers: [Addr::NULL; _], len: 0, has_host_frames: None };
        while let Some(frame) = next.filter(|_| !this.is_complete()) {
            if frame.is_compiled(call) {
                let is_redirected = frame.pc == cpu::redirect_target();
                this.push(call.redirected.get().filter(|_| is_redirected).unwrap_or(frame.addr()));
                next = stack.caller_of(frame);
            } else {
                let inside_call = Frame { pc: frame.pc.wrapping_sub(1), ..frame };
                let Ok(found) = host_frames::compiled_caller(call, stack, inside_call, None) else {
                    break;
                };
                next = found.map(|(caller, _)| caller);
                this.has_host_frames.get_or_insert(next.is_some());
            }
        }
        this
    }

    pub(super) fn callers(&self) -> &[Addr] {
        &self.callers[..self.len]
    }

    fn is_complete(&self) -> bool {
        self.len == MAX_CALLERS && self.has_host_frames.is_some()
    }

    fn push(&mut self, caller: Addr) {
        if let Some(free) = self.callers.get_mut(self.len) {
            *free = caller;
            self.len += 1;
        }
    }
}
