//! The shared-memory mapper, whose controller writes code through a named object of its own.

use std::{
    fs::{self, File},
    os::unix::fs::{FileExt, MetadataExt, PermissionsExt},
    path::PathBuf,
};

use jitport_tests::{
    emulator,
    harness::{Outcome, Trial},
    tests,
};

use crate::controller::{Channel, Executor, frame::Frame, requests::*, sps::Expected};

pub(crate) fn tests() -> Vec<Trial> {
    tests![for Channel::ALL =>
        code_written_by_the_controller_runs,
        actions_run_and_release_undoes_them,
        a_segment_outside_its_reservation_is_refused,
        an_object_takes_no_descriptor_and_gives_its_memory_back,
        a_name_that_is_taken_is_skipped,
        no_name_outlives_a_close,
        no_name_outlives_a_broken_frame,
    ]
}

/// The file behind a shared-memory object. It is removed on drop, so a failing test leaves none.
struct Object(PathBuf);

impl Object {
    fn named(name: &str) -> Self {
        Self(format!("/dev/shm{name}").into())
    }

    /// Opens it and removes its name, as LLVM's controller does.
    fn claim(self) -> File {
        File::options().read(true).write(true).open(&self.0).unwrap()
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // The name is usually gone by now.
        let _ = fs::remove_file(&self.0);
    }
}

const SIZE: u64 = 2 * PAGE;

fn reserve(executor: &mut Executor) -> (u64, String) {
    executor.call::<Expected<_>>(SHARED_RESERVE, (executor.symbol(MAPPER), SIZE)).unwrap()
}

fn initialize_code(
    executor: &mut Executor,
    base: u64,
    page: u64,
    actions: &[(Action<'_>, Action<'_>)],
) -> Expected<u64> {
    let segments = [(READ | EXECUTE, page, PAGE)];
    executor.call(SHARED_INITIALIZE, (executor.symbol(MAPPER), base, segments, actions))
}

fn code_written_by_the_controller_runs(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    let (base, name) = reserve(&mut executor);
    let object = Object::named(&name).claim();
    let metadata = object.metadata().unwrap();
    assert_eq!(metadata.len(), SIZE);
    assert_eq!(metadata.permissions().mode() & 0o077, 0, "other users can reach it");

    let (mapper, code) = (executor.symbol(MAPPER), base + PAGE);
    for value in [1, 2] {
        object.write_all_at(&returning(value), PAGE).unwrap();
        assert_eq!(initialize_code(&mut executor, base, code, &[]), Ok(code));
        assert_eq!(executor.access_at(code), emulator::access_to_code());
        assert_eq!(executor.run(code), value);
        executor.call_fallible(SHARED_DEINITIALIZE, (mapper, [code])).unwrap();
    }
    executor.call_fallible(SHARED_RELEASE, (mapper, [base])).unwrap();
    assert!(!executor.mappings().contains(&name), "it is still mapped");
    executor.close_cleanly();
    Ok(())
}

fn actions_run_and_release_undoes_them(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    let note = executor.load_wrappers()?.note;
    let (base, name) = reserve(&mut executor);
    let _object = Object::named(&name).claim();

    initialize_code(&mut executor, base, base, &[((note, b"a"), (note, b"-a"))]).unwrap();
    executor.call_with_bytes(note, b"|");
    executor.call_fallible(SHARED_RELEASE, (executor.symbol(MAPPER), [base])).unwrap();
    executor.call_with_bytes(note, b"|");
    executor.close_cleanly().assert_stdout("a;|;-a;|;");
    Ok(())
}

fn a_segment_outside_its_reservation_is_refused(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    let (base, name) = reserve(&mut executor);
    let _object = Object::named(&name).claim();
    let elsewhere = executor.reserve(PAGE).unwrap();

    initialize_code(&mut executor, base, elsewhere, &[]).unwrap_err();
    assert_eq!(executor.access_at(elsewhere), "rw-");
    executor.close_cleanly();
    Ok(())
}

fn an_object_takes_no_descriptor_and_gives_its_memory_back(channel: Channel) -> Outcome {
    emulator::rule_out("a kernel that removes pages")?;
    let mut executor = Executor::start(channel);
    executor.assert_works();
    let before = executor.footprint().descriptors;
    let (base, name) = reserve(&mut executor);
    let object = Object::named(&name).claim();
    object.write_all_at(&returning(9), 0).unwrap();
    initialize_code(&mut executor, base, base, &[]).unwrap();
    assert_eq!(executor.footprint().descriptors, before);
    assert_eq!(object.metadata().unwrap().blocks(), 0);
    assert_eq!(executor.run(base), 9);
    executor.close_cleanly();
    Ok(())
}

/// A process that had the same id, and was killed, may have left one.
fn a_name_that_is_taken_is_skipped(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    let (_, first) = reserve(&mut executor);
    let _first = Object::named(&first);
    let (stem, count) = first.rsplit_once('_').expect("names end in a count");
    let next = format!("{stem}_{}", count.parse::<u64>().unwrap() + 1);
    let stale = Object::named(&next);
    fs::write(&stale.0, "stale").unwrap();

    let (_, second) = reserve(&mut executor);
    assert_ne!(second, next);
    assert_eq!(Object::named(&second).claim().metadata().unwrap().len(), SIZE);
    executor.close_cleanly();
    assert_eq!(fs::read(&stale.0).unwrap(), b"stale");
    Ok(())
}

fn no_name_outlives_a_close(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    let object = Object::named(&reserve(&mut executor).1);
    assert!(object.0.exists());
    executor.close_cleanly();
    assert!(!object.0.exists());
    Ok(())
}

fn no_name_outlives_a_broken_frame(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    let object = Object::named(&reserve(&mut executor).1);
    executor.send([&Frame::bare(99, &[])]);
    executor.wait().assert_status(1);
    assert!(!object.0.exists());
    Ok(())
}
