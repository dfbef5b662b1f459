//! The ways to run a program of `programs/guest`, of which the native one says what is right.

#![expect(unsafe_code, reason = "a child is set up between fork and exec")]

use std::{fmt, os::unix::process::CommandExt, process::Command};

use jitport_tests::{
    binaries, emulator,
    process::{Finished, run},
    tools::{LLVM_JITLINK, Missing},
    workshop::Workshop,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Host {
    Native,
    Jitlink,
    Run,
}

impl Host {
    pub(crate) const OURS: [Self; 2] = [Self::Jitlink, Self::Run];

    /// Runs `program` in the workshop, with `way` in its environment.
    pub(crate) fn command(
        self,
        workshop: &Workshop,
        program: &str,
        way: &str,
    ) -> Result<Command, Missing> {
        emulator::rule_out("the process to itself")?;
        let program = format!("guest/{program}");
        let mut command = match self {
            Self::Native => Command::new(workshop.compile(&program, "exe", ["-pthread"])?),
            Self::Jitlink => {
                let mut jitlink = LLVM_JITLINK.command()?;
                jitlink.arg(format!("--oop-executor={}", binaries::executor().display()));
                jitlink.arg(workshop.object(&program)?);
                jitlink
            }
            Self::Run => {
                LLVM_JITLINK.find()?;
                let mut jitport = Command::new(binaries::jitport());
                jitport.arg("run").arg(workshop.object(&program)?).env_remove("JITPORT_LLVM_BIN");
                jitport.env("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR"));
                jitport
            }
        };
        command.env("WAY", way).current_dir(workshop.path());
        Ok(command)
    }

    /// Asserts that `surroundings.c` prints and ends as it does natively, in a process that
    /// `inherit` has set up, and returns how.
    pub(crate) fn assert_as_native(self, way: &str, inherit: fn()) -> Result<Finished, Missing> {
        let workshop = Workshop::new();
        let run_on = |host: Self| {
            Ok(run(inheriting(&mut host.command(&workshop, "surroundings.c", way)?, inherit)))
        };
        let (native, ours) = (run_on(Self::Native)?, run_on(self)?);
        assert!(ours.status == native.status, "{ours}\n{native}");
        ours.assert_stdout(&native.stdout).assert_quiet();
        Ok(native)
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// Runs `inherit`, which only makes system calls, in the child before it starts.
pub(crate) fn inheriting(command: &mut Command, inherit: fn()) -> &mut Command {
    let prepare = move || {
        inherit();
        Ok(())
    };
    // SAFETY: it neither allocates nor locks.
    unsafe { command.pre_exec(prepare) }
}
