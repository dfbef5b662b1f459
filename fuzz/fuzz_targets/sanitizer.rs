//! Any packet from a device's sanitizer decodes, and shows as one line.

#![no_main]

use jitport_core::ports::mailbox::sanitizer::Finding;
use libfuzzer_sys::fuzz_target;

fuzz_target!(|packet: [u64; 8]| {
    for opcode in [Finding::UNDEFINED_BEHAVIOR, Finding::DATA_RACE] {
        let line = Finding::decode(opcode, &packet).unwrap().to_string();
        assert!(!line.is_empty() && !line.contains(char::is_control), "{line:?}");
    }
});
