//! perf's jitdump file, for `llvm-jitlink --perf-support`.
//!
//! `perf record -k 1` notices the file because it is mapped executable, and `perf inject --jit`
//! turns its records into symbols.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Mutex;
use std::{env, process, ptr, slice};

use jitport_core::connection::sps::{self, Seq};
use jitport_core::platform::{Access, Addr, Pages, RawResult, Span};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::time::{ClockId, clock_gettime};

use super::status_wrapper;
use crate::Os;
use crate::dispatch::lock;
use crate::os::check_file_size;

const MAGIC: u32 = u32::from_be_bytes(*b"JiTD");
const VERSION: u32 = 1;
const FILE_HEADER_LEN: u32 = 40;
const RECORD_HEADER_LEN: usize = 16;

const ELF_MACHINE: u16 = cfg_select! {
    target_arch = "x86_64" => libc::EM_X86_64,
    target_arch = "aarch64" => libc::EM_AARCH64,
    _ => libc::EM_NONE,
};

#[derive(Clone, Copy)]
enum Kind {
    Load = 0,
    Lines = 2,
    Close = 3,
    Unwind = 4,
}

/// LLVM's records each begin with a kind and a size, which are worked out again here.
type Prefix = (u32, u32);
/// Process, thread, mapped address, address, size, index, name.
type Load<'a> = (Prefix, u32, u32, u64, Addr, u64, u64, &'a [u8]);
/// The function's address, and for each line its address, number, discriminator and file.
type Lines<'a> = (Prefix, u64, Seq<'a, (u64, u32, u32, &'a [u8])>);
/// Size in all, size of the header, mapped size, the header's address or bytes, frames' address.
type Unwind<'a> = (Prefix, u64, u64, u64, Addr, &'a [u8], Addr);

static DUMP: Mutex<Option<Dump>> = Mutex::new(None);

struct Dump {
    file: File,
    len: usize,
    functions: u64,
}

/// The fields of one record, in the host's byte order.
#[derive(Default)]
struct Fields(Vec<u8>);

impl Fields {
    fn u32s(mut self, values: &[u32]) -> Self {
        self.0.extend(values.iter().flat_map(|value| value.to_ne_bytes()));
        self
    }

    fn u64s(mut self, values: &[u64]) -> Self {
        self.0.extend(values.iter().flat_map(|value| value.to_ne_bytes()));
        self
    }

    fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }

    /// A zero inside would shift every field after it, so the text ends there.
    fn text(self, text: &[u8]) -> Self {
        self.bytes(text.split(|&byte| byte == 0).next().unwrap_or_default()).bytes(&[0])
    }
}

impl Dump {
    /// Creates the file where LLVM would: under `.debug/jit` in `$JITDUMPDIR` or the home folder.
    fn create() -> io::Result<Self> {
        let root = env::var_os("JITDUMPDIR").map(PathBuf::from).or_else(env::home_dir);
        let (pid, time) = (process::id(), now());
        let folder = root.unwrap_or_default().join(format!(".debug/jit/jitport-{pid}-{time}"));
        fs::create_dir_all(&folder)?;
        let path = folder.join(format!("jit-{pid}.dump"));
        let file =
            File::options().read(true).write(true).create_new(true).mode(0o600).open(path)?;
        let (len, code) = (Os.page_size(), ProtFlags::READ | ProtFlags::EXEC);
        // SAFETY: the kernel picks the address, and the mapping is never used. It stays, so that
        // a perf that attaches later sees it too.
        unsafe { mm::mmap(ptr::null_mut(), len, code, MapFlags::PRIVATE, &file, 0)? };

        let mut dump = Self { file, len: 0, functions: 0 };
        let header = [MAGIC, VERSION, FILE_HEADER_LEN, ELF_MACHINE.into(), 0, pid];
        dump.append(&Fields::default().u32s(&header).u64s(&[time, 0]))?;
        Ok(dump)
    }

    fn append(&mut self, Fields(bytes): &Fields) -> io::Result<()> {
        check_file_size(self.len + bytes.len()).map_err(io::Error::other)?;
        self.len += bytes.len();
        self.file.write_all(bytes)
    }

    fn record(&mut self, kind: Kind, Fields(body): Fields) -> io::Result<()> {
        let len = u32::try_from(RECORD_HEADER_LEN + body.len()).map_err(io::Error::other)?;
        self.append(&Fields::default().u32s(&[kind as u32, len]).u64s(&[now()]).bytes(&body))
    }

    /// perf applies lines and unwind data to the load that follows them.
    fn batch(&mut self, args: &[u8]) -> io::Result<()> {
        let (loads, lines, unwind): (Seq<Load>, Seq<Lines>, Unwind) =
            sps::decode(args).map_err(io::Error::other)?;
        let ((_, has_unwind), size, header_size, _, header_at, header, frames_at) = unwind;
        if has_unwind != 0 {
            let header = if header_at.is_null() { header } else { memory(header_at, header_size)? };
            let frames = memory(frames_at, size.saturating_sub(header_size))?;
            // perf reads the frames first, whatever its specification says. Were they said to be
            // mapped, it would take what follows the function for them, and hide the next one.
            let sizes = [frames.len() + header.len(), header.len(), 0].map(|len| len as u64);
            let fields = Fields::default().u64s(&sizes).bytes(frames).bytes(header);
            let padding = fields.0.len().next_multiple_of(8) - fields.0.len();
            self.record(Kind::Unwind, fields.bytes(&[0; 8][..padding]))?;
        }
        let mut lines: HashMap<_, _> = lines.map(|(_, at, rows)| (at, rows)).collect();
        for (_, _, _, mapped_at, code_at, size, _, name) in loads {
            if let Some(rows) = lines.remove(&code_at.get()) {
                let head = Fields::default().u64s(&[code_at.get(), rows.len() as u64]);
                let row = |fields: Fields, (at, line, discriminator, file)| {
                    fields.u64s(&[at]).u32s(&[line, discriminator]).text(file)
                };
                self.record(Kind::Lines, rows.fold(head, row))?;
            }
            self.functions += 1;
            let ids = Fields::default().u32s(&[process::id(), process::id()]);
            let fields = ids.u64s(&[mapped_at, code_at.get(), size, self.functions]).text(name);
            self.record(Kind::Load, fields.bytes(memory(code_at, size)?))?;
        }
        Ok(())
    }
}

pub(super) fn is_recording() -> bool {
    lock(&DUMP).is_some()
}

/// The clock that `perf record -k 1` uses, in nanoseconds.
fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

fn memory<'a>(start: Addr, len: u64) -> io::Result<&'a [u8]> {
    match usize::try_from(len).ok().and_then(|len| Span::new(start, len)) {
        Some(span) if span.is_empty() => Ok(&[]),
        Some(span) if Os.permits(span, Access::READ) => {
            // SAFETY: it is readable, and the controller keeps it while it is being recorded.
            Ok(unsafe { slice::from_raw_parts(start.as_ptr(), span.len()) })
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
        change(&mut lock(&DUMP), args).map_err(|error| format!("cannot write the jitdump: {error}"))
    };
    // SAFETY: the caller's promise.
    unsafe { status_wrapper(args, len, body) }
}

/// From nothing to an `Error`.
pub(super) unsafe extern "C" fn start(args: *const u8, len: usize) -> RawResult {
    let create = |dump: &mut Option<Dump>, _: &[u8]| {
        if dump.is_none() {
            *dump = Some(Dump::create()?);
        }
        Ok(())
    };
    // SAFETY: a wrapper function's caller passes `len` bytes.
    unsafe { with_dump(args, len, create) }
}

/// From a batch of records to an `Error`.
pub(super) unsafe extern "C" fn record(args: *const u8, len: usize) -> RawResult {
    let write = |dump: &mut Option<Dump>, args: &[u8]| {
        dump.as_mut().ok_or_else(|| io::Error::other("it has not been started"))?.batch(args)
    };
    // SAFETY: a wrapper function's caller passes `len` bytes.
    unsafe { with_dump(args, len, write) }
}

/// From nothing to an `Error`.
pub(super) unsafe extern "C" fn end(args: *const u8, len: usize) -> RawResult {
    let close = |dump: &mut Option<Dump>, _: &[u8]| {
        dump.take().map_or(Ok(()), |mut dump| dump.record(Kind::Close, Fields::default()))
    };
    // SAFETY: a wrapper function's caller passes `len` bytes.
    unsafe { with_dump(args, len, close) }
}

#[cfg(test)]
mod tests;
