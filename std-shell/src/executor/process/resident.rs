//! How much of this process is resident.

use std::fs::{self, File};
use std::io;
use std::sync::OnceLock;

use jitport_core::platform::Pages;

use crate::Os;
use crate::os::Descriptor;

const PATH: &str = "/proc/self/statm";

/// Kept open, since the code that is to be limited may use up every descriptor.
static COUNTS: OnceLock<Descriptor> = OnceLock::new();

/// Opens the kernel's counts. [`bytes`] returns zero until this has succeeded.
pub(super) fn open() -> io::Result<()> {
    if COUNTS.get().is_none() {
        let _ = COUNTS.set(Descriptor::new(File::open(PATH)?)?);
    }
    Ok(())
}

pub(super) fn bytes() -> u64 {
    let mut counts = [0; 64];
    let pages = match COUNTS.get().map(Descriptor::get) {
        None => None,
        Some(Ok(file)) => {
            let len = rustix::io::pread(file, &mut counts, 0).unwrap_or(0);
            pages_in(&counts[..len])
        }
        // The program has closed the file, which must not lift the memory limit.
        Some(Err(_)) => Descriptor::with_own_table(|| pages_in(&fs::read(PATH).ok()?)),
    };
    pages.unwrap_or(0) * Os.page_size() as u64
}

fn pages_in(counts: &[u8]) -> Option<u64> {
    str::from_utf8(counts).ok()?.split(' ').nth(1)?.parse().ok()
}
