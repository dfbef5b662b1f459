//! Any packet from a device's sanitizer decodes, and shows as one line.

#![no_main]

use jitport_core::internal::mailbox::sanitizer::{DATA_RACE, UNDEFINED_BEHAVIOR, decode};
use libfuzzer_sys::fuzz_target;

fuzz_target!(|packet: [u64; 8]| {
    for opcode in [UNDEFINED_BEHAVIOR, DATA_RACE] {
        let line = decode(opcode, &packet).unwrap().to_string();
        assert!(!line.is_empty() && !line.contains(char::is_control), "{line:?}");
    }
});
