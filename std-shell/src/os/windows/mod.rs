//! Windows: `VirtualAlloc`, and a section that is mapped twice.

mod error;
mod memory;
mod pages;
mod threads;
mod views;

pub(super) use error::out_of_memory;
