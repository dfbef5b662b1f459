//! The child of a `fork` can use a slab map that another thread was using.

#![cfg(target_os = "linux")]
#![allow(unsafe_code, reason = "forks")]

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use jitport::Os;
use jitport::slab::{Action, ActionRunner, SlabMap};

struct NoActions;

impl ActionRunner for NoActions {
    type Error = &'static str;

    fn run(&self, _: Action<'_>) -> Result<(), Self::Error> {
        Err("there are none")
    }
}

#[test]
fn a_child_never_finds_the_map_locked() {
    let (map, is_done) = (SlabMap::new(&Os, NoActions), AtomicBool::new(false));
    // SAFETY: the child uses only the map, and ends by `_exit` or by the alarm.
    let status_of_a_child = || unsafe {
        let mut status = libc::fork();
        if status == 0 {
            libc::alarm(20);
            let slab = map.reserve(4096);
            libc::_exit(slab.is_ok_and(|slab| map.release(&[slab.start()]).is_ok()).into());
        }
        libc::waitpid(status, &raw mut status, 0);
        status
    };
    let failure = thread::scope(|scope| {
        scope.spawn(|| {
            // This does little but take the lock.
            while !is_done.load(Ordering::Relaxed) {
                map.release(&[jitport::Addr::new(1)]).unwrap_err();
            }
        });
        let failure = (0..200).map(|_| status_of_a_child()).find(|&status| status != 1 << 8);
        is_done.store(true, Ordering::Relaxed);
        failure
    });
    assert_eq!(failure, None);
}
