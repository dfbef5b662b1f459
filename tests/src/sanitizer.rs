//! Tests that are built with a sanitizer, as are the programs of jitport's that they start.
//!
//! `JITPORT_SANITIZER` then holds `address` or `thread`. `.ci/extended` sets it, with the flags.

use std::{env, process::Command};

use crate::tools::Missing;

/// Whether this test runs under a sanitizer.
pub fn is_in_use() -> bool {
    name().is_some()
}

/// Has the test ignored under either sanitizer, because it `needs` what they take away.
pub fn rule_out(needs: &str) -> Result<(), Missing> {
    rule_out_address(needs).and(rule_out_thread(needs))
}

/// [`rule_out`], for AddressSanitizer only.
pub fn rule_out_address(needs: &str) -> Result<(), Missing> {
    rule_out_under("address", needs)
}

/// [`rule_out`], for ThreadSanitizer only.
pub fn rule_out_thread(needs: &str) -> Result<(), Missing> {
    rule_out_under("thread", needs)
}

/// Empties the environment of `command`, but for what tells a sanitizer where to report.
pub fn clear_environment(command: &mut Command) -> &mut Command {
    let is_kept = |name: &str| matches!(name, "ASAN_OPTIONS" | "TSAN_OPTIONS");
    command.env_clear().envs(env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_kept)))
}

fn rule_out_under(sanitizer: &str, needs: &str) -> Result<(), Missing> {
    match name().is_some_and(|name| name == sanitizer) {
        true => Err(Missing::from_host(format!("sanitized, and needs {needs}"))),
        false => Ok(()),
    }
}

fn name() -> Option<String> {
    env::var("JITPORT_SANITIZER").ok()
}
