//! A profiler, whose signals also cut short whatever system call a thread is in.

use std::ffi::c_int;
use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{fs, mem, process, ptr, thread};

use jitport::Addr;
use jitport::runtime::Key;

use crate::compiler::RUNTIME;

pub(crate) fn start_profiling() {
    LazyLock::force(&RUNTIME);
    let every = libc::timeval { tv_sec: 0, tv_usec: 500 };
    // SAFETY: the handler only looks addresses up. Without SA_RESTART, waits fail with EINTR.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = sample as *const () as usize;
        assert_eq!(libc::sigaction(libc::SIGPROF, &action, ptr::null_mut()), 0);
        let timer = libc::itimerval { it_interval: every, it_value: every };
        assert_eq!(libc::setitimer(libc::ITIMER_PROF, &timer, ptr::null_mut()), 0);
    }
}

/// The timer seldom hits a thread that sleeps.
pub(crate) fn interrupt_every_thread() {
    for task in fs::read_dir("/proc/self/task").unwrap().flatten() {
        let thread: c_int = task.file_name().to_str().unwrap().parse().unwrap();
        // SAFETY: this reaches only a thread of this process, which has the handler.
        unsafe { libc::syscall(libc::SYS_tgkill, process::id(), thread, libc::SIGPROF) };
    }
    thread::sleep(Duration::from_micros(500));
}

/// Sweeps the start of the heap, where functions come and go.
extern "C" fn sample(_: c_int) {
    static OFFSET: AtomicU64 = AtomicU64::new(0);
    let offset = OFFSET.fetch_add(4099, Relaxed) % (4 << 20);
    let (pc, lookup) = (Addr::new(RUNTIME.heap().range().start().get() + offset), RUNTIME.lookup());
    if let Some(position) = lookup.at(pc) {
        let function = position.function();
        assert!(function.code().contains(pc));
        assert_eq!(function.key().map(Key::get), position.bytecode_offset().map(|n| n as usize));
    }
}
