//! Any other CPU. A thread's first call is refused there, so nothing below is ever reached.

#![allow(clippy::missing_safety_doc, reason = "they are never called")]

use std::ffi::{c_int, c_void};

pub(super) use super::install::on_signal;
use super::walk::{Frame, Stack};

pub(super) const IS_SUPPORTED: bool = false;
pub(super) const DWARF_FP: u16 = 0;
pub(super) const DWARF_SP: u16 = 1;
pub(super) const RED_ZONE: u64 = 0;
pub(super) const LARGEST_PAGE: u64 = 0;
pub(super) const ADDRESS_BITS: u64 = u64::MAX;

pub(super) unsafe fn call<F>(_: *mut c_void, _: F, _: *mut u64) -> bool {
    unreachable!()
}

pub(super) unsafe fn call_on_stack<F>(_: *mut c_void, _: F, _: u64) {
    unreachable!()
}

pub(super) fn stack_pointer() -> u64 {
    unreachable!()
}

pub(super) fn redirect_target() -> u64 {
    unreachable!()
}

pub(super) fn advance_by_breakpoint(_: c_int) -> Option<u64> {
    unreachable!()
}

pub(super) struct Context;

impl Context {
    pub(super) fn frame(&self) -> Frame {
        unreachable!()
    }

    pub(super) fn link_register(&mut self) -> Option<*mut u64> {
        unreachable!()
    }

    pub(super) unsafe fn frameless_caller(&self, _: &Stack) -> Option<Frame> {
        unreachable!()
    }

    pub(super) fn resume_in_call(&mut self, _: u64) {
        unreachable!()
    }
}
