//! Seeded mutations of a file, through all that reads one. A fuzz target would have to build
//! Cranelift with instrumentation.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::env::consts::ARCH;

use super::source::Source;
use super::{FileError, command, targets};

const BODY: &str = include_str!("../../../../samples/numbers.clif");

const PIECES: &str = "é|\u{feff}|\u{2028}|\0|\r|\n|\t| |;|\"|%|[|]|(|)|{|}|,|:|#|@|-|=|!=|0x|.|\
    v0|v4000000000|ss99999999|block1|u0:1|i128|f16x2|i8x64|NaN|v9 -> v0|\n; run\n|\n; print\n|\
    ; run: %|; RUN %gcd|\nset |\ntarget |\ntarget s390x\n|\nfunction %f() {}\n";

/// The line of each command.
fn read(bytes: &[u8]) -> Result<Vec<usize>, FileError> {
    let source = Source::new(bytes);
    source.header.reason_to_skip();
    let file = source.parse()?;
    targets::of(&source.header, &file.isa_spec)?;
    Ok(command::all(&source, &file)?.iter().map(|command| command.line).collect())
}

#[test]
fn a_damaged_file_is_refused_at_one_of_its_lines_or_loses_no_command() {
    let header = format!("test run\nset opt_level=speed\ntarget {ARCH}\ntarget pulley64\n");
    let (pieces, mut accepted) = (Vec::from_iter(PIECES.split('|')), 0);
    for seed in 0..3000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut bytes = [header.as_str(), BODY].concat().into_bytes();
        for _ in 0..random.u8(1..4) {
            // A third of the damage goes to the header, and a third to the last commands.
            let (len, from) = (bytes.len() - 9, random.usize(..bytes.len() - 9));
            let at =
                [random.usize(..len), from % header.len(), len - from % 160][random.usize(..3)];
            let piece = match random.u8(..4) {
                0 => vec![random.u8(..)],
                1 => bytes[from..][..random.usize(..9)].to_vec(),
                _ => pieces[random.usize(..pieces.len())].into(),
            };
            bytes.splice(at..at + random.usize(..4), piece);
        }
        let text = String::from_utf8_lossy(&bytes).replace("\r\n", "\n");
        let lines = Vec::from_iter(text.split(['\n', '\r']));
        match read(&bytes) {
            Ok(found) => {
                let is_command = |it: &str| it.starts_with("; run:") || it.starts_with("; print:");
                let mut commands = (1..).zip(lines).filter(|(_, text)| is_command(text));
                assert!(commands.all(|(line, _)| found.contains(&line)), "seed {seed}");
                accepted += 1;
            }
            Err(FileError { line: Some(line), .. }) => {
                assert!((1..=lines.len()).contains(&line), "seed {seed}");
            }
            Err(FileError { line: None, message }) => {
                assert_eq!(message, "it has no function", "seed {seed}");
            }
        }
    }
    assert!(accepted > 150, "only {accepted} got as far as their commands");
}

/// Counts each thread's allocations, which stand in for its time.
struct Counting;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[allow(unsafe_code, reason = "an allocator")]
// SAFETY: each call goes to the system's allocator, with the caller's promises.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}

#[test]
fn twice_the_functions_and_commands_take_twice_the_allocations() {
    let [few, many] = [300, 600].map(|count| {
        let function = |n| format!("function %f{n}() {{\nblock0:\nreturn\n}}\n; print: %f{n}()\n");
        let (text, before) = (String::from_iter((0..count).map(function)), ALLOCATIONS.get());
        assert_eq!(read(text.as_bytes()).ok().map(|lines| lines.len()), Some(count));
        ALLOCATIONS.get() - before
    });
    assert!(many < few * 21 / 10, "{few} and {many}");
}
