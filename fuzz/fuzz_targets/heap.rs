//! Any sequence of operations, forks and platform failures on a code heap. No blocks may overlap
//! or change unasked, each must be found, no code may be reused before a barrier, and nothing may
//! leak.

#![no_main]

// The model names these as the core itself does.
use jitport_core::memory;
use libfuzzer_sys::fuzz_target;

mod platform {
    pub(crate) use jitport_core::internal::fake;
    pub(crate) use jitport_core::platform::*;
}

#[path = "../../core/src/memory/heap/tests/model.rs"]
mod model;

fuzz_target!(|script: &[u8]| model::run(script));
