//! `benches/executor/driver.cpp`: LLVM 22's own controller class, timing an executor.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::process::stdout_of;
use crate::tools::{LLVM_CONFIG, Missing};
use crate::workshop::Workshop;

/// The compiled driver.
pub struct Driver {
    program: PathBuf,
    _workshop: Workshop,
}

impl Driver {
    /// Compiles it against the installed LLVM.
    pub fn build() -> Result<Self, Missing> {
        if cfg!(not(target_arch = "x86_64")) {
            return Err(Missing::from_host("the driver's functions are x86-64 code"));
        }
        let config = |options: &[&str]| Ok(stdout_of(LLVM_CONFIG.command()?.args(options)));
        let headers = config(&["--includedir"])?;
        if !Path::new(headers.trim()).join("llvm/ExecutionEngine").is_dir() {
            return Err(Missing::new("LLVM's headers", "llvm-22-dev"));
        }
        let flags = config(&["--cxxflags", "--ldflags", "--libs"])?;
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/executor/driver.cpp");
        let workshop = Workshop::new();
        let flags = flags.split_whitespace().chain(["-O2", "-pthread"]);
        Ok(Self { program: workshop.compile(source, "", flags)?, _workshop: workshop })
    }

    /// What one round of the work that `arguments` name costs with `executor`.
    pub fn cost(&self, executor: &Path, arguments: &[&str]) -> f64 {
        let printed = stdout_of(Command::new(&self.program).arg(executor).args(arguments));
        printed.trim().parse().expect("the driver prints a number")
    }
}
