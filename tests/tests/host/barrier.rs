//! Who registers the process for `membarrier`, and when.

use std::mem::offset_of;
use std::{fs, thread};

use jitport::Os;
use jitport::heap::CodeHeap;
use jitport_core::platform::{Pages, Platform};
use jitport_tests::harness::Outcome;
use jitport_tests::process::wait_until;
use jitport_tests::{cases, emulator, sanitizer};
use rustix::thread::{MembarrierCommand, membarrier};

use crate::host::in_child;

cases![
    a_program_is_registered_before_it_starts_threads,
    loaded_among_threads_the_user_of_a_heap_never_waits_to_register,
    loaded_among_threads_a_child_does_not_wait_for_its_parents_thread,
];

fn is_registered() -> bool {
    membarrier(MembarrierCommand::PrivateExpeditedSyncCore).is_ok()
}

fn threads() -> usize {
    fs::read_dir("/proc/self/task").unwrap().count()
}

/// Cases named `loaded_among_threads_*` have a second thread before jitport's constructors run, as
/// in a program that loads it with `dlopen`.
#[used]
#[unsafe(link_section = ".init_array.00001")]
static BEFORE_JITPORT: extern "C" fn() = {
    extern "C" fn before_jitport() {
        let arguments = fs::read_to_string("/proc/self/cmdline").unwrap_or_default();
        if arguments.contains("--in-this-process\0barrier::loaded_among_threads_") {
            start_thread();
        }
    }
    before_jitport
};

fn start_thread() {
    thread::spawn(|| {
        loop {
            thread::park()
        }
    });
}

fn rule_out_other_threads() -> Outcome {
    emulator::rule_out("a true count of its threads")?;
    sanitizer::rule_out("a true count of its threads")
}

/// From now on, the process dies if this thread registers.
fn forbid_registering() {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, seccomp_data};
    let step = |code: u32, k: u32, jf: u8| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        step(BPF_LD | BPF_W | BPF_ABS, offset_of!(seccomp_data, nr) as u32, 0),
        step(BPF_JMP | BPF_JEQ, libc::SYS_membarrier as u32, 3),
        step(BPF_LD | BPF_W | BPF_ABS, offset_of!(seccomp_data, args) as u32, 0),
        step(BPF_JMP | BPF_JEQ, MembarrierCommand::RegisterPrivateExpeditedSyncCore as u32, 1),
        step(BPF_RET, libc::SECCOMP_RET_KILL_PROCESS, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    rustix::thread::set_no_new_privs(true).unwrap();
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: the program outlives the call, and only narrows what this thread may do.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) }, 0);
}

fn a_program_is_registered_before_it_starts_threads() -> Outcome {
    rule_out_other_threads()?;
    start_thread();
    forbid_registering();
    let _heap = CodeHeap::new().unwrap();
    Os.sync_cores().unwrap();
    assert_eq!(threads(), 2);
    Ok(())
}

fn loaded_among_threads_the_user_of_a_heap_never_waits_to_register() -> Outcome {
    rule_out_other_threads()?;
    assert!(!is_registered());
    let heap = CodeHeap::new().unwrap();
    forbid_registering();
    if Os.fetch_is_coherent() {
        // Each of these asks for a barrier as it is freed.
        (0..50).for_each(|_| drop(heap.publish(&[0; 64 << 10]).unwrap()));
    }
    wait_until("the process is registered", || is_registered() && Os.prepare_sync_cores());
    Os.sync_cores().unwrap();
    wait_until("the thread has ended", || threads() == 2);
    Ok(())
}

fn loaded_among_threads_a_child_does_not_wait_for_its_parents_thread() -> Outcome {
    rule_out_other_threads()?;
    let _heap = CodeHeap::new().unwrap();
    let child = in_child(|| {
        assert!(Os.prepare_sync_cores() && is_registered());
        // Unlike `_exit`, this runs the destructor that joins the thread.
        std::process::exit(0);
    });
    assert!(child.success(), "{child}");
    Ok(())
}
