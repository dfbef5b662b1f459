//! Profiles on the real platform.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use jitport::Os;
use jitport::runtime::{Keep, Key, Profiles};
use jitport_tests::harness::{Outcome, Trial};

pub(crate) fn tests() -> Vec<Trial> {
    jitport_tests::tests![a_child_of_fork_can_make_profiles_whatever_another_thread_was_doing]
}

fn a_child_of_fork_can_make_profiles_whatever_another_thread_was_doing() -> Outcome {
    let profiles = Profiles::new(&Os, Keep::First);
    let come_and_go = |function| {
        let function = Key::new(function).unwrap();
        let profile = profiles.at(function, 0, 1).unwrap();
        profile.record(&[function]);
        let hits = profile.read().hits();
        profiles.forget(function);
        hits as i32
    };
    // SAFETY: the child uses only the profiles, under an alarm that ends it if they are locked.
    let in_child = || unsafe {
        let (child, mut status) = (libc::fork(), 0);
        if child == 0 {
            libc::alarm(20);
            libc::_exit(come_and_go(2));
        }
        libc::waitpid(child, &mut status, 0) == child && libc::WEXITSTATUS(status) == 1
    };

    let is_done = AtomicBool::new(false);
    let all_succeeded = thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                come_and_go(1);
            }
        });
        let all_succeeded = (0..20).all(|_| in_child());
        is_done.store(true, Ordering::Relaxed);
        all_succeeded
    });
    assert!(all_succeeded);
    Ok(())
}
