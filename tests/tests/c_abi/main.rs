//! The C library as its users meet it: installed, and called from C.

mod areas;
mod checkers;
mod freestanding;
mod header;
mod listing;
mod manual;
mod packaging;

use std::path::PathBuf;
use std::process::ExitCode;

use jitport_tests::c_library::Library;
use jitport_tests::tools::Missing;
use jitport_tests::workshop::Workshop;
use jitport_tests::{binaries, harness};

fn main() -> ExitCode {
    binaries::build();
    for library in [Library::Plain, Library::Sanitized, Library::Freestanding] {
        library.prefix();
    }
    harness::run([
        header::tests(),
        listing::tests(),
        areas::tests(),
        checkers::tests(),
        freestanding::tests(),
        manual::tests(),
        packaging::tests(),
    ])
}

/// Compiles `programs/c/NAME.c` under AddressSanitizer.
fn sanitized(workshop: &Workshop, name: &str, library: Library) -> Result<PathBuf, Missing> {
    let own = ["-std=gnu2x", "-D_GNU_SOURCE", "-DLAYOUT=2", "-pthread", "-g", "-fsanitize=address"];
    let flags = own.map(String::from).into_iter().chain(library.flags()?);
    workshop.compile(format!("c/{name}.c"), "", flags)
}
