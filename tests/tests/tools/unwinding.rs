//! Panics and C++ exceptions through registered code.

use std::ffi::{CString, c_void};
use std::panic::{catch_unwind, resume_unwind};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{env, mem, thread};

use jitport::heap::CodeHeap;
use jitport::tools::{Listing, Observer, Tools};
use jitport::{Addr, Span};
use jitport_tests::emulator::rounds;
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::process::run;
use jitport_tests::tools::Missing;
use jitport_tests::workshop::Workshop;
use jitport_tests::{tests, tools};
use rustix::process::Signal;

use crate::code::{Caller, Known, caller, unwind_table};
use crate::{in_child, subject};

subjects![panics, throws, loads_an_unwinder_late, forks_while_others_register];

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = tests![
        a_panic_passes_only_registered_code,
        dropping_a_registration_removes_the_table,
        a_bad_table_is_refused_with_its_fault,
        a_forked_child_finds_no_lock_held,
    ];
    let ahead = ["libgcc", "libunwind", "libunwind-14"];
    let behind = ["libgcc,libunwind", "libgcc,libunwind-14"];
    tests.extend(tests![for ahead.into_iter().chain(behind) =>
        exceptions_pass_code_that_comes_and_goes]);
    tests.extend(tests![for ["libunwind", "libunwind-14"] =>
        an_unwinder_that_is_loaded_later_gets_the_earlier_tables]);
    tests
}

const UNWINDER: Tools = Tools::new().unwinder(true);

pub(crate) fn assert_a_panic_passes(function: Caller) {
    extern "C-unwind" fn fail() {
        resume_unwind(Box::new(42u8));
    }
    assert_eq!(catch_unwind(|| function(fail)).unwrap_err().downcast_ref(), Some(&42u8));
}

pub(crate) fn unwinder_knows(addr: Addr) -> bool {
    unsafe extern "C" {
        fn _Unwind_Find_FDE(pc: *const c_void, bases: *mut [usize; 3]) -> *const c_void;
    }
    // SAFETY: any address may be asked about.
    !unsafe { _Unwind_Find_FDE(addr.as_ptr(), &mut [0; 3]) }.is_null()
}

fn panics(is_registered: &str) {
    let tools = Tools::new().gdb(true).unwinder(is_registered == "yes");
    assert_a_panic_passes(Known::caller(&CodeHeap::new().unwrap(), tools, "f", 3).entry());
}

fn a_panic_passes_only_registered_code() -> Outcome {
    run(&mut subject("panics", "yes")).assert_status(0);
    run(&mut subject("panics", "no")).assert_killed_by(Signal::ABORT);
    Ok(())
}

fn throws(library: &str) {
    let library = CString::new(library).unwrap();
    // SAFETY: the library is `catches.cpp`.
    let catch_through: extern "C" fn(Caller) -> i32 = unsafe {
        let library = libc::dlopen(library.as_ptr(), libc::RTLD_NOW);
        mem::transmute(libc::dlsym(library, c"catch_through".as_ptr()))
    };
    let heap = CodeHeap::new().unwrap();
    for round in 0..rounds(1000) {
        // A table that outlived its code would describe another frame once the place is reused.
        let function = Known::caller(&heap, UNWINDER, "f", 1 + (round % 7) as u8 * 2);
        assert_eq!(catch_through(function.entry()), 42);
    }
}

pub(crate) fn path_of(unwinder: &str) -> Result<PathBuf, Missing> {
    match unwinder {
        "libgcc" => Ok("libgcc_s.so.1".into()),
        "libunwind" => tools::llvm_libunwind(),
        _ => tools::old_llvm_libunwind(),
    }
}

/// The unwinders are loaded in the order given, and the first one throws.
fn exceptions_pass_code_that_comes_and_goes(unwinders: &str) -> Outcome {
    let workshop = Workshop::new();
    let mut subject = subject("throws", workshop.shared_library("catches.cpp")?.to_str().unwrap());
    if unwinders != "libgcc" {
        let paths = unwinders.split(',').map(path_of).collect::<Result<Vec<_>, _>>()?;
        subject.env("LD_PRELOAD", env::join_paths(paths).unwrap());
    }
    run(&mut subject).assert_status(0).assert_quiet();
    Ok(())
}

fn loads_an_unwinder_late(path: &str) {
    type Find = extern "C" fn(*const c_void, *mut [usize; 3]) -> *const c_void;
    let heap = CodeHeap::new().unwrap();
    let early = Known::caller(&heap, UNWINDER, "early", 1);
    // SAFETY: it is LLVM's libunwind.
    let library = unsafe { libloading::Library::new(path) }.unwrap();
    // SAFETY: that is the function's type.
    let find: Find = *unsafe { library.get("_Unwind_Find_FDE") }.unwrap();
    let knows =
        |addr: Addr| !find(addr.as_ptr::<c_void>().wrapping_byte_add(2), &mut [0; 3]).is_null();
    let late = Known::caller(&heap, UNWINDER, "late", 3);
    // The program may close the library, but its functions must stay for the removals.
    drop(library);
    for Known { registration, block } in [early, late] {
        assert!(knows(block.addr()) && unwinder_knows(block.addr()));
        drop(registration);
        assert!(!knows(block.addr()) && !unwinder_knows(block.addr()));
    }
}

fn an_unwinder_that_is_loaded_later_gets_the_earlier_tables(unwinder: &str) -> Outcome {
    let path = path_of(unwinder)?;
    run(&mut subject("loads_an_unwinder_late", path.to_str().unwrap())).assert_status(0);
    Ok(())
}

fn dropping_a_registration_removes_the_table() -> Outcome {
    let (heap, mut random) = (CodeHeap::new().unwrap(), fastrand::Rng::with_seed(6));
    let mut live: Vec<_> =
        (0..rounds(500)).map(|_| Known::caller(&heap, UNWINDER, "f", 1)).collect();
    random.shuffle(&mut live);
    while let Some(Known { registration, block }) = live.pop() {
        assert!(unwinder_knows(block.addr()));
        drop(registration);
        assert!(!unwinder_knows(block.addr()));
        live.first().inspect(|other| assert_a_panic_passes(other.entry()));
    }
    Ok(())
}

fn a_bad_table_is_refused_with_its_fault() -> Outcome {
    let heap = CodeHeap::new().unwrap();
    let block = heap.publish(&caller(1)).unwrap();
    let (code, good) = (block.span(), unwind_table(block.span(), 1));
    // SAFETY: each table is refused or true, and is dropped before the block.
    let register = |table: &[u8]| unsafe { UNWINDER.register(&Listing::new("f", code, table)) };
    let mut relative = good.clone();
    relative[9..22].copy_from_slice(b"zR\0\x01\x78\x10\x01\x1b\x0c\x07\x08\x90\x01");
    // gimli reads each of these. libgcc crashes, aborts, or takes them for other addresses.
    let augmented = |letters: &[u8], encodings: &[u8]| {
        let rest = [0, 1, 0x78, 16, encodings.len() as u8];
        let mut table = good.clone();
        table[9..24].fill(0);
        table.splice(
            9..9 + letters.len() + 5 + encodings.len(),
            [letters, &rest, encodings].concat(),
        );
        table[48..].fill(0);
        table
    };
    let (indirect, twice) = (augmented(b"zR", &[0x80]), augmented(b"zRR", &[0x80, 0]));
    let mut leb = augmented(b"zR", &[1]);
    let start = (0..8).map(|at| (code.start().get() >> (7 * at)) as u8 | 0x80);
    leb.splice(32..48, start.chain([0, 1]).chain([0; 6]));
    let wide =
        [&good[..24], &[0xff; 4], &28u64.to_le_bytes(), &[36, 0, 0, 0], &good[32..]].concat();
    let version_4 = [&good[..8], &[4], &good[9..]].concat();
    let empty = unwind_table(Span::new(code.start(), 0).unwrap(), 1);
    let too_long = unwind_table(Span::new(code.start(), code.len() + 1).unwrap(), 1);
    for (table, fault) in [
        (&good[..40], "not an .eh_frame"),
        (b"text", "not an .eh_frame"),
        (&relative, "relative"),
        (&indirect, "not plain words"),
        (&twice, "not plain words"),
        (&leb, "not plain words"),
        (&wide, "64-bit length"),
        (&version_4, "version"),
        (&empty, "no address"),
        (&too_long, "outside the function"),
        (&unwind_table(Span::of(&good), 1), "outside the function"),
    ] {
        let error = register(table).unwrap_err().to_string();
        assert!(error.contains(fault), "{error}");
        assert!(!unwinder_knows(code.start()));
    }
    for describes_nothing in [&[][..], &[0; 4], &good[..24]] {
        let _registration = register(describes_nothing).unwrap();
        assert!(!unwinder_knows(code.start()));
    }
    for sound in [[&good[..], &[0; 4]].concat(), augmented(b"zR", &[0]), augmented(b"zRS", &[4])] {
        let _registration = register(&sound).unwrap();
        assert!(unwinder_knows(code.start()));
    }
    Ok(())
}

fn forks_while_others_register(_: &str) {
    let (heap, done) = (CodeHeap::new().unwrap(), AtomicBool::new(false));
    let tools = UNWINDER.gdb(true).jitdump(true);
    let inherited = Known::caller(&heap, tools, "inherited", 5);
    let spare = heap.publish(&caller(1)).unwrap();
    let table = unwind_table(spare.span(), 1);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                // SAFETY: the table is true, and is dropped at once.
                drop(unsafe { tools.register(&Listing::new("spare", spare.span(), &table)) });
            }
        });
        for _ in 0..rounds(100) {
            in_child(|| {
                assert_a_panic_passes(inherited.entry());
                assert_a_panic_passes(Known::caller(&heap, tools, "own", 3).entry());
            });
        }
        done.store(true, Relaxed);
    });
}

fn a_forked_child_finds_no_lock_held() -> Outcome {
    let workshop = Workshop::new();
    run(subject("forks_while_others_register", "").env("JITDUMPDIR", workshop.path()))
        .assert_status(0);
    Ok(())
}
