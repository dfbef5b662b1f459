//! What the tests share.

use std::ops::Range;
use std::process::Stdio;
use std::sync::{Mutex, mpsc};

use cranelift_codegen::data_value::DataValue;
use cranelift_module::{FuncId, Linkage};
use jitport::controller::Launcher;
use jitport_cranelift::{Crash, IsolatedModule, JitError};
use jitport_tests::emulator::own_executor;

use crate::ir::{declare, define};

pub(crate) const LOADS: &str = "(i64) -> i64 { block0(v0: i64): v1 = load.i64 v0  return v1 }";

/// Its load is not marked as able to fault.
pub(crate) const FAULTS: &str =
    "(i64) -> i64 { block0(v0: i64): v1 = load.i64 notrap v0  return v1 }";

pub(crate) const DIVIDES: &str = "(i64) -> i64 { block0(v0: i64):
    v1 = iconst.i64 100
    @002a v2 = udiv v1, v0
    return v2 }";

pub(crate) const SPINS: &str = "(i64) -> i64 { block0(v0: i64): jump block1  block1: jump block1 }";

pub(crate) fn module() -> IsolatedModule {
    IsolatedModule::new(own_executor()).unwrap()
}

/// For an executor that cannot tell its controller why it died, and so prints that.
pub(crate) fn quiet_module(launcher: Launcher) -> IsolatedModule {
    IsolatedModule::new(launcher.configure(|command| _ = command.stderr(Stdio::null()))).unwrap()
}

pub(crate) fn finalized(module: &mut IsolatedModule, name: &str, text: &str) -> FuncId {
    let id = define(module, name, text);
    module.finalize_definitions().unwrap();
    id
}

pub(crate) fn try_call(
    module: &IsolatedModule,
    function: FuncId,
    argument: i64,
) -> Result<i64, JitError> {
    value(module.call(function, &[argument.into()]))
}

#[track_caller]
pub(crate) fn call(module: &IsolatedModule, function: FuncId, argument: i64) -> i64 {
    try_call(module, function, argument).unwrap()
}

#[track_caller]
pub(crate) fn crash(module: &IsolatedModule, function: FuncId, argument: i64) -> Crash {
    crashed(try_call(module, function, argument))
}

pub(crate) fn process_id(module: &IsolatedModule) -> u32 {
    module.executor().unwrap().process_id().unwrap()
}

/// The addresses that the executor has mapped, with any access or none.
pub(crate) fn mapped_ranges(module: &IsolatedModule) -> Vec<Range<u64>> {
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", process_id(module))).unwrap();
    let range = |line: &str| {
        let mut bounds = line.split(['-', ' ']).map(|it| u64::from_str_radix(it, 16).unwrap());
        bounds.next().unwrap()..bounds.next().unwrap()
    };
    maps.lines().map(range).collect()
}

pub(crate) fn value(outcome: Result<Vec<DataValue>, JitError>) -> Result<i64, JitError> {
    Ok(outcome?.remove(0).try_into().unwrap())
}

#[track_caller]
pub(crate) fn crashed<T: std::fmt::Debug>(outcome: Result<T, JitError>) -> Crash {
    match outcome {
        Err(JitError::Crashed(crash)) => *crash,
        other => panic!("no crash, but {other:?}"),
    }
}

/// The name of what was lost.
#[track_caller]
pub(crate) fn lost<T: std::fmt::Debug>(outcome: Result<T, JitError>) -> String {
    match outcome {
        Err(JitError::Lost(name)) => name,
        other => panic!("nothing lost, but {other:?}"),
    }
}

/// Ends the executor, and has the module notice.
pub(crate) fn end_executor(module: &IsolatedModule) {
    module.executor().unwrap().interrupt();
    assert!(module.executor().is_err());
}

/// Holds the calls of the import `gate`, which returns its argument.
pub(crate) struct Gate {
    pub(crate) arrivals: mpsc::Receiver<()>,
    /// A message lets one through, and dropping it all.
    pub(crate) opener: mpsc::Sender<()>,
}

pub(crate) fn gate(module: &mut IsolatedModule) -> Gate {
    let ((arrive, arrivals), (opener, opened)) = (mpsc::channel(), mpsc::channel());
    let opened = Mutex::new(opened);
    declare(module, "gate", Linkage::Import, "(i64) -> i64");
    module.host_function("gate", move |_, args| {
        let _ = arrive.send(());
        let _ = opened.lock().unwrap().recv();
        Ok(args.to_vec())
    });
    Gate { arrivals, opener }
}
