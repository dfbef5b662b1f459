//! Minnow: a small dynamically typed language, with an interpreter and a speculating compiler.
//!
//! `docs/minnow.md` has the order in which to read this, and `syntax.rs` the language.

#![allow(unsafe_code, reason = "runs the code that it compiles")]

mod bytecode;
mod compiler;
mod helpers;
mod interpreter;
mod objects;
mod syntax;
mod value;
mod vm;

use std::process::ExitCode;
use std::{env, fs};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const SAMPLE: &str = include_str!("sample.minnow");
const THRESHOLD: u32 = 20;

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("minnow: {error}");
    ExitCode::FAILURE
}

fn run() -> Result<()> {
    let source = match env::args_os().nth(1) {
        Some(path) => {
            fs::read_to_string(&path).map_err(|why| format!("{}: {why}", path.display()))?
        }
        None => SAMPLE.into(),
    };
    let vm = vm::Vm::new(syntax::parse(&source)?, THRESHOLD)?;
    vm.run()?.iter().for_each(|line| println!("{line}"));
    vm.events.take().iter().for_each(|(event, count)| eprintln!("{count:>6} {event}"));
    Ok(())
}
