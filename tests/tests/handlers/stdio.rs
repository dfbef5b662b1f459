//! Seeded runs of calls on one file, beside the same calls of the C library on a twin.

#![allow(unsafe_code, reason = "the C library is the peer")]

use std::ffi::CString;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use fastrand::Rng;
use jitport::device::Paths;
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::tests;
use jitport_tests::workshop::Workshop;

use crate::formats::pick;
use crate::kernel::{CLEARERR, FCLOSE, FEOF, FERROR, FFLUSH, FSEEK, FTELL, Kernel, UNGETC};
use crate::rig::Rig;

pub(crate) fn tests() -> Vec<Trial> {
    tests![for ["r", "w", "a", "r+", "w+b", "ab+", "wx"] => files_behave_as_the_c_librarys_do]
}

#[derive(Clone, Debug)]
enum Step {
    Read(usize),
    ReadLine(i32),
    Unread(i32),
    Write(Vec<u8>),
    Seek(i64, i32),
    Tell,
    Clear,
    Flush,
}

/// What a step returned, what it read, and `feof` and `ferror` after it.
type Seen = (i64, Vec<u8>, [bool; 2]);

fn files_behave_as_the_c_librarys_do(mode: &str) -> Outcome {
    let workshop = Workshop::new();
    let rig = Rig::new(|libc| libc.allow(Paths::beneath(workshop.path()).unwrap()));
    let mut rng = Rng::with_seed(mode.bytes().map(u64::from).sum());
    for round in 0..12 {
        let (ours, theirs) = (format!("ours-{round}"), format!("theirs-{round}"));
        if round % 4 > 0 {
            let content = text(&mut rng, [100, 1000, 40_000][round % 3]);
            workshop.write(&ours, &content);
            workshop.write(&theirs, &content);
        }
        let handle = rig.fopen(&ours, mode);
        let Some(twin) = Twin::open(&workshop.path().join(&theirs), mode) else {
            assert_eq!(handle, 0);
            continue;
        };
        let mut history = Vec::new();
        while history.len() < 100 {
            for step in draw(&mut rng, mode, &twin) {
                history.push(step.clone());
                assert_eq!(take(&rig, handle, &step), twin.take(&step), "after {history:?}");
            }
        }
        assert_eq!(rig.ask(FCLOSE, &[handle]), 0);
        drop(twin);
        let [ours, theirs] = [ours, theirs].map(|name| fs::read(workshop.path().join(name)));
        assert_eq!(ours.unwrap(), theirs.unwrap());
    }
    rig.assert_quiet();
    Ok(())
}

fn text(rng: &mut Rng, most: usize) -> Vec<u8> {
    (0..rng.usize(..=most)).map(|_| if rng.u8(..30) == 0 { b'\n' } else { rng.u8(1..) }).collect()
}

/// Only what C defines: a seek or a flush parts reads from writes, and nothing is pushed back at offset 0.
fn draw(rng: &mut Rng, mode: &str, twin: &Twin) -> Vec<Step> {
    let is_readable = mode.starts_with('r') || mode.contains('+');
    match rng.u8(..12) {
        0..3 => vec![Step::Read(pick(rng, &[0, 1, 1, 56, 57, 300, 17_000]))],
        3..6 => vec![Step::ReadLine(pick(rng, &[1, 2, 10, 100, 1000]))],
        6 if is_readable && twin.take(&Step::Tell).0 > 0 => {
            let character = pick(rng, &[-1, 10, 65, 255, 0x141, -2]);
            let next = rng.choice([Step::Tell, Step::Read(2), Step::ReadLine(50)]).unwrap();
            // glibc 2.36 corrupts its heap if a byte is pushed back straight after a flush, and
            // loses its place if the byte is still there when a seek fails.
            vec![Step::Read(1), Step::Unread(character), next, Step::Seek(0, 1)]
        }
        6..8 => vec![Step::Seek(0, 1), Step::Write(text(rng, 150)), Step::Flush],
        8 | 9 => vec![Step::Seek(rng.i64(-150..150), pick(rng, &[0, 1, 2, 2, 7]))],
        10 => vec![Step::Tell],
        _ => vec![Step::Clear],
    }
}

fn take(kernel: &Kernel, handle: u64, step: &Step) -> Seen {
    let mut read = Vec::new();
    let result = match step {
        Step::Read(len) => {
            read = kernel.fread(handle, *len as u64);
            read.len() as i64
        }
        Step::ReadLine(capacity) => {
            kernel.fgets(handle, *capacity).map(|line| read = line).is_some().into()
        }
        Step::Unread(character) => kernel.ask(UNGETC, &[*character as u64, handle]),
        Step::Write(data) => kernel.fwrite(handle, data),
        Step::Seek(offset, whence) => kernel.ask(FSEEK, &[handle, *offset as u64, *whence as u64]),
        Step::Tell => kernel.ask(FTELL, &[handle]),
        Step::Clear => kernel.ask(CLEARERR, &[handle]),
        Step::Flush => kernel.ask(FFLUSH, &[handle]),
    };
    (result, read, [FEOF, FERROR].map(|flag| kernel.ask(flag, &[handle]) != 0))
}

/// An open `FILE`.
struct Twin(*mut libc::FILE);

impl Twin {
    fn open(path: &Path, mode: &str) -> Option<Self> {
        let [path, mode] = [path.as_os_str().as_bytes(), mode.as_bytes()].map(CString::new);
        // SAFETY: both are C strings.
        let file = unsafe { libc::fopen(path.unwrap().as_ptr(), mode.unwrap().as_ptr()) };
        (!file.is_null()).then(|| Self(file))
    }

    fn take(&self, step: &Step) -> Seen {
        let (file, mut buffer, mut len) = (self.0, vec![0xff_u8; 20_000], 0);
        let into = buffer.as_mut_ptr();
        // SAFETY: the file is open, and no step reads more than the buffer holds.
        unsafe {
            let result = match step {
                Step::Read(wanted) => {
                    len = libc::fread(into.cast(), 1, *wanted, file);
                    len as i64
                }
                Step::ReadLine(capacity) => {
                    let has_line = !libc::fgets(into.cast(), *capacity, file).is_null();
                    // A file with a hole has NULs, so the line's own is the last.
                    len =
                        if has_line { buffer.iter().rposition(|&it| it == 0).unwrap() } else { 0 };
                    has_line.into()
                }
                Step::Unread(character) => libc::ungetc(*character, file).into(),
                Step::Write(data) => libc::fwrite(data.as_ptr().cast(), 1, data.len(), file) as i64,
                Step::Seek(offset, whence) => libc::fseek(file, *offset, *whence).into(),
                Step::Tell => libc::ftell(file),
                Step::Clear => {
                    libc::clearerr(file);
                    0
                }
                Step::Flush => libc::fflush(file).into(),
            };
            buffer.truncate(len);
            (result, buffer, [libc::feof(file) != 0, libc::ferror(file) != 0])
        }
    }
}

impl Drop for Twin {
    fn drop(&mut self) {
        // SAFETY: the file is open, and is not used again.
        assert_eq!(unsafe { libc::fclose(self.0) }, 0);
    }
}
