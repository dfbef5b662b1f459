//! Which files a device reaches, and what its handles mean.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::path::Path;

use jitport::device::Paths;
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::tests;
use jitport_tests::workshop::Workshop;
use rustix::fs::{CWD, FileType, Mode, mknodat};

use crate::formats::{Call, Value};
use crate::kernel::{
    CLEARERR, FCLOSE, FEOF, FERROR, FFLUSH, FSEEK, FTELL, REMOVE, RENAME, STDOUT, UNGETC,
};
use crate::rig::{LIMIT, Rig};

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        paths_are_off_until_they_are_allowed,
        paths_anywhere_are_the_processs_own,
        nothing_outside_the_allowed_directory_is_touched,
        links_and_dots_that_stay_inside_are_followed,
        read_only_paths_change_nothing,
        a_directory_that_cannot_be_allowed_is_an_error,
        a_number_that_is_no_open_file_fails_every_call,
        a_write_straight_after_a_read_lands_where_the_read_ended,
        lanes_write_to_their_own_files,
        too_many_files_are_refused_before_any_is_emptied,
        files_are_shared_by_images_and_closed_with_their_opener,
        a_read_is_cut_at_the_limit_and_is_not_taken_for_the_end,
        a_fifo_does_not_stop_the_server,
    ]
}

fn beneath(directory: &Path) -> Rig {
    Rig::new(|libc| libc.allow(Paths::beneath(directory).unwrap()))
}

fn names_in(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).unwrap();
    let mut names: Vec<_> =
        entries.map(|it| it.unwrap().file_name().display().to_string()).collect();
    names.sort();
    names
}

/// Tries every way to change `path`, each of which must fail with `complaint`.
#[track_caller]
fn assert_unchangeable(rig: &Rig, path: &str, complaint: &str) {
    for mode in ["w", "a", "r+"] {
        assert_eq!(rig.fopen(path, mode), 0);
        rig.assert_logged(complaint);
    }
    for (call, paths) in [(REMOVE, &[path][..]), (RENAME, &[path, "new"])] {
        assert_eq!(rig.name(call, paths), -1);
        rig.assert_logged(complaint);
    }
}

fn paths_are_off_until_they_are_allowed() -> Outcome {
    let (workshop, rig) = (Workshop::new(), Rig::new(|libc| libc));
    let path = workshop.write("kept", "text").display().to_string();
    assert_eq!(rig.fopen(&path, "r"), 0);
    rig.assert_logged(&format!("fopen: \"{path}\" is refused, since Libc::allow has allowed no"));
    assert_unchangeable(&rig, &path, "Libc::allow");
    assert_eq!(fs::read(path).unwrap(), b"text");
    Ok(())
}

fn paths_anywhere_are_the_processs_own() -> Outcome {
    let (workshop, rig) = (Workshop::new(), Rig::new(|libc| libc.allow(Paths::anywhere())));
    let [old, new] = ["old", "new"].map(|name| workshop.path().join(name).display().to_string());
    assert_eq!(rig.fwrite(rig.fopen(&old, "w"), "text"), 4);
    assert_eq!(rig.name(RENAME, &[&old, &new]), 0);
    assert_eq!(fs::read(&new).unwrap(), b"text");
    assert_eq!([rig.name(REMOVE, &[&new]), rig.name(REMOVE, &[&new])], [0, -1]);
    assert_eq!([rig.fopen(&new, "r"), rig.fopen("", "r")], [0, 0]);
    rig.assert_quiet();

    assert_eq!(rig.fopen(&new, "z"), 0);
    rig.assert_logged("fopen: \"z\" is not a mode");
    Ok(())
}

fn nothing_outside_the_allowed_directory_is_touched() -> Outcome {
    let workshop = Workshop::new();
    let (secret, allowed) = (workshop.write("secret", "text"), workshop.path().join("allowed"));
    workshop.write("allowed/inner/mine", "mine");
    symlink("..", allowed.join("up")).unwrap();
    symlink(&secret, allowed.join("link")).unwrap();
    symlink("../made", allowed.join("dangling")).unwrap();
    let (rig, outside) = (beneath(&allowed), "leads out of the allowed directory");

    for path in ["../secret", "inner/../../secret", "up/secret", secret.to_str().unwrap()] {
        assert_eq!(rig.fopen(path, "r"), 0);
        rig.assert_logged(outside);
        assert_unchangeable(&rig, path, outside);
        assert_eq!(rig.name(RENAME, &["inner/mine", path]), -1);
        rig.assert_logged(outside);
    }
    for (path, mode) in [("link", "r"), ("link", "w"), ("dangling", "w")] {
        assert_eq!(rig.fopen(path, mode), 0);
        rig.assert_logged(outside);
    }
    for path in ["..", "../", ".", "up/", "", "inner/.."] {
        assert_eq!([rig.name(REMOVE, &[path]), rig.name(RENAME, &[path, "new"])], [-1, -1]);
    }
    assert_eq!(rig.name(REMOVE, &["link"]), 0);

    assert_eq!(fs::read(secret).unwrap(), b"text");
    assert_eq!(names_in(workshop.path()), ["allowed", "secret"]);
    assert_eq!(names_in(&allowed), ["dangling", "inner", "up"]);
    Ok(())
}

fn links_and_dots_that_stay_inside_are_followed() -> Outcome {
    let workshop = Workshop::new();
    workshop.write("inner/file", "text");
    symlink("inner", workshop.path().join("link")).unwrap();
    let rig = beneath(workshop.path());
    assert_eq!(rig.fread(rig.fopen("./inner/../link//file", "r"), 9), b"text");
    assert_eq!(rig.name(REMOVE, &["inner"]), -1);
    assert_eq!(rig.name(RENAME, &["link/file", "inner/../moved"]), 0);
    assert_eq!(rig.name(REMOVE, &["inner//"]), 0);
    assert_eq!(names_in(workshop.path()), ["link", "moved"]);
    rig.assert_quiet();
    Ok(())
}

fn read_only_paths_change_nothing() -> Outcome {
    let workshop = Workshop::new();
    workshop.write("kept", "text");
    let rig = Rig::new(|libc| libc.allow(Paths::beneath(workshop.path()).unwrap().read_only()));
    assert_unchangeable(&rig, "kept", "for reading only");
    assert_unchangeable(&rig, "absent", "for reading only");
    let file = rig.fopen("kept", "rb");
    assert_eq!((rig.fwrite(file, "x"), rig.fread(file, 9)), (0, b"text".into()));
    assert_eq!(names_in(workshop.path()), ["kept"]);
    Ok(())
}

fn a_directory_that_cannot_be_allowed_is_an_error() -> Outcome {
    let workshop = Workshop::new();
    let error = |path| Paths::beneath(path).unwrap_err().kind();
    assert_eq!(error(workshop.path().join("absent")), ErrorKind::NotFound);
    assert_eq!(error(workshop.write("file", "")), ErrorKind::NotADirectory);
    Ok(())
}

fn a_number_that_is_no_open_file_fails_every_call() -> Outcome {
    let workshop = Workshop::new();
    let rig = beneath(workshop.path());
    let closed = rig.fopen("first", "w+");
    assert_eq!(rig.ask(FCLOSE, &[closed]), 0);
    let open = rig.fopen("second", "w+");
    assert_eq!([closed, open], [4, 8]);

    for handle in [closed, 12, &raw const rig as u64, !3] {
        let complaint = format!("{handle:#x} is not an open file");
        let failed = |has_failed: bool| {
            assert!(has_failed);
            rig.assert_logged(&complaint);
        };
        for call in [FCLOSE, FEOF, FERROR, CLEARERR, FSEEK, FTELL, FFLUSH] {
            failed(rig.ask(call, &[handle, 0, 0]) == -1);
        }
        failed(rig.ask(UNGETC, &[65, handle]) == -1);
        failed(rig.fwrite(handle, "x") == 0);
        failed(rig.fprintf(handle, &Call::new("%s", [Value::string("x")])) == -1);
        failed(rig.fread(handle, 1).is_empty());
        failed(rig.fgets(handle, 1).is_none());
    }
    assert_eq!([rig.ask(FFLUSH, &[0]), rig.ask(FTELL, &[open])], [0, 0]);
    assert_eq!([rig.ask(FCLOSE, &[STDOUT]), rig.fwrite(STDOUT, "x")], [-1, 1]);
    Ok(())
}

/// C asks for a seek between them, and programs that were written for glibc leave it out.
fn a_write_straight_after_a_read_lands_where_the_read_ended() -> Outcome {
    let workshop = Workshop::new();
    let (path, rig) = (workshop.write("file", "abcdef"), beneath(workshop.path()));
    let file = rig.fopen("file", "r+");
    assert_eq!((rig.fread(file, 2), rig.fwrite(file, "XY")), (b"ab".into(), 2));
    assert_eq!((rig.fread(file, 9), fs::read(path).unwrap()), (b"ef".into(), b"abXYef".into()));
    Ok(())
}

fn lanes_write_to_their_own_files() -> Outcome {
    let workshop = Workshop::new();
    let rig = beneath(workshop.path());
    let [a, b] = ["a", "b"].map(|name| rig.fopen(name, "w"));
    let (files, digits) = ([a, a, b, 400, a, b], b"012345");
    let counts = rig.lanes(0b11_1111).write_each(|lane| files[lane], |lane| &digits[lane..=lane]);
    assert_eq!(counts, [1, 1, 1, 0, 1, 1]);
    assert_eq!(rig.fprintf(b, &Call::new(" %g", [Value::Double(0.5)])), 4);
    let read = |name| fs::read_to_string(workshop.path().join(name)).unwrap();
    assert_eq!(["a", "b"].map(read), ["014", "25 0.5"]);
    Ok(())
}

fn too_many_files_are_refused_before_any_is_emptied() -> Outcome {
    let workshop = Workshop::new();
    let kept = workshop.write("kept", "text");
    let rig =
        Rig::new(|libc| libc.allow(Paths::beneath(workshop.path()).unwrap()).max_open_files(2));
    let files = [rig.fopen("kept", "r"), rig.fopen("kept", "r")];
    assert_eq!(rig.fopen("kept", "w"), 0);
    rig.assert_logged("2 files are open, the limit that Libc::max_open_files sets");
    assert_eq!(fs::read(kept).unwrap(), b"text");
    assert_eq!(rig.ask(FCLOSE, &[files[0]]), 0);
    assert_ne!(rig.fopen("kept", "r"), 0);
    Ok(())
}

fn files_are_shared_by_images_and_closed_with_their_opener() -> Outcome {
    let workshop = Workshop::new();
    let (path, rig) =
        (workshop.write("file", "").canonicalize().unwrap(), beneath(workshop.path()));
    let descriptors = || {
        let targets = fs::read_dir("/proc/self/fd").unwrap().map(|it| fs::read_link(it?.path()));
        targets.flatten().filter(|target| *target == path).count()
    };
    let (id, other) = rig.another_image();
    let (mine, theirs) = (rig.fopen("file", "a"), other.fopen("file", "a"));
    assert_eq!((rig.fwrite(theirs, "x"), descriptors()), (1, 2));

    rig.server.detach(id).unwrap();
    assert_eq!((rig.fwrite(theirs, "x"), rig.fwrite(mine, "x"), descriptors()), (0, 1, 1));
    rig.server.stop().unwrap();
    assert_eq!(descriptors(), 0);
    Ok(())
}

fn a_read_is_cut_at_the_limit_and_is_not_taken_for_the_end() -> Outcome {
    let workshop = Workshop::new();
    workshop.write("file", "x".repeat(3 * LIMIT) + "\nend");
    let rig = beneath(workshop.path());
    let file = rig.fopen("file", "r");
    let flags = || [rig.ask(FEOF, &[file]), rig.ask(FERROR, &[file]), rig.ask(CLEARERR, &[file])];

    assert_eq!((rig.fread(file, LIMIT as u64).len(), flags()), (LIMIT, [0, 0, 0]));
    assert_eq!((rig.fread(file, u64::MAX).len(), flags()), (LIMIT, [0, 1, 0]));
    rig.assert_logged("fread: more than 40000 bytes at once");
    assert_eq!((rig.fgets(file, i32::MAX).unwrap().len(), flags()), (LIMIT - 1, [0, 1, 0]));
    rig.assert_logged("fgets: more than 40000 bytes at once");

    assert_eq!([rig.fgets(file, 0), rig.fgets(file, i32::MIN)], [None, None]);
    assert_eq!(rig.fgets(file, i32::MAX).unwrap(), b"x\n");
    assert_eq!((rig.fread(file, u64::MAX), flags()), (b"end".into(), [1, 0, 0]));
    rig.assert_quiet();
    Ok(())
}

fn a_fifo_does_not_stop_the_server() -> Outcome {
    let workshop = Workshop::new();
    mknodat(CWD, workshop.path().join("fifo"), FileType::Fifo, Mode::RWXU, 0).unwrap();
    let rig = beneath(workshop.path());
    assert_eq!(rig.fopen("fifo", "w"), 0);
    let (reader, writer) = (rig.fopen("fifo", "r"), rig.fopen("fifo", "w"));
    assert_eq!(rig.fwrite(writer, "some"), 4);
    assert_eq!((rig.fread(reader, 9), rig.ask(FERROR, &[reader])), (b"some".into(), 1));
    Ok(())
}
