//! Starting a child under a hardened host's policy.

#![expect(unsafe_code, reason = "a policy is set between fork and exec")]

use std::{io, os::unix::process::CommandExt, process::Command};

use crate::{emulator, tools::Missing};

/// The policy behind systemd's `MemoryDenyWriteExecute`.
pub fn deny_write_execute(command: &mut Command) -> Result<(), Missing> {
    emulator::rule_out("PR_SET_MDWE")?;
    prctl(libc::PR_GET_MDWE, 0).map_err(|_| Missing::from_host("PR_SET_MDWE needs Linux 6.3"))?;
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| prctl(libc::PR_SET_MDWE, libc::PR_MDWE_REFUSE_EXEC_GAIN)) };
    Ok(())
}

fn prctl(option: libc::c_int, value: libc::c_uint) -> io::Result<()> {
    const UNUSED: libc::c_ulong = 0;
    // SAFETY: the two options that this file uses take no pointer.
    match unsafe { libc::prctl(option, libc::c_ulong::from(value), UNUSED, UNUSED, UNUSED) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
