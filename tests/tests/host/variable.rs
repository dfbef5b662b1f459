//! `JITPORT_HEAP_STRATEGY`.

use std::env;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;

use jitport::heap::{CodeHeap, HeapError, HeapOptions, Reason, Strategy};
use jitport_tests::harness::Outcome;
use jitport_tests::tools::Missing;
use jitport_tests::{cases, emulator, sanitizer};

cases![
    it_picks_the_strategy_unless_the_options_do,
    a_bad_value_is_an_error_that_names_it,
    a_privileged_program_ignores_it,
];

const VARIABLE: &str = "JITPORT_HEAP_STRATEGY";

fn heap_with(value: &[u8], options: HeapOptions) -> Result<(Strategy, Reason), HeapError> {
    // SAFETY: no other thread reads the environment.
    unsafe { env::set_var(VARIABLE, OsStr::from_bytes(value)) };
    CodeHeap::with_options(options).map(|heap| (heap.strategy(), heap.reason()))
}

fn it_picks_the_strategy_unless_the_options_do() -> Outcome {
    let any = HeapOptions::new();
    for value in ["flipped-pages", "FLIPPED_PAGES", "FlippedPages"].map(str::as_bytes) {
        assert_eq!(heap_with(value, any), Ok((Strategy::FlippedPages, Reason::Environment)));
    }
    assert_eq!(heap_with(b"two-views", any), Ok((Strategy::TwoViews, Reason::Environment)));
    assert_ne!(heap_with(b"", any).unwrap().1, Reason::Environment);
    let own = any.strategy(Strategy::TwoViews);
    assert_eq!(heap_with(b"flipped-pages", own), Ok((Strategy::TwoViews, Reason::Chosen)));
    Ok(())
}

fn a_bad_value_is_an_error_that_names_it() -> Outcome {
    for value in [&b"fastest"[..], b"two", b"two-views2", b"-", b"\xff"] {
        assert_eq!(heap_with(value, HeapOptions::new()), Err(HeapError::UnknownStrategy));
    }
    let refusal = heap_with(b"switched-pages", HeapOptions::new()).unwrap_err().to_string();
    assert!(refusal.starts_with("JITPORT_HEAP_STRATEGY names a strategy that"), "{refusal}");
    Ok(())
}

/// The kernel treats a program as setuid if it starts with different real and effective users.
fn a_privileged_program_ignores_it() -> Outcome {
    const NOBODY: u32 = 65_534;
    emulator::rule_out("the kernel to start this program")?;
    sanitizer::rule_out("a process that may be traced")?;
    // SAFETY: this process is the test's own, and nothing in it relies on its user.
    unsafe {
        if libc::geteuid() != 0 {
            return Err(Missing::from_host("changing the user needs root"));
        } else if libc::getuid() == 0 {
            assert_eq!(libc::setreuid(NOBODY, 0), 0);
            panic!("{}", emulator::this_program().args(env::args_os().skip(1)).exec());
        }
    }
    for value in [&b"flipped-pages"[..], b"fastest"] {
        assert_ne!(heap_with(value, HeapOptions::new()).unwrap().1, Reason::Environment);
    }
    Ok(())
}
