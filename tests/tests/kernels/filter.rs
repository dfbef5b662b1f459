//! Seccomp filters that make some system calls fail.

use std::mem::offset_of;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, io};

use jitport_tests::emulator;
use jitport_tests::harness::Outcome;
use jitport_tests::tools::Missing;
use libc::{BPF_JEQ, BPF_JGE, c_int, c_long, seccomp_data, sock_filter};

/// Calls that fail with `errno`. Each condition is a BPF test, and the value to test against.
#[derive(Clone, Copy)]
pub(crate) struct Refusal {
    call: (u32, c_long),
    argument: usize,
    condition: (u32, c_int),
    errno: c_int,
}

impl Refusal {
    pub(crate) const fn of(call: c_long, errno: c_int) -> Self {
        Self { call: (BPF_JEQ, call), argument: 0, condition: (BPF_JGE, 0), errno }
    }

    /// Also every call with a higher number.
    pub(crate) const fn and_later(self) -> Self {
        Self { call: (BPF_JGE, self.call.1), ..self }
    }

    /// Only if the low half of this argument passes `test` against `value`.
    pub(crate) const fn when(self, argument: usize, test: u32, value: c_int) -> Self {
        Self { argument, condition: (test, value), ..self }
    }

    fn steps(&self) -> [sock_filter; 5] {
        let load = |offset| step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset as u32, 0);
        [
            load(offset_of!(seccomp_data, nr)),
            step(libc::BPF_JMP | self.call.0, self.call.1 as u32, 3),
            load(offset_of!(seccomp_data, args) + self.argument * size_of::<u64>()),
            step(libc::BPF_JMP | self.condition.0, self.condition.1 as u32, 1),
            step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | self.errno as u32, 0),
        ]
    }
}

/// A test that fails skips `skipped` steps.
fn step(code: u32, k: u32, skipped: u8) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: skipped, k }
}

/// Has `command` and its children run under a filter. The first refusal that fits a call counts.
pub(crate) fn around(mut command: Command, refusals: &[Refusal]) -> Result<Command, Missing> {
    emulator::rule_out("a seccomp filter")?;
    // SAFETY: the call only asks.
    if unsafe { libc::prctl(libc::PR_GET_SECCOMP) } < 0 {
        return Err(Missing::from_host("no seccomp filters"));
    }
    let allow = step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0);
    let mut filter = Vec::from_iter(refusals.iter().flat_map(Refusal::steps).chain([allow]));
    let install = move || {
        rustix::thread::set_no_new_privs(true)?;
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
        // SAFETY: the program outlives the call, and only narrows what this process may do.
        match unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(install) };
    Ok(command)
}

/// Starts this process again as `confine` makes it, and returns only in that one.
///
/// glibc must see one kernel from its start: it aborts if `rseq` stops working.
pub(crate) fn restart(confine: impl FnOnce(Command) -> Result<Command, Missing>) -> Outcome {
    const RESTARTED: &str = "JITPORT_TEST_FILTERED";
    if env::var_os(RESTARTED).is_some() {
        return Ok(());
    }
    let mut command = emulator::this_program();
    command.args(env::args_os().skip(1));
    panic!("{}", confine(command)?.env(RESTARTED, "1").exec())
}
