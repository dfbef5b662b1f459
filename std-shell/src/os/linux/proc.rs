//! Reading `/proc`.
//!
//! Nothing here allocates: memory may have run out, or a debugger may have stopped us in `malloc`.

use std::ffi::CStr;

use jitport_core::platform::{Addr, Span};
use rustix::fs::{Mode, OFlags, open, stat};
use rustix::io::read;

/// Visits the first 64 bytes of each line.
pub(super) fn each_line(path: &CStr, mut visit: impl FnMut(&[u8])) -> Option<()> {
    let file = open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let (mut buffer, mut line, mut len) = ([0; 4096], [0; 64], 0);
    while let count @ 1.. = read(&file, &mut buffer).ok()? {
        for &byte in &buffer[..count] {
            if byte == b'\n' {
                visit(&line[..len]);
                len = 0;
            } else if len < line.len() {
                line[len] = byte;
                len += 1;
            }
        }
    }
    Some(())
}

/// Visits this process's mappings from the lowest, each with its permissions, such as `r-xs`.
pub(in crate::os) fn each_mapping(mut visit: impl FnMut(Span, &[u8])) -> Option<()> {
    each_line(c"/proc/self/maps", |line| {
        if let Some((span, permissions)) = parse_mapping(line) {
            visit(span, permissions);
        }
    })
}

fn parse_mapping(line: &[u8]) -> Option<(Span, &[u8])> {
    let mut fields = line.split(|&byte| byte == b' ');
    let (start, end) = str::from_utf8(fields.next()?).ok()?.split_once('-')?;
    let addr = |hex| u64::from_str_radix(hex, 16).ok().map(Addr::new);
    Span::between(addr(start)?, addr(end)?).zip(fields.next())
}

/// The most mappings that a process may have.
pub(super) fn max_map_count() -> Option<usize> {
    let mut limit = None;
    each_line(c"/proc/sys/vm/max_map_count", |line| {
        limit = str::from_utf8(line).ok().and_then(|text| text.parse().ok());
    })?;
    limit
}

/// How many threads this process has. The folder has two links, and one more for each.
pub(super) fn thread_count() -> Option<usize> {
    (stat(c"/proc/self/task").ok()?.st_nlink as usize).checked_sub(2)
}
