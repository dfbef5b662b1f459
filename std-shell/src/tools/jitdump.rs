//! perf's jitdump file.
//!
//! `perf record -k 1` notices the file because it is mapped executable, and `perf inject --jit`
//! turns its records into symbols. Each record has a time, so a function that takes another's
//! place needs nothing undone.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::{env, io, process, ptr};

use jitport_core::platform::{Addr, Pages, PlatformError};
use rustix::mm::{self, MapFlags, ProtFlags};

use super::append_file::{AppendFile, failed};
use super::elf::MACHINE;
use crate::Os;
use crate::clock::now_nanos;
use crate::fork_locks::locked;

const MAGIC: u32 = u32::from_be_bytes(*b"JiTD");
const VERSION: u32 = 1;
const FILE_HEADER_LEN: u32 = 40;
pub(crate) const RECORD_HEADER_LEN: usize = 16;

#[derive(Clone, Copy)]
enum Kind {
    Load = 0,
    Lines = 2,
    Close = 3,
    Unwind = 4,
}

/// An address, its line's number and discriminator, and the file.
pub(crate) type Line<'a> = (u64, u32, u32, &'a [u8]);

static DUMP: Mutex<Option<Dump>> = Mutex::new(None);

/// Lends this process's dump, if it has been started.
pub(crate) fn with<R>(change: impl FnOnce(&mut Option<Dump>) -> R) -> R {
    locked(&DUMP, |dump| {
        dump.take_if(|dump| dump.file.is_inherited());
        change(dump)
    })
}

/// Starts a dump, unless there is one that the program has not closed.
pub(crate) fn started(dump: &mut Option<Dump>) -> io::Result<&mut Dump> {
    dump.take_if(|dump| dump.file.descriptor().is_err());
    match dump {
        Some(dump) => Ok(dump),
        None => Ok(dump.insert(Dump::create()?)),
    }
}

pub(super) fn add(name: &str, at: Addr, code: &[u8]) -> Result<(), PlatformError> {
    with(|dump| started(dump)?.load(name.as_bytes(), at, at, code))
        .map_err(failed("writing the jitdump under .debug/jit in $JITDUMPDIR or the home folder"))
}

/// An open jitdump. perf applies line and unwind records to the load record that follows them.
pub(crate) struct Dump {
    file: AppendFile,
    functions: u64,
}

impl Dump {
    /// Creates the file where LLVM would: under `.debug/jit` in `$JITDUMPDIR` or the home folder.
    fn create() -> io::Result<Self> {
        let root = env::var_os("JITDUMPDIR").map(PathBuf::from).or_else(env::home_dir);
        let (pid, time) = (process::id(), now_nanos());
        let folder = root.unwrap_or_default().join(format!(".debug/jit/jitport-{pid}-{time}"));
        fs::create_dir_all(&folder)?;
        let path = folder.join(format!("jit-{pid}.dump"));
        // After a failure each later function tries again, and would leave another folder behind.
        Self::create_at(&path, time).inspect_err(|_| {
            let _ = (fs::remove_file(&path), fs::remove_dir(&folder));
        })
    }

    fn create_at(path: &Path, time: u64) -> io::Result<Self> {
        let file =
            File::options().read(true).append(true).create_new(true).mode(0o600).open(path)?;
        let mut dump = Self::writing_to(file)?;
        let header = [MAGIC, VERSION, FILE_HEADER_LEN, MACHINE.into(), 0, process::id()];
        dump.file.append(&Fields::default().u32s(&header).u64s(&[time, 0]).0)?;

        let (len, code) = (Os.page_size(), ProtFlags::READ | ProtFlags::EXEC);
        let file = dump.file.descriptor()?;
        // SAFETY: the kernel picks the address, and the mapping is never used. It stays, so that
        // a perf that attaches later sees it too.
        unsafe { mm::mmap(ptr::null_mut(), len, code, MapFlags::PRIVATE, file, 0)? };
        Ok(dump)
    }

    pub(crate) fn writing_to(file: File) -> io::Result<Self> {
        Ok(Self { file: AppendFile::new(file)?, functions: 0 })
    }

    pub(crate) fn unwind(&mut self, frames: &[u8], header: &[u8]) -> io::Result<()> {
        // perf expects the frames before the header, although its specification says otherwise. The
        // mapped size is zero, or perf would extend this function over the one that follows it.
        let sizes = [frames.len() + header.len(), header.len(), 0].map(|len| len as u64);
        let fields = Fields::default().u64s(&sizes).bytes(frames).bytes(header);
        self.record(Kind::Unwind, fields.aligned())
    }

    pub(crate) fn lines<'a>(
        &mut self,
        function: Addr,
        lines: impl ExactSizeIterator<Item = Line<'a>>,
    ) -> io::Result<()> {
        let head = Fields::default().u64s(&[function.get(), lines.len() as u64]);
        let row = |fields: Fields, (at, line, discriminator, file)| {
            fields.u64s(&[at]).u32s(&[line, discriminator]).text(file)
        };
        self.record(Kind::Lines, lines.fold(head, row))
    }

    pub(crate) fn load(
        &mut self,
        name: &[u8],
        mapped_at: Addr,
        at: Addr,
        code: &[u8],
    ) -> io::Result<()> {
        self.functions += 1;
        let ids = Fields::default().u32s(&[self.file.writer(); 2]);
        let fields = ids.u64s(&[mapped_at.get(), at.get(), code.len() as u64, self.functions]);
        self.record(Kind::Load, fields.text(name).bytes(code))
    }

    pub(crate) fn close(mut self) -> io::Result<()> {
        self.record(Kind::Close, Fields::default())
    }

    fn record(&mut self, kind: Kind, Fields(body): Fields) -> io::Result<()> {
        let len = u32::try_from(RECORD_HEADER_LEN + body.len()).map_err(io::Error::other)?;
        self.file.append(
            &Fields::default().u32s(&[kind as u32, len]).u64s(&[now_nanos()]).bytes(&body).0,
        )
    }
}

/// Fields one after another, in the host's byte order.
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

    /// Adds zeros up to a multiple of 8 bytes.
    fn aligned(mut self) -> Self {
        self.0.resize(self.0.len().next_multiple_of(8), 0);
        self
    }
}
