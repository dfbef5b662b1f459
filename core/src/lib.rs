//! The run-time half of a JIT compiler, without `std` or `alloc`.

#![no_std]
