//! Stands in for the recovery of cells, which needs x86-64 and glibc.

use std::ffi::c_void;
use std::io;
use std::time::Duration;

use jitport_core::memory::slab::{ActionPair, Segment};
use jitport_core::platform::{Addr, Span};

use crate::Cause;

pub(super) fn enable(_: Option<Duration>) -> io::Result<()> {
    Err(io::Error::other("--recover needs x86-64 and glibc"))
}

pub(super) fn interposer(_: &[u8]) -> Option<Addr> {
    None
}

#[allow(unsafe_code, reason = "has the real function's type")]
pub(super) unsafe fn on_fault(_: Cause, _: *mut c_void) -> bool {
    false
}

pub(super) fn note_call() -> Option<Box<()>> {
    None
}

pub(super) fn adopt_initializers(_: &[Segment<'_>], _: &[ActionPair<'_>]) {}

pub(super) fn forget(_: Span) {}

pub(super) fn adopted() -> u64 {
    0
}

pub(super) fn note_link(_: u64, _: bool) {}

pub(super) fn note_missing_symbol() {}
