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

const RUN_DETAILS: &str = "\
Run Cranelift IR in an isolated executor, or build a C or C++ program and run it here.

Cranelift IR:
  Each file is compiled by itself. A `; run:` or `; print:` line may name any function of its
  file. Values are scalars, or vectors of up to 128 bits, and are compared bit for bit. The default
  calling convention is C's. A file that does not parse, compile or link runs nothing, and makes
  the status 1.

  Without a `target` line, a file runs with its `set` lines and all the features of this CPU. A
  target that is skipped is no failure. `feature` lines, and `test` lines other than `test run`,
  are ignored.

  Cranelift's own runner always calls the function above a line, so some of its test files have
  stale names. In a file with `test run`, a line that fails is therefore tried on the function
  above if no function has its name, the named one has lines of its own below it, or no line names
  the one above. The output says which function ran.

  Files are UTF-8, or UTF-16 with a byte-order mark. Thread-local symbols, exceptions and dynamic
  vectors as arguments are not supported. An entity's number, as in v7, may be up to a million, or
  the length of the file's code if that is more.

C and C++:
  .cc, .cxx, .c++ and .C are also C++, .S is assembly, and .bc is LLVM IR. Flags may come in any
  place, and -std= applies only to its own language. The C library, libm and libstdc++ are always
  linked. -c, -o, --coverage and other flags that make something other than a program are refused.
  If the build fails, the status is 1.

  The system's linker is used for a program that the JIT linker refuses, that uses shared
  libraries, dlopen, ifuncs, sanitizers or pthread_exit, or that replaces malloc or operator new.
  With either linker the fatal signals start with handlers, which write the crash report. The
  system's linker gives no report with -static or a sanitizer, or once the program has replaced its
  standard error.

  A cached result is not used if a header or library has appeared earlier in the search path, or if
  the source mentions __DATE__, __TIME__ or .incbin. Runs may share the cache, and it may be
  deleted whenever none is building. It is not used if another user could write to it.

  LLVM 22's tools are tried first, then those without a version, then 23, 21, 20 and 19.";

const REPL_DETAILS: &str = "\
Start clang-repl on an executor that outlives cells which crash or are interrupted.

Cells run on one thread, so thread-local variables keep their values. A cell that is interrupted or
runs past JITPORT_CALL_TIMEOUT is abandoned once it is in its own code or waits in a system call.
Its mutexes and the standard streams are then unlocked. The timeout applies only to cells.

The session ends if a cell is still inside a library 5 s after the timeout, or if clang-repl crashes.";

#[derive(Subcommand)]
enum Command {
    /// Run Cranelift IR in an isolated executor, or build a C or C++ program and run it here
    #[command(
        override_usage = "jitport run [FLAG]... FILE... [-- ARG...]",
        long_about = RUN_DETAILS,
        after_help = RUN_HELP
    )]
    Run {
        #[arg(hide = true, trailing_var_arg = true, allow_hyphen_values = true)]
        words: Vec<OsString>,
    },
    /// Start clang-repl on an executor that outlives cells which crash or are interrupted
    #[command(long_about = REPL_DETAILS)]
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
