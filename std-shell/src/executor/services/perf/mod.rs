//! The records that `llvm-jitlink --perf-support` sends for the jitdump.

use std::collections::HashMap;
use std::io;

use jitport_core::connection::sps::{self, Seq};
use jitport_core::platform::{Access, Addr, Pages, RawResult, Span};

use super::status_wrapper;
use crate::Os;
use crate::tools::bytes_of;
use crate::tools::jitdump::{self, Dump, Line};

/// LLVM's records each begin with a kind and a size, which are worked out again here.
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

/// # Safety
///
/// `args` has `len` bytes.
unsafe fn with_dump(
    args: *const u8,
    len: usize,
    change: impl FnOnce(&mut Option<Dump>, &[u8]) -> io::Result<()>,
) -> RawResult {
    let body = |args: &[u8]| {
        jitdump::with(|dump| change(dump, args))
            .map_err(|error| format!("cannot write the jitdump: {error}"))
    };
    // SAFETY: the caller's promise.
    unsafe { status_wrapper(args, len, body) }
}

/// From nothing to an `Error`.
pub(super) unsafe extern "C" fn start(args: *const u8, len: usize) -> RawResult {
    let create = |dump: &mut Option<Dump>, _: &[u8]| jitdump::started(dump).map(drop);
    // SAFETY: a wrapper function's caller passes `len` bytes.
    unsafe { with_dump(args, len, create) }
}

/// From a batch of records to an `Error`.
pub(super) unsafe extern "C" fn record(args: *const u8, len: usize) -> RawResult {
    let write = |dump: &mut Option<Dump>, args: &[u8]| {
        write_batch(dump.as_mut().ok_or_else(|| io::Error::other("it has not been started"))?, args)
    };
    // SAFETY: a wrapper function's caller passes `len` bytes.
    unsafe { with_dump(args, len, write) }
}

/// From nothing to an `Error`.
pub(super) unsafe extern "C" fn end(args: *const u8, len: usize) -> RawResult {
    let close = |dump: &mut Option<Dump>, _: &[u8]| dump.take().map_or(Ok(()), Dump::close);
    // SAFETY: a wrapper function's caller passes `len` bytes.
    unsafe { with_dump(args, len, close) }
}

#[cfg(test)]
mod tests;
