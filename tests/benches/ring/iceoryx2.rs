//! iceoryx2, through the program in `tests/iceoryx2`, which is outside the workspace.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use jitport_tests::process::{Process, stdout_of};
use jitport_tests::tools::Missing;

use crate::latency::Latencies;
use crate::peer::Cores;

/// Builds the program, which takes some minutes the first time.
pub(crate) fn build() -> Result<PathBuf, Missing> {
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).join("iceoryx2");
    let built = Command::new(env!("CARGO"))
        .current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("iceoryx2"))
        .args(["build", "--release", "--locked", "--quiet", "--target-dir"])
        .arg(&target)
        .status();
    if built.is_ok_and(|status| status.success()) {
        Ok(target.join("release/jitport-iceoryx2-peer"))
    } else {
        Err(Missing::because("tests/iceoryx2 does not build"))
    }
}

pub(crate) fn round_trips(program: &Path, cores: Cores) -> Latencies {
    Latencies { percentiles: figures(program, cores, None) }
}

pub(crate) fn in_place(program: &Path, cores: Cores, len: usize) -> f64 {
    figures(program, cores, Some(len))[0]
}

fn figures(program: &Path, cores: Cores, len: Option<usize>) -> Vec<f64> {
    let root = tempfile::tempdir().unwrap();
    let command = |role| {
        let mut command = Command::new(program);
        command
            .arg(role)
            .arg(root.path())
            .args(len.map(|len| len.to_string()))
            .stdin(Stdio::null());
        command
    };
    let server = cores.start(|| Process::spawn(&mut command("server")));
    let figures = stdout_of(&mut command("client"));
    server.finish().assert_status(0);
    figures.lines().map(|line| line.parse().unwrap()).collect()
}
