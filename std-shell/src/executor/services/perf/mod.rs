//! The records that `llvm-jitlink --perf-support` sends for the jitdump.

use std::collections::HashMap;
use std::io;

use jitport_core::connection::sps::{self, Seq};
use jitport_core::platform::{Access, Addr, Pages, Span};

use crate::Os;
use crate::tools::bytes_of;
use crate::tools::jitdump::{self, Dump, Line};

/// LLVM's records each begin with a kind and a size, which are ignored and computed again here.
type Prefix = (u32, u32);
/// Process, thread, mapped address, address, size, index, name.
type Load<'a> = (Prefix, u32, u32, Addr, Addr, u64, u64, &'a [u8]);
/// The function's address, and its lines.
type Lines<'a> = (Prefix, u64, Seq<'a, Line<'a>>);
/// Size in all, size of the header, mapped size, the header's address or bytes, frames' address.
type Unwind<'a> = (Prefix, u64, u64, u64, Addr, &'a [u8], Addr);

fn write_batch(dump: &mut Dump, args: &[u8]) -> io::Result<()> {
    let (loads, lines, unwind): (Seq<Load>, Seq<Lines>, Unwind) =
        sps::decode(args).map_err(io::Error::other)?;
    let ((_, has_unwind), size, header_size, _, header_at, header, frames_at) = unwind;
    if has_unwind != 0 {
        let header = if header_at.is_null() { header } else { memory(header_at, header_size)? };
        dump.unwind(memory(frames_at, size.saturating_sub(header_size))?, header)?;
    }
    let mut lines: HashMap<_, _> = lines.map(|(_, at, rows)| (at, rows)).collect();
    for (_, _, _, mapped_at, code_at, size, _, name) in loads {
        if let Some(rows) = lines.remove(&code_at.get()) {
            dump.lines(code_at, rows)?;
        }
        dump.load(name, mapped_at, code_at, memory(code_at, size)?)?;
    }
    Ok(())
}

fn memory<'a>(start: Addr, len: u64) -> io::Result<&'a [u8]> {
    match usize::try_from(len).ok().and_then(|len| Span::new(start, len)) {
        Some(span) if span.is_empty() => Ok(&[]),
        Some(span) if Os.permits(span, Access::READ) => {
            // SAFETY: it is readable, and the controller keeps it while it is being recorded.
            Ok(unsafe { bytes_of(span) })
        }
        _ => Err(io::Error::other(format!("cannot read {len} bytes at {start}"))),
    }
}

fn with_dump(change: impl FnOnce(&mut Option<Dump>) -> io::Result<()>) -> Result<(), String> {
    jitdump::with(change).map_err(|error| format!("cannot write the jitdump: {error}"))
}

pub(super) fn start(_: &[u8]) -> Result<(), String> {
    with_dump(|dump| jitdump::started(dump).map(drop))
}

pub(super) fn record(batch: &[u8]) -> Result<(), String> {
    let not_started = || io::Error::other("it has not been started");
    with_dump(|dump| write_batch(dump.as_mut().ok_or_else(not_started)?, batch))
}

pub(super) fn end(_: &[u8]) -> Result<(), String> {
    with_dump(|dump| dump.take().map_or(Ok(()), Dump::close))
}

#[cfg(test)]
mod tests;
