//! The `jitport` program: `run`, `repl`, `doctor` and `check-gpu`. Given a channel, it is an executor.

#[cfg(not(target_os = "linux"))]
compile_error!("jitport's programs need Linux");

#[cfg(feature = "cranelift")]
mod clif;
mod doctor;
mod gpu;
mod handover;
mod inherited;
mod llvm;
mod repl;
mod run;

use std::env;
use std::ffi::OsString;
use std::process::ExitCode;

use clap::error::ErrorKind;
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

const RUN_HELP: &str = "\
Files are .clif; or .c, .cpp, .s, .ll, .o, .a and .so, the first being the program's argv[0].
Flags are clang's, such as -I, -D, -std=, -O, -l and -L, and:

      --native    Link with the system's linker, not LLVM's JIT linker
      --no-cache  Compile everything again, and keep nothing
  -v              Say why a program is linked natively";

#[derive(Subcommand)]
enum Command {
    /// Run Cranelift IR in an isolated executor, or build a C or C++ program and run it here
    #[command(
        override_usage = "jitport run [FLAG]... FILE... [-- ARG...]",
        after_help = RUN_HELP
    )]
    Run {
        #[arg(hide = true, trailing_var_arg = true, allow_hyphen_values = true)]
        words: Vec<OsString>,
    },
    /// Start clang-repl on an executor that outlives cells which crash or are interrupted
    Repl {
        /// A flag for clang, such as -Iinclude or -std=c++20
        #[arg(value_name = "FLAG", trailing_var_arg = true, allow_hyphen_values = true)]
        flags: Vec<OsString>,
    },
    /// Report what this host allows for code memory, its limits, its LLVM tools and its GPUs
    Doctor,
    /// Serve thousands of warps on an NVIDIA GPU, check every answer, and time a round trip
    CheckGpu(gpu::Check),
    #[command(hide = true)]
    ReportCrash(run::CrashReport),
}

fn main() -> ExitCode {
    jitport::controller::serve_if_spawned();
    inherited::allow_waiting_for_children();
    let outcome = if env::args_os().nth(1).is_some_and(|first| names_a_channel(&first)) {
        match handover::send(env::args_os().nth(1)) {
            Some(sent) => sent.map(|()| ExitCode::SUCCESS).map_err(Into::into),
            None => Ok(serve(env::args_os().skip(1))),
        }
    } else {
        match Cli::parse().command {
            Command::Run { words } => run(words),
            Command::Repl { flags } => repl::run(&flags),
            Command::ReportCrash(crash) => {
                crash.print().map(|()| ExitCode::SUCCESS).map_err(Into::into)
            }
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

fn run(words: Vec<OsString>) -> Result<ExitCode, Error> {
    let line = run::CommandLine::parse(words)
        .unwrap_or_else(|mistake| clap::Error::raw(ErrorKind::InvalidValue, mistake + "\n").exit());
    let Some(_files) = line.clif_files()? else { return run::run(&line) };
    cfg_select! {
        feature = "cranelift" => clif::run(&_files),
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
