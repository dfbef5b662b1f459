//! Other JITs' allocators, on the heap.

mod emitters;
mod lljit;
mod llvm;
mod migration;
mod rtdyld;

use std::process::ExitCode;

use jitport_tests::c_library::Library;
use jitport_tests::{binaries, harness};

fn main() -> ExitCode {
    binaries::build();
    Library::Plain.prefix();
    harness::run([emitters::tests(), lljit::tests(), rtdyld::tests(), migration::tests()])
}
