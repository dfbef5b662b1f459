//! The `jitport` program: `run`, `doctor` and `check-gpu`. Given a channel, it is an executor.

#[cfg(not(target_os = "linux"))]
compile_error!("jitport's programs need Linux");

#[cfg(feature = "cranelift")]
mod clif;
mod doctor;
mod gpu;
mod inherited;
mod llvm;
mod run;

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// An error that is only ever printed.
type Error = Box<dyn std::error::Error>;

/// The run-time half of a JIT compiler.
///
/// Given an executor's arguments, such as filedescs=3,4, it is jitport-executor.
#[derive(Parser)]
#[command(name = "jitport", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run Cranelift IR in an isolated executor, or link a program with LLVM and run it here
    Run {
        /// .clif files; or .c, .cpp, .ll, .o and .a files, the first being the program's argv[0]
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
        /// The program's arguments
        #[arg(last = true)]
        args: Vec<OsString>,
    },
    /// Report what this host allows for code memory, its limits, its LLVM tools and its GPUs
    Doctor,
    /// Serve thousands of warps on an NVIDIA GPU, check every answer, and time a round trip
    CheckGpu(gpu::Check),
}

fn main() -> ExitCode {
    jitport::controller::serve_if_spawned();
    inherited::allow_waiting_for_children();
    let outcome = if env::args_os().nth(1).is_some_and(|first| names_a_channel(&first)) {
        run::hand_over_channel().unwrap_or_else(|| Ok(serve(env::args_os().skip(1))))
    } else {
        match Cli::parse().command {
            Command::Run { files, args } if files.iter().any(is_clif) => run_clif(&files, &args),
            Command::Run { files, args } => run::run(&files, &args),
            Command::Doctor => doctor::report(&mut std::io::stdout())
                .map(|()| ExitCode::SUCCESS)
                .map_err(Into::into),
            Command::CheckGpu(check) => check.run(&mut std::io::stdout()),
        }
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("jitport: {error}");
        ExitCode::FAILURE
    })
}

fn is_clif(file: impl AsRef<Path>) -> bool {
    file.as_ref().extension().is_some_and(|extension| extension.eq_ignore_ascii_case("clif"))
}

fn run_clif(files: &[PathBuf], args: &[OsString]) -> Result<ExitCode, Error> {
    if let Some(other) = files.iter().find(|file| !is_clif(file)) {
        return Err(
            format!("{} cannot be run together with .clif files", llvm::shown(other)).into()
        );
    } else if !args.is_empty() {
        return Err("a .clif file takes no arguments; its `; run:` lines have them".into());
    }
    cfg_select! {
        feature = "cranelift" => clif::run(files),
        _ => Err("this jitport was built without its `cranelift` feature".into()),
    }
}

/// Whether `word` is how one of an executor's channels starts. No subcommand looks like one.
fn names_a_channel(word: &OsString) -> bool {
    word.to_str().is_some_and(|word| {
        word == "stdio"
            || word.parse::<u32>().is_ok()
            || word.contains('=') && !word.starts_with('-')
    })
}

#[allow(unsafe_code, reason = "running a controller's code is this program's purpose")]
fn serve(args: impl IntoIterator<Item = OsString>) -> ExitCode {
    inherited::restore();
    // SAFETY: this runs once, on descriptors that are inherited or given up for it, and whoever
    // starts the program chooses its controller.
    unsafe { jitport::internal::executor_main(args, |_| Ok(())) }
}
