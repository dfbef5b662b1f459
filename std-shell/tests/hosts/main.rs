//! What every host has: the slab map, buffers, the code heap and the runtime, running real code.

#![cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#![allow(unsafe_code, reason = "runs the code that it publishes")]

mod buffers;
mod code;
#[cfg(all(windows, target_arch = "x86_64"))]
mod function_tables;
mod heap;
mod runtime;
mod slabs;
#[cfg(windows)]
mod windows;

use jitport::{Access, Addr, Os, Span};
use jitport_core::platform::Pages;

const MIB: usize = 1 << 20;

fn page() -> usize {
    Os.page_size()
}

/// Emulators are told which page size to have, and must not quietly keep another.
#[test]
fn the_page_size_is_the_one_expected() {
    match std::env::var("JITPORT_EXPECT_PAGE_SIZE") {
        Ok(expected) => assert_eq!(page().to_string(), expected),
        Err(_) => assert!(page().is_power_of_two() && page() >= 4096),
    }
}

#[test]
fn what_may_be_used_is_permitted_and_null_is_not() {
    let variable = [0u8; 100];
    assert!(Os.permits(Span::of(&variable), Access::READ_WRITE));
    assert!(Os.permits(Span::of(b"constant"), Access::READ));
    assert!(!Os.permits(Span::new(Addr::new(8), 8).unwrap(), Access::READ));
    assert!(Os.permits(Span::default(), Access::READ_WRITE));
}
