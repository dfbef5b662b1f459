//! `benches/executor/driver.cpp`: LLVM 22's own controller class, timing an executor.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::c_library::Library;
use crate::process::stdout_of;
use crate::tools::{Missing, llvm_flags};
use crate::workshop::Workshop;

/// The compiled driver.
pub struct Driver {
    program: PathBuf,
    _workshop: Workshop,
}

impl Driver {
    /// Compiles it against the installed LLVM.
    pub fn build() -> Result<Self, Missing> {
        Self::build_with(Vec::new())
    }

    /// The same, with `jitport::RingTransport` in the place of LLVM's pipes.
    pub fn build_on_ring() -> Result<Self, Missing> {
        Self::build_with([Library::Plain.flags()?, vec!["-DON_RING".into()]].concat())
    }

    fn build_with(flags: Vec<String>) -> Result<Self, Missing> {
        if cfg!(not(target_arch = "x86_64")) {
            return Err(Missing::from_host("the driver's functions are x86-64 code"));
        }
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/executor/driver.cpp");
        let workshop = Workshop::new();
        let flags = [llvm_flags()?, flags, vec!["-O2".into()]].concat();
        Ok(Self { program: workshop.compile(source, "", flags)?, _workshop: workshop })
    }

    /// What one round of the work that `arguments` name costs with `executor`.
    pub fn cost(&self, executor: &Path, arguments: &[&str]) -> f64 {
        let printed = stdout_of(Command::new(&self.program).arg(executor).args(arguments));
        printed.trim().parse().expect("the driver prints a number")
    }
}
