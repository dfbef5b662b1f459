//! A program that defines gdb's two names itself, as one that links LLVM statically does.

#![cfg(target_os = "linux")]
#![allow(unsafe_code, reason = "defines symbols by name")]

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use jitport::Span;
use jitport::tools::{Listing, Observer, Tools};

#[unsafe(export_name = "__jit_debug_descriptor")]
static THEIR_LIST: [AtomicU64; 3] = [AtomicU64::new(1), AtomicU64::new(0), AtomicU64::new(0)];

#[unsafe(export_name = "__jit_debug_register_code")]
extern "C" fn their_breakpoint() {
    THEIR_LIST[0].fetch_add(1, Relaxed);
}

#[test]
fn it_links_and_the_other_list_is_left_alone() {
    their_breakpoint();
    let listing = Listing::new("f", Span::of(b"code"), &[]);
    // SAFETY: the bytes are readable for good.
    let _registration = unsafe { Tools::new().gdb(true).register(&listing) }.unwrap();
    assert_eq!(THEIR_LIST.each_ref().map(|word| word.load(Relaxed)), [2, 0, 0]);
}
