//! A trampoline whose handler is a closure.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr;

use jitport::Addr;
use jitport::heap::{Block, CodeHeap};
use jitport::runtime::deopt::{self, Architecture, Registers};

pub(crate) const HOST: Architecture = Architecture::HOST.unwrap();

/// Null, or the address of a `&mut dyn FnMut(&mut Registers)`.
type Hook = Cell<*mut c_void>;

pub(crate) struct Trampoline<'heap> {
    code: Block<'heap>,
    hook: Box<Hook>,
}

unsafe extern "C" fn call_hook(hook: *mut c_void, registers: &mut Registers) {
    // SAFETY: the context is the hook, which is set while the trampoline can be called.
    let handle = unsafe { &mut *(*hook.cast::<Hook>()).get().cast::<&mut dyn FnMut(&mut _)>() };
    handle(registers);
}

impl<'heap> Trampoline<'heap> {
    pub(crate) fn new(heap: &'heap CodeHeap) -> Self {
        let hook = Box::<Hook>::default();
        let code = deopt::trampoline(call_hook, ptr::from_ref(&*hook).cast_mut().cast());
        Self { code: heap.publish(&code).unwrap(), hook }
    }

    pub(crate) fn addr(&self) -> Addr {
        self.code.addr()
    }

    /// Runs `work`, and `handler` whenever that reaches the trampoline.
    pub(crate) fn handling<R>(
        &self,
        mut handler: impl FnMut(&mut Registers),
        work: impl FnOnce() -> R,
    ) -> R {
        let mut handler: &mut dyn FnMut(&mut Registers) = &mut handler;
        self.hook.set((&raw mut handler).cast());
        let result = work();
        self.hook.set(ptr::null_mut());
        result
    }
}
